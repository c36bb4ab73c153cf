"""Opening a stream for the first time: the small files are downloaded, and the versions of the large ones noted."""

import hashlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from rlhub.core.partial_files import PartialFile, StreamedSource
from rlhub.core.spec import Origin
from rlhub.core.threads import ordered_map
from rlhub.errors import FormatError, StoreError
from rlhub.fetch.addresses import as_folder, shown, url_in
from rlhub.fetch.files import NotFoundError, StartOverError
from rlhub.fetch.ranges import RangeFile, Version, range_file
from rlhub.fetch.remote import RemoteSource
from rlhub.store.disk import link_or_copy
from rlhub.store.manifest import MANIFEST, FileEntry, Manifest, has_links, how_to_mend, read_manifest
from rlhub.streaming.record import Record
from rlhub.streaming.store import is_tensordicts, streamed_files

_HEAD_BYTES = 1 << 12
_FILES_AT_ONCE = 16


class PinningSource(RemoteSource, StreamedSource):
    """An origin, which is a folder whether or not its URL ends like one."""

    def __init__(self, origin: Origin, downloads: Path, *, is_sample: bool) -> None:
        super().__init__(replace(origin, url=as_folder(origin.url)), downloads, is_sample=is_sample)
        self._versions: dict[str, Version] = {}
        """Of each file that was read in parts."""

    @property
    def _commit(self) -> str | None:
        return self._hub.commit if self._hub else None

    def _ranges(self, name: str) -> RangeFile:
        return range_file(url_in(self._origin.url, name), self._commit, self._versions.get(name))

    def _sha256(self, name: str) -> str | None:
        return self._file(name).origin.sha256 if self._hub else None

    def partial(self, name: str) -> PartialFile:
        file = self._ranges(name)
        head = file.read(0, _HEAD_BYTES)
        self._versions[name] = file.version
        partial = PartialFile(
            name, self.label(name), file.version.size, self._sha256(name) or file.version.tag, file.read
        )
        partial.keep(0, head)
        return partial

    def has(self, name: str) -> bool:
        if not name.endswith(".mp4") or self._hub or self._bucket:
            return super().has(name)
        try:  # The usual question would begin to download it.
            return bool(self._ranges(name).version)
        except NotFoundError:
            return False

    def record(self, name: str, *, is_store: bool) -> Record:
        return Record(name, shown(self._origin.url), self._commit, dict(sorted(self._versions.items())), is_store)

    def pin_store(self, folder: Path) -> Manifest:
        """Fill a folder with the manifest and the tables of the store that this source is."""
        link_or_copy(self.path(MANIFEST), folder / MANIFEST)
        try:
            manifest = read_manifest(folder)
        except StoreError as error:
            self._file(MANIFEST).discard()
            problem = str(error).replace(how_to_mend(folder), "Ask its publisher for a sound copy.")
            raise FormatError(problem.replace(str(folder), self.name)) from error
        if has_links(manifest):
            raise FormatError(f"{self.name} has only a stream's tables. Publish what save() writes of that stream.")
        streamed = streamed_files(manifest)

        def take(name: str) -> None:
            if name in streamed:
                self._pin(name, manifest["files"][name])
            else:
                self._download(name, manifest["files"][name], folder / name)

        names = [name for name in manifest["files"] if not is_tensordicts(name)]
        with closing(ordered_map(take, names, _FILES_AT_ONCE)) as taken:
            list(taken)
        self.doubt()  # If the manifest is unchanged now, the versions that were noted are those that it describes.
        return manifest

    def _pin(self, name: str, expected: FileEntry) -> None:
        if self.partial(name).size != expected["size"] or self._sha256(name) not in (None, expected["sha256"]):
            raise self._misfit(name)

    def _download(self, name: str, expected: FileEntry, target: Path) -> None:
        with self.path(name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected["sha256"]:
                raise self._misfit(name)
        target.parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(self.path(name), target)

    def _misfit(self, name: str) -> StartOverError:
        for suspect in (name, MANIFEST):
            self._file(suspect).discard()
        return StartOverError(
            f"{self.label(name)}: it does not fit {MANIFEST}. The store is damaged, or is being replaced"
        )
