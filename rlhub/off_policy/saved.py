"""Runs that are evaluated by their folders. Each keeps its results, for the report and for a sweep that resumes."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from rlhub import __version__
from rlhub.core.progress import logger
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.dataset.summary import known_name
from rlhub.errors import RlhubError
from rlhub.off_policy.comparison import ranked
from rlhub.off_policy.ope import ope
from rlhub.off_policy.results import Estimate, OffPolicyResult, Ranking, resampled_gain
from rlhub.store.manifest import digest_of
from rlhub.store.staging import new_file
from rlhub.training.runs import RunFolder

_FOLDER = "ope"


@dataclass(frozen=True)
class Saved:
    conditions: dict[str, Any]
    """The data and the options. Results with equal conditions met the same resamples, and so can be ranked."""
    result: OffPolicyResult


def _weights(folder: Path) -> str | None:
    """What identifies a finished run's weights. A run that goes on, or is replaced, leaves its results behind."""
    return (RunFolder(folder).summary() or {}).get("weights_sha256")


def _number(value: float | None) -> float:
    return math.nan if value is None else value


def _result_from(content: Mapping[str, Any], resampled: list[float | None] | None) -> OffPolicyResult:
    def estimate(ends: Mapping[str, float | None]) -> Estimate:
        return Estimate(**{name: _number(end) for name, end in ends.items()})

    found: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in content.items()
    }
    found |= {field.name: _number(found[field.name]) for field in fields(OffPolicyResult) if field.type is float}
    found |= {group: {name: estimate(own) for name, own in found[group].items()} for group in ("estimates", "gains")}
    found["logged"] = estimate(found["logged"])
    return OffPolicyResult(**found, _resampled=None if resampled is None else np.array(resampled, np.float64))


def saved_in(folder: Path) -> dict[str, Saved]:
    """The results for a run's present weights, by the digest of their conditions."""
    found, weights = {}, _weights(folder)
    for path in sorted((folder / _FOLDER).glob("*.json")):
        try:
            content = json.loads(path.read_bytes())
            if content["weights"] == weights:
                result = _result_from(content["result"], content["resampled_gain"])
                found[digest_of(content["conditions"])] = Saved(content["conditions"], result)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            logger.warning("%s cannot be read, and is left out (%r). Delete it.", path, error)
    return found


def _save(folder: Path, conditions: Mapping[str, Any], result: OffPolicyResult) -> None:
    if (weights := _weights(folder)) is None:
        return
    gains = resampled_gain(result)
    resampled = None if gains is None else [gain if math.isfinite(gain) else None for gain in gains.tolist()]
    content = {"weights": weights, "conditions": conditions, "result": result.as_json(), "resampled_gain": resampled}
    try:
        with new_file(folder / _FOLDER / f"{digest_of(conditions)[:16]}.json", overwrite=True) as staged:
            staged.write_text(json.dumps(content), "utf-8")
    except (RlhubError, OSError) as error:  # Someone else's run can still be evaluated.
        logger.warning("The result is not kept with the run, so its report will not have it. %s", error)


def _spelt(option: Any) -> Any:
    if isinstance(option, np.generic | np.ndarray):
        return option.tolist()
    return os.fspath(option) if isinstance(option, os.PathLike) else type(option).__name__


def rank_runs(
    policies: Mapping[str, Any],
    folders: Mapping[str, Path],
    dataset: Dataset,
    options: Mapping[str, Any],
    *,
    checkpoint: str | None = None,
    reuses: bool = False,
) -> Ranking:
    """`ope` with these options, by default at the gamma that the runs share. `reuses` takes the results they kept."""
    gammas = {RunFolder(folders[name]).description()["settings"]["gamma"] for name in policies}
    options = {"gamma": gammas.pop(), **options} if len(gammas) == 1 else options
    telling = {name: value for name, value in options.items() if name != "device" and (name, value) != ("seed", 0)}
    conditions = {
        "dataset": {"name": known_name(view_behind(dataset)), "digest": dataset.digest},
        "options": json.loads(json.dumps(telling | ({"checkpoint": checkpoint} if checkpoint else {}), default=_spelt)),
        "rlhub": __version__,
    }
    results, key = {}, digest_of(conditions)
    # A logging policy may have changed under the same name.
    if reuses and isinstance(options.get("propensity"), str | float | int | None):
        results = {name: own[key].result for name in policies if key in (own := saved_in(folders[name]))}
    if missing := {name: policy for name, policy in policies.items() if name not in results}:
        for name, result in ope(missing, dataset, **options).items():
            _save(folders[name], conditions, result)
            results[name] = result
    return ranked({name: results[name] for name in policies})
