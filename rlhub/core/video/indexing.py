"""From what a container lists of its packets to a track."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from rlhub.core.trees import Array
from rlhub.core.video import old_pyav
from rlhub.core.video.packets import CODECS, ByteSource, Codec, Track, leads_of
from rlhub.core.video.units import parameter_sets
from rlhub.errors import MissingExtraError

_MOST_BLOCK_HEADER_BYTES = 16
_MOST_BOXES = 32

_Row = tuple[int, int, int, bool, bool]
"""A packet's time stamp, start and size, and whether it is a key frame and hidden."""


@dataclass(frozen=True, kw_only=True)
class Listing:
    """A file's packets, in decoding order."""

    codec: Codec
    changes: dict[int, Codec] = field(default_factory=dict)
    """The packets from which on another codec holds."""
    tick: Fraction
    stamps: Array
    """When each is shown, in ticks."""
    is_key: Array
    is_hidden: Array
    starts: Array
    """Where each lies in the file, or -1 if it is not there in one piece."""
    sizes: Array


def _codec_of(context: Any) -> Codec:
    depth = old_pyav.DEEPEST_REORDERING * context.has_b_frames if old_pyav.is_old() else context.reorder_depth
    return Codec(
        name=context.codec.canonical_name,
        extradata=context.extradata or b"",
        pix_fmt=context.pix_fmt or "",
        reorder_depth=depth,
        height=context.height,
        width=context.width,
        color_range=int(context.color_range),
        colorspace=int(context.colorspace),
    )


def listing_of(container: Any, stream: Any, file: ByteSource) -> Listing:
    """List a stream that PyAV has just opened."""
    codec = _codec_of(stream.codec_context)
    rows = _from_the_header(container, stream, file) if codec.name == "av1" else None
    rows, changes = _from_the_packets(container, stream, file, codec) if rows is None else (rows, {})
    if len(rows) < max(1, stream.frames):
        raise file.damaged(f"some of its frames are missing, from packet {len(rows)} on")
    stamps, starts, sizes, is_key, is_hidden = rows.T
    return Listing(
        codec=codec,
        changes=changes,
        tick=Fraction(stream.time_base.numerator, stream.time_base.denominator),
        stamps=stamps,
        is_key=is_key.astype(bool),
        is_hidden=is_hidden.astype(bool),
        starts=starts,
        sizes=sizes,
    )


def boxes(file: ByteSource, size: int) -> Iterator[tuple[bytes, int, int]]:
    """The kind, start and end of an MP4 file's first outer boxes."""
    start = 0
    for _ in range(_MOST_BOXES):
        if len(head := _read(file, start, min(start + 16, size)) if start < size else b"") < 8:
            return
        length = int.from_bytes(head[:4])
        end = start + max(8, int.from_bytes(head[8:]) if length == 1 else length or size - start)
        yield head[4:8], start, end
        start = end


def _read(file: ByteSource, start: int, end: int) -> bytes:
    return bytes(file.read(np.array([start]), np.array([end]))[0])


def _headers(container: Any, file: ByteSource) -> list[bytes]:
    """An MP4 file has one, and a Matroska file none."""
    found = boxes(file, container.size) if "mp4" in container.format.name else ()
    return [_read(file, start, min(end, container.size)) for kind, start, end in found if kind == b"moov"]


def _from_the_header(container: Any, stream: Any, file: ByteSource) -> Array | None:
    """FFmpeg's index of a plain MP4 file, which takes a tenth of the time. Only AV1 needs nothing from its packets.

    The index has the times of decoding. Those are the times of showing unless the header has offsets, in `ctts`.
    """
    if old_pyav.is_old() or len(headers := _headers(container, file)) != 1:
        return None
    [header] = headers
    if len(stream.index_entries) != stream.frames or b"stss" not in header or b"ctts" in header or b"mvex" in header:
        return None
    rows = _table(map(attrgetter("timestamp", "pos", "size", "is_keyframe", "is_discard"), stream.index_entries))
    _, starts, sizes, _, _ = rows.T
    return rows if ((sizes > 0) & (starts + sizes <= container.size)).all() else None


def _table(rows: Iterable[_Row]) -> Array:
    return np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, 5)


def _from_the_packets(container: Any, stream: Any, file: ByteSource, codec: Codec) -> tuple[Array, dict[int, Codec]]:
    is_matroska, may_change = "matroska" in container.format.name, codec.name in ("h264", "hevc")
    if may_change and old_pyav.is_old() and any(map(old_pyav.has_several_sample_entries, _headers(container, file))):
        raise MissingExtraError(
            'A video changes its parameters on the way, and reading that needs PyAV 17. Run `pip install "av>=17"`.'
        )
    rows: list[_Row] = []
    changes = {}
    for packet in container.demux(stream):
        if not packet.size or packet.pts is None:
            continue
        if packet.is_corrupt:
            raise file.damaged(f"some of its frames are missing, from packet {len(rows)} on")
        if may_change and packet.is_keyframe and (changed := _codec_from(packet, codec)) is not codec:
            changes[len(rows)] = codec = changed
        start = _start_in_block(packet, file) if is_matroska else packet.pos
        rows.append((packet.pts, start, packet.size, packet.is_keyframe, packet.is_discard))
    return _table(rows), changes


def _codec_from(key_packet: Any, codec: Codec) -> Codec:
    """The codec from a key frame on. Videos that were joined into one file may each have their own parameters."""
    if not old_pyav.is_old() and key_packet.has_sidedata("new_extradata"):
        codec = replace(codec, extradata=bytes(key_packet.get_sidedata("new_extradata")), headers=b"")
    headers = parameter_sets(memoryview(key_packet), codec)
    return replace(codec, headers=headers) if headers and headers != codec.headers else codec


def _start_in_block(packet: Any, file: ByteSource) -> int:
    """Matroska gives the place of a packet's block, which has a short header of its own."""
    offset = _read(file, packet.pos, packet.pos + packet.size + _MOST_BLOCK_HEADER_BYTES).find(bytes(packet))
    return int(packet.pos + offset if offset >= 0 else -1)


def track_of(listing: Listing, source: ByteSource, name: str) -> Track | None:
    """The track of a file with this name in its dataset, or None if its packets cannot be kept."""
    if listing.codec.name not in CODECS or listing.starts.min() < 0:
        return None
    order = np.argsort(listing.stamps, kind="stable")
    frames = np.empty(len(order), np.int64)
    frames[order] = np.arange(len(order)) - listing.is_hidden[order].argmin()
    codecs = {0: listing.codec} | listing.changes
    return Track(
        source=source,
        starts=listing.starts,
        ends=listing.starts + listing.sizes,
        leads=leads_of(frames, listing.is_key),
        frames=frames,
        clip_starts=np.array(list(codecs)),
        clip_codecs=np.arange(len(codecs)),
        codecs=list(codecs.values()),
        clip_name=lambda _: name,
    )
