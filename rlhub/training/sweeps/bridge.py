"""All that a sweep asks of the trainer."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.dataset.dataset import Dataset
from rlhub.errors import RlhubError
from rlhub.training.algorithms import algorithm_class, algorithm_name
from rlhub.training.config import Schedule, names_of
from rlhub.training.evaluation.rollout import Evaluation
from rlhub.training.io_spec import has_discrete_actions
from rlhub.training.policy import load_policy
from rlhub.training.presets import make_plan
from rlhub.training.runs import RunFolder
from rlhub.training.trainer import Run, train


def algorithm_label(algo: Any) -> str:
    """The one spelling of an algorithm's name."""
    return algorithm_name(algo)


def portable(algo: Any) -> Any:
    """What names the algorithm in another process."""
    return algo


def setting_names(dataset: Dataset, algo: Any) -> list[str]:
    """The algorithm's and the schedule's settings."""
    kind = algorithm_class(algorithm_name(algo), is_discrete=has_discrete_actions(dataset))
    return [*names_of(kind.Config), *names_of(Schedule)]


def resolved_settings(
    dataset: Dataset, algo: Any, settings: Mapping[str, Any], options: Mapping[str, Any], folder: Path | None
) -> dict[str, Any]:
    """Every setting's typed value, checked against the defaults, the presets and the run that `folder` holds."""
    saved = RunFolder(folder).description() if folder and RunFolder(folder).holds_run else None
    given = {name: value for name, value in settings.items() if value is not None or name not in ("steps", "epochs")}
    return make_plan(dataset, algo, given, options.get("preset"), saved).settings


def train_seeds(
    dataset: Dataset, algo: Any, folders: Mapping[int, Path], settings: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[int, str | None]:
    """Train or resume these seeds, and return what went wrong for each, if anything."""
    problems: dict[int, str | None] = dict.fromkeys(folders)
    for seed, folder in folders.items():
        try:
            train(dataset, algo, out=folder, resume=True, seed=seed, **options, **settings)
        except Exception as error:  # Running out of memory in one run must not cost the others.
            problems[seed] = str(error) if isinstance(error, RlhubError) else repr(error)
    return problems


def load_run(folder: Path, algo: Any, settings: Mapping[str, Any]) -> Run:
    """The finished run that `folder` holds."""
    saved = RunFolder(folder)
    summary = saved.summary() or {}
    return Run(
        policy=load_policy(folder),
        path=folder,
        settings=saved.description()["settings"],
        metrics=saved.metrics(),
        evaluations={split: _evaluation(result) for split, result in summary["evaluations"].items()},
        summary=summary,
    )


def _evaluation(saved: Mapping[str, Any]) -> Evaluation:
    values: dict[str, Any] = {field.name: saved.get(field.name) for field in fields(Evaluation)}
    values.update(returns=np.array(saved["returns"]), lengths=np.array(saved["lengths"]))
    return Evaluation(**values)
