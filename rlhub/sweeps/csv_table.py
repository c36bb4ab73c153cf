"""A sweep's scores as CSV, with every digit."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from rlhub.core.wording import printable
from rlhub.sweeps.grid import spelt
from rlhub.sweeps.table import Row


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _axis_cell(row: Row, axis: str) -> Any:
    if axis not in row["grid"]:
        return None
    value = row["grid"][axis]
    return value if type(value) in (int, float) else spelt(value)


def _cells(row: Row, axes: Sequence[str]) -> dict[str, Any]:
    cells = {name: row.get(name) for name in ("dataset", "algo")}
    cells |= {f"grid.{axis}": _axis_cell(row, axis) for axis in axes}
    cells |= {name: row.get(name) for name in ("score", "runs", "mean")} | {"std_over_seeds": row.get("std")}
    for name in ("mean", "iqm"):
        low, high = row.get(f"{name}_interval") or (None, None)
        cells |= {name: row.get(name), f"{name}_bootstrap95_low": low, f"{name}_bootstrap95_high": high}
    cells |= {"success_rate": row.get("success_rate"), "success_rate_std_over_seeds": row.get("success_rate_std")}
    steps = row.get("steps", ())
    return cells | {"min_steps": min(steps, default=None), "max_steps": max(steps, default=None)}


def as_csv(rows: Sequence[Row]) -> str:
    """The columns' names say what each spread is. Those of one seed are empty."""
    axes = sorted({axis for row in rows for axis in row["grid"]})
    writer = csv.writer(text := io.StringIO())
    writer.writerow(_cells({"grid": {}}, axes).keys())
    writer.writerows(map(_cell, _cells(row, axes).values()) for row in rows)
    return text.getvalue()
