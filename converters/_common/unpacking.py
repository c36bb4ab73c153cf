"""Compressed values that are unpacked whole, and stopped at the limit on expansion."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from rlhub.core.limits import check_expansion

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
