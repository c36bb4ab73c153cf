"""What a policy sees and does: the data's fields in the form that networks need. A run folder keeps it as JSON."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rlhub import spaces
from rlhub.dataset.dataset import Dataset
from rlhub.episode import ACTION, OBSERVATION
from rlhub.errors import UsageError
from rlhub.progress import logger
from rlhub.reading.images import is_image
from rlhub.spaces import Space
from rlhub.training.config import Config
from rlhub.trees import Key, dotted

_MOST_CATEGORIES = 10_000


@dataclass(frozen=True, kw_only=True)
class Field:
    """One leaf of the observation or the action. `center` and `scale` have a number for each of its values."""

    key: Key
    kind: Literal["vector", "category", "image"]
    shape: tuple[int, ...]
    dtype: str
    center: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    start: int = 0
    count: int = 0

    @property
    def size(self) -> int:
        return self.count if self.kind == "category" else math.prod(self.shape)


@dataclass(frozen=True, kw_only=True)
class Task:
    observations: tuple[Field, ...]
    actions: tuple[Field, ...]
    observation_space: Space
    action_space: Space
    environment: Mapping[str, Any] | None
    reference_scores: tuple[float, float] | None

    @property
    def is_discrete(self) -> bool:
        return self.actions[0].kind == "category"

    @property
    def action_size(self) -> int:
        """How many actions there are, or how many numbers one has."""
        return sum(field.size for field in self.actions)

    @staticmethod
    def from_json(saved: Mapping[str, Any]) -> "Task":
        def restored(field: dict[str, Any]) -> Field:
            values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in field.items()}
            return Field(**values)

        leaves = {name: tuple(map(restored, saved[name])) for name in ("observations", "actions")}
        return Task(**{**saved, **leaves})


def has_discrete_actions(dataset: Dataset) -> bool:
    space = dataset._view.about["action_space"]
    if space is None:
        raise UsageError("The dataset has no actions, so no policy can be learnt from it. Load it with its actions.")
    return bool(space["type"] == "Discrete")


def task_of(dataset: Dataset, config: Config) -> Task:
    about = dataset._view.about
    if not len(dataset):
        raise UsageError("The dataset is empty: its view selects no episode. Check the selection.")
    observed = spaces.leaf_spaces(about["observation_space"], OBSERVATION)
    observations = [field for key in sorted(observed) if (field := _observation(dataset, key, observed[key], config))]
    if not observations:
        raise UsageError("The observations are all text or bytes, and networks need numbers or frames.")
    space = about["action_space"]
    if has_discrete_actions(dataset):
        actions = [_category(ACTION, space)]
    else:
        actions = [_action(dataset, key, leaf) for key, leaf in sorted(spaces.leaf_spaces(space, ACTION).items())]
    return Task(
        observations=tuple(observations),
        actions=tuple(actions),
        **{name: about[name] for name in ("observation_space", "action_space", "environment", "reference_scores")},
    )


def _category(key: Key, space: Space) -> Field:
    if space["n"] > _MOST_CATEGORIES:
        raise UsageError(f"{dotted(key)} would have {space['n']:,} categories. Load it with discrete=False.")
    return Field(key=key, kind="category", shape=(), dtype="int64", start=space["start"], count=space["n"])


def _flat(values: Any) -> tuple[float, ...]:
    return tuple(np.ravel(values).tolist())


def _finite_stats(dataset: Dataset, key: Key) -> dict[str, Any]:
    stats = {name: value.numpy() for name, value in dataset.stats(keys=[key])[key].items()}
    if not all(np.isfinite(stats[name]).all() for name in ("min", "max")):
        raise UsageError(
            f"{dotted(key)} holds non-finite values (NaN or infinity). Leave those episodes out with select()."
        )
    return stats


def _observation(dataset: Dataset, key: Key, space: Space, config: Config) -> Field | None:
    column = dataset._view.columns[key]
    shape, dtype = column.row_shape, column.dtype
    if dtype.kind not in "biuf" or not math.prod(shape):
        logger.info("The networks do not see %s, which holds no real numbers.", dotted(key))
        return None
    if space["type"] == "Discrete":
        return _category(key, space)
    if is_image(dtype, shape) and config.encoder != "mlp":
        return Field(key=key, kind="image", shape=shape, dtype=dtype.name)
    mean, deviation = np.zeros(shape), np.full(shape, 1 / config.pixel_scale if is_image(dtype, shape) else 1.0)
    if config.normalize_observations and not is_image(dtype, shape):
        stats = _finite_stats(dataset, key)
        mean, deviation = stats["mean"], stats["std"] + 1e-3
    return Field(key=key, kind="vector", shape=shape, dtype=dtype.name, center=_flat(mean), scale=_flat(deviation))


def _action(dataset: Dataset, key: Key, space: Space) -> Field:
    """A continuous action, between its declared bounds, or where there are none between the data's extremes."""
    column = dataset._view.columns[key]
    if space["type"] not in ("Box", "Discrete"):
        raise UsageError(
            f"{dotted(key)} is {spaces.summary(space)}. The algorithms take one discrete action, or continuous ones."
        )
    stats = _finite_stats(dataset, key)
    low, high = spaces.bounds(space) if space["type"] == "Box" else (stats["min"], stats["max"])
    is_declared = (np.abs(low) < 1e30) & (np.abs(high) < 1e30)
    low, high = np.where(is_declared, low, stats["min"]), np.where(is_declared, high, stats["max"])
    return Field(
        key=key,
        kind="vector",
        shape=column.row_shape,
        dtype=column.dtype.name,
        center=_flat((high + low) / 2),
        scale=_flat((high - low) / 2),
    )
