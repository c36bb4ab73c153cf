"""The boxes that come before the packets in an MP4 file of one video (ISO/IEC 14496-12).

PyAV takes a stream's configuration only from an open video file or from an encoder, and a store is neither.
"""

import struct
from fractions import Fraction

import numpy as np

from rlhub.core.trees import Array
from rlhub.core.video.packets import FULL_RANGE, Codec

_ENTRIES = {"av1": (b"av01", b"av1C", 0x81), "h264": (b"avc1", b"avcC", 1), "hevc": (b"hev1", b"hvcC", 1)}
"""For each codec, the names of its sample entry and of its configuration, and the byte that the latter starts with."""
_IDENTITY = struct.pack(">9I", 1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)
_UNSPECIFIED = 2
"""For colour primaries, transfer and matrix."""
_LEAST_TIMESCALE = 10_000
_UNDETERMINED_LANGUAGE = 0x55C4


def fits_mp4(codec: Codec) -> bool:
    return codec.extradata[:1] == bytes([_ENTRIES[codec.name][2]])


def _box(name: bytes, *contents: bytes) -> bytes:
    return struct.pack(">I4s", 8 + sum(map(len, contents)), name) + b"".join(contents)


def _full_box(name: bytes, *contents: bytes, version: int = 0, flags: int = 0) -> bytes:
    return _box(name, struct.pack(">I", version << 24 | flags), *contents)


def _counted(rows: Array | list[list[int]]) -> bytes:
    return struct.pack(">I", len(rows)) + np.asarray(rows, ">u4").tobytes()


def _run_lengths(values: Array) -> bytes:
    firsts = np.flatnonzero(np.diff(values, prepend=-1))
    return _counted(np.stack([np.diff(firsts, append=len(values)), values[firsts]], axis=1))


def _decoding_times(places: Array, is_key: Array, tick: int) -> Array:
    """A tick apart, except that a key frame waits for its own place.

    FFmpeg seeks by these times. In an open group it would else take the key frame for the frames that are shown before
    it, and LeRobot could not read those.
    """
    numbers = np.arange(len(places))
    earliest = np.where(is_key, np.maximum(places, numbers), numbers) * tick
    return np.maximum.accumulate(earliest - numbers) + numbers


def _sample_entry(codec: Codec) -> bytes:
    name, configuration, _ = _ENTRIES[codec.name]
    # The first data reference, 72 dots an inch, one frame for each sample, 24 bits, and no colour table.
    picture = struct.pack(">6xH16x2H2I4xH32xHh", 1, codec.width, codec.height, 72 << 16, 72 << 16, 1, 24, -1)
    boxes = [_box(configuration, codec.extradata)]
    if codec.color_range or codec.colorspace != _UNSPECIFIED:
        range_flag = (codec.color_range == FULL_RANGE) << 7
        boxes.append(_box(b"colr", struct.pack(">4s3HB", b"nclx", *[_UNSPECIFIED] * 2, codec.colorspace, range_flag)))
    return _box(name, picture, *boxes)


def mp4_header(codec: Codec, rate: Fraction, places: Array, sizes: Array, is_key: Array) -> bytes:
    """All that precedes packets of these `sizes`, in decoding order. Each is shown at its `place / rate` seconds."""
    count, scale = len(sizes), 1
    while rate.numerator * scale < _LEAST_TIMESCALE:  # As FFmpeg chooses. LeRobot joins only files of one timescale.
        scale *= 2
    timescale, tick = rate.numerator * scale, rate.denominator * scale
    decoded = _decoding_times(places, is_key, tick)
    durations = np.diff(decoded, append=max(count * tick, decoded[-1] + 1))
    # No frame may be shown before it is decoded. So all are shown later, and an edit list takes that back.
    delay = int((decoded - places * tick).max())
    times = struct.pack(">16xIQ", timescale, count * tick)
    movie_header = _full_box(b"mvhd", times, struct.pack(">IH10x36s24xI", 1 << 16, 1 << 8, _IDENTITY, 2), version=1)
    track = struct.pack(">16xI4xQ16x36s2I", 1, count * tick, _IDENTITY, codec.width << 16, codec.height << 16)
    edits = _box(b"edts", _full_box(b"elst", struct.pack(">IQqI", 1, count * tick, delay, 1 << 16), version=1))
    tables = [
        _full_box(b"stsd", struct.pack(">I", 1), _sample_entry(codec)),
        _full_box(b"stts", _run_lengths(durations)),
        _full_box(b"ctts", _run_lengths(places * tick + delay - decoded)) if delay else b"",
        _full_box(b"stss", _counted(np.flatnonzero(is_key) + 1)),
        _full_box(b"stsc", _counted([[1, count, 1]])),
        _full_box(b"stsz", struct.pack(">I", 0), _counted(sizes)),
    ]

    def header(data_start: int) -> bytes:
        information = _box(
            b"minf",
            _full_box(b"vmhd", bytes(8), flags=1),
            _box(b"dinf", _full_box(b"dref", struct.pack(">I", 1), _full_box(b"url ", flags=1))),
            _box(b"stbl", *tables, _full_box(b"stco", _counted([[data_start]]))),
        )
        media = _box(
            b"mdia",
            _full_box(b"mdhd", times, struct.pack(">H2x", _UNDETERMINED_LANGUAGE), version=1),
            _full_box(b"hdlr", struct.pack(">4x4s13x", b"vide")),
            information,
        )
        trak = _box(b"trak", _full_box(b"tkhd", track, version=1, flags=3), edits, media)
        data_header = struct.pack(">I4sQ", 1, b"mdat", 16 + int(sizes.sum()))
        return _box(b"ftyp", b"isom", bytes(4), b"isomiso2mp41") + _box(b"moov", movie_header, trak) + data_header

    return header(len(header(0)))
