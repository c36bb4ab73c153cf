"""Parquet files as batches of a table, in their own dtypes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlhub.core.images import encoded_images
from rlhub.core.source import Source
from rlhub.core.trees import Array
from rlhub.errors import FormatError, damaged, import_extra

from .._common.arrow import is_list, is_number, is_struct, list_items, regrouped
from .._common.arrow_limits import check_parquet
from .cells import Cells, filled, from_values
from .columns import Batch

_BATCH_BYTES = 16 << 20


def is_parquet(source: Source, name: str) -> bool:
    return source.head(name).startswith(b"PAR1\x15")


def parquet_batches(source: Source, name: str) -> Iterator[Batch]:
    """The file's rows. Members of structs become columns of their own."""
    parquet = import_extra("pyarrow.parquet", extra="arrow", purpose="Reading parquet")
    import pyarrow

    label, done = source.label(name), 0
    try:
        with parquet.ParquetFile(source.path(name), page_checksum_verification=True) as file:
            names, about = file.schema_arrow.names, file.metadata
            check_parquet(source.path(name), about, source.path(name).stat().st_size, label)
            if len(set(names)) < len(names):
                raise FormatError(f"{label} has two columns of one name. Rename one.")
            size = sum(about.row_group(number).total_byte_size for number in range(about.num_row_groups))
            for batch in file.iter_batches(min(max(16, _BATCH_BYTES * about.num_rows // max(1, size)), 1 << 16)):
                columns = dict(item for one in names for item in _columns(batch[one], one))
                yield Batch(columns=columns, file=label, lines=done + 1 + np.arange(len(batch)), is_typed=True)
                done += len(batch)
    except (pyarrow.ArrowException, OSError) as error:
        raise damaged(label, error) from error


def _columns(column: Any, name: str) -> Iterator[tuple[str, Cells]]:
    if not is_struct(column):
        yield name, _cells(column)
        return
    members = {field.name: member for field, member in zip(column.type, column.flatten(), strict=True)}
    if members.keys() == {"bytes", "path"}:  # An image, as Hugging Face's datasets stores it.
        yield name, _cells(members["bytes"])
        return
    for key, member in members.items():
        yield from _columns(member, f"{name}/{key}")


def _cells(column: Any) -> Cells:
    from pyarrow import types

    if types.is_dictionary(column.type):
        column = column.dictionary_decode()
    gaps = column.is_null().to_numpy(zero_copy_only=False) if column.null_count else None
    present = column.drop_null() if column.null_count else column
    if len(present) and (types.is_binary(column.type) or types.is_large_binary(column.type)):
        files = present.to_pylist()
        is_image = files[0].startswith((b"\x89PNG", b"\xff\xd8\xff"))
        return filled(encoded_images(files) if is_image else np.array(files, object), gaps)
    numbers = _numbers(present) if len(present) else None
    return from_values(column.to_pylist()) if numbers is None else filled(numbers, gaps)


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
