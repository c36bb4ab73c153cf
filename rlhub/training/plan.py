"""From defaults, presets, an earlier run and the user's settings to the one set that a run uses."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from rlhub.dataset.dataset import view_behind
from rlhub.errors import UsageError, unknown_choice
from rlhub.training.algorithm import Algorithm
from rlhub.training.choosing import AUTO, suitable_algorithm
from rlhub.training.config import CUSTOM, Config, Schedule, as_json, build, names_of
from rlhub.training.io_spec import has_discrete_actions
from rlhub.training.job import Job
from rlhub.training.presets import preset_for, preset_id
from rlhub.training.registry import find_algorithm, imported, name_of
from rlhub.training.runs import RunFolder
from rlhub.training.saved_policy import with_encoder
from rlhub.training.warm_start import OF_OBSERVATIONS

_DEFAULT_STEPS = 1_000_000

# A resumed run may change these: they alter no update, or only its rounding, as another device would.
_FREE_ON_RESUME = {"steps", "epochs", "log_every", "checkpoint_every", "eval_every", "eval_episodes", "patience"}
_FREE_ON_RESUME |= {"validate_every", "device_sampling", "cuda_graphs", "updates_per_graph", "tf32", "bfloat16"}
_FREE_ON_RESUME |= {"simulator_timeout", "isolate_simulator"}
# Another algorithm can only take over a run's networks if it reads observations in the same way.
_OF_THE_INPUTS = ("hidden_sizes", "encoder", *OF_OBSERVATIONS, "impute", "info_inputs")


@dataclass(frozen=True)
class Plan:
    job: Job
    """With what a resumed run had, where the user left it out."""
    name: str
    algorithm: type[Algorithm]
    config: Config
    schedule: Schedule
    presets: list[dict[str, Any]]
    saved: Mapping[str, Any] | None
    """The `run.json` of the run that is resumed."""

    @property
    def settings(self) -> dict[str, Any]:
        return as_json(self.config) | as_json(self.schedule)

    @property
    def has_whole_epochs(self) -> bool:
        """Earlier releases left out an epoch's short last batch, and their runs go on in that way."""
        return self.saved is None or bool(self.saved.get("epochs_are_whole"))

    @property
    def holds_out_first(self) -> bool:
        """Whether a share is held out before the algorithm chooses its episodes. Earlier releases did so after."""
        if self.saved is not None:
            return bool(self.saved.get("held_out"))
        return isinstance(self.job.held_out, float) and all(own.num_episodes > 1 for own in self.job.datasets)

    @property
    def changed_settings(self) -> dict[str, Any]:
        defaults = {field.name: field.default for field in (*fields(self.config), *fields(self.schedule))}
        return {name: value for name, value in self.settings.items() if value != defaults[name]}


def algorithm_for(job: Job) -> tuple[str, type[Algorithm]]:
    entry = find_algorithm(job.algo)
    return entry.name, entry.for_actions(is_discrete=has_discrete_actions(job.dataset))


def setting_names(algorithm: type[Algorithm]) -> list[str]:
    return [*names_of(algorithm.Config), *names_of(Schedule)]


def make_plan(job: Job, saved: Mapping[str, Any] | None) -> Plan:
    """`saved` is the `run.json` of a run to resume. Its settings then stand in for the presets."""
    if isinstance(job.algo, str) and job.algo == AUTO:
        chosen = saved["algorithm"] if saved else suitable_algorithm(job.dataset, job.preset, job.settings)
        job = job.with_algorithm(chosen)
    name, algorithm = algorithm_for(job)
    given = _given(job.settings, name, algorithm)
    if saved is None:
        published, presets = _preset_settings(job, algorithm)
        base = dict(published)
        if "hidden_sizes" in given:
            base.pop("critic_hidden_sizes", None)
        base |= _inherited(job, name, algorithm, given)
    else:
        _check_same_run(saved, name, job)
        job = _as_it_began(job, saved)
        base, presets = with_encoder(saved["settings"], given.get("encoder"), "to resume"), saved["presets"]
    if "steps" in given or "epochs" in given:
        base |= {"steps": None, "epochs": None}
    config, schedule = build(algorithm.Config, base | given), build(Schedule, base | given)
    if schedule.steps is None and schedule.epochs is None:
        schedule = replace(schedule, steps=_DEFAULT_STEPS)
    if saved is None and (departures := _departures(config, published)):
        presets = [preset | {"but_for": departures} for preset in presets]
    if saved is None:
        decided = algorithm.settings_from(job.dataset, config)
        config = build(
            algorithm.Config, base | given | {n: v for n, v in decided.items() if getattr(config, n) is None}
        )
    plan = Plan(job, name, algorithm, config, schedule, presets, saved)
    if saved is not None:
        _check_same_settings(saved["settings"], plan)
    return plan


def _given(settings: Mapping[str, Any], name: str, algorithm: type[Algorithm]) -> dict[str, Any]:
    given = {key: value for key, value in settings.items() if value is not None or key not in ("steps", "epochs")}
    known = setting_names(algorithm)
    for key in given.keys() - set(known):
        raise unknown_choice(f"{name} setting", key, known)
    if "steps" in given and "epochs" in given:
        raise UsageError("steps and epochs both say how long to train. Give one of them.")
    if isinstance(given.get("encoder"), str) and ":" in given["encoder"]:
        given["encoder"] = imported(given["encoder"])
    return given


def _preset_settings(job: Job, algorithm: type[Algorithm]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A subclass of an algorithm that has presets gets them too, so that the two are compared alike."""
    dataset = preset_id(job.dataset, job.preset)
    common = preset_for(dataset, "")
    lineage = (preset_for(dataset, name_of(kind)) for kind in algorithm.__mro__ if issubclass(kind, Algorithm))
    base, presets = next((found for found in lineage if found != common), common)
    if view_behind(job.dataset).frame_keys and algorithm.hidden_sizes_for_frames:
        base.setdefault("hidden_sizes", algorithm.hidden_sizes_for_frames)
    return base, presets


def _departures(config: Config, published: Mapping[str, Any]) -> list[str]:
    """The algorithm's settings that are not as the presets have them, and the presets' that it does not have."""
    used, defaults = as_json(config), {field.name: field.default for field in fields(config)}
    expected = defaults | {
        name: tuple(value) if isinstance(value, list) else value for name, value in published.items()
    }
    return [name for name, value in expected.items() if name not in names_of(Schedule) and used.get(name) != value]


def _inherited(job: Job, name: str, algorithm: type[Algorithm], given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that come with the networks of `init_from`."""
    if job.start is None:
        return {}
    earlier = with_encoder(job.start.description["settings"], given.get("encoder"), job.start.label)
    names = names_of(algorithm.Config) if job.start.description["algorithm"] == name else _OF_THE_INPUTS
    return {key: earlier[key] for key in (*names, "action_scale") if key in earlier}


def _check_same_run(saved: Mapping[str, Any], name: str, job: Job) -> None:
    if saved["algorithm"] != name:
        raise UsageError(f"That run trains {saved['algorithm']}, not {name}. Choose another folder.")
    if saved["dataset"]["digest"] != job.dataset.digest:
        raise UsageError(
            f"That run began on another dataset (digest {saved['dataset']['digest'][:12]}, and this is "
            f"{job.dataset.digest[:12]}). Load the same data, or choose another folder."
        )
    if job.preset is not None and saved.get("preset") not in (None, preset_id(job.dataset, job.preset)):
        raise UsageError(
            "That run began with other presets, and keeps them. Leave preset out, or choose another folder."
        )
    plays = saved["settings"].get("eval_episodes") and job.settings.get("eval_episodes") not in (0, "0")
    is_online = saved.get("inputs", {}).get("offline_share") is not None
    if saved.get("env_is_function") and job.env is None and (plays or is_online):
        raise UsageError("That run began with a function as env=, which a folder cannot keep. Pass it again.")
    if is_online and isinstance(job.env, str) and saved["env"] not in (None, job.env):
        raise UsageError(f"That run has played in {saved['env']}. Resume it there, or choose another folder.")


def check_same_start(saved: Mapping[str, Any], job: Job) -> None:
    """A run with a checkpoint has no use for `init_from`, so it may only name the run that it did start from."""
    began, given = saved.get("init_from"), job.init_from
    if given is None or (began and not (isinstance(given, str | os.PathLike) and Path(began).is_dir())):
        return
    if not began or RunFolder(given).path.resolve() != Path(began).resolve():  # type: ignore[arg-type]
        start = f"from the run {began}" if began else "with new networks"
        raise UsageError(f"That run began {start}. Resume it in the same way, or choose another folder.")


def _as_it_began(job: Job, saved: Mapping[str, Any]) -> Job:
    """Numbers are taken from the run. Objects cannot be, so they must be passed again."""
    began = dict.fromkeys(job.inputs) | saved.get("inputs", {})
    numbers: dict[str, Any] = {
        name: value for name, value in began.items() if isinstance(value, float | list) and job.inputs[name] is None
    }
    env = job.env or saved["env"]
    job = replace(job, env=env, **numbers) if numbers or env != job.env else job
    for name, value in job.inputs.items():
        if value != began[name]:
            had = (
                f"no {name}"
                if began[name] is None
                else f"a {name}"
                if began[name] == CUSTOM
                else f"{name}={began[name]}"
            )
            raise UsageError(f"That run began with {had}. Resume it in the same way, or choose another folder.")
    return job


def _check_same_settings(saved: Mapping[str, Any], plan: Plan) -> None:
    typed = {**saved, "encoder": plan.config.encoder} if saved["encoder"] == CUSTOM else saved
    before = as_json(build(type(plan.config), typed)) | as_json(build(Schedule, saved))
    changed = [name for name, value in plan.settings.items() if value != before[name] and name not in _FREE_ON_RESUME]
    if (before["epochs"] is None) != (plan.schedule.epochs is None):
        changed.append("epochs")
    if changed:
        listed = ", ".join(f"{name}={before[name]}" for name in changed)
        raise UsageError(f"That run began with {listed}. Resume it with the same settings, or choose another folder.")
