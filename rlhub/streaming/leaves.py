"""A stream's frames in each encoding: which bytes some rows need, and the rows from those bytes."""

import math
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from rlhub.core.image_chunks import ImageChunk
from rlhub.core.images import decode_images, is_image, resized
from rlhub.core.partial_files import PartialFile
from rlhub.core.trees import Array, Key, aligned_bytes, dotted, starts_of
from rlhub.core.video.packets import Track
from rlhub.errors import FormatError
from rlhub.store.manifest import LeafEntry
from rlhub.store.packing import Entries
from rlhub.store.reader import BlobLeaf, PackedLeaf, StoredLeaf, VideoLeaf
from rlhub.streaming.transfers import NOW

if TYPE_CHECKING:
    from rlhub.streaming.store import StreamedStore

_BYTES_AT_ONCE = 32 << 20
_PLACE = np.dtype(("<i8", 2))


class RemoteRows(StoredLeaf):
    """Raw rows. `array` has none of them."""

    def __init__(self, store: "StreamedStore", key: Key, entry: LeafEntry) -> None:
        super().__init__(store, key, np.empty((0, *entry["shape"][1:]), np.dtype(entry["dtype"]).newbyteorder("<")))
        self._bytes, self._row_bytes = store.joined([entry["file"]]), math.prod(self.row_shape) * self.dtype.itemsize
        self.remote = self

    def _spans(self, rows: Array) -> tuple[Array, Array]:
        starts = rows.reshape(-1).astype(np.int64) * self._row_bytes
        return starts, starts + self._row_bytes

    def prefetch(self, rows: Array, due: Array, owner: object) -> int:
        return self._bytes.prefetch(*self._spans(rows), due, owner)

    def take(self, rows: Array) -> Array:
        out, size = aligned_bytes(rows.size * self._row_bytes), self._row_bytes
        (starts, stops), memory, count = self._spans(rows), out.data, max(1, _BYTES_AT_ONCE // size)
        for first in range(0, rows.size, count):
            for row, data in enumerate(self._bytes.read(starts[first:][:count], stops[first:][:count]), first):
                memory[row * size : (row + 1) * size] = data
        return out.view(self.dtype).reshape(rows.shape + self.row_shape)


class RemoteEntries(BlobLeaf):
    """Image files, or bytes."""

    def __init__(self, store: "StreamedStore", key: Key, array: Array, entry: LeafEntry) -> None:
        super().__init__(store, key, array, entry)
        self._bytes, self.remote = store.joined([store.blob_file(key)]), self

    def _needed(self, rows: Array) -> Array:
        """The entries that each row needs, along a second axis."""
        return self.array.take(rows, axis=0).reshape(len(rows), -1)

    def prefetch(self, rows: Array, due: Array, owner: object) -> int:
        numbers = self._needed(rows)
        return self._bytes.prefetch(*self.spans(numbers.ravel()), due.repeat(numbers.shape[1]), owner)

    def entries(self, numbers: Array) -> Entries:
        starts, stops = self.spans(numbers)
        data, sizes = np.frombuffer(b"".join(self._bytes.read(starts, stops)), np.uint8), stops - starts
        return Entries(data, starts_of(sizes), np.cumsum(sizes))


class RemotePacked(RemoteEntries, PackedLeaf):
    def _needed(self, rows: Array) -> Array:
        return np.column_stack([self.array.take(rows), rows])


class RemotePackets(VideoLeaf):
    """The packets of a store's blob, or of the video files that it is linked to."""

    def __init__(self, store: "StreamedStore", key: Key, array: Array, entry: LeafEntry) -> None:
        super().__init__(store, key, array, entry)
        self._is_linked = "linked" in entry
        self._bytes = store.joined([name for name, _ in entry["linked"]] if self._is_linked else [store.blob_file(key)])
        self.remote = self

    @cached_property
    def track(self) -> Track:
        track = super().track
        return replace(track, starts=self._part("starts"), checksums=None) if self._is_linked else track

    def prefetch(self, rows: Array, due: Array, owner: object) -> int:
        packets = self.packets(rows)
        starts, _ = self.track.spans(packets - self.track.leads[packets])
        return self._bytes.prefetch(starts, np.maximum(starts, self.track.ends[packets]), due, owner)

    def read(self, starts: Array, ends: Array) -> list[memoryview]:
        return self._bytes.read(starts, ends)


class RemoteImages(BlobLeaf):
    """Images in Parquet files. The cache keeps each chunk unpacked: each row's start and end, then the images."""

    def __init__(self, store: "StreamedStore", key: Key, array: Array, entry: LeafEntry) -> None:
        super().__init__(store, key, array, entry)
        self._chunks, self._open = [ImageChunk(*chunk) for chunk in entry["linked"]], store.file
        self._size = store.manifest["provenance"]["options"].get("image_size")
        self._sizes = np.array([chunk.rows * _PLACE.itemsize + chunk.unpacked_bytes for chunk in self._chunks])
        self._first_rows, self._starts = starts_of(np.array([c.rows for c in self._chunks])), starts_of(self._sizes)
        self._bytes = store.derived(entry["linked"], [c.file for c in self._chunks], self._sizes, self._unpacked)
        self.remote = self

    def _unpacked(self, number: int, _start: int, _stop: int) -> bytes:
        chunk, file = self._chunks[number], self._open(self._chunks[number].file)
        images = chunk.images(PartialFile(chunk.file, file.label, file.version.size, chunk.version, file.read))
        places, end = {}, chunk.rows * _PLACE.itemsize
        for image in dict.fromkeys(images):
            places[image] = end, (end := end + len(image))
        if end > self._sizes[number]:
            raise FormatError(
                f"{file.label} cannot be streamed, since its images are stored as differences. Leave stream=True out."
            )
        return b"".join([np.array([places[image] for image in images], "<i8").tobytes(), *places])

    def _chunks_of(self, numbers: Array) -> Array:
        return np.searchsorted(self._first_rows, numbers, side="right") - 1

    def prefetch(self, rows: Array, due: Array, owner: object) -> int:
        starts = self._starts[self._chunks_of(self.array.take(rows))]
        return self._bytes.prefetch(starts, starts + 1, due, owner)

    def take(self, rows: Array) -> Array:
        flat, numbers = rows.reshape(-1), self.array.take(rows.reshape(-1))
        frames, chunks = np.empty((rows.size, *self.row_shape), self.dtype), self._chunks_of(numbers)
        self.prefetch(flat, np.full(len(flat), NOW), self)
        # A few chunks at a time, since one that is fetched stays in memory until it is read.
        distinct, owners = np.unique(chunks, return_inverse=True)
        portions = (np.cumsum(self._sizes[distinct]) // (8 * _BYTES_AT_ONCE))[owners]
        for portion in np.unique(portions):
            wanted, places = np.unique(numbers[portions == portion], return_inverse=True)
            frames[portions == portion] = self._decoded_images(wanted)[places]
        return frames.reshape(rows.shape + self.row_shape)

    def _decoded_images(self, numbers: Array) -> Array:
        chunks = self._chunks_of(numbers)
        at = self._starts[chunks] + (numbers - self._first_rows[chunks]) * _PLACE.itemsize
        places = np.frombuffer(b"".join(self._bytes.read(at, at + _PLACE.itemsize)), _PLACE)
        starts, ends = places.T + self._starts[chunks]
        frames = decode_images(list(map(bytes, self._bytes.read(starts, ends))))
        if self._size and is_image(frames.dtype, frames.shape[1:]):
            frames = resized(frames, (self._size[0], self._size[1]))
        if (frames.dtype, frames.shape[1:]) != (self.dtype, self.row_shape):
            raise FormatError(
                f"{self._chunks[chunks[0]].file} has images of {frames.dtype} {frames.shape[1:]}, but the first of "
                f"{dotted(self.key[1:])} is {self.dtype} {self.row_shape}. Leave those episodes out with select()."
            )
        return frames
