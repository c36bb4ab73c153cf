"""Parquet and Arrow files as batches of a table, in their own dtypes."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core.images import IMAGE_MAGICS, encoded_images
from rlhub.core.source import Source, TableSource
from rlhub.core.trees import Array
from rlhub.errors import FormatError, damaged, import_extra

from .._common.arrow import decoded, is_list, is_number, is_struct, list_items, regrouped
from .._common.arrow_limits import check_arrow_file, check_arrow_table, check_parquet
from .cells import Cells, filled, from_values, words
from .columns import Batch
from .features import categorical_fields, declared_labels, declared_times

_BATCH_BYTES = 16 << 20
_PARQUET_MAGIC, _FEATHER_MAGIC = b"PAR1\x15", b"ARROW1"
# A marker, the size of the schema, and where in that its root is.
_STREAM_START = re.compile(rb"\xff{4}...\0.\0\0\0", re.DOTALL)


def is_arrow(source: Source, name: str) -> bool:
    """Whether this is parquet, Feather, or the stream that Hugging Face's datasets saves."""
    head = source.head(name)
    return head.startswith((_PARQUET_MAGIC, _FEATHER_MAGIC)) or bool(_STREAM_START.match(head))


def arrow_records(source: Source, name: str) -> Iterator[Any]:
    """The file's rows as Arrow's batches. A file of another kind has none."""
    if not is_arrow(source, name):
        return
    arrow = import_extra("pyarrow", extra="arrow", purpose="Reading Arrow and parquet files")
    label, head, path = source.label(name), source.head(name), source.path(name)
    try:
        for record in (_parquet_records if head.startswith(_PARQUET_MAGIC) else _ipc_records)(path, label):
            _check_names(record.schema.names, label)
            yield record
    except (arrow.ArrowException, OSError) as error:
        raise damaged(label, error) from error


def memory_records(source: TableSource) -> Iterator[Any]:
    _check_names(source.table.column_names, source.name)
    if not len(source.table):
        raise FormatError(f"{source.name} has no rows. Check how it was filtered.")
    records: list[Any] = source.table.to_batches(_batch_rows(len(source.table), source.table.nbytes))
    return iter(records)


def _check_names(names: list[str], label: str) -> None:
    if len(set(names)) < len(names):
        raise FormatError(f"{label} has two columns of one name. Rename one.")


def _batch_rows(rows: int, size: int) -> int:
    return min(max(4, _BATCH_BYTES * rows // max(1, size)), 1 << 16)


def _parquet_records(path: Path, label: str) -> Iterator[Any]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, page_checksum_verification=True) as file:
        about = file.metadata
        check_parquet(path, about, path.stat().st_size, label)
        size = sum(about.row_group(number).total_byte_size for number in range(about.num_row_groups))
        yield from file.iter_batches(_batch_rows(about.num_rows, size))


def _ipc_records(path: Path, label: str) -> Iterator[Any]:
    import pyarrow

    check_arrow_file(path, label)
    with pyarrow.OSFile(str(path)) as file:
        is_feather = file.read(len(_FEATHER_MAGIC)) == _FEATHER_MAGIC
        file.seek(0)
        if is_feather:
            reader = pyarrow.ipc.open_file(file)
            records: Iterator[Any] = map(reader.get_batch, range(reader.num_record_batches))
        else:
            records = pyarrow.ipc.open_stream(file)
        for record in records:
            record.validate(full=True)  # Its offsets are used as they lie on disk.
            check_arrow_table(pyarrow.Table.from_batches([record]), file.size(), label)
            yield record


def arrow_batches(records: Iterable[Any], label: str, *, is_frame: bool = False) -> Iterator[Batch]:
    """The rows of Arrow's batches. Members of structs become columns of their own."""
    done = 0
    for record in records:
        columns = dict(item for one in record.schema.names for item in _columns(record[one], one))
        declared = declared_labels(record.schema).items()
        labels = {one: names for one, names in declared if one in columns and _are_codes(columns[one])}
        yield Batch(
            columns=columns,
            file=label,
            lines=done + 1 + np.arange(len(record)),
            is_typed=True,
            is_frame=is_frame,
            labels=labels,
            categories=categorical_fields(record.schema),
            times=declared_times(record.schema),
        )
        done += len(record)


def _are_codes(cells: Cells) -> bool:
    return cells.values.ndim == 1 and cells.values.dtype.kind == "i"


def is_file_column(column: Any) -> bool:
    """Whether each cell is a file, which is how Hugging Face's datasets stores an image."""
    return is_struct(column) and {field.name for field in column.type} == {"bytes", "path"}


def _columns(column: Any, name: str) -> Iterator[tuple[str, Cells]]:
    if not is_struct(column):
        yield name, _cells(column)
        return
    members = {field.name: member for field, member in zip(column.type, column.flatten(), strict=True)}
    if is_file_column(column):
        yield name, _cells(members["bytes"])
        return
    for key, member in members.items():
        yield from _columns(member, f"{name}/{key}")


def _cells(column: Any) -> Cells:
    from pyarrow import types

    column = decoded(column)
    if types.is_string(column.type) or types.is_large_string(column.type):
        return _words(column)
    gaps = column.is_null().to_numpy(zero_copy_only=False) if column.null_count else None
    present = column.drop_null() if column.null_count else column
    if len(present) and (types.is_binary(column.type) or types.is_large_binary(column.type)):
        files = present.to_pylist()
        is_image = files[0].startswith(IMAGE_MAGICS)
        return filled(encoded_images(files) if is_image else np.array(files, object), gaps)
    numbers = _numbers(present) if len(present) else None
    return from_values(column.to_pylist()) if numbers is None else filled(numbers, gaps)


def _words(column: Any) -> Cells:
    """Each distinct word becomes a Python object only once."""
    coded = column.dictionary_encode(null_encoding="encode")
    distinct, codes = words([text or "" for text in coded.dictionary.to_pylist()]), np.asarray(coded.indices)
    return Cells(distinct.values[codes], distinct.gaps[codes])


def _numbers(column: Any) -> Array | None:
    """An array, if the column has numbers in one shape and no nulls."""
    import pyarrow
    from pyarrow import types

    kind = column.type
    if column.null_count:
        return None
    if isinstance(kind, pyarrow.FixedShapeTensorType):
        return np.asarray(column.to_numpy_ndarray())
    if isinstance(kind, pyarrow.BaseExtensionType):
        return _numbers(column.storage)
    if is_list(column):
        items, lengths = list_items(column)
        numbers = _numbers(items) if len(items) else None
        return None if numbers is None else regrouped(numbers, lengths)
    if types.is_temporal(kind) and not types.is_interval(kind):
        return np.asarray(column.view(f"int{kind.bit_width}"))
    if types.is_decimal(kind):  # By way of text, since Arrow's own cast does not always give the nearest float.
        return np.asarray(column.cast("string").cast("float64"))
    return np.asarray(column.to_numpy(zero_copy_only=False)) if is_number(column) else None
