"""The environments in Gymnasium's own registry."""

import importlib
import warnings
from collections.abc import Mapping
from typing import Any

from rlhub.dataset.simulators.failures import SimulatorFailedError, SimulatorMissingError
from rlhub.dataset.simulators.locomotion import move_as_in_mujoco_2, stands_in_for_d4rl
from rlhub.errors import SimulatorError

# Importing one of these registers its environments. Data can name an environment, but never add to this.
_REGISTERING_PACKAGES = ("gymnasium_robotics", "ale_py", "minigrid", "gym_pusht")


def make(environment: Mapping[str, Any], settings: dict[str, Any]) -> Any:
    if wrappers := environment.get("wrappers"):
        raise SimulatorError(
            f"The data was recorded with wrappers or settings that {environment['id']} alone lacks "
            f"({', '.join(wrappers)}), and rlhub imports no code that data names. "
            "In Python, give train or evaluate a function that builds the wrapped environment as env=."
        )
    if environment.get("max_episode_steps"):
        settings.setdefault("max_episode_steps", environment["max_episode_steps"])
    env = _make_registered(environment["id"], settings)
    if stands_in_for_d4rl(environment):
        move_as_in_mujoco_2(env.unwrapped)
    return env


def _make_registered(name: str, settings: dict[str, Any]) -> Any:
    import gymnasium

    if ":" in name:
        raise SimulatorError(
            f"The environment id {name!r} would import a module. Import it yourself, and pass the plain id."
        )
    broken = []
    for package in () if name in gymnasium.registry else _REGISTERING_PACKAGES:
        try:
            importlib.import_module(package)
        except Exception as error:  # It only matters if this id is the package's.
            if not (isinstance(error, ModuleNotFoundError) and error.name == package):
                broken.append(f"{package} failed to import ({error!r:.200})")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*is out of date")  # The version is the data's choice.
            return gymnasium.make(name, **settings)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        remedy = 'Install the simulator, for MuJoCo with `pip install "rlhub[mujoco]"`.'
        raise SimulatorMissingError(f"Cannot make the environment {name}: {error} {remedy}") from error
    except Exception as error:
        if isinstance(error, gymnasium.error.Error) and name not in gymnasium.registry:
            if broken:
                remedy = f"{'. '.join(broken)}. If it has this id, install it again."
                raise SimulatorMissingError(f"Cannot make the environment {name}: {error} {remedy}") from error
            remedy = "Check the id, and install and import the package that registers it."
            raise SimulatorError(f"Cannot make the environment {name}: {error} {remedy}") from error
        remedy = "Check its settings, and that the versions of its packages work together."
        raise SimulatorFailedError(f"Cannot make the environment {name}: {error!r:.500}. {remedy}") from error
