"""The encoding `xor-zstd`, which is lossless for raw frames.

There is a key frame at the start of each episode and every 32 rows after it. The others are XORed with their key
frame, and each is compressed with zstd.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlhub.core.threads import in_runs
from rlhub.core.trees import Array
from rlhub.errors import StoreError

KEY_FRAME_EVERY = 32


def pack_frames(frames: Array, behind: list[int]) -> list[bytes]:
    """An entry for each frame. `behind` is how many rows each lies after its key frame."""
    import zstandard

    entries = [b""] * len(frames)

    def pack(rows: range) -> None:
        compressor = zstandard.ZstdCompressor(level=3)
        for row in rows:
            frame = frames[row] ^ frames[row - behind[row]] if behind[row] else frames[row]
            entries[row] = compressor.compress(frame.tobytes())

    in_runs(pack, len(frames))
    return entries


def unpack_frames(entry: Callable[[int], Any], rows: Array, key_rows: Array, out: Array) -> None:
    """Decode stored rows into `out`, which has one frame for each."""
    import zstandard

    flat = out.reshape(len(out), -1)

    def decoded(numbers: Array) -> Array:
        frames = np.empty((len(numbers), flat.shape[1]), np.uint8)
        decompressor = zstandard.ZstdDecompressor()
        for position, number in enumerate(numbers.tolist()):
            if decompressor.stream_reader(entry(number)).readinto(frames[position]) != flat.shape[1]:
                raise zstandard.ZstdError("a frame is too short")
        return frames

    def unpack(part: range) -> None:
        own, keys, frames = (values[part.start : part.stop] for values in (rows, key_rows, flat))
        distinct_keys, key_of = np.unique(keys, return_inverse=True)
        np.take(decoded(distinct_keys), key_of, axis=0, out=frames, mode="clip")
        changes = decoded(own[own != keys])
        for position, change in zip(np.flatnonzero(own != keys), changes, strict=True):
            frames[position] ^= change

    try:
        in_runs(unpack, len(rows))
    except zstandard.ZstdError as error:
        raise StoreError(f"A compressed frame is corrupt ({error}). Check the store with `rlhub verify`.") from error
