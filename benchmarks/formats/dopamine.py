"""Two checkpoints of Atari DQN replay, with a smaller ring."""

import gzip
from pathlib import Path

import numpy as np

from benchmarks.formats import Case

_CAPACITY, _EPISODE_ROWS, _PADDING = 20_000, 903, 3


def _make(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for number in range(2):
        count = (number + 1) * _CAPACITY - 1
        steps = np.roll(np.arange(count - _CAPACITY, count), -1) % _EPISODE_ROWS - _PADDING
        blocks = (rng.random((_CAPACITY, 21, 21)) < 0.1) & (steps >= 0)[:, None, None]
        arrays = {
            "$store$_observation": (blocks * np.uint8(142)).repeat(4, axis=1).repeat(4, axis=2),
            "$store$_action": (rng.integers(0, 6, _CAPACITY) * (steps >= 0)).astype(np.int32),
            "$store$_reward": np.zeros(_CAPACITY, np.float32),
            "$store$_terminal": (steps == steps.max()).astype(np.uint8),
            "add_count": np.array(count),
            "invalid_range": np.arange(count - 1, count + 4) % _CAPACITY,
        }
        for part, values in arrays.items():
            with gzip.open(folder / f"{part}_ckpt.{number}.gz", "wb", 6) as file:
                np.save(file, values)
    return folder


def _decode(folder: Path) -> None:
    for path in folder.iterdir():
        with gzip.open(path) as file:
            np.load(file)


CASES = (Case("dopamine, Atari", _make, _decode),)
