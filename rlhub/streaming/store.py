"""A stream's folder in the cache: a store without its frames, and a record of the files that have them."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core.trees import Array, Key
from rlhub.errors import DamagedFileError
from rlhub.fetch.addresses import url_in
from rlhub.fetch.ranges import RangeFile, range_file
from rlhub.store.manifest import FileEntry, LeafEntry, Manifest, digest_of
from rlhub.store.packing import PACKINGS
from rlhub.store.reader import Store, StoredLeaf
from rlhub.store.statistics import is_bulky
from rlhub.streaming.folders import frames_of
from rlhub.streaming.leaves import RemoteEntries, RemoteImages, RemotePacked, RemotePackets, RemoteRows
from rlhub.streaming.record import Record
from rlhub.streaming.remote_bytes import RemoteBytes


def streamed_files(manifest: Manifest) -> set[str]:
    """The files of a store that stay on its host: raw rows that are large, and all blobs but those of text."""
    leaves = {tuple(leaf["key"]): leaf for leaf in manifest["leaves"]}
    files = set()
    for key, leaf in leaves.items():
        if key[0] not in ("observations", "steps") or leaf["encoding"] == "text":
            continue
        if leaf["encoding"] != "raw":
            files.add(leaves.get(("blobs", *key, "bytes"), {"file": ""})["file"])
        elif is_bulky(np.dtype(leaf["dtype"]), leaf["shape"][1:]):
            files.add(leaf["file"])
    return files & manifest["files"].keys()


class StreamedStore(Store):
    """`url` is the host's folder, with any credentials. Opening makes no request."""

    address: str

    def __init__(self, path: Path, url: str, digest: str | None = None) -> None:
        self.record, self._url = Record.read(path), url
        self.address = self.record.address
        self._files: dict[tuple[str, int], RangeFile] = {}
        super().__init__(path, digest)

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def own_files(self) -> dict[str, FileEntry]:
        files = self.manifest["files"].items()
        return {name: file for name, file in files if name not in self.record.versions and not is_tensordicts(name)}

    def _open(self, entry: LeafEntry) -> StoredLeaf:
        key = tuple(entry["key"])
        if entry["file"] in self.record.versions:
            return RemoteRows(self, key, entry)
        leaf = super()._open(entry)
        if entry["encoding"] == "raw" or not ("linked" in entry or self.blob_file(key) in self.record.versions):
            return leaf
        if entry["encoding"] == "video":
            return RemotePackets(self, key, leaf.array, entry)
        kind = RemoteImages if "linked" in entry else RemotePacked if entry["encoding"] in PACKINGS else RemoteEntries
        return kind(self, key, leaf.array, entry)

    def damaged(self, problem: str) -> DamagedFileError:
        return DamagedFileError(
            f"{self.address} is damaged: {problem}. If the host's copy is sound, load it with refresh=True."
        )

    def blob_file(self, key: Key) -> str:
        return next((leaf["file"] for leaf in self.manifest["leaves"] if leaf["key"] == ["blobs", *key, "bytes"]), "")

    def file(self, name: str) -> RangeFile:
        key, record = (name, os.getpid()), self.record
        if key not in self._files:  # Threads that get here together must end up with the same one.
            self._files.setdefault(key, range_file(url_in(self._url, name), record.commit, record.versions[name]))
        return self._files[key]

    def joined(self, names: Sequence[str]) -> RemoteBytes:
        """These files end to end."""
        sizes = np.array([self.record.versions[name].size for name in names], np.int64)
        return RemoteBytes(self._stem(names), sizes, lambda number, *span: self.file(names[number]).read(*span))

    def derived(
        self, recipe: Any, names: Sequence[str], sizes: Array, make: Callable[[int, int, int], bytes]
    ) -> RemoteBytes:
        """Pieces of at most these sizes, which `make` gets out of these files, and which `recipe` identifies."""
        return RemoteBytes(self._stem(names, recipe), sizes, make, are_whole=True)

    def _stem(self, names: Sequence[str], recipe: Any = None) -> Path:
        versions = [(name, self.record.versions[name]) for name in names]
        return frames_of(self.path) / digest_of([self.address, versions, recipe])[:24]

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamedStore, (self.path, self._url, self.manifest["digest"])


def is_tensordicts(name: str) -> bool:
    """Whether a store has this file only for `TensorDict.load_memmap`."""
    return name.rpartition("/")[2] == "meta.json"
