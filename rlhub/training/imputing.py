"""The setting `impute`: what stands in for the NaN of an input, as the training data alone has it."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rlhub.core.trees import Array, Key, dotted
from rlhub.core.wording import listed
from rlhub.dataset.alignment import leaf_spaces_of
from rlhub.dataset.columns import changed_column
from rlhub.dataset.gather import scan, spread_over
from rlhub.dataset.stats import column_statistics
from rlhub.dataset.view import View
from rlhub.errors import UsageError


@dataclass(frozen=True)
class Imputation:
    fill: Array
    """Of a row's shape."""
    flagged: tuple[int, ...]
    """The dimensions in which a value was missing, counted through the flattened row."""
    view: View
    """With the column filled in."""


def with_names(key: Key, names: list[str] | None, is_meant: Array) -> str:
    """What a message calls some dimensions of a field."""
    chosen = [name for name, flag in zip(names or (), is_meant.ravel(), strict=False) if flag and name != key[-1]]
    return dotted(key) + f" ({listed(chosen)})" * bool(chosen)


def check_complete(view: View, key: Key) -> None:
    if view.columns[key].dtype.kind == "f" and (lacks := np.isnan(column_statistics(view, key)["min"])).any():
        subject = with_names(key, leaf_spaces_of(view.about).get(key, {}).get("names"), lacks)
        raise UsageError(
            f'{subject} holds non-finite values (NaN). To fill them in, pass impute="mean" or impute="median". '
            "Or leave those episodes out with select()."
        )


def _filled_in(values: Array, *, fill: Array) -> Array:
    return np.where(np.isnan(values), fill.astype(values.dtype), values)


def filled_in(view: View, key: Key, fill: Array) -> View:
    if view.columns[key].dtype.kind != "f":
        return view
    column = changed_column(view.columns[key], partial(_filled_in, fill=fill))
    return replace(view, columns=view.columns | {key: column}, store=None)


def imputation_of(view: View, key: Key, method: str) -> Imputation:
    """A dimension that has no value at all is filled with 0. The median of much data is that of a fixed sample."""
    shape = view.columns[key].row_shape
    total, present = np.zeros(shape), np.zeros(shape, np.int64)
    low, high = np.full(shape, np.inf), np.full(shape, -np.inf)
    for steps in scan(view, [key]):
        values = steps.column(key).astype(np.float64)
        total += np.nansum(values, axis=0)
        present += np.count_nonzero(~np.isnan(values), axis=0)
        low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
    # The sum's rounding must not make a constant vary.
    fill = np.where(present > 0, np.clip(total / np.maximum(present, 1), low, high), 0.0)
    if method == "median":
        sample = spread_over(view, [key], most=1_000_000).column(key).astype(np.float64)
        fill = np.asarray(np.nanmedian(np.where(np.isnan(sample).all(axis=0), fill, sample), axis=0))
    return Imputation(fill, tuple(np.flatnonzero(present < view.size).tolist()), filled_in(view, key, fill))
