"""Minari: MuJoCo-like episodes in each storage, and JPEG frames. Minari writes them, and is the plain reader."""

from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from benchmarks.formats import Case
from benchmarks.writers.images import moving_square


def _make(folder: Path, *, storage: str, episodes: int, length: int, has_frames: bool = False) -> Path:
    rng = np.random.default_rng(0)
    observed = Box(0, 255, (160, 160, 3), np.uint8) if has_frames else Box(-np.inf, np.inf, (17,), np.float64)
    writer = MinariStorage.new(folder / "data", observed, Box(-1, 1, (6,)), data_format=storage)
    writer.update_episodes(
        EpisodeBuffer(
            observations=moving_square(length + 1, 160, seed) if has_frames else rng.random((length + 1, 17)),
            actions=rng.random((length, 6), np.float32),
            rewards=rng.random(length),
            terminations=np.zeros(length, bool),
            truncations=np.arange(length) == length - 1,
        )
        for seed in range(episodes)
    )
    return folder


def _decode(folder: Path) -> None:
    reader = MinariStorage.read(folder / "data")
    for read in (reader.get_episodes, reader.get_episode_metadata):
        deque(read(range(reader.total_episodes)), maxlen=0)


CASES = [
    *(
        Case(f"minari {storage}", partial(_make, storage=storage, episodes=250, length=1000), _decode)
        for storage in ("hdf5", "arrow", "parquet")
    ),
    Case("minari hdf5, JPEG", partial(_make, storage="hdf5", episodes=8, length=300, has_frames=True), _decode),
]
