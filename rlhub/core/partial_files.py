"""Files that stay on their host. A converter reads their headers, and yields where the frames are."""

import bisect
import io
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import closing

from rlhub.core.source import Source
from rlhub.core.threads import ordered_map

_GAP_BYTES = 1 << 13
_LEAST_BYTES = 1 << 14
_REQUESTS_AT_ONCE = 8


class PartialFile(io.RawIOBase):
    """A remote file for libraries that take a file object. What they read is fetched, and held in memory.

    `version` changes whenever one of its bytes does. In a stream's digest, it stands for the bytes.
    """

    def __init__(self, name: str, label: str, size: int, version: str, fetch: Callable[[int, int], bytes]) -> None:
        self.name, self.label, self.size, self.version, self._fetch = name, label, size, version, fetch
        self.filler: bytes | None = None
        """If it is set, this byte stands for each that is not held, and nothing is fetched."""
        self._position = 0
        self._starts: list[int] = []
        self._held: list[bytes] = []

    def hold(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Fetch ranges that will be read, side by side. Near ones share a request."""
        merged: list[list[int]] = []
        for start, stop in sorted(ranges):
            if merged and start <= merged[-1][1] + _GAP_BYTES:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        lacking = [(start, stop) for span in merged for start, stop, data in self._pieces(*span) if data is None]
        with closing(ordered_map(lambda span: self._fetch(*span), lacking, _REQUESTS_AT_ONCE)) as fetched:
            for (start, _), data in zip(lacking, fetched, strict=True):
                self.keep(start, data)

    def keep(self, start: int, data: bytes) -> None:
        """Take in bytes of which none is held yet."""
        place = bisect.bisect(self._starts, start)
        self._starts.insert(place, start)
        self._held.insert(place, data)

    def _pieces(self, start: int, stop: int) -> list[tuple[int, int, bytes | None]]:
        """A range in pieces, each with its bytes if they are held."""
        pieces: list[tuple[int, int, bytes | None]] = []
        stop = min(stop, self.size)
        while start < stop:
            after = bisect.bisect(self._starts, start)
            offset = start - self._starts[after - 1] if after else 0
            if after and offset < len(self._held[after - 1]):
                data = self._held[after - 1][offset : offset + stop - start]
                pieces.append((start, start + len(data), data))
            else:
                pieces.append((start, min([stop, *self._starts[after : after + 1]]), None))
            start = pieces[-1][1]
        return pieces

    def at(self, start: int, stop: int) -> bytes:
        pieces, filler = self._pieces(start, stop), self.filler
        if filler is None and any(data is None for *_, data in pieces):
            self.hold([(start, max(stop, start + _LEAST_BYTES))])
            pieces = self._pieces(start, stop)
        return b"".join((filler or b"") * (end - first) if data is None else data for first, end, data in pieces)

    def read(self, size: int | None = -1) -> bytes:
        data = self.at(self._position, self.size if size is None or size < 0 else self._position + size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class StreamedSource(Source):
    """A source whose frames are to be fetched while sampling."""

    @abstractmethod
    def partial(self, name: str) -> PartialFile:
        """One of its files. The stream is pinned to the version that this reads."""
