"""From an id to an `environment` entry, and from an entry to its simulator."""

import importlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rlhub.core import spaces
from rlhub.dataset.old_entries import corrected
from rlhub.dataset.simulators import LIBRARIES, registered
from rlhub.dataset.simulators.entries import entry_for_id, settings_to_show
from rlhub.errors import SimulatorError, UsageError, check_text, unknown_choice

SPLITS = ("train", "validation", "test")
LONGEST_EPISODE = 108_000
"""The limit of an environment that has no time limit of its own. It is Atari's usual cap."""


def showing(environment: Mapping[str, Any] | None, space: spaces.Space | None) -> Mapping[str, Any] | None:
    """The entry, set to give the fields of this observation space."""
    if not (environment and space and (settings := settings_to_show(environment.get("library"), space))):
        return environment
    whole = corrected(environment)
    return {**whole, "kwargs": {**whole["kwargs"], **settings}}


def environment_named(name: str, own: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """The entry for an id. The data's own has its settings too."""
    return own if own and name == own["id"] else asdict(entry_for_id(name))


def split_settings(environment: Mapping[str, Any], split: str) -> dict[str, Any]:
    if check_text("split", split) not in SPLITS:
        raise unknown_choice("split", split, SPLITS)
    splits = environment.get("splits") or {}
    if splits and split not in splits:
        raise UsageError(f"This dataset has no {split} levels. It has: {', '.join(splits)}.")
    return {**corrected(environment).get("kwargs", {}), **splits.get(split, {})}


def make_env(environment: Mapping[str, Any] | None, split: str, **kwargs: Any) -> Any:
    """One Gymnasium environment."""
    if environment is None:
        raise SimulatorError("The dataset names no environment. To train or evaluate, pass env= with a Gymnasium id.")
    environment = corrected(environment)
    settings, library = split_settings(environment, split) | kwargs, environment.get("library", "gymnasium")
    if library in LIBRARIES:
        module = importlib.import_module(f"rlhub.dataset.simulators.{LIBRARIES[library].module}")
        return module.make(environment, settings)
    if library != "gymnasium":
        raise SimulatorError(
            f"{environment['id']} runs in {library}, which rlhub cannot drive. "
            "In Python, build the environment yourself, and give train or evaluate a function that makes it as env=."
        )
    return registered.make(environment, settings)
