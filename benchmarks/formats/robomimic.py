"""The formats with an HDF5 group for each episode: robomimic, ManiSkill and RoboSet."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.formats import Case
from rlhub.core.trees import Array

_WIDTHS = {"object": 14, "eef_pos": 3, "eef_quat": 4, "gripper_qpos": 2, "joint_pos": 7, "joint_vel": 7}
_RNG = np.random.default_rng(0)


def _frames(rows: int, side: int) -> Array:
    return _RNG.integers(0, 256, (rows, side // 4, side // 4, 3), np.uint8).repeat(4, 1).repeat(4, 2)


def _demo(cameras: int, steps: int = 120) -> dict[str, Array]:
    seen = {name: _RNG.random((steps + 1, width)) for name, width in _WIDTHS.items()}
    seen |= {f"camera{number}_image": _frames(steps + 1, 84) for number in range(cameras)}
    success = np.arange(steps) > steps - 6
    return {
        "actions": _RNG.random((steps, 7)),
        "rewards": success.astype(float),
        "dones": success.astype(int),
        "states": _RNG.random((steps, 71)),
        **{f"obs/{name}": rows[:-1] for name, rows in seen.items()},
        **{f"next_obs/{name}": rows[1:] for name, rows in seen.items()},
    }


def _trajectory(steps: int = 80) -> dict[str, Array]:
    states = {f"env_states/actors/{name}": _RNG.random((steps + 1, 13), np.float32) for name in ("cube", "goal")}
    flags = dict.fromkeys(("terminated", "truncated", "success"), np.zeros(steps, bool))
    observations, actions = _RNG.random((steps + 1, 42), np.float32), _RNG.random((steps, 8), np.float32)
    return {"obs": observations, "actions": actions, **states, **flags}


def _trial(rows: int = 51) -> dict[str, Array]:
    return {
        "observations": _RNG.random((rows, 75)),
        "actions": np.concatenate([_RNG.random((rows - 1, 9)), np.full((1, 9), np.nan)]),
        "rewards": _RNG.random(rows),
        "done": np.zeros(rows, bool),
        **{f"env_infos/obs_dict/{name}": _RNG.random((rows, width)) for name, width in _WIDTHS.items()},
        "env_infos/visual_dict/rgb:left_cam": _frames(rows, 224),
    }


def _maker(prefix: str, count: int, episode: Callable[[], dict[str, Array]], **storage: Any) -> Callable[[Path], Path]:
    def make(folder: Path) -> Path:
        arrays = episode()
        with h5py.File(folder / "episodes.h5", "w") as file:
            for name, values in arrays.items():
                file.create_dataset(f"{prefix}0/{name}", data=values, **storage)
            for number in range(1, count):
                file.copy(f"{prefix}0", f"{prefix}{number}")
        return folder / "episodes.h5"

    return make


def _decode(path: Path) -> None:
    def read(group: Any) -> None:
        for node in group.values():
            read(node) if isinstance(node, h5py.Group) else node[()]

    with h5py.File(path) as file:
        read(file)


CASES = [
    Case("robomimic low_dim", _maker("data/demo_", 300, lambda: _demo(0)), _decode),
    Case("robomimic image", _maker("data/demo_", 40, lambda: _demo(2)), _decode),
    Case("maniskill", _maker("traj_", 600, _trajectory), _decode),
    Case("roboset", _maker("Trial", 25, _trial, compression="gzip"), _decode),
]
