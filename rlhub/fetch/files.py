"""One remote file, checked as its bytes pass."""

import hashlib
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

from rlhub.core.source import file_chunks, is_web_page
from rlhub.core.spec import Origin
from rlhub.errors import DownloadError, UnreachableError
from rlhub.fetch.addresses import shown
from rlhub.store.disk import MORE_ROOM_FOR_THE_CACHE, check_free_space


class NotFoundError(DownloadError):
    """The host has no such file."""


class NotMirroredError(NotFoundError, UnreachableError):
    """The mirror lacks the file, and its host is not asked."""


class HubOfflineError(UnreachableError):
    """The Hub is not asked, since its client's switch for that is set."""


class StartOverError(DownloadError):
    """The bytes handed out so far cannot be trusted, but a clean transfer may work."""


def open_spool(path: Path) -> BinaryIO:
    """Open a file to read and write, and make it if need be. Each mode of `open` that makes one cuts or appends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return open(os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666), "r+b")


class RemoteFile(ABC):
    """A file at an origin's URL, with the size and digest that it must have, where those are known."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.label = shown(origin.url)
        self._fetching = threading.Lock()
        self.begun = False
        self.is_doubtful = False
        """Whether a clean transfer might differ, as when some bytes came from an earlier one."""
        self.checked: dict[str, Any] | None = None
        """Its size and digest, once it was read to its end."""
        self.unproved: str | None = None
        """Why the transfer does not show that the file is whole."""
        self.size = origin.size
        self.bytes_read = 0
        """How far the furthest reader has come."""
        self.counts_store = False
        """Whether the disk must have room for a store of the file's size too, for want of a better estimate."""

    @property
    def has_digest(self) -> bool:
        """Whether it is known what the bytes must be."""
        return self.origin.sha256 is not None

    @abstractmethod
    def _bytes(self) -> Generator[bytes, None, None]: ...

    @abstractmethod
    def _location(self) -> Path: ...

    @abstractmethod
    def discard(self) -> None:
        """Forget what was downloaded."""

    @abstractmethod
    def is_current(self) -> bool | None:
        """Whether the host still has the version that was read. None if nothing shows it."""

    def chunks(self) -> Generator[bytes, None, None]:
        if self.checked:
            yield from file_chunks(self._location())
            return
        digest, size = hashlib.sha256(), 0
        with closing(self._bytes()) as chunks:
            for chunk in chunks:
                if not size and is_web_page(chunk) and not self.label.endswith(".md"):
                    raise self._refusal("it is an HTML page, not data")
                self.begun = True
                digest.update(chunk)
                size += len(chunk)
                self.bytes_read = max(self.bytes_read, size)
                yield chunk
        if not size and self.origin.size != 0:
            raise self._refusal("it is empty")
        self._check_size(size)
        self._check_digest(digest.hexdigest())
        if self.has_digest:
            self.unproved = None
        self.checked = {"size": size, "sha256": digest.hexdigest()}

    def exists(self) -> bool:
        """Asks for the first bytes, since not every host answers HEAD. That does not count as beginning the file."""
        try:
            with closing(self._bytes()) as chunks:
                return bool(next(chunks, b""))
        except NotFoundError:
            return False

    def path(self) -> Path:
        with self._fetching:
            if not self.checked:
                deque(self.chunks(), maxlen=0)
        return self._location()

    def _check_digest(self, sha256: str) -> None:
        if self.origin.sha256 not in (None, sha256):
            raise self._refusal(f"its SHA-256 digest is {sha256}, not {self.origin.sha256}")

    def _check_room(self, folder: Path, missing: int) -> None:
        store = (self.size or 0) if self.counts_store and not self.begun else 0
        purpose = f"Downloading {'and storing ' * bool(store)}{self.label}"
        check_free_space(folder, missing + store, purpose, remedy=MORE_ROOM_FOR_THE_CACHE)

    def _check_size(self, size: int) -> None:
        if self.origin.size not in (None, size):
            raise self._refusal(
                f"it has {size:,} bytes, where the file with the pinned digest has {self.origin.size:,}"
            )
        self.size = size

    def _refusal(self, reason: str) -> DownloadError:
        kind = StartOverError if self.is_doubtful else DownloadError
        self.discard()
        return kind(f"{self.label}: {reason}")
