"""One leaf of a store while it is being written, in its encoding."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core.image_chunks import LinkedImage, is_linked_image
from rlhub.core.trees import Array, Key, cast_exactly
from rlhub.core.video.packets import VideoFrame, is_video
from rlhub.store.file_writer import HashedFile, Output
from rlhub.store.image_encoding import Packed
from rlhub.store.manifest import ArrayLayout, FileEntry, LeafEntry
from rlhub.store.packing import PACKINGS


def encoding_of(values: Array) -> str:
    if not values.dtype.hasobject:
        return "raw"
    if values.size and isinstance(values.flat[0], Packed):
        return values.flat[0].encoding
    if is_video(values):
        return "video"
    if is_linked_image(values):
        return "image"
    return "bytes" if values.size and isinstance(values.flat[0], bytes) else "text"


def decoded_layout(values: Array) -> ArrayLayout | None:
    """The dtype and shape that compressed frames stand for."""
    first = values.flat[0] if values.dtype.hasobject and values.size else None
    if isinstance(first, VideoFrame):
        dtype, shape = first.track.layout
        return {"dtype": dtype.name, "shape": list(shape)}
    return first.decoded if isinstance(first, Packed | LinkedImage) else None


class ArrayFile:
    """A headerless little-endian array that grows along its first axis."""

    def __init__(self, root: Path, key: Key, path: Key, like: Array, output: Output) -> None:
        self.key, self.path = key, path
        self.dtype, self.row_shape = like.dtype, like.shape[1:]
        self.name = "/".join(path) + ".memmap"
        self._location = root / self.name
        self._location.parent.mkdir(parents=True, exist_ok=True)
        self._output = output
        self._start()

    def _start(self) -> None:
        self._file = HashedFile(self._location, self._output)
        self._stored_dtype = self.dtype.newbyteorder("<")
        self.rows = 0

    @property
    def size(self) -> int:
        return self._file.size

    def append(self, values: Array) -> None:
        self._file.write(np.ascontiguousarray(values, self._stored_dtype).reshape(-1).view(np.uint8))
        self.rows += len(values)

    def widen(self, dtype: np.dtype[Any]) -> bool:
        """Rewrite what is there in a wider dtype. False, and no longer usable, if a value would change."""
        self.seal()
        self.close()
        narrow = self._location.replace(self._location.with_suffix(".narrow"))
        old_dtype, rows, width = self._stored_dtype, self.rows, math.prod(self.row_shape)
        self.dtype = dtype
        self._start()
        exact = True
        with narrow.open("rb") as file:
            while exact and len(values := np.fromfile(file, old_dtype, 1 << 20)):
                exact = cast_exactly(values, dtype) is not None
                self.append(values)
        narrow.unlink()
        self.rows = rows if width == 0 else self.rows // width
        return exact

    def close(self) -> None:
        self._file.close()

    def seal(self) -> None:
        self._file.seal()

    def finish(self) -> dict[str, FileEntry]:
        """Wait for a sealed file, and return its entries for the manifest."""
        if not self.size:
            self.discard()  # tensordict expects no file for an array without elements.
            return {}
        return {self.name: {"size": self.size, "sha256": self._file.finish()}}

    def discard(self) -> None:
        self.close()
        self._location.unlink()


class Column:
    """A field in its encoding. Anything but numbers goes to a blob, and each row holds an entry's number."""

    def __init__(self, root: Path, key: Key, path: Key, like: Array, output: Output) -> None:
        self.encoding = encoding_of(like)
        self.decoded = decoded_layout(like)
        self._codes: dict[str, int] = {}
        if self.encoding != "raw":
            like = np.empty((0, *like.shape[1:]), np.int32 if self.encoding == "text" else np.int64)
        self.values = ArrayFile(root, key, path, like, output)
        self.files = [self.values]
        if self.encoding != "raw":
            self.files += [
                ArrayFile(root, ("blobs", *key, part), ("blobs", *path, part), np.empty(0, dtype), output)
                for part, dtype in (("bytes", np.uint8), ("ends", np.int64))
            ]

    def describe(self, leaf: LeafEntry) -> None:
        """Add to the manifest's entry what it takes to read the rows."""
        leaf["encoding"] = self.encoding
        if self.decoded:
            leaf["decoded"] = self.decoded

    def append(self, values: Array) -> None:
        if self.encoding == "raw":
            self.values.append(values)
            return
        _, data, ends = self.files
        if self.encoding == "text":
            fresh = [text for text in dict.fromkeys(values.flat) if text not in self._codes]
            self._codes.update(zip(fresh, range(ends.rows, ends.rows + len(fresh)), strict=True))
            entries = [text.encode(errors="surrogatepass") for text in fresh]
            numbers: Array = np.fromiter(map(self._codes.__getitem__, values.flat), np.int32, values.size)
        else:
            entries = list(values.flat)
            numbers = ends.rows + np.arange(len(entries))
            if self.encoding in PACKINGS:  # A row's own entry has the row's number; it holds its key frame's.
                numbers -= [entry.rows_after_key for entry in values]
        ends.append(data.size + np.cumsum([len(entry) for entry in entries], dtype=np.int64))
        data.append(np.frombuffer(b"".join(entries), np.uint8))
        self.values.append(numbers.reshape(values.shape))
