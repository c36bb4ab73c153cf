"""Raw frames packed without loss, as `pixel-lz` or as `xor-zstd`.

Both have a key frame at the start of each episode and every 32 rows after it. A row is decoded from two entries: its
own, and its key frame's. The codecs are imported when they are first used, since they load Numba.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rlhub.core.threads import in_runs
from rlhub.core.trees import Array, aligned_bytes

PACKINGS = PIXEL_LZ, XOR_ZSTD = "pixel-lz", "xor-zstd"
KEY_FRAME_EVERY = 32
_SIZE_PAID_FOR_SPEED = 1.25
_LEAST_BYTES_FOR_A_THREAD = 1 << 19


class CorruptFrameError(Exception):
    """Its argument is the frame's row."""


class Entries(NamedTuple):
    """Entry i is `data[starts[i] : stops[i]]`."""

    data: Array
    starts: Array
    stops: Array


class _Codec(NamedTuple):
    pack_group: Callable[[Array], list[bytes]]
    """From a key frame and the frames that follow it to their entries."""
    unpack: Callable[[Entries, Array, Array, Array, Array], int]
    """Given `(entries, keys, owns, places, out)`, decodes entries `keys[i]` and `owns[i]` into `out[places[i]]`.

    Frames that share a key frame come together. It returns how many it did before a corrupt one.
    """


def _codec(encoding: str) -> _Codec:
    if encoding == XOR_ZSTD:
        from rlhub.store.packing import xor_zstd

        return _Codec(xor_zstd.pack_group, xor_zstd.unpack)
    from rlhub.store.packing import pixel_lz_decoder, pixel_lz_encoder

    return _Codec(pixel_lz_encoder.pack_group, pixel_lz_decoder.unpack)


def encoding_for(episode: Array) -> str:
    """`pixel-lz`, which decodes faster, unless it is much larger on the first frames of this episode.

    It only finds pixels that repeat exactly, as rendered ones do. On a camera's noise, zstd's entropy coder is ahead.
    Key frames are not counted, so that a short episode chooses as a long one would.
    """
    group = episode[:KEY_FRAME_EVERY]
    fast, other = (sum(map(len, _codec(encoding).pack_group(group)[1:])) for encoding in PACKINGS)
    return PIXEL_LZ if fast <= _SIZE_PAID_FOR_SPEED * other else XOR_ZSTD


def pack_frames(encoding: str, frames: Array, is_key: Array) -> list[bytes]:
    """An entry for each frame."""
    pack_group, groups = _codec(encoding).pack_group, np.split(frames, np.flatnonzero(is_key)[1:])
    packed: list[list[bytes]] = [[] for _ in groups]

    def pack(run: range) -> None:
        packed[run.start : run.stop] = [pack_group(groups[number]) for number in run]

    in_runs(pack, len(groups), least=1)
    return [entry for entries in packed for entry in entries]


def unpack_frames(
    encoding: str, rows: Array, key_rows: Array, shape: tuple[int, ...], read: Callable[[Array], Entries]
) -> Array:
    """The frames of some rows. Each entry is asked for once, and decoded about once.

    `read` gives the entries with some numbers, which rise. It is called once, with all that these rows need.
    """
    frame_bytes = math.prod(shape)
    out = aligned_bytes(len(rows) * frame_bytes).reshape(len(rows), *shape)
    if not out.size:
        return out
    is_astray = (key_rows < 0) | (key_rows > rows) | (key_rows <= rows - KEY_FRAME_EVERY)
    if is_astray.any():
        raise CorruptFrameError(int(rows[is_astray][0]))
    places = np.argsort(rows)
    numbers, positions = np.unique(np.concatenate([key_rows[places], rows[places]]), return_inverse=True)
    (keys, owns), entries, unpack = positions.reshape(2, -1), read(numbers), _codec(encoding).unpack

    def decode(run: range) -> None:
        part = slice(run.start, run.stop)
        if (sound := unpack(entries, keys[part], owns[part], places[part], out)) < len(run):
            raise CorruptFrameError(int(rows[places[run[sound]]]))

    in_runs(decode, len(rows), least=1 + _LEAST_BYTES_FOR_A_THREAD // frame_bytes)
    return out
