"""Byte ranges of a remote file, all of one version of it."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import requests

from rlhub.core.source import CHUNK_BYTES
from rlhub.errors import DownloadError
from rlhub.fetch.addresses import HubAddress, hub_address, is_in_bucket, mirrored, shown
from rlhub.fetch.buckets import Bucket
from rlhub.fetch.files import NotFoundError, NotMirroredError
from rlhub.fetch.http import Repeater, TransientError, network_errors, request, retrying, status_error
from rlhub.fetch.replies import stated_extent, stated_version

T = TypeVar("T")

_DOWNLOAD = "Leave stream=True out to download the dataset"
_MOST_REDIRECTS = 5

_buckets: dict[tuple[str, int], Bucket] = {}


class Version(NamedTuple):
    """A file's size, and a tag that changes whenever one of its bytes does."""

    size: int
    tag: str


class ChangedError(DownloadError):
    """The host no longer has the version of a file that was pinned."""


class RangeFile(ABC):
    """A file that is read in parts, by any number of threads. Unless a version is given, the first read pins one.

    A forked process needs one of its own, since it may hold a lock.
    """

    def __init__(self, label: str, version: Version | None) -> None:
        self.label, self._version = label, version

    @abstractmethod
    def _read(self, start: int, stop: int) -> bytes:
        """The bytes, after passing `_check` the version that they are of."""

    @property
    def version(self) -> Version:
        if self._version is None:
            self.read(0, 1)
        assert self._version is not None
        return self._version

    def read(self, start: int, stop: int) -> bytes:
        """The bytes from `start` up to `stop`, or up to the file's end."""
        stop = min(stop, self._version.size) if self._version else stop
        try:
            return self._read(start, stop) if start < stop else b""
        except NotFoundError as error:
            if self._version is None or isinstance(error, NotMirroredError):
                raise
            raise self._changed("it is gone") from None

    def _check(self, found: Version) -> None:
        self._version = self._version or found
        if found != self._version:
            resized = f"it has {found.size:,} bytes in place of {self._version.size:,}"
            raise self._changed(resized if found.size != self._version.size else "the host has another version of it")

    def _changed(self, how: str) -> ChangedError:
        return ChangedError(
            f"{self.label} has changed since the stream was first opened: {how}. Nothing of it was mixed in. "
            "Load the dataset with refresh=True to stream it as it is now."
        )


class _HttpRanges(RangeFile):
    """After one good reply, requests go straight to where its redirects led, for as long as that place answers."""

    def __init__(self, url: str, version: Version | None) -> None:
        super().__init__(shown(url), version)
        self._url = url
        self._repeater: Repeater | None = None
        self._may_repeat = True

    def _request(self, headers: dict[str, str]) -> requests.Response:
        return request(self._url, headers)

    def _error(self, response: requests.Response) -> Exception:
        return status_error(response, self.label)

    def _tag(self, response: requests.Response) -> str | None:
        return stated_version(response.headers)

    def _read(self, start: int, stop: int) -> bytes:
        def attempt() -> bytes:
            try:
                return self._attempt(start, stop)
            except TransientError:
                self._repeater = None  # The redirects may lead elsewhere by now.
                raise

        return retrying(self.label, attempt)

    def _shortcut(self) -> Repeater | None:
        return self._repeater

    def _reply(self, headers: dict[str, str]) -> requests.Response:
        for _ in range(2):  # A signed address expires, and the Hub then gives another.
            if not (repeater := self._may_repeat and self._shortcut()):
                break
            response = repeater.send(headers)
            if response.status_code in (206, 429) or response.status_code >= 500:
                return response
            response.close()
            if self._repeater is repeater:
                self._repeater = None
            # One that has never worked may be signed for one range.
            self._may_repeat = repeater.has_worked or response.status_code not in (400, 401, 403)
        response = self._request(headers)
        if response.status_code == 206 and self._may_repeat:
            self._repeater = Repeater(response.request)
        return response

    def _attempt(self, start: int, stop: int) -> bytes:
        with self._reply({"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}) as response:
            if response.status_code == 416:
                raise self._changed("it is shorter") if self._version else DownloadError(f"{self.label}: it is empty")
            if response.status_code not in (200, 206):
                raise self._error(response)
            offset, size = self._extent(response, start, stop)
            if (tag := self._tag(response)) is None:
                # A date proves nothing within its own second, so a file that was just written passes on a later try.
                reason = f"the host gives it no ETag or Last-Modified, so a change could not be seen. {_DOWNLOAD}"
                raise TransientError(reason, lasts=True)
            self._check(Version(size, tag))
            with network_errors(self._url):
                while offset < start and (skipped := response.raw.read(min(CHUNK_BYTES, start - offset))):
                    offset += len(skipped)
                data = response.raw.read(wanted := min(stop, size) - start)
            if offset != start or len(data) != wanted:
                raise TransientError(f"its reply ended after {len(data):,} of {wanted:,} bytes")
            return data

    def _extent(self, response: requests.Response, start: int, stop: int) -> tuple[int, int]:
        """Where the reply starts in the file, and the file's size."""
        offset, size = stated_extent(response.status_code, response.headers) or (None, None)
        is_encoded = response.headers.get("Content-Encoding", "identity").lower() not in ("identity", "")
        is_whole = response.status_code == 200 and (size is None or size > stop)
        # A cache on the way may send a whole file now and then. A host that begins so would do it for every frame.
        if self._version is None and (is_whole or is_encoded):
            raise DownloadError(
                f"{self.label}: the host does not serve ranges of bytes, which streaming needs. {_DOWNLOAD}, "
                "or serve it with nginx, Caddy or a bucket"
            )
        if offset is None or size is None or offset > start or is_encoded:
            raise TransientError("it did not send the range of bytes that was asked for")
        return offset, size


class _Question(Generic[T]):
    """One thread at a time asks. The answer, or the failure, serves all that were waiting when it was asked."""

    def __init__(self) -> None:
        self._lock, self._asked_at = threading.Lock(), 0
        self._outcome: Future[T] = Future()

    def answer(self, ask: Callable[[], T]) -> T:
        arrived = time.monotonic_ns()
        with self._lock:
            if self._asked_at <= arrived:
                asked, outcome = time.monotonic_ns(), Future[T]()
                try:
                    outcome.set_result(ask())
                except Exception as error:
                    outcome.set_exception(error)
                self._asked_at, self._outcome = asked, outcome
            return self._outcome.result()


class _HubRanges(_HttpRanges):
    """A file of one commit, which never changes."""

    def __init__(self, address: HubAddress, commit: str, version: Version | None) -> None:
        from rlhub.fetch import hub

        super().__init__(hub.HubRepository(address, commit).url(""), version)
        self._hub, self._repo, self._commit = hub, address.repo, commit
        self._whereabouts = _Question[Repeater | None]()

    def _shortcut(self) -> Repeater | None:
        return self._whereabouts.answer(lambda: self._repeater or self._resolved())  # The rate limit counts this.

    def _resolved(self) -> Repeater | None:
        """Ask where the file is as the Hub's client does: for no range, which the answer might be signed for."""
        url = self._url
        for _ in range(_MOST_REDIRECTS):
            with self._hub.hub_request(url, {}, "HEAD", follows=False) as response:
                if not response.ok:
                    raise self._error(response)
                response.content  # noqa: B018 - frees the connection
            following = response.next or response.request
            if not response.headers.get("Location", "").startswith("/"):
                self._repeater = repeater = Repeater(following)
                return repeater
            url = str(following.url)
        return None

    def _request(self, headers: dict[str, str]) -> requests.Response:
        return self._hub.hub_request(self._url, headers)

    def _error(self, response: requests.Response) -> Exception:
        return self._hub.hub_error(response, self.label, self._repo)

    def _tag(self, response: requests.Response) -> str:
        return self._commit


def _bucket_of(url: str) -> Bucket:
    """One for each process, since the libraries' clients are slow to make, and do not survive a fork."""
    key = "/".join(url.split("/")[:3]), os.getpid()
    return _buckets.get(key) or _buckets.setdefault(key, Bucket(key[0]))


class _BucketRanges(RangeFile):
    def __init__(self, url: str, version: Version | None) -> None:
        super().__init__(shown(url), version)
        self._url = url
        self._version_now = _Question[Version]()

    def _read(self, start: int, stop: int) -> bytes:
        bucket = _bucket_of(self._url)
        if self._version is None:
            self._check(self._state(bucket))
        stop = min(stop, self.version.size)
        try:
            data = bucket.range(self._url, start, stop)
        except DownloadError:
            self._check(self._state(bucket))  # A file that is shorter now refuses the range.
            raise
        # fsspec tells no version with the bytes. One request vouches for all ranges that arrived before it.
        self._check(self._version_now.answer(lambda: self._state(bucket)))
        if len(data) != stop - start:
            raise DownloadError(f"{self.label}: the bucket sent {len(data):,} of {stop - start:,} bytes")
        return data

    def _state(self, bucket: Bucket) -> Version:
        size, tag = bucket.state(self._url)
        if tag is None:
            raise DownloadError(
                f"{self.label}: the bucket gives it no version, so a change could not be seen. {_DOWNLOAD}"
            )
        return Version(size, tag)


class _MirroredRanges(RangeFile):
    def __init__(self, path: Path, version: Version | None) -> None:
        super().__init__(str(path), version)
        self._path = path

    def _read(self, start: int, stop: int) -> bytes:
        with suppress(FileNotFoundError, NotADirectoryError), self._path.open("rb") as file:
            file.seek(start)
            data, status = file.read(stop - start), os.fstat(file.fileno())
            self._check(Version(status.st_size, str(status.st_mtime_ns)))
            return data
        raise NotMirroredError(f"{self.label}: not in the mirror")


def range_file(url: str, commit: str | None, version: Version | None = None) -> RangeFile:
    """The file at a URL, or in the mirror. `commit` is that of a file on the Hub. This makes no request."""
    location = mirrored(url)
    if isinstance(location, Path):
        return _MirroredRanges(location, version)
    if location is None and is_in_bucket(url):
        return _BucketRanges(url, version)
    if location is None and commit and (address := hub_address(url)):
        return _HubRanges(address, commit, version)
    return _HttpRanges(location or url, version)
