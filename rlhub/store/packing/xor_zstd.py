"""The encoding `xor-zstd`: a frame is XORed with its key frame, unless it is one, and compressed with zstd."""

import numpy as np
import zstandard

from rlhub.core.numba_kernels import kernel
from rlhub.core.trees import Array
from rlhub.store.packing import Entries

_CACHED_BYTES = 1 << 19
_LEAST_AT_ONCE = 16


def pack_group(frames: Array) -> list[bytes]:
    compress = zstandard.ZstdCompressor(level=3).compress
    return [compress(frames[0].tobytes()), *(compress((frame ^ frames[0]).tobytes()) for frame in frames[1:])]


def unpack(entries: Entries, keys: Array, owns: Array, places: Array, out: Array) -> int:
    """Frames are decoded a few at a time, so that they are still in the processor's cache when they are XORed."""
    flat, decompressor = out.reshape(len(out), -1), zstandard.ZstdDecompressor()
    at_once = min(len(places), max(_LEAST_AT_ONCE, _CACHED_BYTES // flat.shape[1]))
    scratch = np.empty((2 * at_once, flat.shape[1]), np.uint8)

    def decode(part: slice) -> bool:
        wanted, positions = np.unique(np.concatenate([keys[part], owns[part]]), return_inverse=True)
        is_sound = _decompress(decompressor, entries, wanted, scratch[: len(wanted)])
        if is_sound:
            _xor(scratch, positions.reshape(2, -1), places[part], flat)
        return is_sound

    for first in range(0, len(places), at_once):
        if not decode(slice(first, first + at_once)):
            singly = range(first, min(first + at_once, len(places)))
            return next((number for number in singly if not decode(slice(number, number + 1))), first)
    return len(places)


def _decompress(decompressor: zstandard.ZstdDecompressor, entries: Entries, wanted: Array, out: Array) -> bool:
    """Decode entries end to end in one call. False unless they fill `out` exactly.

    zstandard's batch calls would do too, but its builds against the system's zstd, such as conda's, lack them.
    """
    data, spans = entries.data.data, zip(entries.starts[wanted].tolist(), entries.stops[wanted].tolist(), strict=True)
    reader = decompressor.stream_reader(b"".join([data[start:stop] for start, stop in spans]), read_across_frames=True)
    try:
        return reader.readinto(out) == out.nbytes and not reader.read(1)
    except zstandard.ZstdError:
        return False


@kernel
def _xor(decoded: Array, positions: Array, places: Array, out: Array) -> None:
    for number, place in enumerate(places):
        key, own, frame = decoded[positions[0, number]], decoded[positions[1, number]], out[place]
        mask = np.uint8(0 if positions[0, number] == positions[1, number] else 255)
        for byte in range(len(frame)):
            frame[byte] = own[byte] ^ (key[byte] & mask)
