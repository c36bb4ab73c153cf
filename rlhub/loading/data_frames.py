"""A pandas, polars or Arrow table as a source, which the reader of table files then takes like a parquet file."""

import hashlib
import io
import json
import sys
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np

from rlhub.core.source import TableSource
from rlhub.core.wording import listed
from rlhub.errors import ArgumentTypeError, FormatError, import_extra


class _ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class _LazyFrame(Protocol):
    def collect_schema(self) -> Any: ...


DataFrame: TypeAlias = _ArrowStream | _LazyFrame


def _is_of(value: object, library: str, *classes: str) -> bool:
    """A library that was never imported has made nothing."""
    return library in sys.modules and isinstance(value, tuple(getattr(sys.modules[library], name) for name in classes))


def is_data_frame(value: object) -> bool:
    is_known = _is_of(value, "pandas", "DataFrame") or _is_of(value, "polars", "DataFrame", "LazyFrame")
    return is_known or hasattr(type(value), "__arrow_c_stream__")


def refuse_data_frame(value: object, taker: str) -> None:
    """For a function that has none of the options that say how a table is read."""
    if is_data_frame(value):
        raise ArgumentTypeError(
            f"{taker} takes a dataset, and not a DataFrame. Load it first, as in rlhub.load_dataset(table, "
            'map={"observation": [...], "action": ..., "reward": ...}), with bandit=True if each row is an episode.'
        )


def as_source(frame: Any) -> TableSource:
    arrow = import_extra("pyarrow", extra="arrow", purpose="Reading a DataFrame")
    name = type(frame).__name__
    if _is_of(frame, "pandas", "DataFrame"):
        table = _from_pandas(frame)
    elif _is_of(frame, "polars", "DataFrame", "LazyFrame"):
        table = _from_polars(frame.lazy().collect())
    else:
        try:
            table = arrow.RecordBatchReader.from_stream(frame).read_all()
        except arrow.ArrowInvalid as error:
            raise ArgumentTypeError(f"This {name} is no table ({error}). Pass one with named columns.") from error
    table = table.combine_chunks()
    return TableSource(name, table, _digest(table))


def name_as_text(name: Any) -> str:
    """A column's name as Arrow has it. In pandas it may be a number or a tuple."""
    return str(tuple(map(str, name)) if isinstance(name, tuple | list) else name)


def with_text_names(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """`map=` with each column's name as text."""

    def texts(wanted: Any) -> Any:
        return list(map(name_as_text, wanted)) if isinstance(wanted, list) else name_as_text(wanted)

    return {field: None if wanted is None else texts(wanted) for field, wanted in mapping.items()}


def _from_pandas(frame: Any) -> Any:
    """As `to_parquet` makes it: NaN is a missing value, and an index is columns unless it only counts the rows."""
    import pandas
    import pyarrow

    names = list(map(name_as_text, frame.columns))
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise FormatError(f"The DataFrame has several columns called {listed(twice)}. Rename or drop all but one.")
    columns = {name: frame.iloc[:, place] for place, name in enumerate(names)}
    if frame.index.names != [None] or not isinstance(frame.index, pandas.RangeIndex):
        for level, name in enumerate(frame.index.names):
            is_free = name is not None and str(name) not in columns
            columns[str(name) if is_free else f"__index_level_{level}__"] = frame.index.get_level_values(level)
    arrays = {name: _pandas_column(column) for name, column in columns.items()}
    coded = [name for name, array in arrays.items() if pyarrow.types.is_dictionary(array.type)]
    described = {"columns": [{"field_name": name, "pandas_type": "categorical"} for name in coded]}
    return pyarrow.table(arrays, metadata={"pandas": json.dumps(described)})


def _pandas_column(column: Any) -> Any:
    import pandas
    import pyarrow

    if isinstance(column.dtype, pandas.SparseDtype):
        column = np.asarray(column)
    elif isinstance(getattr(column.dtype, "categories", None), pandas.IntervalIndex):  # As cut and qcut give.
        column = column.array.rename_categories(str)
    try:
        return pyarrow.array(column, from_pandas=True)
    except (pyarrow.ArrowException, TypeError, OverflowError):
        return _objects([None if gap else cell for cell, gap in zip(column, pandas.isna(column), strict=True)])


def _from_polars(frame: Any) -> Any:
    """Polars itself would hand over the addresses of Python objects."""
    import pyarrow

    columns = {one.name: _objects(one.to_list()) if one.dtype.is_object() else one.to_arrow() for one in frame}
    return pyarrow.table(columns)


def _objects(cells: list[Any]) -> Any:
    """Matrices and tensors become nested lists in their own dtype. Cells of several kinds become text, as in a CSV."""
    import pyarrow

    cells = [_nested(cell) for cell in cells]
    try:
        return pyarrow.array(cells)
    except (pyarrow.ArrowException, TypeError, OverflowError):
        return pyarrow.array([None if cell is None else _text(cell) for cell in cells], pyarrow.large_string())


def _nested(cell: Any) -> Any:
    if isinstance(cell, Mapping):
        return {str(name): _nested(member) for name, member in cell.items()}
    if hasattr(cell, "detach"):
        cell = cell.numpy(force=True)
    if not isinstance(cell, np.ndarray) or cell.ndim == 1:
        return cell
    return [_nested(row) for row in cell] if cell.ndim else cell[()]


def _text(cell: Any) -> str:
    """NumPy would round an array's numbers to print it."""
    with np.printoptions(floatmode="unique", threshold=sys.maxsize):
        return str(cell)


class _Hasher(io.RawIOBase):
    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.hash.update(data)
        return len(data)


def _digest(table: Any) -> str:
    """A hash of every name, type and value."""
    import pyarrow

    hasher = _Hasher()
    with pyarrow.ipc.new_stream(hasher, table.schema) as stream:
        stream.write_table(table)
    return hasher.hash.hexdigest()
