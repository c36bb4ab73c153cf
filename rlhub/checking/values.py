"""Checks of single values: non-finite, outside their space, never changing, or never filled in."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from rlhub.checking.finding import Finding, abridged, without_steps
from rlhub.checking.scan import numeric_keys, rows_touching, rows_where, runs_of, table
from rlhub.core import spaces
from rlhub.core.episode import ACTION, OBSERVATION, REWARD
from rlhub.core.trees import Array, Key, dotted
from rlhub.core.wording import counted, listed
from rlhub.dataset.gather import Steps, spread_over
from rlhub.dataset.view import View

_DROP = "The repair leaves those transitions out, and cuts their episodes around them."
_IMPUTE = ' If NaN stands for a missing value, keep the rows and train with impute="mean".'
_FEWEST_STEPS = 20
"""With fewer, a column may well be constant by chance."""


def _is_not_finite(key: Key, steps: Steps, ahead: int) -> Array:
    return np.asarray(~np.isfinite(table(steps, key, ahead)).all(axis=1))


def non_finite(view: View) -> Iterator[Finding]:
    stored = [key for group in (OBSERVATION, ACTION, REWARD) for key in numeric_keys(view, group, "f")]
    for key in (*stored, *(key for key in view.added_keys if view.columns[key].dtype.kind == "f")):
        rows, touched = rows_touching(view, [key], partial(_is_not_finite, key))
        if len(rows):
            yield Finding(
                kind="non-finite",
                severity="error",
                message=f"{dotted(key)} is NaN or infinite in {counted(len(rows), 'row')}.",
                remedy=f"One such row turns a whole network into NaN. {_DROP}" + _IMPUTE * (key[:1] == OBSERVATION),
                rows=rows,
                _view=view,
                _repair=partial(without_steps, view, touched),
            )


def _limits(space: spaces.Space) -> tuple[Array, Array]:
    start = np.asarray(space.get("start", 0))
    match space["type"]:
        case "Box":
            return spaces.bounds(space)
        case "Discrete":
            return start, start + space["n"] - 1
        case "MultiDiscrete":
            return start, start + np.asarray(space["nvec"]) - 1
        case "MultiBinary":
            return np.asarray(0), np.asarray(1)
    return np.asarray(-np.inf), np.asarray(np.inf)


def _is_outside(key: Key, low: Array, high: Array, steps: Steps) -> Array:
    values = table(steps, key)
    slack = 1e-6 * np.maximum(1, np.abs(values)) if values.dtype.kind == "f" else 0  # Bounds are often float32.
    with np.errstate(invalid="ignore"):
        return np.asarray(((values + slack < low.ravel()) | (values - slack > high.ravel())).any(axis=1))


def _clipped(view: View, key: Key, low: Array, high: Array) -> View:
    runs = [steps.column(key) for steps in runs_of(view, [key])]
    values = np.concatenate([np.clip(run, low, high).astype(run.dtype) for run in runs])
    return view.with_columns({key: values}, replacing=key)


def actions_outside_space(view: View) -> Iterator[Finding]:
    declared = spaces.leaf_spaces(view.about["action_space"], ACTION)
    for key in (key for key in numeric_keys(view, ACTION) if key in declared):
        space, (low, high) = declared[key], _limits(declared[key])
        if not (np.isfinite(low).any() or np.isfinite(high).any()):
            continue
        if len(rows := rows_where(view, [key], partial(_is_outside, key, low, high))):
            is_box = space["type"] == "Box"
            yield Finding(
                kind="action-outside-space",
                severity="error",
                message=f"{dotted(key)} is outside {spaces.summary(space)} in {counted(len(rows), 'row')}.",
                remedy="The repair clips them, which is right if the environment did so too." if is_box else _DROP,
                rows=rows,
                _view=view,
                _repair=partial(_clipped, view, key, low, high) if is_box else partial(without_steps, view, rows),
            )


def _constant_dimensions(view: View, key: Key, *, is_frames: bool) -> Array:
    """The dimensions of a field that never change. Frames count only as a whole, since a border is no fault."""
    first = table(Steps.at(view, np.zeros(1, np.int64)), key)
    same, is_settled = np.ones(first.shape[1], bool), np.all if is_frames else np.any
    for steps in runs_of(view, [key]):
        same &= (table(steps, key) == first).all(axis=0)
        if not is_settled(same):
            return np.empty(0, np.int64)
    # Many tasks pay the same reward for each step, and there the length is what counts.
    return np.flatnonzero(same & (key != REWARD or first[0] == 0))


def constant_columns(view: View) -> Iterator[Finding]:
    frames = set(view.frame_keys)
    for key in (key for group in (OBSERVATION, ACTION, REWARD) for key in numeric_keys(view, group)):
        if view.size >= _FEWEST_STEPS and len(dimensions := _constant_dimensions(view, key, is_frames=key in frames)):
            is_whole = len(dimensions) == np.prod(view.columns[key].row_shape)
            noun = "dimension" if len(dimensions) == 1 else "dimensions"
            part = "" if is_whole else f" in {noun} {abridged(dimensions)}"
            yield Finding(
                kind="constant-column",
                severity="warning",
                message="reward is always 0." if key == REWARD else f"{dotted(key)} never changes{part}.",
                remedy="Only imitation can learn from this. Supply rewards with relabel()."
                if key == REWARD
                else "Check that it was recorded. Leave a field out with keys=, and never divide by its standard "
                "deviation.",
                rows=np.empty(0, np.int64),
                _view=view,
            )


def _is_blank(keys: list[Key], steps: Steps, ahead: int) -> Array:
    tables = (table(steps, key, ahead) for key in keys)
    # On bytes, max is many times as fast as any.
    return np.asarray(~np.any([t.max(axis=1) if t.dtype == np.uint8 else t.any(axis=1) for t in tables], axis=0))


def _is_blank_after_start(keys: list[Key], steps: Steps, ahead: int) -> Array:
    """Which rows are all zeros. Some tasks start at the origin, so a first row counts only if the next is too."""
    blank = _is_blank(keys, steps, ahead)
    if not ahead and (firsts := blank & (steps.step == 0)).any():
        blank[firsts] = _is_blank(keys, Steps.at(steps.view, steps.index[firsts]), 1)
    return blank


def zero_rows(view: View) -> Iterator[Finding]:
    vectors = numeric_keys(view, OBSERVATION, "f")
    steps = spread_over(view, vectors)
    sample = [table(steps, key) for key in vectors]
    # Among whole numbers, such as the cells of a grid, or in one dimension, zero is an ordinary state.
    is_telling = sum(int((values != np.round(values)).any(axis=0).sum()) for values in sample) >= 2
    groups = [vectors] if is_telling else []
    groups += [[key] for key in view.frame_keys]
    for keys in groups:
        rows, touched = rows_touching(view, keys, partial(_is_blank_after_start, keys))
        if 0 < len(rows) < view.size:  # With all rows, it is a constant column.
            yield Finding(
                kind="zero-rows",
                severity="error" if keys is vectors else "warning",
                message=f"{listed(map(dotted, keys))} is all zeros in {counted(len(rows), 'row')}.",
                remedy=f"That is how padding, dropped frames and unfilled buffers look. {_DROP}",
                rows=rows,
                _view=view,
                _repair=partial(without_steps, view, touched),
            )
