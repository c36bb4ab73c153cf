"""Whether a dataset's `environment` entry can be scored, by which rule, and on which scale."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from rlhub.core.spec import DatasetSpec
from rlhub.dataset.old_entries import corrected
from rlhub.dataset.simulators import LIBRARIES, Library
from rlhub.dataset.simulators.entries import SCORED_BY_BEST_REWARD


def can_be_scored(environment: Mapping[str, Any] | None) -> bool:
    """Whether rlhub drives this entry's simulator, once its extra is installed. None is imported to find out."""
    if not (environment := corrected(environment)):
        return False
    library = environment.get("library", "gymnasium")
    return library in LIBRARIES or (library == "gymnasium" and not environment.get("wrappers"))


def id_can_be_scored(spec: DatasetSpec) -> bool | None:
    """None for Minari's ids, whose environment is only known from their files."""
    if spec.format == "minari":
        return None
    return spec.environment is not None and can_be_scored(asdict(spec.environment))


def _library_of(environment: Mapping[str, Any] | None) -> Library | None:
    return LIBRARIES.get(corrected(environment).get("library")) if environment else None


def scores_by_success(environment: Mapping[str, Any] | None) -> bool:
    library = _library_of(environment)
    return bool(library and library.scores_by_success)


def scores_by_best_reward(environment: Mapping[str, Any] | None) -> bool:
    return environment is not None and environment["id"] in SCORED_BY_BEST_REWARD


def reward_limit(environment: Mapping[str, Any] | None) -> float:
    """The size to which the simulator's rewards were clipped in the data."""
    library = _library_of(environment)
    return library.reward_limit if library else np.inf


def normalized_score(reference: Sequence[float] | None, returns: Any) -> Any:
    """Returns on the scale where the references are 0 and 100, or None without references."""
    if reference is None:
        return None
    low, high = reference
    values = np.asarray(returns, dtype=np.float64) if isinstance(returns, Sequence) else returns
    return 100 * ((values - low) / (high - low))
