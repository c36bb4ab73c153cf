"""OGBench, with states in short episodes and with frames."""

from pathlib import Path

import numpy as np

from benchmarks.formats import Case
from rlhub.core.trees import Array

_RNG = np.random.default_rng(0)


def _write(folder: Path, observations: Array, episode_rows: int) -> Path:
    rows, path = len(observations), folder / "antmaze.npz"
    actions, qpos, qvel = (_RNG.random((rows, width), np.float32) for width in (8, 15, 14))
    terminals = np.arange(rows) % episode_rows == episode_rows - 1
    np.savez_compressed(path, observations=observations, actions=actions, terminals=terminals, qpos=qpos, qvel=qvel)
    return path


def _make_states(folder: Path) -> Path:
    return _write(folder, _RNG.random((201 * 2000, 29), np.float32), 201)


def _make_frames(folder: Path) -> Path:
    return _write(folder, _RNG.integers(0, 256, (1001 * 20, 16, 16, 3), np.uint8).repeat(4, 1).repeat(4, 2), 1001)


def _decode(path: Path) -> None:
    with np.load(path) as file:
        dict(file)


CASES = [Case("ogbench states", _make_states, _decode), Case("ogbench frames", _make_frames, _decode)]
