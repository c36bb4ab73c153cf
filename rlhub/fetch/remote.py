"""An origin as a `Source`: each file is fetched when a converter first asks for it."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhub.core.source import CHUNK_BYTES, Source, is_litter
from rlhub.core.spec import Origin
from rlhub.core.threads import ordered_map
from rlhub.errors import CannotListError, DownloadError
from rlhub.fetch.addresses import hub_address, is_in_bucket, mirrored, own_name, place_in, shown, url_in
from rlhub.fetch.buckets import Bucket, BucketFile
from rlhub.fetch.files import NotFoundError, NotMirroredError, RemoteFile, StartOverError
from rlhub.fetch.http_file import HttpFile
from rlhub.fetch.mirrors import MirroredFile, Shortfall, files_in
from rlhub.store.disk import link_or_copy
from rlhub.store.staging import new_file

if TYPE_CHECKING:
    from rlhub.fetch.hub import HubRepository


class RemoteSource(Source):
    """The files at an origin, spooled to `downloads`.

    `is_sample` says that few files will be read, and `counts_store` that the store's size is not known.
    """

    def __init__(self, origin: Origin, downloads: Path, *, is_sample: bool = False, counts_store: bool = False) -> None:
        self._bucket = Bucket(origin.url) if is_in_bucket(origin.url) and mirrored(origin.url) is None else None
        if is_in_bucket(origin.url) and not origin.url.endswith("/") and self._is_folder(origin.url):
            origin = replace(origin, url=f"{origin.url}/")
        super().__init__(own_name(origin.url), is_folder=origin.url.endswith("/"))
        self._origin, self._downloads, self._counts_store = origin, downloads, counts_store
        self._shortfall = Shortfall.of(copy) if isinstance(copy := mirrored(origin.url), Path) else Shortfall()
        self._known = {file.url: file for file in origin.files}
        self._files: dict[str, RemoteFile] = {}
        self._names: list[str] | None = sorted(self._known) or (None if self.is_folder else [""])
        self._hub: HubRepository | None = None
        if (address := hub_address(origin.url)) and mirrored(origin.url) is None:
            from rlhub.fetch import hub

            self._hub = hub.HubRepository(address, origin.commit, is_sample=is_sample)
        self._seen: set[str] = set()
        self._mixture: str | None = None
        """Why the files may be of different versions."""

    def _is_folder(self, url: str) -> bool:
        return self._bucket.is_folder(url) if self._bucket else isinstance(at := mirrored(url), Path) and at.is_dir()

    def _file(self, name: str) -> RemoteFile:
        if name not in self._files:
            file = self._new_file(name)
            file.counts_store = self._counts_store
            self._files.setdefault(name, file)  # Threads that ask for one file together share one transfer.
        return self._files[name]

    def _begun(self) -> dict[str, RemoteFile]:
        return {name: file for name, file in sorted(self._files.copy().items()) if file.begun}

    def _new_file(self, name: str) -> RemoteFile:
        url = url_in(self._origin.url, name)
        origin = replace(self._known.get(name, Origin(url)), url=url) if name else self._origin
        if self._hub:
            from rlhub.fetch.hub_files import hub_file

            return hub_file(self._hub, name, origin, self._downloads)
        if self._bucket:
            return BucketFile(origin, self._bucket, self._downloads)
        location = mirrored(url) or url
        if isinstance(location, Path):
            return MirroredFile(origin, location, self._shortfall.unproved.get(name))
        return HttpFile(origin, location, self._downloads)

    def names(self) -> list[str]:
        if self._names is None:
            if not (names := self._list()):
                raise DownloadError(f"{shown(self._origin.url)}: the folder is empty or missing")
            self._names = names
        return self._names

    def _list(self) -> list[str]:
        if self._hub:
            return sorted(name for name in self._hub.files() if not is_litter(name))
        if self._bucket:
            return self._bucket.names(self._origin.url)
        if isinstance(folder := mirrored(self._origin.url), Path):
            if not folder.is_dir():
                raise NotMirroredError(f"{folder}: not in the mirror")
            return self._shortfall.names or files_in(folder)
        raise CannotListError(
            f"{shown(self._origin.url)}: a web server cannot list its folders. "
            "Name the format with format=, or give the URL of a file"
        )

    @property
    def _was_listed(self) -> bool:
        return self.is_folder and self._names is not None and not self._known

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

    def progress(self) -> tuple[int, int] | None:
        """Of a source that is one file, how many chunks were read, and how many there are."""
        file = self._files.get("")
        return (file.bytes_read // CHUNK_BYTES + 1, file.size // CHUNK_BYTES + 1) if file and file.size else None

    def finish(self) -> None:
        for file in self._begun().values():
            file.path()

    def drop_changed(self) -> str | None:
        """Drop the files that the host has changed since they were read. Returns the label of one, if there are any.

        If none has changed by now, there was a moment at which the host had them all.
        """
        begun = self._begun()
        # A spool stays as it was checked. A mirror's file is read in place, and may be written to meanwhile.
        files = [f for f in begun.values() if isinstance(f, MirroredFile) or (len(begun) > 1 and not f.has_digest)]
        changed: list[RemoteFile] = []
        try:
            with closing(ordered_map(lambda file: file.is_current(), files, ahead=8)) as answers:
                for file, is_current in zip(files, answers, strict=True):
                    if is_current is None:
                        self._mixture = f"the host gives {file.label} no version, so the files may be of different ones"
                    elif not is_current:
                        changed.append(file)
            has_other_files = self._was_listed and not self._hub and self._list() != self._names
        except DownloadError as error:
            self._mixture, has_other_files = f"the host could not be asked if its files changed: {error}", False
        for file in changed:
            file.discard()
        return changed[0].label if changed else shown(self._origin.url) if has_other_files else None

    def doubt(self) -> str | None:
        """Why the bytes that were read are not known to be whole and of one version.

        Where they are known not to be, it raises `StartOverError`.
        """
        if changed := self.drop_changed():
            raise StartOverError(f"{changed}: it changed while the dataset was read")
        return next((file.unproved for file in self._begun().values() if file.unproved), self._mixture)

    def copy_to(self, mirror: Path) -> None:
        """Put each file that was read or looked for into a mirror, whole."""
        files = {name: self._file(name) for name in sorted(self._seen | self._begun().keys())}
        fetched = {name: file.path() for name, file in files.items()}
        copy = place_in(mirror, self._origin.url)
        before = Shortfall.of(copy)
        unproved = {name: why for name, why in before.unproved.items() if name not in files}
        unproved |= {name: why for name, file in files.items() if (why := file.unproved or self._mixture)}
        names = self._names if self._was_listed else before.names
        # First, so that a copy which is interrupted is not taken for a whole one either.
        Shortfall(names, before.unproved | unproved).write(copy)
        for name, file in files.items():
            target = place_in(mirror, file.origin.url)
            if not (target.exists() and target.samefile(fetched[name])):
                with new_file(target, overwrite=True) as staged:
                    link_or_copy(fetched[name], staged)
        Shortfall(names if names and names != files_in(copy) else None, unproved).write(copy)

    def provenance(self) -> dict[str, Any]:
        files = [{"url": shown(file.origin.url), **(file.checked or {})} for file in self._begun().values()]
        commit = {"commit": self._hub.commit} if self._hub else {}
        return {"url": shown(self._origin.url), **commit, "files": files}

    def distrust(self, complaint: str) -> bool:
        """Drop the files that a converter's complaint names, unless a digest vouches for them.

        Returns whether a clean transfer of one of them might give other bytes.
        """
        suspects = [
            file for name, file in self._files.items() if name in complaint and not (file.checked and file.has_digest)
        ]
        was_doubtful = any(file.is_doubtful for file in suspects)
        for file in suspects:
            file.discard()
        return was_doubtful
