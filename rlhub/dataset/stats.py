"""Mean, standard deviation, minimum and maximum of a column, and its quantiles, in bounded memory."""

import math
import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from rlhub.core.episode import INFO, NEXT, REWARD, SEEN, TERMINATED, TRUNCATED
from rlhub.core.progress import logger
from rlhub.core.trees import Array, Key, KeyLike, dotted, key_list
from rlhub.dataset.gather import Steps, scan
from rlhub.dataset.view import View, match_keys
from rlhub.errors import UsageError
from rlhub.store.reader import StoredLeaf
from rlhub.store.statistics import read_statistics

_VALUES_AT_ONCE = 1 << 20
_QUANTILE_VALUES = 1 << 23
_QUANTILE_STEPS = 1_000, 1_000_000
_KNOWN: weakref.WeakKeyDictionary[View, dict[Key, dict[str, Array]]] = weakref.WeakKeyDictionary()


def _check_has_steps(view: View) -> None:
    if not view.size:
        raise UsageError("The view has no steps, so it has no statistics. Select at least one episode.")


def differences(values: Array, origin: Array) -> Array:
    """`values - origin` in float64. Integers of 64 bits are taken in halves, since float64 would round them first."""
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        high, low = (
            np.subtract(*parts, dtype=np.float64)
            for parts in zip(divmod(values, 2**32), divmod(origin, 2**32), strict=True)
        )
        return np.asarray(high * 2**32 + low)
    return np.asarray(np.subtract(values, origin, dtype=np.float64))


def column_statistics(view: View, key: Key) -> dict[str, Array]:
    """A column's mean, population standard deviation, minimum and maximum over the view's steps, in float64.

    They are computed once for each view. The caller must not change them.
    """
    known = _KNOWN.setdefault(view, {})
    if key not in known:
        with np.errstate(invalid="ignore", over="ignore"):
            known[key] = _published(view, key) or _scanned(view, key)
    return known[key]


def _published(view: View, key: Key) -> dict[str, Array] | None:
    """A streamed column's statistics from its store, if the view has all of that store's steps in their order."""
    column = view.columns[key]
    if not column.is_remote:
        return None
    leaf, rows = column.leaves[0], view.starts + np.arange(len(view.starts)) * (key[:1] in SEEN)
    if isinstance(leaf, StoredLeaf) and len(column.leaves) == 1 and np.array_equal(column.layout.first_rows, rows):
        store = leaf.store
        if store.manifest["steps"] == view.size and (
            found := read_statistics(store.path, store.manifest, leaf.key[1:])
        ):
            return found
    logger.warning(
        "The statistics of %s take all of its rows, which are streamed and so are fetched now. Leave it out with "
        "keys=, or stream the whole of a store that save() or push() wrote, which has those of all but uint8 frames.",
        dotted(key),
    )
    return None


def field_statistics(view: View, keys: Iterable[KeyLike] | None) -> dict[Key, Array]:
    """A copy of each statistic, under its field's key. By default the fields are the numeric ones outside `info`."""
    numeric = {
        key: key
        for key, column in view.columns.items()
        if column.dtype.kind in "biuf" and key not in (TERMINATED, TRUNCATED)
    }
    if REWARD in numeric:
        numeric[NEXT + REWARD] = REWARD
    streamed = [key for key in view.frame_keys if view.columns[key].is_remote]
    usual = [key for key in numeric if key[:1] != INFO and key not in streamed]
    names = usual if keys is None else match_keys(key_list(keys), numeric)
    return {
        (*name, kind): values.copy()
        for name in names
        for kind, values in column_statistics(view, numeric[name]).items()
    }


def _scanned(view: View, key: Key) -> dict[str, Array]:
    _check_has_steps(view)
    # Values are taken from the first one, so a large offset costs no precision and a constant has no spread at all.
    origin = np.nan_to_num(Steps.at(view, np.zeros(1, np.int64)).column(key), posinf=0, neginf=0)
    shape = view.columns[key].row_shape
    count, mean, std = 0, np.zeros(shape), np.zeros(shape)
    low, high = np.full(shape, np.inf), np.full(shape, -np.inf)
    for steps in scan(view, [key], most=max(1, _VALUES_AT_ONCE // max(8, mean.size))):
        stored = steps.column(key)
        run_low, run_high = stored.min(axis=0).astype(np.float64), stored.max(axis=0).astype(np.float64)
        low, high = np.minimum(low, run_low), np.maximum(high, run_high)
        values = differences(stored, origin)
        run_mean = values.mean(axis=0)
        values -= run_mean
        # Squares of very small or very large numbers would leave the range of float64.
        unit = np.where(run_high > run_low, run_high - run_low, 1)
        values /= unit
        total, share = count + len(values), len(values) / (count + len(values))
        within = np.hypot(
            std * math.sqrt(1 - share), unit * np.sqrt(np.einsum("i...,i...->...", values, values) / total)
        )
        std = np.hypot(within, (run_mean - mean) * math.sqrt(share * (1 - share)))
        mean, count = mean + (run_mean - mean) * share, total
    found = {"mean": mean + origin[0], "std": std, "min": low, "max": high}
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
