"""Any frames of a track, decoded with one pass for each key frame, on all cores."""

import math
import multiprocessing
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rlhub.core.images import resized
from rlhub.core.limits import VIDEO, check_expansion
from rlhub.core.threads import cores, in_runs
from rlhub.core.trees import Array, aligned_bytes
from rlhub.core.video import old_pyav
from rlhub.core.video.packets import DEEP_GREY, Codec, Track, by_track, numbers_in
from rlhub.core.video.units import earlier_start, is_disposable, parameter_sets
from rlhub.errors import FormatError, import_extra

_IDLE_DECODERS = 4
"""For each thread. One holds a few frames."""
_BYTES_AT_ONCE = 32 << 20
_PIXELS_FOR_A_THREAD = 96 * 96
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
        self._is_old = old_pyav.is_old()

    def pixels(self, frame: Any) -> Array:
        """A view of FFmpeg's memory, as `frame_layout` has it."""
        if self._reformat is None:
            plane = frame.planes[0]
            return np.ndarray((frame.height, frame.width, 1), np.uint16, plane, 0, (plane.line_size, 2, 2))
        settings = old_pyav.colour_settings(frame) if self._is_old else {"threads": 1}
        plane = self._reformat(frame, format="rgb24", **settings).planes[0]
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
        context.height, context.width = codec.height, codec.width
        # Where the packets say nothing of their colours, the container's word holds.
        context.color_range, context.colorspace = codec.color_range, codec.colorspace
        refuse_damage(context)
        if codec.name == "av1":  # It then checks that each tile's bits end where they should, which most damage upsets.
            context.options |= {"strict": "strict"}
        if not old_pyav.is_old():
            context.reorder_depth = codec.reorder_depth
        elif codec.reorder_depth:  # It then takes the depth from the stream's level, and so drops no late frame.
            context.options |= {"strict": "strict"}
        self.colours = Colours(codec.pix_fmt)

    def frames(self, one: "_Pass") -> Iterator[Any]:
        """The frames of a pass. Each has its packet's number as its `pts`, so none is found by counting."""
        context, codec, packets = self._context, self._codec, one.packets
        if codec.headers not in packets[0]:
            packets = [codec.headers + packets[0], *packets[1:]]
        number, owed = one.first, set[int]()
        try:
            for number, data in enumerate(packets, one.first):
                if codec.reorder_depth and number not in one.places and is_disposable(data, codec):
                    continue
                packet = self._av.Packet(len(data))  # Unlike the bytes, it has the padding that decoders read into.
                packet.update(data)
                packet.pts = number
                owed.add(number)
                for frame in context.decode(packet):
                    yield self._checked(frame, owed)
            for frame in context.decode(None) if owed else ():
                yield self._checked(frame, owed)
        except self._av.FFmpegError as error:
            raise _UndecodableError(number, error.strerror) from error
        # A decoder may pass over a broken packet in silence, and build the next frames on the wrong ones. Only those
        # that are shown before the key frame may give nothing, since they refer to the group before.
        shown = one.track.frames
        if lost := [number for number in owed if number in one.places or shown[number] >= shown[one.first]]:
            raise _UndecodableError(min(lost), "its packet gives no picture")
        context.flush_buffers()

    def _checked(self, frame: Any, owed: set[int]) -> Any:
        if frame.pts not in owed:
            raise _UndecodableError(max(owed, default=frame.pts), "its packet gives more than one picture")
        owed.remove(frame.pts)
        if frame.is_corrupt:
            raise _UndecodableError(frame.pts, "it is corrupt")
        if frame.height != self._codec.height or frame.width != self._codec.width:
            raise _UndecodableError(frame.pts, f"its size changes to {frame.height} x {frame.width}")
        return frame


class Wanted(NamedTuple):
    """Frames of one track, and a row to fill for each. Packets may repeat, and come in any order."""

    track: Track
    packets: Array
    rows: Iterable[Array]


class _Pass(NamedTuple):
    track: Track
    codec: Codec
    first: int
    packets: list[bytes]
    places: dict[int, list[Array]]
    """Where the frame of each wanted packet goes."""
    keeps_codec: bool
    """Whether it leaves the decoder fit for the next pass, with the parameters that it began with."""


def decoded(track: Track, packets: Array, memory: Callable[[int], Array] = aligned_bytes) -> Array:
    """The frames of these packets, which may have any shape."""
    dtype, shape = track.layout
    out = memory(packets.size * math.prod(shape) * dtype.itemsize).view(dtype).reshape(-1, *shape)
    decode([Wanted(track, packets.reshape(-1), out)])
    return out.reshape(packets.shape + shape)


def decoded_field(field: Array) -> Array:
    """The frames that a field of `VideoFrame` stands for."""
    runs = list(by_track(field))
    (dtype, shape), *others = {track.layout for track, _ in runs}
    if others:
        raise FormatError("its frames are of different sizes")
    stored = sum(int(track.sizes(numbers_in(*track.runs(packets))).sum()) for track, packets in runs)
    check_expansion("its video", len(field) * math.prod(shape), stored, VIDEO)
    out = np.empty((len(field), *shape), dtype)
    parts = np.split(out, np.cumsum([len(packets) for _, packets in runs])[:-1])
    decode(Wanted(track, packets, rows) for (track, packets), rows in zip(runs, parts, strict=True))
    return out


def decode(requests: Iterable[Wanted]) -> None:
    """Fill the rows. The passes of all tracks share the cores, and only so many packets are in memory at once."""
    passes: list[_Pass] = []
    held = 0
    for track, packets, rows in requests:
        places: dict[int, dict[int, list[Array]]] = {}
        for packet, key, row in zip(packets.tolist(), track.keys_of(packets).tolist(), rows, strict=True):
            places.setdefault(key, {}).setdefault(packet, []).append(row)
        keys, start = sorted(places), 0
        firsts, lasts = np.array(keys, np.int64), np.array([max(places[key]) for key in keys], np.int64)
        for stop, size in enumerate((track.ends[lasts] - track.spans(firsts)[0]).tolist(), 1):
            held += size
            if held > _BYTES_AT_ONCE or stop == len(keys):
                passes += _passes(track, firsts[start:stop], lasts[start:stop], map(places.get, keys[start:stop]))
                start = stop
            if held > _BYTES_AT_ONCE:
                _run_all(passes)
                passes, held = [], 0
    _run_all(passes)


def _passes(track: Track, firsts: Array, lasts: Array, places: Iterable[Any]) -> list[_Pass]:
    packets, bounds = track.read(numbers_in(firsts, lasts)), pairwise([0, *np.cumsum(lasts + 1 - firsts).tolist()])
    codecs = track.clip_codecs[track.clips_of(np.stack([firsts, lasts], axis=1))].tolist()
    passes = []
    for first, (start, end), wanted, (number, last) in zip(firsts.tolist(), bounds, places, codecs, strict=True):
        codec, own = track.codecs[number], packets[start:end]
        keeps_codec = number == last and (
            codec.name == "av1" or all(parameter_sets(packet, codec) in (b"", codec.headers) for packet in own[1:])
        )
        passes.append(_Pass(track, codec, first, own, wanted, keeps_codec))
    return passes


def _run_all(passes: list[_Pass]) -> None:
    # Each thread takes the next pass when it is free. The longest go first, so that all end together.
    waiting = sorted(passes, key=lambda one: len(one.packets))

    def work(_: range) -> None:
        try:
            while True:
                try:
                    one = waiting.pop()
                except IndexError:  # Asking first would not do, since another thread may take the last.
                    return
                _run_or_go_back(one)
        finally:
            waiting.clear()  # After an error or Ctrl-C, the other threads stop too.

    in_runs(work, len(passes), least=1, threads=_threads_for(passes))


def _threads_for(passes: list[_Pass]) -> int:
    """Large frames keep many cores busy, while small ones would only queue for the GIL. Workers share the cores."""
    if not passes or multiprocessing.parent_process():
        return cores()
    return max(cores(), cores(most=passes[0].codec.height * passes[0].codec.width // _PIXELS_FOR_A_THREAD))


def _run_or_go_back(one: _Pass) -> None:
    """A flagged key frame may still need earlier ones, as in an open group, or where pictures refresh in strips."""
    track, last, keys_back = one.track, one.first + len(one.packets) - 1, 1
    while True:
        try:
            return _run(one)
        except _UndecodableError as error:
            first = earlier_start(track, one.first, keys_back)
            if first == one.first:
                raise track.source.damaged(_problem(one, error)) from error.__cause__
        [one], keys_back = _passes(track, np.array([first]), np.array([last]), [one.places]), 2 * keys_back


def _problem(one: _Pass, error: _UndecodableError) -> str:
    wanted = min((packet for packet in one.places if packet >= error.packet), default=max(one.places))
    needing = f", which comes before frame {one.track.frames[wanted]}," * (wanted != error.packet)
    problem = f"{one.track.described(error.packet)}{needing} cannot be decoded: {error.reason}"
    if one.track.checksums is None:
        return problem
    return f"{problem}. The source had this damage, so leave that episode out with select, or get a sound copy"


def _run(one: _Pass) -> None:
    idle: dict[Codec, _Decoder] = vars(_THREAD).setdefault("decoders", {})
    # It goes back only after a whole pass, so one that failed or was interrupted is never used again.
    decoder = idle.pop(one.codec, None) or _Decoder(one.codec)
    size = one.track.size
    for frame in decoder.frames(one):
        if rows := one.places.get(frame.pts):
            pixels = decoder.colours.pixels(frame)
            if size:
                pixels = resized(pixels[None], size)[0]
            for row in rows:
                row[...] = pixels
    if one.keeps_codec:
        idle[one.codec] = decoder
        if len(idle) > _IDLE_DECODERS:
            del idle[next(iter(idle))]
