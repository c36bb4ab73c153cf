"""HalfCheetah-sized HDF5 files: D4RL's flat arrays, and d3rlpy's arrays for each episode."""

from pathlib import Path

import h5py
import numpy as np

from benchmarks.formats import Case

ROWS = 500_000


def _make_d4rl(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    seen = rng.standard_normal((ROWS + 1, 17), np.float32)
    fields = {"observations": seen[:-1], "next_observations": seen[1:], "actions": rng.random((ROWS, 6), np.float32)}
    fields |= {"rewards": rng.random(ROWS, np.float32), "terminals": np.zeros(ROWS, bool)}
    with h5py.File(folder / "data.hdf5", "w") as file:
        for name, values in (fields | {"timeouts": np.arange(ROWS) % 1000 == 999}).items():
            file.create_dataset(name, data=values, compression="gzip")
    return folder / "data.hdf5"


def _make_d3rlpy(folder: Path) -> Path:
    rng, episodes = np.random.default_rng(0), ROWS // 500
    with h5py.File(folder / "dump.h5", "w") as file:
        file.update(columns=["observations", "actions", "rewards", "terminated"], num_episodes=episodes, version="2.1")
        for number in range(episodes):
            for name, width in (("observations", 17), ("actions", 6), ("rewards", 1)):
                file[f"{name}_{number}"] = rng.random((500, width), np.float32)
            file[f"terminated_{number}"] = False
    return folder / "dump.h5"


def _read_hdf5(path: Path) -> None:
    with h5py.File(path) as file:
        for values in file.values():
            values[()]


CASES = [
    Case("d4rl", _make_d4rl, _read_hdf5),
    Case("d3rlpy 2.1", _make_d3rlpy, _read_hdf5),
]
