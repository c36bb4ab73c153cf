"""Noticing rows that are out of order in time, where no column was chosen to order them."""

import re

import numpy as np

from rlhub.core.format import Conversion
from rlhub.core.guesses import with_map
from rlhub.core.trees import Array
from rlhub.errors import FormatError

from .columns import Table

# Shuffled rows go back half of the time. A column such as the last lab result's time does so only now and then.
_SHARE_GOING_BACK = 0.25


def _moments(table: Table, name: str) -> tuple[Array, Array] | None:
    """Values that sort by time, and where they are missing, if the column holds dates."""
    try:
        is_typed = str(table.time_unit(name)).startswith("datetime")
    except FormatError:  # Files that differ in their unit of time do not compare.
        return None
    if not is_typed and not re.search(r"time|date", name, re.IGNORECASE):
        return None
    cells = table.anything(name)
    is_written = cells.is_text and re.match(r"\d{4}-\d\d-\d\d", str(cells.values[cells.gaps.argmin()]))
    if not (is_typed or is_written) or cells.values.size != table.rows:
        return None
    return cells.values.reshape(-1), cells.gaps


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
