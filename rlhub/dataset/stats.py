"""Mean, standard deviation, minimum and maximum of a column, and its quantiles, in bounded memory."""

import math
from collections.abc import Sequence

import numpy as np

from rlhub.core.trees import Array, Key
from rlhub.dataset.gather import Steps, scan
from rlhub.dataset.view import View
from rlhub.errors import UsageError

_VALUES_AT_ONCE = 1 << 20
_QUANTILE_VALUES = 1 << 23
_QUANTILE_STEPS = 1_000, 1_000_000


def _check_has_steps(view: View) -> None:
    if not view.size:
        raise UsageError("The view has no steps, so it has no statistics. Select at least one episode.")


def column_statistics(view: View, key: Key) -> dict[str, Array]:
    """A column's mean, population standard deviation, minimum and maximum over the view's steps, in float64."""
    _check_has_steps(view)
    shape = view.columns[key].row_shape
    count, mean, squares = 0, np.zeros(shape), np.zeros(shape)
    low, high = np.full(shape, np.inf), np.full(shape, -np.inf)
    for steps in scan(view, [key], most=max(1, _VALUES_AT_ONCE // max(8, mean.size))):
        stored = steps.column(key)
        low, high = np.minimum(low, stored.min(axis=0)), np.maximum(high, stored.max(axis=0))
        # Each run is centred on its own mean and then merged, so a large offset costs no precision.
        values = stored.astype(np.float64)
        run_mean = values.mean(axis=0)
        values -= run_mean
        shift, total = run_mean - mean, count + len(values)
        squares = squares + np.einsum("i...,i...->...", values, values) + shift**2 * count * len(values) / total
        mean, count = mean + shift * len(values) / total, total
    found = {"mean": mean, "std": np.sqrt(squares / count), "min": low, "max": high}
    return {name: np.asarray(value) for name, value in found.items()}


def column_quantiles(view: View, key: Key, levels: Sequence[float]) -> Array:
    """A column's quantiles in float64, a row for each level. Those of a large one come from a fixed sample."""
    _check_has_steps(view)
    count = int(np.clip(_QUANTILE_VALUES // max(1, math.prod(view.columns[key].row_shape)), *_QUANTILE_STEPS))
    index = (
        np.arange(view.size)
        if view.size <= count
        else np.sort(np.random.default_rng(0).integers(view.size, size=count))
    )
    values = Steps.at(view, index).column(key).astype(np.float64, copy=False)
    return np.asarray(np.quantile(values, levels, axis=0, overwrite_input=True))
