"""What the start of a packet says. In MP4, one of H.264 or HEVC is a row of units, each after its length."""

import math
from collections.abc import Iterator

import numpy as np

from rlhub.core.video.packets import Codec, Track

_LENGTH_SIZE_AT = {"h264": 4, "hevc": 21}
_PARAMETER_SETS = {"h264": (7, 8), "hevc": (32, 33, 34)}
_PICTURES = {"h264": range(1, 6), "hevc": range(32)}
_H264_REMARKS, _H264_UNREFERENCED_SLICE = (6, 9), 1
_AV1_DELIMITER, _AV1_SEQUENCE_HEADER = b"\x12\x00", b"\x0a"
_FRESH_STARTS = {"h264": (5,), "hevc": range(16, 24)}
_IDR = {"h264": (5,), "hevc": (19, 20)}


def _length_size(codec: Codec) -> int:
    return (codec.extradata[_LENGTH_SIZE_AT[codec.name]] & 3) + 1


def _leading_units(packet: bytes | memoryview, codec: Codec) -> Iterator[tuple[int, int, int]]:
    """The type, start and end of each unit, up to the first that holds a part of the picture."""
    if len(codec.extradata) <= _LENGTH_SIZE_AT.get(codec.name, len(codec.extradata)):
        return
    width, start = _length_size(codec), 0
    while start + width < len(packet):
        end = start + width + int.from_bytes(packet[start : start + width])
        kind = packet[start + width] & 31 if codec.name == "h264" else packet[start + width] >> 1 & 63
        yield kind, start, end
        if kind in _PICTURES[codec.name]:
            return
        start = end


def parameter_sets(packet: bytes | memoryview, codec: Codec) -> bytes:
    """Those that a packet brings with it, as happens where videos were joined."""
    units = _leading_units(packet, codec)
    return b"".join(packet[start:end] for kind, start, end in units if kind in _PARAMETER_SETS[codec.name])


def is_disposable(packet: bytes, codec: Codec) -> bool:
    """Whether it is an H.264 picture that no other refers to, as half of those in a stream with B-frames are."""
    if codec.name != "h264":
        return False
    for kind, start, _ in _leading_units(packet, codec):
        if kind not in _H264_REMARKS:
            return packet[start + _length_size(codec)] == _H264_UNREFERENCED_SLICE
    return False


def has_own_parameters(codec: Codec) -> bool:
    """Whether the parameter sets that came in a packet are others than those of the extradata."""
    units = _leading_units(codec.headers, codec)
    return any(codec.headers[start + _length_size(codec) : end] not in codec.extradata for _, start, end in units)


def resets_decoder(key_packet: bytes, codec: Codec) -> bool:
    """Whether it makes no difference what was decoded before. In H.264 and HEVC that takes an IDR picture."""
    return codec.name not in _IDR or any(kind in _IDR[codec.name] for kind, _, _ in _leading_units(key_packet, codec))


def earlier_start(track: Track, key: int, most_keys: float = math.inf) -> int:
    """The packet up to `most_keys` key frames before this one, going no further than the first that needs nothing."""
    clip, passed = int(track.clips_of(key)), 0
    first, codec = int(track.clip_starts[clip]), track.codecs[track.clip_codecs[clip]]
    while key > first and passed < most_keys and not _stands_alone(track, key, codec):
        key, passed = max(first, key - 1 - int(track.leads[key - 1])), passed + 1
    return key


def _stands_alone(track: Track, key: int, codec: Codec) -> bool:
    [packet] = track.read(np.array([key]))
    if codec.name == "av1":
        return packet.removeprefix(_AV1_DELIMITER)[:1] == _AV1_SEQUENCE_HEADER
    return any(kind in _FRESH_STARTS[codec.name] for kind, _, _ in _leading_units(packet, codec))
