"""From defaults, presets, a saved run and the user's settings to the one set that a run uses."""

import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rlhub import registry
from rlhub.dataset.dataset import Dataset
from rlhub.dataset.facts import origin_of
from rlhub.errors import UsageError, unknown_choice
from rlhub.training.algorithms import algorithm_class, algorithm_name
from rlhub.training.algorithms.base import Algorithm
from rlhub.training.config import Config, Schedule, build, names_of
from rlhub.training.io_spec import has_discrete_actions

_DEFAULT_STEPS = 1_000_000

# A resumed run may change these: none of them alters an update.
_FREE_ON_RESUME = ("steps", "epochs", "log_every", "checkpoint_every", "eval_every", "eval_episodes", "patience")


@dataclass(frozen=True)
class Plan:
    algo: str
    algorithm: type[Algorithm]
    config: Config
    schedule: Schedule
    presets: list[dict[str, Any]]

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self.config) | asdict(self.schedule)


def _preset_id(dataset: Dataset, preset: str | None) -> str:
    if preset is not None:
        spec = None if preset == "none" else registry.find_spec(preset)
        return f"{spec.family}:{spec.id}" if spec else ""
    provenance = origin_of(dataset._view)
    return f"{provenance.get('family')}:{provenance.get('name')}"


def preset_for(name: str, algo: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The settings for a `family:id`, and where they come from."""
    tables = tomllib.loads(Path(__file__).with_name("presets.toml").read_text(encoding="utf-8"))
    settings: dict[str, Any] = {}
    applied = []
    for entry in tables["preset"]:
        own = entry.get("all", {}) | entry.get(algo, {})
        if own and any(fnmatchcase(name, pattern) for pattern in entry["datasets"]):
            settings |= own
            applied.append(
                {"name": entry["name"], "source": entry["source"], "benchmarked": entry.get("benchmarked", False)}
            )
    for pattern, (actor, critic) in tables["rebrac_penalties"].items():
        if algo == "rebrac" and fnmatchcase(name, pattern):
            settings |= {"actor_penalty": actor, "critic_penalty": critic}
    return settings, applied


def make_plan(
    dataset: Dataset, algo: str, given: Mapping[str, Any], preset: str | None, saved: Mapping[str, Any] | None
) -> Plan:
    """`saved` is the `run.json` of a run to resume. Its settings then stand in for the presets."""
    algo = algorithm_name(algo)
    algorithm = algorithm_class(algo, is_discrete=has_discrete_actions(dataset))
    known = [*names_of(algorithm.Config), *names_of(Schedule)]
    for name in given.keys() - set(known):
        raise unknown_choice(f"{algo} setting", name, known)
    if given.get("steps") is not None and given.get("epochs") is not None:
        raise UsageError("steps and epochs both say how long to train. Give one of them.")

    if saved is None:
        base, presets = preset_for(_preset_id(dataset, preset), algo)
        if dataset._view.frame_keys:  # The published CNNs are followed by one hidden layer.
            base.setdefault("hidden_sizes", (256,))
        if "hidden_sizes" in given:
            base.pop("critic_hidden_sizes", None)
    else:
        _check_same_run(saved, algo, dataset)
        base, presets = dict(saved["settings"]), saved["presets"]
    if "steps" in given or "epochs" in given:
        base |= {"steps": None, "epochs": None}
    config, schedule = build(algorithm.Config, {**base, **given}), build(Schedule, {**base, **given})
    if schedule.steps is None and schedule.epochs is None:
        schedule = replace(schedule, steps=_DEFAULT_STEPS)
    plan = Plan(algo, algorithm, config, schedule, presets)
    if saved is not None:
        _check_same_settings(saved, plan)
    return plan


def _check_same_run(saved: Mapping[str, Any], algo: str, dataset: Dataset) -> None:
    if saved["algorithm"] != algo:
        raise UsageError(f"That run trains {saved['algorithm']}, not {algo}. Choose another folder.")
    if saved["dataset"]["digest"] != dataset.digest:
        raise UsageError(
            f"That run began on another dataset (digest {saved['dataset']['digest'][:12]}, and this is "
            f"{dataset.digest[:12]}). Load the same data, or choose another folder."
        )


def _check_same_settings(saved: Mapping[str, Any], plan: Plan) -> None:
    before = asdict(build(type(plan.config), saved["settings"])) | asdict(build(Schedule, saved["settings"]))
    changed = [name for name, value in plan.settings.items() if value != before[name] and name not in _FREE_ON_RESUME]
    if (before["epochs"] is None) != (plan.schedule.epochs is None):
        changed.append("epochs")
    if changed:
        listed = ", ".join(f"{name}={before[name]}" for name in changed)
        raise UsageError(f"That run began with {listed}. Resume it with the same settings, or choose another folder.")
