"""TFRecord files, plain or compressed, as a stream of checked records."""

import itertools
import struct
from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

from rlhub.core.threads import read_ahead
from rlhub.errors import DamagedFileError

from .decompress import ChunkReader, Chunks, decompressed, decompressed_head
from .tf_example import Example, first_key

_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4


def masked_crc(data: bytes) -> int:
    import google_crc32c

    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class Record(NamedTuple):
    """Its payload is checked when it is used, so that a reader can name a corrupt one and go on."""

    payload: bytes
    checksum: int

    def example(self) -> Example:
        if masked_crc(self.payload) != self.checksum:
            raise DamagedFileError("the record is corrupt: its bytes do not match their checksum")
        return Example(self.payload)


def _payload_size(header: bytes) -> int | None:
    if len(header) < _HEADER.size:
        return None
    size, checksum = _HEADER.unpack_from(header)
    return int(size) if masked_crc(header[:8]) == checksum else None


def leading_key(head: bytes) -> str | None:
    """The first key in a file that starts with these bytes, if it is a TFRecord file of Examples."""
    content = head if _payload_size(head) is not None else decompressed_head(head)
    return first_key(content[_HEADER.size :]) if _payload_size(content) else None


def _content(chunks: Chunks, label: str) -> Chunks:
    with closing(chunks):
        start = b""
        while len(start) < _HEADER.size and (chunk := next(chunks, b"")):
            start += chunk
        whole = (chunk for chunk in itertools.chain([start], chunks))
        # A plain file starts with a length, which can look like gzip's mark. Its checksum tells.
        yield from whole if _payload_size(start) is not None else read_ahead(decompressed(whole, label), depth=4)


def records(chunks: Chunks, label: str) -> Generator[Record, None, None]:
    """A file's records, one at a time."""
    with closing(ChunkReader(chunks, label, _content)) as stream:
        for number in itertools.count():
            if not (header := stream.read(_HEADER.size)):
                return
            size = _payload_size(header)
            if size is None and len(header) == _HEADER.size:
                problem = f"is corrupt at the start of record {number}" if number else "is corrupt, or no TFRecord file"
                raise DamagedFileError(f"{label} {problem}. Get a fresh copy of it.")
            payload, checksum = stream.read(size or 0), stream.read(_CHECKSUM_BYTES)
            if len(checksum) < _CHECKSUM_BYTES:
                raise DamagedFileError(f"{label} is cut short in record {number}. Get a fresh copy of it.")
            yield Record(payload, int.from_bytes(checksum, "little"))
