"""The streams in the cache.

streams/<name>-<source>/tables-<options>/<build>/   a store without its frames
streams/<name>-<source>/frames/                     the frames that were fetched, which count against the limit
streams/ledger
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rlhub.core.home import home
from rlhub.errors import StoreError
from rlhub.store import cache
from rlhub.streaming.quota import disk_bytes
from rlhub.streaming.record import Record


def root() -> Path:
    return home() / "streams"


class Entry(cache.Entry):
    """A stream's tables."""

    @property
    def name(self) -> str:
        with suppress(StoreError):
            return Record.read(self.path).name
        return self.path.parents[1].name.rpartition("-")[0]


def entries() -> list[cache.Entry]:
    return cache.entries("streams/*/tables-*", Entry)


def frames_of(build: Path) -> Path:
    """Where the frames are that all builds of one source share."""
    return build.parents[1] / "frames"


def _segments(frames: Path) -> Iterator[tuple[Path, int]]:
    for path in frames.glob("*.pages"):
        with suppress(FileNotFoundError):
            yield path, disk_bytes(path.stat())


def fetched_bytes(frames: Path) -> int:
    return sum(size for _, size in _segments(frames))


def size() -> int:
    """What all streams take on the disk."""
    tables = sum(map(cache.size_of, root().glob("*/tables-*")))
    return tables + sum(map(fetched_bytes, root().glob("*/frames")))


def drop_frames(frames: Path) -> int:
    """Delete fetched frames, and return the bytes freed. A process that is sampling them fetches them again."""
    freed = 0
    for path, size in list(_segments(frames)):
        with suppress(FileNotFoundError, PermissionError):
            os.unlink(path)
            freed += size
    return freed


def remove(build: Path) -> int:
    """Delete a stream's tables and its source's frames."""
    freed = cache.remove(build) + drop_frames(frames_of(build))
    for folder in (frames_of(build), build.parents[1]):
        with suppress(OSError):
            folder.rmdir()
    return freed


def prune() -> int:
    """Delete superseded tables, and all fetched frames."""
    freed = sum(cache.remove(entry.path) for entry in entries() if entry.superseded)
    return freed + sum(map(drop_frames, root().glob("*/frames")))
