"""The cache's folders, its lock, and tidying it.

datasets/<name>-<request>/<build>/   published stores
downloads/<name>-<source>/           partial downloads, kept so that they can resume
streams/                             tables and fetched frames of streams
staging/                             stores being built
locks/
"""

import os
import re
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhub.core.home import home
from rlhub.core.progress import logger
from rlhub.errors import StoreError
from rlhub.store import staging
from rlhub.store.disk import writing_to
from rlhub.store.manifest import MANIFEST, Manifest, digest_of, read_manifest

_PATIENCE_SECONDS = 2.0


def folder_name(name: str, identity: Any) -> str:
    """A readable name that is safe everywhere, made unique by what it stands for."""
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:60]}-{digest_of(identity)[:16]}"


def is_read_only() -> bool:
    """Whether this process cannot add to the cache, as where another user filled it."""
    return not all(os.access(folder, os.W_OK) for folder in (home(), home() / "staging") if os.path.exists(folder))


def builds_in(folder: Path) -> list[Path]:
    """The stores that one request has given, newest first."""
    built = []
    for manifest in folder.glob(f"[!.]*/{MANIFEST}"):
        with suppress(FileNotFoundError, PermissionError):
            built.append((manifest.stat().st_mtime_ns, manifest.parent))
    return [path for _, path in sorted(built, reverse=True)]


@contextmanager
def lock(name: str, *, wait: bool = True) -> Iterator[bool]:
    """Keep others from doing the same work. Yields False if it is held elsewhere and `wait` is off.

    Correctness never rests on this, so where locks do not work the block runs without one.
    """
    import filelock

    path = home() / "locks" / f"{name}.lock"
    holder = path.with_suffix(".holder")
    with ExitStack() as held:
        is_free = True
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o666))
            file_lock = filelock.FileLock(path, mode=path.stat().st_mode & 0o777)  # Older ones would set 644.
            try:
                held.enter_context(file_lock.acquire(timeout=_PATIENCE_SECONDS if wait else 0))
            except filelock.Timeout:
                is_free = wait
                if wait:
                    who = holder.read_text() if holder.exists() else "another process"
                    logger.warning("Waiting for %s, which is preparing %s.", who, name.rpartition("-")[0])
                    held.enter_context(file_lock.acquire())
            if is_free:
                holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        except (OSError, NotImplementedError) as error:
            logger.debug("Going on without a lock: %s", error)
        yield is_free


@dataclass(frozen=True)
class Entry:
    """A published store. Its manifest is None if that cannot be read."""

    path: Path
    manifest: Manifest | None
    superseded: bool

    @property
    def name(self) -> str:
        provenance = self.manifest["provenance"] if self.manifest else {}
        return str(provenance.get("name") or self.path.parent.name.rpartition("-")[0])


def entries(pattern: str = "datasets/*", kind: type[Entry] = Entry) -> list[Entry]:
    found = []
    for folder in sorted(home().glob(pattern)):
        for age, path in enumerate(builds_in(folder)):
            manifest = None
            with suppress(StoreError):
                manifest = read_manifest(path)
            found.append(kind(path, manifest, superseded=age > 0))
    return found


def size_of(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):  # Unlike rglob, it passes over a folder that has just gone.
        for name in names:
            with suppress(OSError):
                size += Path(parent, name).stat().st_size
    return size


def _check_writable() -> None:
    if is_read_only():
        raise StoreError(f"The cache {home()} is read-only. Only a user who may write there can delete from it.")


def remove(store: Path) -> int:
    """Delete a published store, and return the bytes freed. On POSIX, open readers are not disturbed."""
    _check_writable()
    size = size_of(store)
    with writing_to(home()):
        (home() / "staging").mkdir(exist_ok=True)
        staging.remove(store, via=home() / "staging")
    with suppress(OSError):
        store.parent.rmdir()
    return size


def prune() -> int:
    """Delete superseded stores, idle downloads and what dead processes left. Returns the bytes freed."""
    _check_writable()
    for folder in (home() / "datasets").glob("*"):
        staging.restore_in(folder)
    freed = sum(remove(entry.path) for entry in entries() if entry.superseded)
    for folder in [*staging.abandoned_in(home() / "staging"), *staging.abandoned_in(home() / "datasets", "*/")]:
        freed += size_of(folder)
        staging.remove(folder)
    for folder in (home() / "downloads").glob("*"):
        with lock(folder.name, wait=False) as is_idle:
            if is_idle:
                freed += size_of(folder)
                shutil.rmtree(folder, ignore_errors=True)
    return freed
