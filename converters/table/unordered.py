"""Noticing rows that are out of order in time, where no column was chosen to order them."""

import re

import numpy as np

from rlhub.core.format import Conversion
from rlhub.core.guesses import with_map
from rlhub.core.trees import Array

from .columns import Table

# Shuffled rows go back half of the time. A column such as the last lab result's time does so only now and then.
_SHARE_GOING_BACK = 0.25


def _moments(table: Table, name: str) -> tuple[Array, Array] | None:
    """Values that sort by time, and where they are missing, if the column holds dates."""
    if str(table.time_unit(name)).startswith("datetime"):
        cells = table.anything(name)
    elif re.search(r"time|date", name, re.IGNORECASE):
        cells = table.text(name)
        if not re.match(r"\d{4}-\d\d-\d\d", str(cells.values[cells.gaps.argmin()])):
            return None
    else:
        return None
    return (cells.values.reshape(-1), cells.gaps) if cells.values.size == table.rows else None


def warn_of_unordered(table: Table, rows: Array, groups: Array, conversion: Conversion) -> None:
    """`rows` are in the order that the episodes get. It is enough that one column of dates agrees with it."""
    if "step" in conversion.options.get("map", {}):
        return
    before, after, shares = rows[:-1], rows[1:], {}
    is_within = groups[before] == groups[after]
    for name in table.names:
        if found := _moments(table, name):
            values, gaps = found
            changes = is_within & ~gaps[before] & ~gaps[after] & (values[before] != values[after])
            if changes.any():
                shares[name] = np.mean(values[after[changes]] < values[before[changes]])
    if shares and min(shares.values()) > _SHARE_GOING_BACK:
        name = next(iter(shares))
        conversion.warn(
            f"The column {name!r} goes back in time in {shares[name]:.0%} of the steps, and the rows were kept in the "
            f"table's order. If it says when a step happened, order them by it with {with_map('step', name)}. "
            f"{with_map('step', '')} confirms the table's order."
        )
