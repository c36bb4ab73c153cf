"""Opening a store: sizes are checked, files are mapped read-only, and nothing is locked or written."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rlhub.core.blame import refusal
from rlhub.core.file_maps import FileMap, map_file
from rlhub.core.images import decode_images
from rlhub.core.progress import progress_bar
from rlhub.core.source import file_chunks
from rlhub.core.trees import Array, Key, aligned_bytes, dotted, starts_of
from rlhub.core.video.decoding import decoded
from rlhub.core.video.packets import Track
from rlhub.core.video.scans import Scan
from rlhub.core.video.spares import spare_bytes
from rlhub.core.wording import listed
from rlhub.errors import RlhubError, StoreError
from rlhub.store.manifest import MANIFEST, FileEntry, LeafEntry, checksum, has_links, how_to_mend, read_manifest
from rlhub.store.packing import PACKINGS, CorruptFrameError, Entries, unpack_frames
from rlhub.store.video_encoding import stored_track

WIDE_ROW_BYTES = 2048


class Remote(Protocol):
    """Rows that are fetched from a host."""

    def prefetch(self, rows: Array, due: Array, owner: object) -> int:
        """Begin to fetch rows, each needed at a position, while `owner` lives. Returns about the bytes they take."""


class Leaf:
    """Rows of one field. `array` holds them as stored; `take` gives them as users see them."""

    remote: Remote | None = None

    def __init__(self, array: Array) -> None:
        self.array = array

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    def take(self, rows: Array) -> Array:
        """A fresh array with these rows, which may have any shape."""
        row_bytes = self.array[:1].nbytes
        if row_bytes < WIDE_ROW_BYTES or self.array.dtype.hasobject:
            return self.array.take(rows, axis=0)
        out = aligned_bytes(rows.size * row_bytes).view(self.array.dtype).reshape(rows.shape + self.array.shape[1:])
        return self.array.take(rows, axis=0, out=out, mode="wrap")  # The default mode would copy twice.


class StoredLeaf(Leaf):
    """A leaf that is mapped from a store, and so pickles as a path."""

    def __init__(self, store: "Store", key: Key, array: Array, mapping: FileMap | None = None) -> None:
        super().__init__(array)
        self.store, self.key, self.mapping = store, key, mapping

    def __reduce__(self) -> tuple[Any, ...]:
        return Store.leaf, (self.store, self.key)


class BlobLeaf(StoredLeaf):
    """A field whose values are entries in a blob: text, bytes or compressed frames."""

    def __init__(self, store: "Store", key: Key, array: Array, described: LeafEntry) -> None:
        super().__init__(store, key, array)
        self.encoding: str = described["encoding"]
        self._decoded = described.get("decoded", {"dtype": "object", "shape": list(array.shape[1:])})

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._decoded["dtype"])  # type: ignore[no-any-return]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self._decoded["shape"])

    def _part(self, name: str) -> Array:
        return self.store.leaf(("blobs", *self.key, name)).array

    def damaged(self, problem: str) -> RlhubError:
        return self.store.damaged(f"in {dotted(self.key[1:])}, {problem}")

    def spans(self, numbers: Array) -> tuple[Array, Array]:
        """Where these entries begin and end in the blob."""
        ends = self._part("ends")
        return np.where(numbers > 0, ends.take(numbers - 1), 0), ends.take(numbers)

    def entries(self, numbers: Array) -> Entries:
        return Entries(self._part("bytes"), *self.spans(numbers))

    def take(self, rows: Array) -> Array:
        if not rows.size:
            return np.empty(rows.shape + self.row_shape, self.dtype)
        distinct, positions = np.unique(super().take(rows), return_inverse=True)
        data, starts, stops = self.entries(distinct)
        entries = [data[start:stop].tobytes() for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
        if self.encoding == "image":
            values = decode_images(entries)
        else:
            texts = (text.decode(errors="surrogatepass") for text in entries)
            values = np.fromiter(texts if self.encoding == "text" else entries, object)
        return values[positions.reshape(-1)].reshape(rows.shape + self.row_shape)


class PackedLeaf(BlobLeaf):
    """Frames that are each decoded from two entries: the row's own, and the key frame's that `array` names."""

    def take(self, rows: Array) -> Array:
        flat = rows.reshape(-1)
        try:
            frames = unpack_frames(self.encoding, flat, self.array.take(flat), self.row_shape, self.entries)
        except CorruptFrameError as error:
            raise self.damaged(f"the compressed frame of row {error} is corrupt") from None
        return frames.reshape(rows.shape + self.row_shape)


class VideoLeaf(BlobLeaf):
    """Frames that are decoded from a video's packets. It is their `ByteSource` too."""

    def __init__(self, store: "Store", key: Key, array: Array, described: LeafEntry) -> None:
        super().__init__(store, key, array, described)
        self._described = described
        self._track: Track | None = None
        self._scan = Scan()

    @property
    def track(self) -> Track:
        if self._track is None:
            self._track = replace(stored_track(self._described, self._part, self), episode_of=self._episode_of)
        return self._track

    def _episode_of(self, packet: int) -> int:
        starts = self.store.leaf(("episodes", "start")).array
        row = np.abs(self.array - packet).argmin()
        return int(np.searchsorted(starts + np.arange(len(starts)), row, side="right")) - 1

    def packets(self, rows: Array) -> Array:
        """The number of each row's packet in the track."""
        return self.array.take(rows).astype(np.int64)

    def take(self, rows: Array) -> Array:
        frames = self._scan.frames(rows, self.array, self.track)
        return decoded(self.track, self.packets(rows), spare_bytes) if frames is None else frames

    def read(self, starts: Array, ends: Array) -> list[memoryview]:
        data = self._part("bytes").data
        return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


class Store:
    """An open store."""

    address: str | None = None
    """Where its frames are, if it is a stream."""

    def __init__(self, path: Path, digest: str | None = None) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        if digest not in (None, self.manifest["digest"]):
            raise StoreError(f"The store {path} was replaced by other data since it was opened. Load it again.")
        if not self.address and has_links(self.manifest):
            raise StoreError(f"{path} has only a stream's tables. Load the stream by its address, and save() it.")
        with _reading(path):
            if problems := _size_problems(path, self.own_files):
                raise _damaged(path, listed(problems))
            # Mapped at once, so that a reader outlives the removal of its store.
            self.leaves = {tuple(entry["key"]): self._open(entry) for entry in self.manifest["leaves"]}
        self._check_episodes()

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def own_files(self) -> dict[str, FileEntry]:
        """Those that are in its folder."""
        return self.manifest["files"]

    def damaged(self, problem: str) -> RlhubError:
        return _damaged(self.path, problem)

    def _open(self, entry: LeafEntry) -> StoredLeaf:
        key, shape = tuple(entry["key"]), entry["shape"]
        dtype = np.dtype("<" + np.dtype(entry["dtype"]).str[1:])
        if math.prod(shape):
            data, mapped = map_file(self.path / entry["file"])
            array = data.view(dtype).reshape(shape)
        else:
            mapped, array = None, np.empty(shape, dtype)
        if entry["encoding"] == "raw":
            return StoredLeaf(self, key, array, mapped)
        if entry["encoding"] in PACKINGS:
            return PackedLeaf(self, key, array, entry)
        return (VideoLeaf if entry["encoding"] == "video" else BlobLeaf)(self, key, array, entry)

    def _check_episodes(self) -> None:
        starts, lengths = (self.leaf(("episodes", name)).array for name in ("start", "length"))
        tiles = len(lengths) and lengths.min() > 0 and lengths.sum() == self.manifest["steps"]
        if not tiles or not np.array_equal(starts, starts_of(lengths)):
            raise _damaged(self.path, "episodes/start.memmap and episodes/length.memmap do not add up to its steps")

    def leaf(self, key: Key) -> StoredLeaf:
        if key not in self.leaves:
            raise StoreError(f"The store {self.path} lacks {'/'.join(key)}. {how_to_mend(self.path)}")
        return self.leaves[key]

    @cached_property
    def size(self) -> int:
        return sum(file["size"] for file in self.own_files.values())

    def size_of(self, key: Key) -> int:
        """The bytes of a leaf, with those of its blob."""
        leaves = (leaf for leaf in self.manifest["leaves"] if list(key) in (leaf["key"], leaf["key"][1:-1]))
        return sum(math.prod(leaf["shape"]) * np.dtype(leaf["dtype"]).itemsize for leaf in leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path, self.manifest["digest"])


def _damaged(folder: Path, problem: str) -> StoreError:
    return StoreError(f"The store {folder} is damaged: {problem}. {how_to_mend(folder)}")


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise refusal(folder, error) or StoreError(f"Cannot open the store {folder}: {error}.") from error


def _size_problems(folder: Path, files: dict[str, FileEntry]) -> list[str]:
    problems = []
    for name, expected in files.items():
        try:
            size = (folder / name).stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            problems.append(f"{name} is missing")
            continue
        if size != expected["size"]:
            problems.append(f"{name} has {size:,} bytes where {expected['size']:,} were written")
    return problems


def verify_store(folder: Path) -> Store:
    """Open a store, and check every byte of it against the manifest."""
    store = Store(folder)
    changed = [] if store.manifest.get("checksum") == checksum(store.manifest) else [MANIFEST]
    with _reading(folder), progress_bar("Verifying", store.size, "B") as bar:
        for name, expected in store.manifest["files"].items():
            digest = hashlib.sha256()
            for chunk in file_chunks(folder / name):
                digest.update(chunk)
                bar.update(len(chunk))
            if digest.hexdigest() != expected["sha256"]:
                changed.append(name)
    if changed:
        raise _damaged(folder, f"{listed(changed)} changed")
    return store
