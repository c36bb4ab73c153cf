"""`s3://` and `gs://`, through fsspec, with the credentials that its libraries find, or else anonymously."""

import errno
import os
import threading
import uuid
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from rlhub.core.progress import progress_bar
from rlhub.core.source import file_chunks, is_litter
from rlhub.core.spec import Origin
from rlhub.errors import DownloadError, UnreachableError, import_extra
from rlhub.fetch.addresses import check_online, shown
from rlhub.fetch.files import NotFoundError, RemoteFile, StartOverError, open_spool
from rlhub.fetch.http import MOST_CONNECTIONS
from rlhub.fetch.replies import quoted
from rlhub.store.manifest import digest_of

T = TypeVar("T")

_LIBRARIES = {"s3": "s3fs", "gs": "gcsfs"}
_FIRST_BYTES, _MOST_BYTES = 1 << 18, 1 << 24
_VERSION_KEYS = ("ETag", "etag", "generation")


class Bucket:
    def __init__(self, url: str) -> None:
        check_online(url)
        self._scheme = url.partition(":")[0]
        self._files = self._open()
        self._connecting, self._was_asked = threading.Lock(), False

    def _open(self, **options: Any) -> Any:
        import fsspec

        if self._scheme not in fsspec.registry:
            import_extra(_LIBRARIES[self._scheme], extra=self._scheme, purpose=f"Reading {self._scheme}://")
        if self._scheme == "s3":  # Its client has 10 connections by default.
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": MOST_CONNECTIONS} | configured
        return fsspec.filesystem(self._scheme, skip_instance_cache=True, use_listings_cache=False, **options)

    def ask(self, url: str, question: Callable[[Any], T]) -> T:
        check_online(url)
        with self._connecting:  # The first question makes a client and looks for credentials. Both are slow.
            if not self._was_asked:
                self._was_asked = True
                return self._answer(url, question)
        return self._answer(url, question)

    def _answer(self, url: str, question: Callable[[Any], T]) -> T:
        """Call the bucket's library, which retries. Of errors other than the host's, the text may quote a key."""
        try:
            try:
                return question(self._files)
            except Exception as error:
                if type(error).__name__ != "NoCredentialsError":
                    raise
                self._files = self._open(anon=True)
                return question(self._files)
        except FileNotFoundError:
            raise NotFoundError(f"{shown(url)}: no such bucket or file") from None
        except Exception as error:
            if _is_denial(error):
                reason = quoted(str(error))
                raise DownloadError(f"{shown(url)}: access is denied{reason}. Check your credentials for it") from None
            if _is_refusal(error):
                raise DownloadError(f"{shown(url)}: the request was refused{quoted(str(error))}") from None
            raise UnreachableError(f"{shown(url)}: the request failed ({type(error).__name__})") from None

    def is_folder(self, url: str) -> bool:
        return self.ask(url, lambda files: bool(files.info(url)["type"] == "directory"))

    def state(self, url: str) -> tuple[int, str | None]:
        """An object's size, and its version if it has one."""
        info = self.ask(url, lambda files: files.info(url))
        if info["type"] != "file":
            raise NotFoundError(f"{shown(url)}: it is a folder")
        marks = [info.get(name) for name in _VERSION_KEYS]
        return info["size"], str(marks) if any(marks) else None

    def range(self, url: str, start: int, stop: int) -> bytes:
        return self.ask(url, lambda files: bytes(files.cat_file(url, start=start, end=stop)))

    def names(self, url: str) -> list[str]:
        root = url.partition("://")[2]
        found = [name.lstrip("/").removeprefix(root) for name in self.ask(url, lambda files: files.find(url))]
        return sorted(name for name in found if name and not name.endswith("/") and not is_litter(name))


def _is_denial(error: Exception) -> bool:
    """s3fs raises a PermissionError. gcsfs raises a plain OSError for 403, and an error of its own for 401."""
    is_forbidden = type(error) is OSError and str(error).startswith("Forbidden")
    return isinstance(error, PermissionError) or is_forbidden or getattr(error, "code", None) in (401, 403)


def _is_refusal(error: Exception) -> bool:
    """Whether the host found fault with the request, as when the requester must pay."""
    is_bad_request = isinstance(error, ValueError) and str(error).startswith(
        ("Bad Request", "Bucket is requester pays")
    )
    is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL
    return is_bad_request or is_invalid or getattr(error, "code", None) == 400


class BucketFile(RemoteFile):
    """An object that is spooled to `folder` in ranges, which grow so that a sample fetches little."""

    def __init__(self, origin: Origin, bucket: Bucket, folder: Path) -> None:
        super().__init__(origin)
        self._bucket = bucket
        self._size, self._version = bucket.state(origin.url)
        # Without a version, nothing shows that an earlier run's bytes are of the same file.
        self._spool = folder / f"{digest_of([origin.url, self._size, self._version or uuid.uuid4().hex])[:32]}.part"

    def is_current(self) -> bool | None:
        try:
            is_same = self._bucket.state(self.origin.url) == (self._size, self._version)
            return is_same and (True if self._version else None)
        except NotFoundError:
            return False

    def _location(self) -> Path:
        return self._spool

    def discard(self) -> None:
        with suppress(OSError):
            self._spool.unlink()
        self.checked, self.is_doubtful = None, False

    def _range(self, start: int, stop: int) -> bytes:
        data = self._bucket.range(self.origin.url, start, stop)
        # After each range, since a sample never reaches the last one.
        if len(data) != stop - start or self.is_current() is False:
            self.discard()
            raise StartOverError(f"{self.label}: it changed during the transfer")
        if start and not self._version:
            self.unproved = f"the bucket gives {self.label} no version, so its parts may be of different ones"
        return data

    def _bytes(self) -> Generator[bytes, None, None]:
        self._check_size(self._size)
        with open_spool(self._spool) as file:
            position = file.seek(0, os.SEEK_END)
            self.is_doubtful |= position > 0 and not self.begun
            if position < self._size:
                self._check_room(self._spool.parent, self._size - position)
            yield from file_chunks(self._spool, position)
            with progress_bar(f"Downloading {self.label.rpartition('/')[2]}", self._size, "B", initial=position) as bar:
                while position < self._size:
                    step = min(max(_FIRST_BYTES, position), _MOST_BYTES)
                    data = self._range(position, min(position + step, self._size))
                    file.write(data)
                    file.flush()
                    bar.update(len(data))
                    position += len(data)
                    yield data
