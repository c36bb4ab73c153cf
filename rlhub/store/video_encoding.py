"""The encoding `video`: a source's packets end to end, with their index. A row holds its packet's number."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from rlhub.core.trees import Array, Key
from rlhub.core.video.packets import ByteSource, Codec, Track, by_track, checksums_of
from rlhub.core.video.units import earlier_start
from rlhub.errors import LimitError
from rlhub.store.column_writers import ArrayFile, Column, decoded_layout
from rlhub.store.file_writer import Output
from rlhub.store.manifest import LeafEntry

_BYTES_AT_ONCE = 2 << 20
_PARTS: dict[str, Array] = {
    "bytes": np.empty(0, np.uint8),
    "ends": np.empty(0, np.int64),
    "packets": np.empty((0, 3), np.int32),  # Its lead, its frame and its checksum.
    "clips": np.empty((0, 4), np.int64),  # Its first packet, its codec, and the start and end of its file's name.
    "names": np.empty(0, np.uint8),
}


def stored_track(entry: LeafEntry, part: Callable[[str], Array], source: ByteSource) -> Track:
    """The track of a stored leaf. `part` gives each of its blob's arrays but `bytes`, which `source` reads."""
    codecs, (height, width, _) = list(map(Codec.from_json, entry["codecs"])), entry["decoded"]["shape"]
    (leads, frames, checksums), clips, names = part("packets").T, part("clips"), part("names")
    return Track(
        source=source,
        ends=part("ends"),
        leads=leads,
        frames=frames,
        checksums=checksums,
        clip_starts=np.ascontiguousarray(clips[:, 0]),
        clip_codecs=clips[:, 1],
        codecs=codecs,
        clip_name=lambda clip: bytes(names[clips[clip, 2] : clips[clip, 3]]).decode(errors="replace"),
        size=None if all((codec.height, codec.width) == (height, width) for codec in codecs) else (height, width),
    )


class VideoColumn(Column):
    """Copies the packets that its rows need. Episodes that follow each other in a file share those between them."""

    def __init__(self, root: Path, key: Key, path: Key, like: Array, output: Output) -> None:
        self.encoding, self.decoded = "video", decoded_layout(like)
        self.values = ArrayFile(root, key, path, np.empty(0, np.int32), output)
        self._parts = {
            name: ArrayFile(root, ("blobs", *key, name), ("blobs", *path, name), empty, output)
            for name, empty in _PARTS.items()
        }
        self.files = [self.values, *self._parts.values()]
        self._codecs: dict[Codec, int] = {}
        self._name, self._name_start = "", 0
        # The packets that were copied last, without a gap.
        self._source: ByteSource | None = None
        self._first = self._end = 0

    def describe(self, leaf: LeafEntry) -> None:
        super().describe(leaf)
        leaf["codecs"] = [codec.as_json() for codec in self._codecs]

    def append(self, values: Array) -> None:
        for track, packets in by_track(values):
            while len(packets):
                packets = packets[self._append_run(track, packets) :]

    def _append_run(self, track: Track, packets: Array) -> int:
        """Append the first rows, as far as their packets leave no gap. It returns how many those are."""
        keys = track.keys_of(packets)
        if track.source is not self._source or not self._first <= keys[0] <= self._end:
            first = earlier_start(track, int(keys[0]))
            if track.source is not self._source or not self._first <= first <= self._end:
                self._source, self._first, self._end = track.source, first, first
        ends = np.maximum(np.maximum.accumulate(packets) + 1, self._end)
        gaps = np.flatnonzero((keys[1:] > ends[:-1]) | (keys[1:] < self._first))
        count = int(gaps[0]) + 1 if len(gaps) else len(packets)
        if ends[count - 1] > self._end:
            self._copy(track, np.arange(self._end, ends[count - 1]))
        self._end = int(ends[count - 1])
        if self._parts["ends"].rows >= 2**31:
            raise LimitError("a camera has over 2**31 frames. Load it in parts")
        self.values.append(packets[:count] + self._parts["ends"].rows - self._end)
        return count

    def _copy(self, track: Track, numbers: Array) -> None:
        data, ends, packets = (self._parts[name] for name in ("bytes", "ends", "packets"))
        clips = track.clips_of(numbers)
        for place in np.flatnonzero((numbers == self._first) | (numbers == track.clip_starts[clips])).tolist():
            self._begin_clip(track, int(clips[place]), ends.rows + place)
        starts, stops = track.spans(numbers)
        sizes = np.cumsum(stops - starts)
        ends.append(data.size + sizes)
        for some in np.split(numbers, np.flatnonzero(np.diff(sizes // _BYTES_AT_ONCE)) + 1):
            found = track.read(some)
            packets.append(np.stack([track.leads[some], track.frames[some], checksums_of(found)], axis=1))
            data.append(np.frombuffer(b"".join(found), np.uint8))

    def _begin_clip(self, track: Track, clip: int, packet: int) -> None:
        names = self._parts["names"]
        if (name := track.clip_name(clip)) != self._name:
            self._name, self._name_start = name, names.size
            names.append(np.frombuffer(name.encode(errors="replace"), np.uint8))
        codec = self._codecs.setdefault(track.codecs[track.clip_codecs[clip]], len(self._codecs))
        self._parts["clips"].append(np.array([[packet, codec, self._name_start, names.size]]))
