"""The limit on the disk space that fetched frames take. Processes share it, and none waits for another.

Each write first appends a byte for each page to one ledger, so the ledger's length bounds what all have written.
Whoever takes it past the limit measures the files, deletes the least recently used, and cuts the ledger to fit.
"""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from rlhub.errors import UsageError

PAGE_BYTES = 4096
SEGMENTS = "*/frames/*.pages"
"""Where the files that count are, under the folder of all streams."""

_DEFAULT_LIMIT = "20GB"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SHARE_KEPT = 0.85


def cache_limit() -> int:
    setting = os.environ.get("RLHUB_STREAM_CACHE") or _DEFAULT_LIMIT
    if size := re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmgt]i?|)b?\s*", setting.lower()):
        return int(float(size[1]) * _UNITS[size[2]])
    raise UsageError(f"RLHUB_STREAM_CACHE must be a size such as 500MB or 50GB, not {setting!r}.")


def disk_bytes(status: os.stat_result) -> int:
    """What a file with holes takes."""
    return min(status.st_size, status.st_blocks * 512)


class Quota:
    def __init__(self, root: Path) -> None:
        self._root, self._ledger = root, root / "ledger"
        self._sweeping = threading.Lock()
        self._unwritten: list[int] = []
        """The pages that this process's threads have entered, and that a sweep would not yet find."""

    @contextmanager
    def room_for(self, pages: int) -> Iterator[None]:
        most = cache_limit() // PAGE_BYTES
        self._unwritten.append(pages)
        try:
            with self._ledger.open("ab", buffering=0) as ledger:
                ledger.write(bytes(pages))
                entered = ledger.tell()
            if entered > most or entered == pages:  # A new ledger knows nothing of the files that are there.
                with self._sweeping:
                    if entered == pages or self._ledger.stat().st_size > most:
                        self._sweep(int(most * _SHARE_KEPT))
            yield
        finally:
            self._unwritten.remove(pages)

    def _sweep(self, kept: int) -> None:
        before, unwritten = self._ledger.stat().st_size, sum(self._unwritten)
        files = []
        for path in self._root.glob(SEGMENTS):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((max(status.st_atime, status.st_mtime), -(-disk_bytes(status) // PAGE_BYTES), path))
        used = unwritten + sum(pages for _, pages, _ in files)
        for _, pages, path in sorted(files):
            if used <= kept:
                break
            with suppress(PermissionError):
                path.unlink(missing_ok=True)
                used -= pages
        os.truncate(self._ledger, used + max(0, self._ledger.stat().st_size - before))


@cache
def quota_of(root: Path, _process: int) -> Quota:
    """Each process has its own, since a fork may leave the lock held."""
    return Quota(root)
