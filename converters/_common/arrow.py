"""Arrow and Parquet files as tables, and their columns as NumPy arrays of the same dtype."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from rlhub.core.image_chunks import ImageChunk
from rlhub.core.partial_files import PartialFile
from rlhub.core.source import Source
from rlhub.core.trees import Array
from rlhub.errors import FormatError, damaged, import_extra

from .arrow_limits import check_arrow_file, check_arrow_table, check_parquet


def _pyarrow(module: str = "pyarrow") -> Any:
    return import_extra(module, extra="arrow", purpose="Reading Arrow and Parquet files")


def read_table(source: Source, name: str, wanted: Callable[[str], bool] = lambda _: True) -> Any:
    """A whole file's wanted columns. It is Arrow's own format if its name says so."""
    arrow, path = _pyarrow(), source.path(name)
    try:
        with arrow.OSFile(str(path)) as file:
            if name.endswith(".arrow"):
                reader = arrow.ipc.open_file(file)
                check_arrow_file(path, source.label(name))
                table = reader.read_all()
                table.validate(full=True)  # Its offsets are used as they lie on disk.
                check_arrow_table(table, file.size(), source.label(name))
                return table.select(list(filter(wanted, table.column_names)))
            parquet = _pyarrow("pyarrow.parquet").ParquetFile(file, page_checksum_verification=True)
            check_parquet(file, parquet.metadata, file.size(), source.label(name))
            columns = list(filter(wanted, parquet.schema_arrow.names))
            # To this reader `a` also means `a.b`, so it may give more columns than were asked for.
            return parquet.read(columns, use_threads=False).select(columns)
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged(source.label(name), error) from error


def read_table_without(
    file: PartialFile, wanted: Callable[[str], bool], images: Collection[str]
) -> tuple[Any, dict[str, list[ImageChunk]]]:
    """A remote Parquet file's wanted columns but for those of images, which are not fetched, and where those are."""
    try:
        parquet = _pyarrow("pyarrow.parquet").ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
        about, names = parquet.metadata, list(filter(wanted, parquet.schema_arrow.names))
        paths = {f"{name}{part}": name for name in images for part in ("", ".bytes")}
        chunks: dict[str, list[ImageChunk]] = {name: [] for name in names if name in images}
        small = []
        for number, group in enumerate(map(about.row_group, range(about.num_row_groups))):
            for chunk in map(group.column, range(about.num_columns)):
                if (path := chunk.path_in_schema) not in paths:
                    start = chunk.dictionary_page_offset or chunk.data_page_offset
                    small.append((start, start + chunk.total_compressed_size))
                elif paths[path] in chunks:
                    sizes = group.num_rows, chunk.total_uncompressed_size
                    chunks[paths[path]].append(ImageChunk(file.name, file.version, path, number, *sizes))
        file.hold(small)
        check_parquet(file, about, file.size, file.label, unread=paths)
        columns = [name for name in names if name not in images]
        return parquet.read(columns, use_threads=False).select(columns), chunks
    except (_pyarrow().ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged(file.label, error) from error


def plain(column: Any) -> Any:
    """One array, without the chunks, dictionary or extension type that wrap its values."""
    arrow = _pyarrow()
    if isinstance(column, arrow.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, arrow.ExtensionArray):
        column = column.storage
    return decoded(column)


def decoded(column: Any) -> Any:
    """A dictionary's values in place of its codes. Text comes without polars' views, which few functions take."""
    arrow = _pyarrow()
    if isinstance(column, arrow.DictionaryArray):
        return decoded(column.dictionary).take(column.indices)
    return column.cast("large_string") if isinstance(column, arrow.StringViewArray) else column


def is_struct(column: Any) -> bool:
    return bool(_pyarrow().types.is_struct(column.type))


def is_number(column: Any) -> bool:
    types, kind = _pyarrow().types, column.type
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def is_list(column: Any) -> bool:
    types, kind = _pyarrow().types, column.type
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def list_items(column: Any) -> tuple[Any, Array]:
    """The items of a column of lists, end to end, and each list's length. A null has none."""
    if column.null_count:
        return column.flatten(), column.value_lengths().fill_null(0).to_numpy()
    # Slicing spares Arrow's compute functions, whose import and calls cost more than a short episode.
    if isinstance(column, _pyarrow().FixedSizeListArray):
        size = column.type.list_size
        return column.values.slice(column.offset * size, len(column) * size), np.full(len(column), size)
    offsets = column.offsets.to_numpy()
    return column.values.slice(offsets[0], offsets[-1] - offsets[0]), np.diff(offsets)


def regrouped(items: Array, lengths: Array) -> Array | None:
    """The items with a row for each list, if all lists are equally long."""
    size = lengths[0] if len(lengths) else 0
    return items.reshape(len(lengths), size, *items.shape[1:]) if (lengths == size).all() else None


def to_numpy(column: Any, name: str) -> Array:
    """Numbers, text or bytes, with an axis for each level of lists. A gap or a ragged list is an error."""
    column = plain(column)
    if column.null_count:
        raise FormatError(f"{name} has gaps")
    if is_list(column):
        items, lengths = list_items(column)
        if (rows := regrouped(to_numpy(items, name), lengths)) is None:
            raise FormatError(f"{name} has lists of {lengths.min()} to {lengths.max()} values, not of one length")
        return rows
    if _pyarrow().types.is_nested(column.type):
        raise FormatError(f"{name} holds {column.type}, not numbers or text")
    return np.asarray(column.to_numpy(zero_copy_only=False))
