"""The `environment` entries that earlier releases wrote into stores and runs, brought up to date."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rlhub.core.spec import OLD_D4RL, PUSHT, PUSHT_DATASETS, atari_environment, control_environment, d4rl_environment


def _with_simulator(environment: Any) -> Any:
    """Earlier releases only named the simulators of Atari, the control suite, and D4RL's mazes and hands."""
    name, library = environment["id"], environment.get("library")
    if library == "the old gym with Dopamine's preprocessing":
        return asdict(atari_environment(name))
    if library == OLD_D4RL and (entry := d4rl_environment(name, environment.get("max_episode_steps"))).stand_in_for:
        return asdict(entry)
    if library == "dm_control" and not environment.get("kwargs"):
        match environment.get("max_episode_steps"):
            case 1000:  # RL Unplugged
                return asdict(control_environment(name, old_capsules=True))
            case 500:  # V-D4RL
                return asdict(control_environment(name, action_repeat=2))
    return environment


def corrected(environment: Any) -> Any:
    """The entry of a store or a run, without the mistake that earlier releases wrote into it.

    They gave Ant its contact forces, which are zero in D4RL's v1 and v2 files.
    """
    if not environment or not re.fullmatch(r"ant-[a-z-]+-v[12] on mujoco_py", str(environment.get("stand_in_for"))):
        return environment and _with_simulator(environment)
    return {**environment, "kwargs": {"contact_force_range": [0, 0], **environment.get("kwargs", {})}}


def entry_of(name: str | None) -> Mapping[str, Any] | None:
    """The entry of a dataset for which earlier releases wrote none into its stores and runs."""
    return asdict(PUSHT) if name in PUSHT_DATASETS else None
