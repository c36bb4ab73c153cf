"""Parquet files as Ray Data writes them, with tensor and object columns, read without Ray.

Opening such a file in the usual way hands each column's metadata to any extension type that is registered,
and some releases of Ray unpickle it. So Arrow is shown the footer with those marks renamed.
"""

import base64
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from rlhub.core.pickles import load_pickle
from rlhub.errors import FormatError, damaged, import_extra

from .._common.arrow import is_list, is_number, is_struct, list_items, regrouped
from .._common.arrow_limits import check_parquet

PARQUET_MAGIC = b"PAR1"

_PIECE_BYTES = 8 << 20
# Each stand-in is as long as the name that it replaces, so no offset moves.
_SCHEMA, _EXTENSION = b"rlhub:schema", b"rlhub:extension:"
_RAY_TENSORS = (b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2")


@contextmanager
def _opened(file: IO[bytes], label: str) -> Iterator[tuple[Any, Any]]:
    """A reader that knows no extension type, and the fields as they were written."""
    parquet = import_extra("pyarrow.parquet", extra="arrow", purpose="Reading parquet")
    import pyarrow

    try:
        file.seek(-8, io.SEEK_END)
        file.seek(-8 - int.from_bytes(file.read(4), "little"), io.SEEK_END)
        footer = file.read().replace(b"ARROW:schema", _SCHEMA)
        metadata = parquet.read_metadata(pyarrow.BufferReader(PARQUET_MAGIC + footer))
        reader = parquet.ParquetFile(file, metadata=metadata)
        if written := (metadata.metadata or {}).get(_SCHEMA):
            plain = base64.b64decode(written).replace(b"ARROW:extension:", _EXTENSION)
            yield reader, pyarrow.ipc.read_schema(pyarrow.py_buffer(plain))
        else:
            yield reader, reader.schema_arrow
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise damaged(label, error) from error


def column_names(file: IO[bytes], label: str) -> list[str]:
    with _opened(file, label) as (_, schema):
        return list(schema.names)


def read_columns(file: IO[bytes], label: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """A few megabytes of rows at a time: their number, and each column.

    A column is an array where its cells are alike, a dict of columns for a struct, and otherwise a list.
    One whose pickles cannot be read is the `FormatError` that says why, so that the caller may do without it.
    """
    with _opened(file, label) as (reader, schema):
        check_parquet(file, reader.metadata, file.seek(0, io.SEEK_END), label)
        for batch in reader.iter_batches(_rows_in_a_piece(reader.metadata), use_threads=False):
            columns = {}
            for field, column in zip(schema, batch.columns, strict=True):
                try:
                    columns[field.name] = _values(column, field)
                except FormatError as error:
                    columns[field.name] = error
            yield batch.num_rows, columns


def _rows_in_a_piece(metadata: Any) -> int:
    if not metadata.num_rows:
        return 1
    group = metadata.row_group(0)
    # Frames with few colours are far larger in memory than their dictionary encoding, so values count too.
    values = sum(group.column(number).num_values for number in range(group.num_columns))
    return max(1, int(_PIECE_BYTES * group.num_rows / max(1, group.total_byte_size, 4 * values)))


def _values(column: Any, field: Any) -> Any:
    marks = field.metadata or {}
    extension, about = marks.get(_EXTENSION + b"name"), marks.get(_EXTENSION + b"metadata", b"")
    if extension == b"ray.data.arrow_pickled_object":
        return [None if cell is None else load_pickle(cell) for cell in column.to_pylist()]
    if is_struct(column):
        members = {sub.name: _values(cells, sub) for sub, cells in zip(field.type, column.flatten(), strict=True)}
        if extension == b"ray.data.arrow_variable_shaped_tensor":
            pairs = zip(members["data"], members["shape"], strict=True)
            return [None if data is None else np.reshape(data, shape) for data, shape in pairs]
        return members
    if is_list(column):
        cells = _lists(column, field)
        if extension in _RAY_TENSORS:
            return _shaped(cells, json.loads(about) if about.startswith(b"[") else load_pickle(about))
        if extension == b"arrow.fixed_shape_tensor":
            layout = json.loads(about)
            return _shaped(cells, layout["shape"], layout.get("permutation"))
        return cells
    return column.to_numpy(zero_copy_only=False) if is_number(column) and not column.null_count else column.to_pylist()


def _lists(column: Any, field: Any) -> Any:
    flat, lengths = list_items(column)
    items = _values(flat, field.type.value_field)
    if isinstance(items, np.ndarray) and not column.null_count and (rows := regrouped(items, lengths)) is not None:
        return rows
    cells = zip(np.cumsum(lengths).tolist(), lengths.tolist(), column.is_valid().to_pylist(), strict=True)
    return [rows_of(items, slice(end - length, end)) if is_valid else None for end, length, is_valid in cells]


def _shaped(cells: Any, shape: Any, axes: list[int] | None = None) -> Any:
    if not isinstance(cells, np.ndarray):
        return [None if cell is None else np.reshape(cell, shape).transpose(axes) for cell in cells]
    tensors = cells.reshape(len(cells), *shape)
    return tensors.transpose(0, *(axis + 1 for axis in axes)) if axes else tensors


def rows_of(column: Any, rows: int | slice) -> Any:
    """One row, or several, of a column or of a dict of columns."""
    return {name: rows_of(sub, rows) for name, sub in column.items()} if isinstance(column, dict) else column[rows]
