"""Gymnasium's HalfCheetah, Hopper, Walker2d and Ant, where they stand in for D4RL's."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from packaging.version import Version

from rlhub.core.old_mujoco import OLDEST_MUJOCO, compiled_as_in_mujoco_2


def stands_in_for_d4rl(environment: Mapping[str, Any]) -> bool:
    return bool(
        re.fullmatch(r"(halfcheetah|hopper|walker2d|ant)-.* on mujoco_py", str(environment.get("stand_in_for")))
    )


def move_as_in_mujoco_2(env: Any) -> None:
    """Give one of Gymnasium's locomotion tasks the physics that D4RL's data was recorded with."""
    import mujoco

    if Version(mujoco.__version__) < OLDEST_MUJOCO:
        warnings.warn(
            f"With mujoco {mujoco.__version__}, {env.spec.id} moves unlike D4RL's data, and scores differ. "
            f"Install mujoco {OLDEST_MUJOCO} or later.",
            stacklevel=2,
        )
        return
    model, renderer = compiled_as_in_mujoco_2(mujoco.MjSpec.from_file(env.fullpath)), env.mujoco_renderer
    model.vis.global_.offwidth, model.vis.global_.offheight = env.width, env.height
    env.model, env.data = renderer.model, renderer.data = model, mujoco.MjData(model)
