"""From what a container lists of its packets to a track."""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np

from rlhub.core.trees import Array
from rlhub.core.video.packets import CODECS, ByteSource, Codec, Track, leads_of
from rlhub.core.video.units import parameter_sets

_MOST_BLOCK_HEADER_BYTES = 16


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
    numbers = {name: int(getattr(context, name)) for name in ("height", "width", "color_range", "colorspace")}
    return Codec(
        name=context.codec.canonical_name,
        extradata=context.extradata or b"",
        pix_fmt=context.pix_fmt or "",
        reorder_depth=context.reorder_depth,
        **numbers,
    )


def listing_of(container: Any, stream: Any, file: ByteSource) -> Listing:
    """Read through a stream that PyAV has opened."""
    first = codec = _codec_of(stream.codec_context)
    is_matroska, changes = "matroska" in container.format.name, {}
    rows: list[tuple[int, int, int, bool, bool]] = []
    for packet in container.demux(stream):
        if not packet.size or packet.pts is None:
            continue
        if packet.is_corrupt:
            raise file.damaged(f"some of its frames are missing, from packet {len(rows)} on")
        if packet.is_keyframe and (changed := _codec_from(packet, codec)) is not codec:
            changes[len(rows)] = codec = changed
        start = _start_in_block(packet, file) if is_matroska else packet.pos
        rows.append((packet.pts, start, packet.size, packet.is_keyframe, packet.is_discard))
    if not rows or len(rows) < stream.frames:
        raise file.damaged(f"some of its frames are missing, from packet {len(rows)} on")
    stamps, starts, sizes, is_key, is_hidden = np.array(rows, np.int64).T
    return Listing(
        codec=first,
        changes=changes,
        tick=Fraction(stream.time_base.numerator, stream.time_base.denominator),
        stamps=stamps,
        is_key=is_key.astype(bool),
        is_hidden=is_hidden.astype(bool),
        starts=starts,
        sizes=sizes,
    )


def _codec_from(key_packet: Any, codec: Codec) -> Codec:
    """The codec from a key frame on. Videos that were joined into one file may each have their own parameters."""
    if key_packet.has_sidedata("new_extradata"):
        codec = replace(codec, extradata=bytes(key_packet.get_sidedata("new_extradata")), headers=b"")
    headers = parameter_sets(memoryview(key_packet), codec)
    return replace(codec, headers=headers) if headers and headers != codec.headers else codec


def _start_in_block(packet: Any, file: ByteSource) -> int:
    """Matroska gives the place of a packet's block, which has a short header of its own."""
    [block] = file.read(np.array([packet.pos]), np.array([packet.pos + packet.size + _MOST_BLOCK_HEADER_BYTES]))
    offset = block.find(bytes(packet))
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
