"""Arrow and Parquet files as tables, and their columns as NumPy arrays of the same dtype."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlhub.errors import FormatError, damaged, import_extra
from rlhub.limits import ARRAY, check_expansion
from rlhub.source import Source
from rlhub.trees import Array


def _pyarrow(module: str = "pyarrow") -> Any:
    return import_extra(module, extra="arrow", purpose="Reading Arrow and Parquet files")


def check_parquet(about: Any, size: int, label: str) -> None:
    """Run lengths let a few bytes of parquet stand for any number of values."""
    groups = list(map(about.row_group, range(about.num_row_groups)))
    values = sum(group.column(number).num_values for group in groups for number in range(group.num_columns))
    check_expansion(label, max(8 * values, sum(group.total_byte_size for group in groups)), size, ARRAY)


def read_table(source: Source, name: str, wanted: Callable[[str], bool] = lambda _: True) -> Any:
    """A whole file's wanted columns. It is Arrow's own format if its name says so."""
    arrow, path = _pyarrow(), source.path(name)
    try:
        with arrow.OSFile(str(path)) as file:
            if name.endswith(".arrow"):
                table = arrow.ipc.open_file(file).read_all()
                table.validate(full=True)  # Its offsets are used as they lie on disk.
                return table.select(list(filter(wanted, table.column_names)))
            parquet = _pyarrow("pyarrow.parquet").ParquetFile(file, page_checksum_verification=True)
            check_parquet(parquet.metadata, file.size(), source.label(name))
            columns = list(filter(wanted, parquet.schema_arrow.names))
            # To this reader `a` also means `a.b`, so it may give more columns than were asked for.
            return parquet.read(columns, use_threads=False).select(columns)
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged(source.label(name), error) from error


def plain(column: Any) -> Any:
    """One array, without the chunks, dictionary or extension type that wrap its values."""
    arrow = _pyarrow()
    if isinstance(column, arrow.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, arrow.ExtensionArray):
        column = column.storage
    return column.dictionary_decode() if isinstance(column, arrow.DictionaryArray) else column


def is_struct(column: Any) -> bool:
    return bool(_pyarrow().types.is_struct(column.type))


def to_numpy(column: Any, name: str) -> Array:
    """Numbers, text or bytes, with an axis for each level of lists. A gap or a ragged list is an error."""
    arrow, values, shape = _pyarrow(), plain(column), [len(column)]
    while not values.null_count and isinstance(
        values, arrow.FixedSizeListArray | arrow.ListArray | arrow.LargeListArray
    ):
        if isinstance(values, arrow.FixedSizeListArray):
            size = values.type.list_size
            values = values.values.slice(values.offset * size, len(values) * size)
        else:
            offsets = values.offsets.to_numpy()
            sizes = np.diff(offsets)
            size = int(sizes[0]) if len(sizes) else 0
            if (sizes != size).any():
                raise FormatError(f"{name} has lists of {sizes.min()} to {sizes.max()} values, not of one length")
            values = values.values.slice(offsets[0], offsets[-1] - offsets[0])
        shape.append(size)
        values = plain(values)
    if values.null_count:
        raise FormatError(f"{name} has gaps")
    if arrow.types.is_nested(values.type):
        raise FormatError(f"{name} holds {values.type}, not numbers or text")
    flat: Array = values.to_numpy(zero_copy_only=False)
    return flat.reshape(shape)
