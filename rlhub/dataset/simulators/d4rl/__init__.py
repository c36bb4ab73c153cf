"""D4RL's AntMaze, Maze2D and Adroit on today's MuJoCo.

Gymnasium-Robotics has relatives of them, but with other mazes, gears, goals, rewards and endings.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium
from packaging.version import Version

from rlhub.core.old_mujoco import OLDEST_MUJOCO
from rlhub.core.spec import D4RL_TASK
from rlhub.dataset.simulators.failures import SimulatorMissingError
from rlhub.dataset.simulators.rendering import require_renderer
from rlhub.dataset.simulators.settings import build_env
from rlhub.errors import SimulatorError, import_extra


def make(environment: Mapping[str, Any], settings: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    name = environment["id"]
    if not D4RL_TASK.fullmatch(name):
        raise SimulatorError(f"{name} is none of D4RL's AntMaze, Maze2D and Adroit tasks.")
    if settings.get("render_mode"):
        require_renderer(name, extra="d4rl")
    if (found := Version(import_extra("mujoco", extra="d4rl", purpose=name).__version__)) < OLDEST_MUJOCO:
        raise SimulatorMissingError(
            f'{name} needs mujoco {OLDEST_MUJOCO} or later, not {found}. Install it with `pip install "rlhub[d4rl]"`.'
        )
    from .adroit import Door, Hammer, Pen, Relocate  # These import mujoco.
    from .mazes import AntMaze, Maze2D

    kinds = {"antmaze": AntMaze, "maze2d": Maze2D, "door": Door, "hammer": Hammer, "pen": Pen, "relocate": Relocate}
    return build_env(kinds[name.partition("-")[0]], environment, settings)
