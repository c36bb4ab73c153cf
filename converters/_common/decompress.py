"""Decompressing streams of chunks, and single values, within the limit on expansion.

The loop over a file's streams is written by hand because `lzma.open` and `bz2.open` silently stop at the zeros
that may pad one stream from the next, and so would lose the rest of the file.
"""

import bz2
import io
import itertools
import lzma
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import IO, Any

from rlhub.core.limits import PIECE, check_expansion
from rlhub.core.source import CHUNK_BYTES
from rlhub.errors import DamagedFileError

Chunks = Generator[bytes, None, None]

_OUTPUT_BYTES = 4 << 20


class _Gzip:
    """zlib's decompressor with the interface that lzma's and bz2's share."""

    def __init__(self) -> None:
        self._inner = zlib.decompressobj(wbits=31)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        output = self._inner.decompress(self._inner.unconsumed_tail + data, max_length)
        self.needs_input = len(output) < max_length
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        return output


_CODECS: dict[bytes, Callable[[], Any]] = {
    b"\xfd7zXZ\0": lzma.LZMADecompressor,
    b"\x1f\x8b\x08": _Gzip,
    b"BZh": bz2.BZ2Decompressor,
}


def decompressed(chunks: Chunks, label: str) -> Chunks:
    """The content of an xz, gzip or bzip2 stream, checked to its end. Other bytes pass through."""
    with closing(chunks):
        start = b""
        while len(start) < 6 and (chunk := next(chunks, b"")):
            start += chunk
        whole = itertools.chain([start], chunks)
        codec = next((codec for magic, codec in _CODECS.items() if start.startswith(magic)), None)
        yield from whole if codec is None else _decompress(whole, codec, label)


def _decompress(chunks: Iterator[bytes], codec: Callable[[], Any], label: str) -> Chunks:
    decompressor = codec()
    for data in chunks:
        while True:
            if decompressor.eof:
                # Parallel compressors write several streams end to end, perhaps padded with zeros.
                if not (data := data.lstrip(b"\0")):
                    break
                decompressor = codec()
            try:
                output = decompressor.decompress(data, _OUTPUT_BYTES)
            except (lzma.LZMAError, zlib.error, OSError) as error:
                raise DamagedFileError(f"{label} is corrupt ({error}). Get a fresh copy of it.") from error
            if output:
                yield output
            data = decompressor.unused_data if decompressor.eof else b""
            if decompressor.needs_input and not decompressor.eof:
                break
    if not decompressor.eof:
        raise DamagedFileError(f"{label} is cut short. Get a fresh copy of it.")


def decompressed_head(head: bytes) -> bytes:
    """As much of a file's content as its first bytes give, for telling formats apart."""
    with suppress(DamagedFileError), closing(decompressed((chunk for chunk in [head]), "")) as content:
        return next(content, b"")
    return b""


class ChunkReader(io.BufferedIOBase):
    """A forward-only file over what `unpack` makes of a file's chunks. A read copies its bytes once."""

    def __init__(self, stored: Chunks, label: str, unpack: Callable[[Chunks, str], Chunks] = decompressed) -> None:
        self._label, self._stored_bytes = label, 0
        self._chunks = unpack(self._counted(stored), label)
        self._rest = memoryview(b"")
        self._position = 0
        self.begin_piece()

    def _counted(self, stored: Chunks) -> Chunks:
        with closing(stored):
            for chunk in stored:
                self._stored_bytes += len(chunk)
                yield chunk

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def _pieces(self, size: int | None) -> Iterator[memoryview]:
        end = None if size is None or size < 0 else self._position + size
        while self._position != end:
            if not self._rest:
                self._rest = memoryview(next(self._chunks, b""))
                if not self._rest:
                    return
            piece = self._rest[: None if end is None else end - self._position]
            self._rest = self._rest[len(piece) :]
            self._position += len(piece)
            yield piece

    def begin_piece(self) -> None:
        """What is read from here on will be in memory together, and so falls under the limit on expansion."""
        # What was counted before may have been read ahead for this piece.
        self._piece_start, self._stored_before = self._position, max(0, self._stored_bytes - CHUNK_BYTES)

    def _read_on(self, size: int | None) -> bytes:
        pieces = []
        for piece in self._pieces(size):
            pieces.append(piece)
            if (unpacked := self._position - self._piece_start) > PIECE[0]:
                check_expansion(f"A part of {self._label}", unpacked, self._stored_bytes - self._stored_before)
        return b"".join(pieces)

    def read(self, size: int | None = -1) -> bytes:
        self.begin_piece()
        return self._read_on(size)

    def read1(self, size: int = -1) -> bytes:
        """More of the current piece, as when looking for the end of a line."""
        return self._read_on(_OUTPUT_BYTES if size < 0 else size)

    def skip(self, size: int) -> None:
        deque(self._pieces(size), maxlen=0)

    def close(self) -> None:
        self._chunks.close()
        super().close()


_STEP_BYTES = 8 << 20


def _inflating(data: bytes) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    while not inflater.eof:
        piece, data = inflater.decompress(data, _STEP_BYTES), inflater.unconsumed_tail
        if not piece and not inflater.eof:
            raise zlib.error("the stream is incomplete")
        yield piece


def _within_limit(values: Iterable[Iterable[bytes]], what: str, stored: int) -> list[bytes]:
    joined, size = [], 0
    for pieces in values:
        held = []
        for piece in pieces:
            held.append(piece)
            check_expansion(what, size := size + len(piece), stored)
        joined.append(b"".join(held))
    return joined


def inflated(values: Sequence[bytes], what: str, stored: int) -> list[bytes]:
    """zlib streams, which share one limit. `stored` is what they take in the file."""
    return _within_limit(map(_inflating, values), what, stored)


def read_whole(stream: IO[bytes], what: str, stored: int) -> bytes:
    """All of a file object that decompresses."""
    with stream:
        return _within_limit([iter(lambda: stream.read(_STEP_BYTES), b"")], what, stored)[0]
