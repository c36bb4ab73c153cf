"""A video as packets: where each lies, what it needs before it, and how it is decoded. Nothing here decodes."""

import base64
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rlhub.core.trees import Array, Deferred
from rlhub.errors import DamagedFileError, RlhubError

CODECS = ("av1", "h264", "hevc")
"""The codecs whose packets are kept. All that their decoders need fits in a `Codec`."""
DEEP_GREY = ("gray9le", "gray10le", "gray12le", "gray14le", "gray16le")
FULL_RANGE = 2
"""FFmpeg's number for colours that use all codes."""
_BINARY = ("extradata", "headers")


def frame_layout(pix_fmt: str, height: int, width: int) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """Frames are uint8 RGB. Grey of over 8 bits, which is depth, is uint16 (H, W, 1)."""
    dtype, channels = ("uint16", 1) if pix_fmt in DEEP_GREY else ("uint8", 3)
    return np.dtype(dtype), (height, width, channels)


@dataclass(frozen=True, kw_only=True)
class Codec:
    """What a decoder is opened with. The names and the numbers are FFmpeg's."""

    name: str
    extradata: bytes
    height: int
    width: int
    pix_fmt: str
    color_range: int
    colorspace: int
    reorder_depth: int
    headers: bytes = b""
    """Parameter sets that came in a packet, and hold in place of the extradata's."""

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {name: base64.b64encode(getattr(self, name)).decode() for name in _BINARY}

    @staticmethod
    def from_json(entry: dict[str, Any]) -> "Codec":
        if entry["name"] not in CODECS:
            raise ValueError(f"{entry['name']!r} is none of the codecs {', '.join(CODECS)}")
        binary: dict[str, Any] = {name: base64.b64decode(entry[name]) for name in _BINARY}
        return Codec(**entry | binary)


class ByteSource(Protocol):
    """Where packets lie: a file, a map or a server. Several threads may read at once."""

    def read(self, starts: Array, ends: Array) -> Sequence[Any]:
        """A bytes-like object for each range. Ends are exclusive."""

    def damaged(self, problem: str) -> RlhubError:
        """The error to raise for a problem with these bytes, with a remedy that suits their place."""


@dataclass(frozen=True)
class FileBytes:
    """A source's own file. `label` is what errors call it."""

    path: Path
    label: str

    def read(self, starts: Array, ends: Array) -> list[bytes]:
        pieces = []
        with self.path.open("rb") as file:
            for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
                file.seek(start)
                pieces.append(file.read(end - start))
        return pieces

    def damaged(self, problem: str) -> DamagedFileError:
        return damaged_video(self.label, problem)


def damaged_video(label: str, problem: str) -> DamagedFileError:
    return DamagedFileError(f"{label} is cut short, corrupt or no video ({problem}). Get a fresh copy.")


def leads_of(frames: Array, is_key: Array) -> Array:
    """For packets in decoding order, how far back decoding must start: at the last key frame not shown later."""
    numbers = np.arange(len(frames))
    keys = np.union1d([0], numbers[is_key])
    own = np.searchsorted(keys, numbers, side="right") - 1
    # In an open group, the frames that are shown before their key frame also refer to the group before.
    leads: Array = numbers - keys[np.maximum(own - (frames < frames[keys[own]]), 0)]
    return leads


@dataclass(frozen=True, eq=False, kw_only=True)
class Track:
    """One camera's packets, numbered in decoding order. Each holds one frame.

    A clip is a run of packets from one file, with one codec, that begins at a key frame.
    """

    source: ByteSource
    ends: Array
    """Where each packet ends in the source."""
    starts: Array | None = None
    """Where each begins, or None if they lie end to end."""
    leads: Array
    """How many packets before each its decoding starts. It is 0 for a key frame."""
    frames: Array
    """Which frame of its file each shows. Those that an edit list hides at the start are negative."""
    checksums: Array | None = None
    """Each packet's CRC-32C."""
    clip_starts: Array
    clip_codecs: Array
    """Each clip's number in `codecs`."""
    codecs: Sequence[Codec]
    clip_name: Callable[[int], str]
    """The name of the file that a clip is from, within its dataset."""
    episode_of: Callable[[int], int] | None = None
    """Which of a store's episodes a packet belongs to, for errors."""
    size: tuple[int, int] | None = None
    """The height and width that frames are resized to, once decoded."""

    @property
    def layout(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """The dtype and the shape of one frame."""
        codec = self.codecs[0]
        return frame_layout(codec.pix_fmt, *(self.size or (codec.height, codec.width)))

    def clips_of(self, packets: Array | int) -> Array:
        return np.asarray(np.searchsorted(self.clip_starts, packets, side="right") - 1)

    def spans(self, packets: Array) -> tuple[Array, Array]:
        """Where these packets begin and end in the source."""
        starts = np.where(packets > 0, self.ends[packets - 1], 0) if self.starts is None else self.starts[packets]
        return starts, self.ends[packets]

    def sizes(self, packets: Array) -> Array:
        starts, ends = self.spans(packets)
        sizes: Array = ends - starts
        return sizes

    def keys_of(self, packets: Array) -> Array:
        """The packet at which the decoding of each of these starts."""
        keys: Array = packets - self.leads[packets % len(self.leads)]
        if not ((keys >= 0) & (keys <= packets) & (packets < len(self.leads))).all():
            raise self.source.damaged("the index names a packet that is not there")
        return keys

    def runs(self, packets: Array) -> tuple[Array, Array]:
        """The first and the last packet of each pass that gives these frames: one pass for each key frame."""
        distinct = np.unique(packets)[::-1]
        firsts, latest = np.unique(self.keys_of(distinct), return_index=True)
        return firsts, distinct[latest]

    def byte_ranges(self, packets: Array) -> tuple[Array, Array]:
        """What decoding these frames asks the source for, unless a key frame turns out to need earlier ones."""
        return _merged(*self.spans(numbers_in(*self.runs(packets))))[:2]

    def read(self, packets: Array) -> list[bytes]:
        """These packets' bytes, checked. Neighbours are asked for as one range."""
        starts, ends = self.spans(packets)
        range_starts, range_ends, owners = _merged(starts, ends)
        pieces, offsets = self.source.read(range_starts, range_ends), range_starts[owners]
        places = zip(owners.tolist(), (starts - offsets).tolist(), (ends - offsets).tolist(), strict=True)
        found = [bytes(pieces[owner][start:end]) for owner, start, end in places]
        is_wrong = (np.fromiter(map(len, found), np.int64, len(found)) != ends - starts) | (ends <= starts)
        if self.checksums is not None:
            is_wrong |= checksums_of(found) != self.checksums[packets]
        if is_wrong.any():
            raise self.source.damaged(f"the packet of {self.described(packets[is_wrong.argmax()])} is cut or changed")
        return found

    def described(self, packet: int) -> str:
        episode = f" (episode {self.episode_of(packet)})" if self.episode_of else ""
        return f"frame {self.frames[packet]} of {self.clip_name(int(self.clips_of(packet)))}{episode}"


def checksums_of(packets: Sequence[bytes]) -> Array:
    """As int32, which torch can map."""
    import google_crc32c

    return np.fromiter(map(google_crc32c.value, packets), np.uint32, len(packets)).view(np.int32)


def numbers_in(firsts: Array, lasts: Array) -> Array:
    """All numbers from each first to its last, end to end."""
    counts = lasts + 1 - firsts
    numbers: Array = np.arange(counts.sum()) + np.repeat(lasts + 1 - np.cumsum(counts), counts)
    return numbers


def _merged(starts: Array, ends: Array) -> tuple[Array, Array, Array]:
    """The ranges with each joined to the one before where they touch, and which joined range each became."""
    begins = np.ones(len(starts), bool)
    begins[1:] = starts[1:] != ends[:-1]
    return starts[begins], ends[np.roll(begins, -1)], np.cumsum(begins) - 1


class VideoFrame(Deferred):
    """A packet that stands for its pixels. The writer decodes it, or keeps it for `images="video"`."""

    __slots__ = ("packet", "track")

    def __init__(self, track: Track, packet: int) -> None:
        self.track, self.packet = track, packet


def video_field(track: Track, packets: Array) -> Array:
    """A field whose rows are the frames of these packets."""
    return np.fromiter(map(VideoFrame, repeat(track), packets.tolist()), object, len(packets))


def is_video(values: Array) -> bool:
    return values.dtype.hasobject and values.size > 0 and isinstance(values.flat[0], VideoFrame)


def by_track(field: Array) -> Iterator[tuple[Track, Array]]:
    """Each run of a field's rows that are from one track, with their packets."""
    for track, frames in groupby(field.tolist(), attrgetter("track")):
        yield track, np.fromiter(map(attrgetter("packet"), frames), np.int64)
