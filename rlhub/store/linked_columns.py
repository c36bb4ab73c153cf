"""Frames that a stream's store only points to. Their leaves list, under `linked`, the files that hold them."""

from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core.episode import Block
from rlhub.core.format import Conversion
from rlhub.core.image_chunks import ImageChunk, is_linked_image
from rlhub.core.images import is_image
from rlhub.core.trees import Array, Key
from rlhub.core.video.headers import LinkedBytes
from rlhub.core.video.packets import Track, by_track, is_video
from rlhub.store.column_writers import ArrayFile, Column, decoded_layout
from rlhub.store.file_writer import Output
from rlhub.store.image_encoding import note_resizing
from rlhub.store.manifest import LeafEntry
from rlhub.store.video_encoding import VideoColumn


class LinkedVideoColumn(VideoColumn):
    """Keeps each file's index and none of its bytes. Packets start and end where they would with the files joined."""

    def __init__(self, root: Path, key: Key, path: Key, like: Array, output: Output) -> None:
        super().__init__(root, key, path, like, output)
        self._starts = ArrayFile(root, ("blobs", *key, "starts"), ("blobs", *path, "starts"), np.empty(0, "i8"), output)
        self.files.append(self._starts)
        self._linked: list[list[Any]] = []
        self._first_packets: dict[str, int] = {}
        self._size = 0

    def describe(self, leaf: LeafEntry) -> None:
        super().describe(leaf)
        leaf["linked"] = self._linked

    def append(self, values: Array) -> None:
        for track, packets in by_track(values):
            assert isinstance(track.source, LinkedBytes)
            file = track.source.file
            if file.name not in self._first_packets:
                self._first_packets[file.name] = self._starts.rows
                self._add_index(track)
                self._linked.append([file.name, file.version])
                self._size += file.size
            self.values.append(packets + self._first_packets[file.name])

    def _add_index(self, track: Track) -> None:
        for clip, first in enumerate(track.clip_starts.tolist()):
            self._begin_clip(track, clip, self._starts.rows + first)
        starts, ends = track.spans(np.arange(len(track.ends)))
        self._starts.append(starts + self._size)
        self._parts["ends"].append(ends + self._size)
        self._parts["packets"].append(np.stack([track.leads, track.frames, np.zeros_like(track.leads)], axis=1))


class LinkedImageColumn(Column):
    """A row holds the number of its image, counted through all chunks."""

    def __init__(self, root: Path, key: Key, path: Key, like: Array, output: Output) -> None:
        self.encoding, self.decoded = "image", decoded_layout(like)
        self.values = ArrayFile(root, key, path, np.empty(0, np.int64), output)
        self.files = [self.values]
        self._first_rows: dict[ImageChunk, int] = {}
        self._rows = 0

    def describe(self, leaf: LeafEntry) -> None:
        super().describe(leaf)
        leaf["linked"] = [list(astuple(chunk)) for chunk in self._first_rows]

    def append(self, values: Array) -> None:
        for chunk in dict.fromkeys(image.chunk for image in values):
            if chunk not in self._first_rows:
                self._first_rows[chunk] = self._rows
                self._rows += chunk.rows
        self.values.append(np.array([self._first_rows[image.chunk] + image.row for image in values], np.int64))


def column_kind(values: Array) -> type[Column]:
    """What writes a field whose first rows are these."""
    if is_video(values):
        return LinkedVideoColumn if isinstance(values.flat[0].track.source, LinkedBytes) else VideoColumn
    return LinkedImageColumn if is_linked_image(values) else Column


def resize_linked_images(block: Block, conversion: Conversion) -> None:
    """Have them decoded at `image_size`."""
    size = conversion.options.get("image_size")
    for key, values in block.observations.items():
        if size and is_linked_image(values):
            dtype, shape = values[0].decoded["dtype"], values[0].decoded["shape"]
            if is_image(np.dtype(dtype), shape) and shape[:2] != size:
                note_resizing(key, conversion)
                for image in values:
                    image.decoded = {"dtype": dtype, "shape": [*size, *shape[2:]]}
