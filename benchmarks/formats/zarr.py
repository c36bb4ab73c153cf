"""Zarr replay buffers: PushT's float frames, and block pushing's short rows."""

from functools import partial
from pathlib import Path

import numcodecs
import numpy as np
import zarr

from benchmarks.formats import Case
from benchmarks.writers.images import moving_square

_CHUNK_BYTES = 2_000_000


def _make(folder: Path, *, episodes: int, length: int, has_frames: bool) -> Path:
    rng, steps = np.random.default_rng(0), episodes * length
    arrays = {"state": rng.random((steps, 16), np.float32), "action": rng.random((steps, 2), np.float32)}
    if has_frames:
        arrays["img"] = moving_square(steps, 96, seed=0).astype(np.float32)
    root = zarr.open_group(folder / "replay.zarr", mode="w", zarr_format=2)
    root.create_array("meta/episode_ends", data=length * np.arange(1, episodes + 1), compressors=None)
    for name, values in arrays.items():
        chunks = (min(steps, _CHUNK_BYTES // values[0].nbytes), *values.shape[1:])
        compressor = numcodecs.Blosc("zstd", 5, numcodecs.Blosc.BITSHUFFLE)
        root.create_array(f"data/{name}", data=values, chunks=chunks, compressors=compressor)
    return folder / "replay.zarr"


def _decode(store: Path) -> object:
    root = zarr.open_group(store, mode="r")
    return [array[:] for group in ("meta", "data") for _, array in root[group].arrays()]


CASES = [
    Case("zarr, float frames", partial(_make, episodes=48, length=125, has_frames=True), _decode),
    Case("zarr, rows", partial(_make, episodes=30_000, length=115, has_frames=False), _decode),
]
