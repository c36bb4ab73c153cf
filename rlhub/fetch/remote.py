"""An origin as a `Source`: each file is fetched when a converter first asks for it."""

from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from rlhub.core.source import Source, check_name, list_files
from rlhub.core.spec import Origin
from rlhub.errors import CannotListError, DownloadError
from rlhub.fetch.addresses import hub_address, is_in_bucket, mirrored, own_name, place_in, shown
from rlhub.fetch.buckets import Bucket, BucketFile
from rlhub.fetch.files import MirroredFile, NotFoundError, NotMirroredError, RemoteFile
from rlhub.fetch.http import HttpFile
from rlhub.store.disk import link_or_copy
from rlhub.store.staging import new_file

if TYPE_CHECKING:
    from rlhub.fetch.hub import HubRepository


class RemoteSource(Source):
    """The files at an origin, spooled to `downloads`."""

    def __init__(self, origin: Origin, downloads: Path) -> None:
        self._bucket = Bucket(origin.url) if is_in_bucket(origin.url) and mirrored(origin.url) is None else None
        if is_in_bucket(origin.url) and not origin.url.endswith("/") and self._is_folder(origin.url):
            origin = replace(origin, url=f"{origin.url}/")
        super().__init__(own_name(origin.url), is_folder=origin.url.endswith("/"))
        self._origin, self._downloads = origin, downloads
        self._known = {file.url: file for file in origin.files}
        self._files: dict[str, RemoteFile] = {}
        self._names: list[str] | None = sorted(self._known) or (None if self.is_folder else [""])
        self._hub: HubRepository | None = None
        if (address := hub_address(origin.url)) and mirrored(origin.url) is None:
            from rlhub.fetch import hub

            self._hub = hub.HubRepository(address, origin.commit)
        self._seen: set[str] = set()

    def _is_folder(self, url: str) -> bool:
        return self._bucket.is_folder(url) if self._bucket else isinstance(at := mirrored(url), Path) and at.is_dir()

    def _file(self, name: str) -> RemoteFile:
        # setdefault, so that threads which ask for one file together share one transfer.
        return self._files.get(name) or self._files.setdefault(name, self._new_file(name))

    def _new_file(self, name: str) -> RemoteFile:
        url = self._origin.url + (check_name(name) if is_in_bucket(self._origin.url) else quote(check_name(name)))
        origin = replace(self._known.get(name, Origin(url)), url=url) if name else self._origin
        if self._hub:
            return self._hub.file(name, origin, self._downloads)
        if self._bucket:
            return BucketFile(origin, self._bucket, self._downloads)
        location = mirrored(url) or url
        if isinstance(location, Path):
            return MirroredFile(origin, location)
        return HttpFile(origin, location, self._downloads)

    def names(self) -> list[str]:
        if self._names is None:
            if self._hub:
                self._names = self._hub.names()
            elif self._bucket:
                self._names = self._bucket.names(self._origin.url)
            elif isinstance(folder := mirrored(self._origin.url), Path):
                if not folder.is_dir():
                    raise NotMirroredError(f"{folder}: not in the mirror")
                self._names = list_files(folder)
            else:
                raise CannotListError(
                    f"{shown(self._origin.url)}: a web server cannot list its folders. "
                    "Name the format with format=, or give the URL of a file"
                )
            if not self._names:
                raise DownloadError(f"{shown(self._origin.url)}: the folder is empty or missing")
        return self._names

    def has(self, name: str) -> bool:
        if is_there := self._has(name):
            self._seen.add(name)
        return is_there

    def _has(self, name: str) -> bool:
        if self._names is not None or not self.is_folder:
            return name in (self._names or ())
        try:
            file = self._file(name)  # The Hub or the bucket is asked here.
            return bool(self._hub or self._bucket) or file.exists()
        except NotFoundError:
            return False

    def path(self, name: str = "") -> Path:
        return self._file(name).path()

    def chunks(self, name: str = "") -> Generator[bytes, None, None]:
        return self._file(name).chunks()

    def finish(self) -> None:
        for file in self._files.values():
            if file.begun:
                file.path()

    def copy_to(self, mirror: Path) -> None:
        """Put each file that was read or looked for into a mirror, whole."""
        for name in sorted(self._seen | {name for name, file in self._files.items() if file.begun}):
            file = self._file(name)
            fetched, target = file.path(), place_in(mirror, file.origin.url)
            if not (target.exists() and target.samefile(fetched)):
                with new_file(target, overwrite=True) as staged:
                    link_or_copy(fetched, staged)

    def provenance(self) -> dict[str, Any]:
        begun = [file for _, file in sorted(self._files.items()) if file.begun]
        files = [{"url": shown(file.origin.url), **(file.checked or {})} for file in begun]
        commit = {"commit": self._hub.commit} if self._hub else {}
        return {"url": shown(self._origin.url), **commit, "files": files}

    def distrust(self, complaint: str) -> bool:
        """Drop the files that a converter's complaint names, unless a digest vouches for them.

        Returns whether a clean transfer of one of them might give other bytes.
        """
        suspects = [
            file
            for name, file in self._files.items()
            if name in complaint and not (file.checked and file.origin.sha256)
        ]
        was_doubtful = any(file.is_doubtful for file in suspects)
        for file in suspects:
            file.discard()
        return was_doubtful
