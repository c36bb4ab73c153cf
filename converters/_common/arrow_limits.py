"""What a parquet or Arrow file would unpack to, found before it does. pyarrow has no limit of its own."""

import itertools
import struct
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core.limits import ARRAY, check_expansion, is_too_large
from rlhub.core.trees import Array
from rlhub.errors import damaged

_BLOCK = np.dtype([("offset", "<i8"), ("metadata", "<i4"), ("padding", "<i4"), ("body", "<i8")])
_BUFFER = np.dtype([("offset", "<i8"), ("length", "<i8")])
_PIECE_BYTES = 64 << 20


def check_parquet(file: Any, about: Any, size: int, label: str, unread: Collection[str] = ()) -> None:
    """Run lengths let a few bytes of parquet stand for any number of values, and each may repeat a long text."""
    groups = list(map(about.row_group, range(about.num_row_groups)))
    columns = [[group.column(number) for group in groups] for number in range(about.num_columns)]
    widths = (max(8, about.schema.column(number).length) for number in range(about.num_columns))
    unpacked = sum(width * chunk.num_values for width, chunks in zip(widths, columns, strict=True) for chunk in chunks)
    check_expansion(label, max(unpacked, sum(group.total_byte_size for group in groups)), size, ARRAY)

    texts = [chunks for chunks in columns if chunks and chunks[0].physical_type == "BYTE_ARRAY"]
    texts = [chunks for chunks in texts if chunks[0].path_in_schema not in unread]
    at_most = sum(chunk.num_values * chunk.total_uncompressed_size for chunks in texts for chunk in chunks)
    if is_too_large(at_most, size, ARRAY):  # The footer does not tell how long the texts are.
        unpacked = 0
        for piece in (piece for chunks in texts for piece in _text_pieces(file, about, chunks)):
            unpacked += _unrepeated_bytes(piece)
            check_expansion(label, unpacked, size, ARRAY)


def _text_pieces(file: Any, about: Any, chunks: list[Any]) -> Iterator[Any]:
    """A column of text with its dictionary left as it is. Shared prefixes cannot be, so those come a few at a time."""
    from pyarrow import parquet

    path, rows = chunks[0].path_in_schema, 1 << 16
    encodings = {name for chunk in chunks for name in chunk.encodings}
    if "DELTA_BYTE_ARRAY" in encodings:
        rows = max(1, _PIECE_BYTES // max(1, *(chunk.total_uncompressed_size for chunk in chunks)))
    elif not any(name.endswith("DICTIONARY") for name in encodings):
        return
    is_delta = any(name.startswith("DELTA") for name in encodings)
    reader = parquet.ParquetFile(file, metadata=about, read_dictionary=None if is_delta else [path])
    for group in range(about.num_row_groups):  # Each has its own dictionary, and a batch can hold only one.
        for batch in reader.iter_batches(rows, row_groups=[group], columns=[path], use_threads=False):
            yield from batch.columns


def _unrepeated_bytes(column: Any) -> int:
    """The size of an array once each repeated value stands there in full."""
    import pyarrow as arrow
    from pyarrow import compute

    if isinstance(column, arrow.ExtensionArray):
        return _unrepeated_bytes(column.storage)
    if isinstance(column, arrow.StructArray):
        return sum(map(_unrepeated_bytes, column.flatten()))
    if isinstance(column, arrow.ListArray | arrow.LargeListArray | arrow.FixedSizeListArray):
        return _unrepeated_bytes(column.values)
    if isinstance(column, arrow.DictionaryArray):
        words = column.dictionary
        if isinstance(words, arrow.StringArray | arrow.BinaryArray | arrow.LargeStringArray | arrow.LargeBinaryArray):
            return int(compute.sum(compute.binary_length(words).take(column.indices)).as_py() or 0)
        return len(column) * (8 if arrow.types.is_primitive(words.type) else _unrepeated_bytes(words))
    if isinstance(column, arrow.StringViewArray | arrow.BinaryViewArray) and len(column):
        lengths = np.frombuffer(column.buffers()[1], "<u4")[4 * column.offset :: 4][: len(column)]
        return int(lengths.sum(dtype=np.int64))
    return max(len(column), int(column.get_total_buffer_size()))


def check_arrow_table(table: Any, size: int, label: str) -> None:
    """Dictionaries and views let each row repeat a long text."""
    unpacked = sum(_unrepeated_bytes(chunk) for column in table.columns for chunk in column.chunks)
    check_expansion(label, unpacked, size, ARRAY)


def check_arrow_file(path: Path, label: str) -> None:
    """The same for Arrow's two formats: the one with a footer, and the stream."""
    data = np.asarray(np.memmap(path, np.uint8, "r"))
    try:
        for unpacked in itertools.accumulate(_batch_bytes(data)):
            check_expansion(label, unpacked, len(data), ARRAY)
    except (struct.error, IndexError, OverflowError) as error:
        raise damaged(label, error) from error


def _batch_bytes(data: Array) -> Iterator[int]:
    """Each compressed buffer starts with its full size. Only the file's flatbuffers tell where the buffers lie."""
    for offset, metadata, body in _streamed_batches(data) if _number(data, 0, "<i") == -1 else _listed_batches(data):
        yield max(0, metadata + body)
        message = _pointed_at(data, offset + (8 if _number(data, offset, "<i") == -1 else 4))
        batch = _pointed_at(data, _field(data, message, 2))
        if data[_field(data, message, 1)] == 2:  # A dictionary, which wraps its batch.
            batch = _pointed_at(data, _field(data, batch, 1))
        # Before its format 5, Arrow named the codec among the message's custom metadata.
        if _field(data, batch, 3) or b"experimental_compression" in data[offset : offset + metadata].tobytes():
            buffers = _vector(data, batch, 2, _BUFFER)
            starts = offset + metadata + buffers["offset"][buffers["length"] > 0]
            yield int(data[starts[:, None] + np.arange(8)].view("<i8").clip(0).sum(dtype=np.float64))


def _listed_batches(data: Array) -> list[tuple[int, int, int]]:
    """Where each batch starts, and the sizes of its metadata and its body."""
    footer = _pointed_at(data, len(data) - 10 - _number(data, len(data) - 10, "<i"))
    blocks = np.concatenate([_vector(data, footer, slot, _BLOCK) for slot in (2, 3)])
    return [(offset, metadata, body) for offset, metadata, _, body in blocks.tolist()]


def _streamed_batches(data: Array) -> Iterator[tuple[int, int, int]]:
    """The same for a stream, whose messages follow each other up to an empty one."""
    offset = 0
    while size := _number(data, offset + 4, "<I"):
        message = _pointed_at(data, offset + 8)
        body = _number(data, place, "<Q") if (place := _field(data, message, 3)) else 0
        if offset:  # The first is the schema.
            yield offset, 8 + size, body
        offset += 8 + size + body


def _number(data: Array, place: int, code: str) -> int:
    return int(struct.unpack_from(code, data.data, place)[0])


def _pointed_at(data: Array, place: int) -> int:
    return place + _number(data, place, "<I")


def _field(data: Array, table: int, slot: int) -> int:
    """Where a flatbuffer table has this field, or 0 if it has none."""
    slots = table - _number(data, table, "<i")
    within = _number(data, slots + 4 + 2 * slot, "<H") if 4 + 2 * slot < _number(data, slots, "<H") else 0
    return within and table + within


def _vector(data: Array, table: int, slot: int, dtype: np.dtype[Any]) -> Array:
    if not (field := _field(data, table, slot)):
        return np.empty(0, dtype)
    start = _pointed_at(data, field)
    end = start + 4 + _number(data, start, "<I") * dtype.itemsize
    if end > len(data):
        raise IndexError("a list runs past the end of the file")
    return data[start + 4 : end].view(dtype)
