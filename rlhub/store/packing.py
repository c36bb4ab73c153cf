"""The two encodings of `images="compressed"`, in both directions.

`image` keeps the source's JPEG or PNG file. `xor-zstd` is lossless for raw frames: a key frame at the start
of each episode and every 32 rows after it, the others XORed with their key frame, and zstd on each.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlhub.core.threads import in_runs
from rlhub.core.trees import Array
from rlhub.errors import StoreError
from rlhub.store.manifest import ArrayLayout

KEY_FRAME_EVERY = 32


class Packed(bytes):
    """One compressed frame on its way to the writer."""

    encoding: str
    decoded: ArrayLayout
    rows_after_key: int = 0


def _packed(data: bytes, encoding: str, decoded: ArrayLayout, rows_after_key: int = 0) -> Packed:
    entry = Packed(data)
    entry.encoding, entry.decoded, entry.rows_after_key = encoding, decoded, rows_after_key
    return entry


def _layout(frames: Array) -> ArrayLayout:
    return {"dtype": frames.dtype.name, "shape": list(frames.shape[1:])}


def pack_files(files: Array, decoded: Array) -> Array:
    layout = _layout(decoded)
    return np.fromiter((_packed(data, "image", layout) for data in files), object, len(files))


def pack_frames(frames: Array, steps: Array) -> Array:
    """Compress raw frames as `xor-zstd`. `steps` is each frame's step number in its episode."""
    import zstandard

    entries, layout = np.empty(len(frames), object), _layout(frames)
    behind = (steps % KEY_FRAME_EVERY).tolist()

    def pack(rows: range) -> None:
        compressor = zstandard.ZstdCompressor(level=3)
        for row in rows:
            frame = frames[row] ^ frames[row - behind[row]] if behind[row] else frames[row]
            entries[row] = _packed(compressor.compress(frame.tobytes()), "xor-zstd", layout, behind[row])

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
