"""HTTP transfers that retry, and resume within and across runs."""

import os
import re
import time
import uuid
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import requests
import urllib3

from rlhub.core.progress import progress_bar
from rlhub.core.source import CHUNK_BYTES, file_chunks
from rlhub.core.spec import Origin
from rlhub.core.threads import cancellable
from rlhub.errors import DownloadError, UnreachableError, UsageError
from rlhub.fetch.addresses import check_online, shown
from rlhub.fetch.files import NotFoundError, RemoteFile, StartOverError, open_spool
from rlhub.store.disk import check_free_space
from rlhub.store.manifest import digest_of

PAUSES = (0.5, 1.0, 2.0)
"""Seconds to wait before each retry. The count starts again whenever new bytes have arrived."""
_LONGEST_PAUSE = 120.0


class TransientError(Exception):
    """A failure that a retry may get past."""

    def __init__(self, reason: str, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


def timeout() -> float:
    setting = os.environ.get("RLHUB_TIMEOUT") or "20"
    with suppress(ValueError):
        if float(setting) > 0:
            return float(setting)
    raise UsageError(f"RLHUB_TIMEOUT must be a positive number of seconds, not {setting!r}.")


def status_error(status: int, headers: Mapping[str, str], label: str) -> Exception:
    if status in (408, 429) or status >= 500:
        retry_after = 0.0
        with suppress(urllib3.exceptions.InvalidHeader):
            retry_after = urllib3.Retry().parse_retry_after(headers.get("Retry-After", "0"))
        return TransientError(f"HTTP {status}", retry_after)
    return (NotFoundError if status in (404, 410) else DownloadError)(f"{label}: HTTP {status}")


def pause_or_give_up(error: TransientError, failures: int, label: str) -> None:
    if failures >= len(PAUSES):
        raise UnreachableError(f"{label}: {error}, after {failures + 1} tries") from None
    time.sleep(min(max(PAUSES[failures], error.retry_after), _LONGEST_PAUSE))


@contextmanager
def _network_errors() -> Iterator[None]:
    # Only the kind is passed on: these libraries' messages quote the URL, which may be signed.
    try:
        yield
    except (requests.Timeout, urllib3.exceptions.TimeoutError):
        raise TransientError(f"no answer for {timeout():g} s") from None
    except requests.exceptions.SSLError:
        raise TransientError("TLS failed; check the host's certificate, or REQUESTS_CA_BUNDLE") from None
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise TransientError(f"the connection failed or broke ({type(error).__name__})") from None


@dataclass(frozen=True)
class _Spool:
    """Downloaded bytes on disk. Its name says which version of the file they are, and how long that is.

    All who write to one spool put the same bytes at the same offsets, so it needs no lock.
    """

    path: Path

    @property
    def total(self) -> int | None:
        size = self.path.stem.rpartition("-")[2]
        return int(size) if size.isdigit() else None

    @property
    def size(self) -> int:
        try:
            return self.path.stat().st_size
        except FileNotFoundError:
            return 0


class HttpFile(RemoteFile):
    """A file that is spooled to `folder` as it is handed out."""

    def __init__(self, origin: Origin, url: str, folder: Path, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(origin)
        self.label = shown(url)
        self._url, self._folder, self._headers = url, folder, headers or {}
        self._prefix = digest_of(url)[:16]
        self._spool: _Spool | None = None

    def _location(self) -> Path:
        assert self._spool is not None
        return self._spool.path

    def _spools(self) -> list[_Spool]:
        return [_Spool(path) for path in self._folder.glob(f"{self._prefix}-*.part")]

    def discard(self) -> None:
        for spool in self._spools():
            with suppress(OSError):
                spool.path.unlink()
        self._spool, self.checked, self.is_doubtful = None, None, False

    def _bytes(self) -> Generator[bytes, None, None]:
        if self._spool is None:
            self._spool = max(self._spools(), key=lambda spool: spool.size, default=None)
            self.is_doubtful = self._spool is not None
        if self._spool is not None and self._spool.size == self._spool.total:
            yield from file_chunks(self._spool.path)
            return
        check_online(self._url)
        position = failures = 0
        while True:
            try:
                with closing(self._attempt(position)) as chunks:
                    for chunk in chunks:
                        position, failures = position + len(chunk), 0
                        yield chunk
                return
            except TransientError as error:
                pause_or_give_up(error, failures, self.label)
                failures += 1

    def _attempt(self, position: int) -> Generator[bytes, None, None]:
        """The bytes from `position` on: first from the spool, then from one connection."""
        response, offset, spool = self._connect(position)
        name = self.label.rpartition("/")[2]
        with (
            response,
            progress_bar(f"Downloading {name}", spool.total, "B", initial=offset) as bar,
            open_spool(spool.path) as file,
        ):
            file.seek(min(position, offset))
            while position < offset:
                if not (chunk := file.read(min(CHUNK_BYTES, offset - position))):
                    raise StartOverError(f"{self.label}: its partial download was removed meanwhile")
                position += len(chunk)
                yield chunk
            while True:
                with cancellable(response.raw.shutdown), _network_errors():
                    chunk = response.raw.read1(CHUNK_BYTES, decode_content=self._is_encoded(response))
                if not chunk:
                    break
                file.write(chunk)
                file.flush()
                bar.update(len(chunk))
                offset += len(chunk)
                if offset > position:  # A host that ignores Range sends the start again.
                    yield chunk[position - offset :]
                    position = offset
        if spool.total is not None and offset < spool.total:
            raise TransientError(f"the connection closed after {offset:,} of {spool.total:,} bytes")

    def _connect(self, position: int) -> tuple[requests.Response, int, _Spool]:
        """Ask for what the spool lacks. Returns the reply, the offset at which it starts, and its spool."""
        have = self._spool.size if self._spool else 0
        headers = {"Accept-Encoding": "identity", **self._headers}
        if have:
            headers["Range"] = f"bytes={have}-"
        with _network_errors():
            response = requests.get(self._url, headers=headers, stream=True, timeout=timeout())
        try:
            if response.status_code not in (200, 206) and not (have and response.status_code == 416):
                raise status_error(response.status_code, response.headers, self.label)
            offset, spool = self._spool_for(response)
            if self._spool is not None and (spool != self._spool or offset > have):
                self.discard()
                if position:
                    raise StartOverError(f"{self.label}: the transfer broke, and cannot be resumed")
                if response.status_code != 200:
                    response.close()
                    return self._connect(position)
            if self._spool is None and offset:
                raise DownloadError(f"{self.label}: it sent a part of the file, when asked for all of it")
            if spool.total is not None:
                self._check_size(spool.total)
                check_free_space(self._folder, spool.total - offset, f"Downloading {self.label}")
        except BaseException:
            response.close()
            raise
        self._spool = spool
        self.is_doubtful |= spool.total is None  # Then a dropped connection looks like the file's end.
        return response, offset, spool

    def _is_encoded(self, response: requests.Response) -> bool:
        # Some hosts label a .gz file itself as a content encoding.
        encoding = response.headers.get("Content-Encoding", "identity")
        return encoding != "identity" and not self.label.endswith((".gz", ".tgz"))

    def _spool_for(self, response: requests.Response) -> tuple[int, _Spool]:
        headers = response.headers
        offset, total = 0, headers.get("Content-Length", "")
        # Without a version, nothing shows that a later transfer continues the same file.
        version = headers.get("ETag") or headers.get("Last-Modified") or self.origin.sha256
        if response.status_code != 200:
            part = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers.get("Content-Range", ""))
            offset, total, version = (int(part[1]), part[2], version) if part else (1, "", None)
        if self._is_encoded(response):
            total, version = "", None
        tag = digest_of(version or uuid.uuid4().hex)[:16]
        return offset, _Spool(self._folder / f"{self._prefix}-{tag}-{total if total.isdigit() else 'x'}.part")
