"""The columns of a pandas, polars or Arrow table as NumPy arrays, with the values that loading the table gives."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

import numpy as np
from tensordict.utils import is_non_tensor

from rlhub.core.trees import Array
from rlhub.errors import UsageError
from rlhub.loading.data_frames import name_as_text


def _names(table: Any) -> list[Any]:
    is_row = hasattr(table, "iloc") and table.ndim == 1
    return list(table.index if is_row else getattr(table, "column_names", getattr(table, "columns", ())))


def has_text_names(table: Any) -> bool:
    return any(isinstance(name, str) for name in _names(table))


def collected(table: Any) -> Any:
    """The rows of a polars LazyFrame. Anything else stays as it is."""
    return table.collect() if hasattr(table, "collect_schema") and hasattr(table, "collect") else table


def columns_of(table: Any) -> dict[str, Any]:
    """A table's columns and the named levels of its index, or a pandas row's entries. Anything else has none."""
    if hasattr(table, "iloc") and table.ndim == 1 and not has_text_names(table):
        return {}  # A column, whose index numbers its rows.
    # A name that stands twice is left out, so it is an error only if the policy needs it.
    columns = {name_as_text(name): table[name] for name, count in Counter(_names(table)).items() if count == 1}
    levels = table.index.names if hasattr(table, "iloc") and table.ndim == 2 else ()
    return {str(name): table.index.get_level_values(n) for n, name in enumerate(levels) if name is not None} | columns


def _is_missing(cell: Any) -> bool:
    is_nan = isinstance(cell, float | np.floating) and cell != cell
    return cell is None or is_nan or type(cell).__name__ in ("NAType", "NaTType")


def cells_of(values: Any) -> Array:
    """Values of any kind as objects, with None for each that is missing."""
    if hasattr(values, "to_pylist"):
        values = values.to_pylist()
    elif hasattr(values, "detach") or is_non_tensor(values):
        values = values.tolist()
    cells = np.array(values, object)
    if set(map(type, cells.flat)) <= {str}:
        return cells
    return np.fromiter((None if _is_missing(cell) else cell for cell in cells.flat), object).reshape(cells.shape)


def _plain(cell: Any) -> Any:
    """Arrow gives a matrix as an array of arrays."""
    is_nested = isinstance(cell, list) or (isinstance(cell, np.ndarray) and cell.dtype.hasobject)
    return [_plain(item) for item in cell] if is_nested else np.nan if _is_missing(cell) else cell


def numbers_of(column: Any, name: str) -> Array:
    """A column or a cell as numbers, with NaN for each that is missing. Cells that are lists give further axes."""
    try:
        is_coded = hasattr(column, "to_pylist") and hasattr(column.type, "index_type")
        values = np.asarray(column.to_pylist() if is_coded else column)
        if values.dtype.hasobject:
            cells = [_plain(cell) for cell in values.flat]
            shape = max(map(np.shape, cells), default=(), key=len)
            rows = [np.full(shape, np.nan) if _is_missing(cell) else cell for cell in cells] if shape else cells
            values = np.array(rows).reshape(values.shape + shape)
        return values.astype(np.float64) if values.dtype.kind in "OU" else values
    except (ValueError, TypeError) as error:
        raise UsageError(f"The column {name} must hold numbers of one shape, as in the data ({error}).") from error


def times_of(column: Any, name: str, dtype: str) -> Array:
    """Dates or durations as whole numbers in the unit of `dtype`. Numbers are taken to be in it already."""
    times = np.asarray(column)
    if times.dtype.kind in "iuf":
        return times
    try:
        if times.dtype.hasobject:
            cells = cells_of(column)
            times = np.array([_in_utc(cell) for cell in cells.flat], dtype).reshape(cells.shape)
        times = times.astype(dtype)
    except (ValueError, TypeError) as error:
        raise UsageError(f"The column {name} must hold {dtype}, as in the data ({error}).") from error
    return np.where(np.isnat(times), np.nan, times.view(np.int64)) if np.isnat(times).any() else times.view(np.int64)


def _in_utc(cell: Any) -> Any:
    return cell.astimezone(UTC).replace(tzinfo=None) if isinstance(cell, datetime) and cell.tzinfo else cell
