"""Fetched bytes on disk, in pages that any number of processes read and write without a lock.

A segment is a file with holes: a checksum for each of its pages, and then the pages. Its name says which version of
which bytes it holds, so all who write to it put the same bytes at the same offsets. A page counts only if it fits its
checksum. So a kill, a power cut or the deletion of a segment costs a request, and never gives a wrong byte.
"""

import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
from google_crc32c import value as crc32c

from rlhub.core.progress import logger
from rlhub.core.trees import Array
from rlhub.streaming.quota import PAGE_BYTES, cache_limit, quota_of

_SEGMENT_PAGES = 2048
_HEADER_BYTES = 4 * _SEGMENT_PAGES
_NO_CHECKSUMS = bytes(_HEADER_BYTES)


def pages_in(size: int) -> int:
    return -(-size // PAGE_BYTES)


def _checksums(data: bytes) -> bytes:
    """One for each page. None is zero, which stands for a page that is absent."""
    sums = [crc32c(data[start : start + PAGE_BYTES]) or 1 for start in range(0, len(data), PAGE_BYTES)]
    return struct.pack(f"<{len(sums)}I", *sums)


def _pieces(first: int, end: int) -> list[tuple[int, int, int]]:
    """A run of pages as each segment's number, the first page in it, and how many there are."""
    edges = [first, *range((first // _SEGMENT_PAGES + 1) * _SEGMENT_PAGES, end, _SEGMENT_PAGES), end]
    return [(start // _SEGMENT_PAGES, start % _SEGMENT_PAGES, stop - start) for start, stop in pairwise(edges)]


class _Reader:
    """Has one segment open at a time, so reading in order opens each once."""

    def __init__(self, stem: str) -> None:
        self._stem, self._segment = stem, -1
        self._descriptor: int | None = None
        self.checksums = _NO_CHECKSUMS

    def go_to(self, segment: int) -> None:
        if segment != self._segment:
            self.close()
            self._segment, self.checksums = segment, _NO_CHECKSUMS
            with suppress(OSError):
                self._descriptor = os.open(f"{self._stem}-{segment}.pages", os.O_RDONLY)
                self.checksums = os.pread(self._descriptor, _HEADER_BYTES, 0).ljust(_HEADER_BYTES, b"\0")

    def pages(self, first: int, end: int) -> memoryview | None:
        segment, page = divmod(first, _SEGMENT_PAGES)
        if page + end - first <= _SEGMENT_PAGES:
            return self._within(segment, page, end - first)
        found = [data for piece in _pieces(first, end) if (data := self._within(*piece)) is not None]
        return memoryview(b"".join(found)) if sum(map(len, found)) == (end - first) * PAGE_BYTES else None

    def _within(self, segment: int, page: int, count: int) -> memoryview | None:
        self.go_to(segment)
        expected = self.checksums[4 * page : 4 * (page + count)]
        if self._descriptor is None or not all(memoryview(expected).cast("I")):
            return None
        try:
            data = os.pread(self._descriptor, count * PAGE_BYTES, _HEADER_BYTES + page * PAGE_BYTES)
        except OSError:  # On a network file system, another machine may have deleted it.
            return None
        return memoryview(data) if _checksums(data) == expected else None

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class Pages:
    """The pages in the segments whose paths begin with `stem`, which lies where `SEGMENTS` says."""

    def __init__(self, stem: Path) -> None:
        self._root, self._folder, self.stem = stem.parents[2], stem.parent, str(stem)
        self.is_writable = True

    def read(self, runs: Sequence[tuple[int, int]]) -> list[memoryview | None]:
        """The bytes of each run of pages, or None where one of its pages is absent or damaged."""
        found: dict[tuple[int, int], memoryview | None] = {}
        reader = _Reader(self.stem)
        try:
            for run in sorted(set(runs)):
                found[run] = reader.pages(*run)
        finally:
            reader.close()
        return [found[run] for run in runs]

    def has(self, pages: Array) -> Array:
        """Whether each of these pages, which are in order, seems to be there."""
        segments, within = np.divmod(pages, _SEGMENT_PAGES)
        found, reader = np.empty(len(pages), bool), _Reader(self.stem)
        try:
            for start, stop in pairwise([*np.flatnonzero(np.diff(segments, prepend=-1)).tolist(), len(pages)]):
                reader.go_to(int(segments[start]))
                found[start:stop] = np.frombuffer(reader.checksums, np.uint32).take(within[start:stop])
        finally:
            reader.close()
        return found

    def write(self, first: int, data: bytes) -> None:
        """Keep whole pages, if the limit and the disk allow. Streaming goes on without."""
        if 2 * (len(data) + _HEADER_BYTES) > cache_limit():
            return
        try:
            if not os.path.isdir(self._folder):
                self._folder.mkdir(parents=True, exist_ok=True)
            pieces = _pieces(first, first + len(data) // PAGE_BYTES)
            with quota_of(self._root, os.getpid()).room_for(pages_in(len(data) + len(pieces) * _HEADER_BYTES)):
                for segment, page, count in pieces:
                    self._write(segment, page, data[: count * PAGE_BYTES])
                    data = data[count * PAGE_BYTES :]
            self.is_writable = True
        except FileNotFoundError:
            pass  # The cache was cleared this very moment.
        except OSError as error:
            was_writable, self.is_writable = self.is_writable, False
            if was_writable:
                logger.warning(
                    "Streamed frames cannot be kept in %s (%s), so each batch waits for its own. Lower "
                    "RLHUB_STREAM_CACHE, or set RLHUB_HOME to a disk with room that you can write to.",
                    *(self._root, error.strerror),
                )

    def _write(self, segment: int, page: int, data: bytes) -> None:
        descriptor = os.open(f"{self.stem}-{segment}.pages", os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.pwrite(descriptor, data, _HEADER_BYTES + page * PAGE_BYTES)
            os.pwrite(descriptor, _checksums(data), 4 * page)
        finally:
            os.close(descriptor)
