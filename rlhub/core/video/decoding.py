"""Any frames of a track, decoded with one pass for each key frame, on all cores."""

import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rlhub.core.images import resized
from rlhub.core.limits import VIDEO, check_expansion
from rlhub.core.threads import cores, in_runs
from rlhub.core.trees import Array, aligned_bytes
from rlhub.core.video.packets import DEEP_GREY, Codec, Track, by_track, numbers_in
from rlhub.core.video.units import earlier_start
from rlhub.errors import FormatError, import_extra

_IDLE_DECODERS = 4
"""For each thread. One holds a few frames."""
_BYTES_AT_ONCE = 32 << 20
_DECODERS = {"av1": "libdav1d"}  # FFmpeg's own needs a graphics card.
_THREAD = threading.local()


def pyav() -> Any:
    return import_extra("av", extra="video", purpose="Decoding video")


def refuse_damage(context: Any) -> None:
    """By default a decoder paints over damage, and says nothing."""
    context.options = {"err_detect": "crccheck+explode"}


class Colours:
    """Turns decoded frames into rows. Setting one up takes longer than converting a small frame."""

    def __init__(self, pix_fmt: str) -> None:
        self._reformat = None if pix_fmt in DEEP_GREY else pyav().video.reformatter.VideoReformatter().reformat

    def pixels(self, frame: Any) -> Array:
        """A view of FFmpeg's memory, as `frame_layout` has it."""
        if self._reformat is None:
            plane = frame.planes[0]
            return np.ndarray((frame.height, frame.width, 1), np.uint16, plane, 0, (plane.line_size, 2, 2))
        plane = self._reformat(frame, format="rgb24", threads=1).planes[0]
        return np.ndarray((frame.height, frame.width, 3), np.uint8, plane, 0, (plane.line_size, 3, 1))


class _UndecodableError(Exception):
    def __init__(self, packet: int, reason: str) -> None:
        self.packet, self.reason = packet, reason


class _Decoder:
    """It has no threads of its own: passes run side by side, and a fork may inherit it."""

    def __init__(self, codec: Codec) -> None:
        self._av, self._codec = pyav(), codec
        self._context = context = self._av.CodecContext.create(_DECODERS.get(codec.name, codec.name), "r")
        context.extradata, context.thread_count = codec.extradata or None, 1
        context.height, context.width, context.reorder_depth = codec.height, codec.width, codec.reorder_depth
        # Where the packets say nothing of their colours, the container's word holds.
        context.color_range, context.colorspace = codec.color_range, codec.colorspace
        refuse_damage(context)
        self.colours = Colours(codec.pix_fmt)

    def frames(self, first: int, packets: list[bytes]) -> Iterator[Any]:
        """The frames of a run of packets. Each has its packet's number as its `pts`, so none is found by counting."""
        context, codec, waiting = self._context, self._codec, len(packets)
        if codec.headers not in packets[0]:
            packets = [codec.headers + packets[0], *packets[1:]]
        number = first
        try:
            for number, data in enumerate(packets, first):
                packet = self._av.Packet(len(data))  # Unlike the bytes, it has the padding that decoders read into.
                packet.update(data)
                packet.pts = number
                for frame in context.decode(packet):
                    waiting -= 1
                    yield self._checked(frame)
            if waiting:
                yield from map(self._checked, context.decode(None))
        except self._av.FFmpegError as error:
            raise _UndecodableError(number, error.strerror) from error
        context.flush_buffers()

    def _checked(self, frame: Any) -> Any:
        if frame.is_corrupt:
            raise _UndecodableError(frame.pts, "it is corrupt")
        if frame.height != self._codec.height or frame.width != self._codec.width:
            raise _UndecodableError(frame.pts, f"its size changes to {frame.height} x {frame.width}")
        return frame


class _Pass(NamedTuple):
    codec: Codec
    first: int
    packets: list[bytes]
    places: dict[int, list[Array]]
    """Where the frame of each wanted packet goes."""
    keeps_codec: bool


def decoded(track: Track, packets: Array) -> Array:
    """The frames of these packets, which may have any shape and may repeat."""
    dtype, shape = track.layout
    out = aligned_bytes(packets.size * math.prod(shape) * dtype.itemsize).view(dtype).reshape(-1, *shape)
    decode_into(track, packets.reshape(-1), out)
    return out.reshape(packets.shape + shape)


def decoded_field(field: Array) -> Array:
    """The frames that a field of `VideoFrame` stands for."""
    runs = list(by_track(field))
    (dtype, shape), *others = {track.layout for track, _ in runs}
    if others:
        raise FormatError("its frames are of different sizes")
    stored = sum(int(np.subtract(*track.spans(np.unique(packets))[::-1]).sum()) for track, packets in runs)
    check_expansion(runs[0][0].described(runs[0][1][0]), len(field) * math.prod(shape), stored, VIDEO)
    out = np.empty((len(field), *shape), dtype)
    for (track, packets), end in zip(runs, np.cumsum([len(packets) for _, packets in runs]), strict=True):
        decode_into(track, packets, out[end - len(packets) : end])
    return out


def decode_into(track: Track, packets: Array, out: Array) -> None:
    """Fill each row of `out` with its packet's frame."""
    places: dict[int, dict[int, list[Array]]] = {}
    for packet, first, row in zip(packets.tolist(), (packets - track.leads[packets]).tolist(), out, strict=True):
        places.setdefault(first, {}).setdefault(packet, []).append(row)
    firsts, lasts = track.runs(packets)
    portions = np.cumsum(track.ends[lasts] - track.spans(firsts)[0]) // _BYTES_AT_ONCE
    for portion in np.unique(portions):
        here = portions == portion
        _run_all(track, _passes(track, firsts[here], lasts[here], [places[first] for first in firsts[here].tolist()]))


def _passes(track: Track, firsts: Array, lasts: Array, places: list[dict[int, list[Array]]]) -> list[_Pass]:
    packets, ends = track.read(numbers_in(firsts, lasts)), np.cumsum(lasts + 1 - firsts).tolist()
    at_start, at_end = (track.clip_codecs[track.clips_of(edges)].tolist() for edges in (firsts, lasts))
    return [
        _Pass(track.codecs[codec], first, packets[start:end], wanted, codec == last_codec)
        for first, start, end, wanted, codec, last_codec in zip(
            firsts.tolist(), [0, *ends[:-1]], ends, places, at_start, at_end, strict=True
        )
    ]


def _run_all(track: Track, passes: list[_Pass]) -> None:
    # Each thread takes the next pass when it is free. The longest go first, so that all end together.
    waiting = sorted(passes, key=lambda one: len(one.packets))

    def work(_: range) -> None:
        try:
            while True:
                try:
                    one = waiting.pop()
                except IndexError:
                    return
                _run_or_go_back(track, one)
        finally:
            waiting.clear()  # After an error or Ctrl-C, the other threads stop too.

    in_runs(work, min(len(passes), cores()), least=1)


def _run_or_go_back(track: Track, one: _Pass) -> None:
    """A flagged key frame may still need earlier ones, as in an open group, or where pictures refresh in strips."""
    last, keys_back = one.first + len(one.packets) - 1, 1
    while True:
        try:
            return _run(track, one)
        except _UndecodableError as error:
            first = earlier_start(track, one.first, keys_back)
            if first == one.first:
                wanted = min((packet for packet in one.places if packet >= error.packet), default=error.packet)
                needing = f", which frame {track.frames[wanted]} needs," * (wanted != error.packet)
                problem = f"{track.described(error.packet)}{needing} cannot be decoded: {error.reason}"
                raise track.source.damaged(problem) from error.__cause__
        [one], keys_back = _passes(track, np.array([first]), np.array([last]), [one.places]), 2 * keys_back


def _run(track: Track, one: _Pass) -> None:
    idle: dict[Codec, _Decoder] = vars(_THREAD).setdefault("decoders", {})
    # It goes back only after a whole pass, so one that failed or was interrupted is never used again.
    decoder = idle.pop(one.codec, None) or _Decoder(one.codec)
    missing = dict(one.places)
    for frame in decoder.frames(one.first, one.packets):
        if rows := missing.pop(frame.pts, None):
            pixels = decoder.colours.pixels(frame)
            if track.size:
                pixels = resized(pixels[None], track.size)[0]
            for row in rows:
                row[...] = pixels
    if missing:
        raise _UndecodableError(min(missing), "its packet gives no picture")
    if one.keeps_codec:
        idle[one.codec] = decoder
        if len(idle) > _IDLE_DECODERS:
            del idle[next(iter(idle))]
