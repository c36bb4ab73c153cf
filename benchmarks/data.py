"""The benchmarks' datasets."""

from pathlib import Path

import numpy as np

import rlhub
from benchmarks.harness import WORK


def has_discrete_actions(dataset: rlhub.Dataset) -> bool:
    return dataset.manifest["action_space"]["type"] == "Discrete"


def vectors(path: Path, steps: int) -> rlhub.Dataset:
    """HalfCheetah's sizes: 17 + 6 floats, in episodes of 1,000 steps."""
    rng = np.random.default_rng(0)
    episodes = (
        {
            "observations": rng.standard_normal((1001, 17), np.float32),
            "actions": rng.uniform(-1, 1, (1000, 6)).astype(np.float32),
            "rewards": rng.random(1000, np.float32),
        }
        for _ in range(steps // 1000)
    )
    return rlhub.from_episodes(episodes, path)


def frames(path: Path, steps: int, *, side: int = 64) -> rlhub.Dataset:
    """By default Procgen's sizes: 3 x 64 x 64 frames and 15 actions, in episodes of 500 steps."""
    rng = np.random.default_rng(0)
    episodes = (
        {
            "observations": rng.integers(0, 256, (501, 3, side, side), np.uint8),
            "actions": rng.integers(0, 15, 500),
            "rewards": rng.random(500, np.float32),
        }
        for _ in range(steps // 500)
    )
    return rlhub.from_episodes(episodes, path)


def procgen_archive(steps: int = 40_000, *, game: str = "bigfish", preset: int = 6) -> Path:
    """Real frames of random play, packed at this level of xz. Recording takes minutes, so it is kept."""
    archive = WORK / f"{game}-{steps}.tar.xz"
    if not archive.exists():
        from scripts.record_procgen import record

        record(game, steps, archive, preset=preset)
    return archive
