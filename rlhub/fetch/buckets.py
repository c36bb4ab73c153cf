"""`s3://` and `gs://`, through fsspec, with the credentials that its libraries find, or else anonymously."""

import os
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
from rlhub.store.disk import check_free_space
from rlhub.store.manifest import digest_of

T = TypeVar("T")

_LIBRARIES = {"s3": "s3fs", "gs": "gcsfs"}
_FIRST_BYTES, _MOST_BYTES = 1 << 18, 1 << 24


class Bucket:
    def __init__(self, url: str) -> None:
        check_online(url)
        self._scheme = url.partition(":")[0]
        self._files = self._open()

    def _open(self, **options: Any) -> Any:
        import fsspec

        if self._scheme not in fsspec.registry:
            import_extra(_LIBRARIES[self._scheme], extra=self._scheme, purpose=f"Reading {self._scheme}://")
        return fsspec.filesystem(self._scheme, skip_instance_cache=True, use_listings_cache=False, **options)

    def ask(self, url: str, question: Callable[[Any], T]) -> T:
        """Call the bucket's library, which retries. Only an error's kind is passed on: its text may quote a key."""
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
        except PermissionError:
            raise DownloadError(f"{shown(url)}: access is denied. Check your credentials for it") from None
        except Exception as error:
            raise UnreachableError(f"{shown(url)}: the request failed ({type(error).__name__})") from None

    def is_folder(self, url: str) -> bool:
        return self.ask(url, lambda files: bool(files.info(url)["type"] == "directory"))

    def names(self, url: str) -> list[str]:
        root = url.partition("://")[2]
        found = [name.lstrip("/").removeprefix(root) for name in self.ask(url, lambda files: files.find(url))]
        return sorted(name for name in found if name and not name.endswith("/") and not is_litter(name))


class BucketFile(RemoteFile):
    """An object that is spooled to `folder` in ranges, which grow so that a sample fetches little."""

    def __init__(self, origin: Origin, bucket: Bucket, folder: Path) -> None:
        super().__init__(origin)
        self._bucket = bucket
        self._size, self._version = self._state()
        self._spool = folder / f"{digest_of([origin.url, self._size, self._version])[:32]}.part"

    def _state(self) -> tuple[int, str]:
        info = self._bucket.ask(self.origin.url, lambda files: files.info(self.origin.url))
        if info["type"] != "file":
            raise NotFoundError(f"{self.label}: it is a folder")
        return info["size"], str([info.get(name) for name in ("ETag", "etag", "generation")])

    def _location(self) -> Path:
        return self._spool

    def discard(self) -> None:
        with suppress(OSError):
            self._spool.unlink()
        self.checked, self.is_doubtful = None, False

    def _range(self, start: int, stop: int) -> bytes:
        url = self.origin.url
        data: bytes = self._bucket.ask(url, lambda files: files.cat_file(url, start=start, end=stop))
        if len(data) != stop - start or (stop == self._size and self._state() != (self._size, self._version)):
            self.discard()
            raise StartOverError(f"{self.label}: it changed during the transfer")
        return data

    def _bytes(self) -> Generator[bytes, None, None]:
        self._check_size(self._size)
        with open_spool(self._spool) as file:
            position = file.seek(0, os.SEEK_END)
            self.is_doubtful |= position > 0 and not self.begun
            check_free_space(self._spool.parent, self._size - position, f"Downloading {self.label}")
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
