"""One field that a policy sees or gives: its kind, its shape, and its scaling as the data has it."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from rlhub.core import spaces
from rlhub.core.episode import INFO_INPUTS, OBSERVATION
from rlhub.core.images import is_image
from rlhub.core.spaces import Space
from rlhub.core.trees import Array, Key, dotted
from rlhub.core.wording import listed
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.dataset.scaling import Scaling, finite_statistics, scaling_of, whole_center
from rlhub.dataset.view import View
from rlhub.errors import DataWarning, UsageError
from rlhub.training.categories import Vocabulary
from rlhub.training.config import Config
from rlhub.training.imputing import check_complete, filled_in, imputation_of
from rlhub.training.info_inputs import fields_in, usage_of
from rlhub.training.sentences import words_of

_MOST_CATEGORIES = 10_000
_LEAST_LIMIT = 10.0


@dataclass(frozen=True, kw_only=True)
class TensorSpec:
    """One leaf of the observation or the action. `center` and `scale` have a number for each of its values."""

    key: Key
    kind: Literal["vector", "category", "image", "text"]
    shape: tuple[int, ...]
    dtype: str
    center: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    """0 for a constant."""
    limit: tuple[float, ...] = ()
    """How far from 0 a scaled value may be. A dimension that hardly varied in the data could else swamp the rest."""
    is_double: bool = False
    """Whether the values must keep float64's precision until they are scaled."""
    start: int | tuple[int, ...] = 0
    """A category's first value. A multi-discrete action has one for each dimension."""
    count: int | tuple[int, ...] = 0
    """How many values a category has, likewise."""
    labels: tuple[str, ...] = ()
    """The categories of an observation that is text."""
    takes_missing: bool = False
    """Whether an empty cell is such a category, or an unknown one, and no error."""
    fill: tuple[float, ...] = ()
    """What stands in for NaN in each value, if the run imputes."""
    flagged: tuple[int, ...] = ()
    """The values that were ever missing in the data. Networks see one more number for each: 1 where it is missing."""

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.labels)

    def encoded(self, values: Array) -> Array:
        """Values as a dataset has them, with codes in place of text."""
        return self.vocabulary.encoded(values) if self.labels and values.dtype.kind in "OU" else values

    @property
    def has_whole_center(self) -> bool:
        """Whether an observation is centred in integers, as nanosecond timestamps must be."""
        return self.is_double and self.dtype == "int64" and self.key[:1] == OBSERVATION

    @property
    def counts(self) -> tuple[int, ...]:
        return self.count if isinstance(self.count, tuple) else (self.count,)

    @property
    def size(self) -> int:
        return sum(self.counts) if self.kind == "category" else math.prod(self.shape) + len(self.flagged)

    @property
    def scaled_shape(self) -> tuple[int, ...]:
        """The shape that networks see: a category is one-hot, and a lone number or one with indicators a vector."""
        return (self.size,) if self.kind == "category" or self.flagged or not self.shape else self.shape


@dataclass(frozen=True, kw_only=True)
class InfoSpec(TensorSpec):
    """One of the `info_inputs`. Text has the shape of its vector, and a category is text of one word."""

    varies: bool = False
    """Whether it ever changed within an episode."""
    is_category: bool = False
    words: tuple[str, ...] = ()
    """All that the training data had."""

    @property
    def name(self) -> str:
        return self.key[1]

    @cached_property
    def known(self) -> frozenset[str]:
        return frozenset(self.words)

    def unknown(self, words: Iterable[str]) -> list[str]:
        return [word for word in dict.fromkeys(words) if word not in self.known]


def category_of(key: Key, space: Space) -> TensorSpec:
    shape = spaces.shape_of(space)
    if space["type"] == "Discrete":
        start, count = space["start"], space["n"]
    else:  # MultiBinary has neither of these.
        start, count = (_flat(np.broadcast_to(v, shape)) for v in (space.get("start", 0), space.get("nvec", 2)))
    leaf = TensorSpec(key=key, kind="category", shape=shape, dtype="int64", start=start, count=count)
    if leaf.size > _MOST_CATEGORIES:
        raise UsageError(f"{dotted(key)} would have {leaf.size:,} categories. Load it with discrete=False.")
    return leaf


def labelled(key: Key, shape: tuple[int, ...], labels: Sequence[str]) -> TensorSpec:
    """An observation that is text, with one of these labels in each place of its shape."""
    count = (len(labels),) * math.prod(shape) if shape else len(labels)
    return TensorSpec(key=key, kind="category", shape=shape, dtype="int64", count=count, labels=tuple(labels))


def holds(outer: TensorSpec, inner: TensorSpec) -> bool:
    """Whether every value of one leaf is a value of the other."""
    if (outer.key, outer.kind, outer.shape) != (inner.key, inner.kind, inner.shape):
        return False
    first, last = (
        np.less_equal(outer.start, inner.start),
        np.add(outer.start, outer.count) >= np.add(inner.start, inner.count),
    )
    return bool(np.all(first & last))


def _flat(values: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(values).tolist())


def _vector(view: View, key: Key, scaling: Scaling) -> TensorSpec:
    column = view.columns[key]
    is_double = scaling.needs_double and column.dtype.kind != "b"
    return TensorSpec(
        key=key,
        kind="vector",
        shape=column.row_shape,
        dtype=column.dtype.name,
        center=_flat(scaling.center),
        scale=_flat(scaling.scale),
        is_double=is_double,
    )


def _normalised(view: View, key: Key, method: str) -> TensorSpec:
    scaling, stats = scaling_of(view, key, method), finite_statistics(view, key)
    reach = np.maximum(stats["max"] - scaling.center, scaling.center - stats["min"]) / scaling.divisor
    leaf = replace(_vector(view, key, scaling), limit=_flat(np.maximum(2 * reach, _LEAST_LIMIT)))
    if not leaf.has_whole_center:
        return leaf
    return replace(leaf, center=_flat(whole_center(view, key, scaling.center)))


def _numbers(view: View, key: Key, config: Config) -> TensorSpec:
    column = view.columns[key]
    if not config.impute or is_image(column.dtype, column.row_shape):
        check_complete(view, key)
        return _complete_numbers(view, key, config)
    found = imputation_of(view, key, "median" if config.impute == "median" else "mean")
    return replace(_complete_numbers(found.view, key, config), fill=_flat(found.fill), flagged=found.flagged)


def _complete_numbers(view: View, key: Key, config: Config) -> TensorSpec:
    shape, dtype = view.columns[key].row_shape, view.columns[key].dtype
    if config.normalize_observations and not is_image(dtype, shape):
        return _normalised(view, key, "minmax" if config.normalize_observations == "minmax" else "standard")
    scale = 1 / config.pixel_scale if is_image(dtype, shape) else 1.0
    return _vector(view, key, Scaling(np.zeros(shape), np.full(shape, scale)))


def observation_spec(view: View, key: Key, space: Space, config: Config) -> TensorSpec:
    """An observation that is numbers."""
    column = view.columns[key]
    shape, dtype = column.row_shape, column.dtype
    if space["type"] == "Discrete":
        return category_of(key, space)
    if is_image(dtype, shape) and config.encoder != "mlp":
        return TensorSpec(key=key, kind="image", shape=shape, dtype=dtype.name)
    return _numbers(view, key, config)


def as_filled_in(view: View, leaf: TensorSpec) -> View:
    """The view with a leaf's missing values as its networks have them."""
    return filled_in(view, leaf.key, np.reshape(leaf.fill, leaf.shape)) if leaf.fill else view


def infos_of(dataset: Dataset, config: Config) -> tuple[InfoSpec, ...]:
    """The `info_inputs` of a dataset that `with_info_inputs` gave."""
    view, infos = view_behind(dataset), []
    for name, is_category in fields_in(config.info_inputs).items():
        texts, varies = usage_of(view, key := (*INFO_INPUTS, name))
        shape = view.columns[key].row_shape
        if texts:
            leaf = TensorSpec(key=key, kind="text", shape=shape, dtype="float32")
        else:
            leaf = _numbers(view, key, config)
            finite_statistics(as_filled_in(view, leaf), key)
        words = sorted({word for text in texts for word in words_of(text, is_category=is_category)})
        infos.append(InfoSpec(**vars(leaf), varies=varies, is_category=is_category, words=tuple(words)))
    return tuple(infos)


def action_spec(view: View, key: Key, space: Space) -> TensorSpec:
    """A continuous action, between its declared bounds, or where there are none between the data's extremes."""
    if space["type"] not in ("Box", "Discrete"):
        raise UsageError(
            f"{dotted(key)} is {spaces.summary(space)}. The algorithms take a discrete or multi-discrete action, "
            "or continuous ones. Store it as one of those."
        )
    if len(labels := space.get("labels", ())) > 2:
        warnings.warn(
            f"{dotted(key)} is one of several columns of the action, so it is learnt as a number that runs through "
            f"{listed(labels)}. For a choice among combinations, join those columns into one column of words.",
            DataWarning,
            stacklevel=2,
        )
    stats = finite_statistics(view, key)
    low, high = spaces.bounds(space) if space["type"] == "Box" else (stats["min"], stats["max"])
    is_declared = (np.abs(low) < 1e30) & (np.abs(high) < 1e30)
    low, high = np.where(is_declared, low, stats["min"]), np.where(is_declared, high, stats["max"])
    return _vector(view, key, Scaling(np.asarray((high + low) / 2), np.asarray((high - low) / 2)))
