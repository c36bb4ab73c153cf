"""Checks of where episodes end: time limits stored as terminals, and resets with no flag at all."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from rlhub.checking.finding import Finding, cut_after
from rlhub.checking.scan import numeric_keys, rows_where, runs_of, table
from rlhub.core.episode import OBSERVATION, TERMINATED, TRUNCATED
from rlhub.core.trees import Array, Key
from rlhub.core.wording import counted
from rlhub.dataset.gather import Steps, spread_over
from rlhub.dataset.summary import ends_terminated
from rlhub.dataset.view import View

_JUMP = 4.0
"""A jump is this many times the usual surprise. For Gaussian noise that is over six standard deviations."""


def _as_truncated(view: View, rows: Array) -> View:
    for key, value in ((TERMINATED, False), (TRUNCATED, True)):
        flags = np.concatenate([steps.column(key) for steps in runs_of(view, [key])])
        flags[rows] = value
        view = view.with_columns({key: flags}, replacing=key)
    return view


def time_limits(view: View) -> Iterator[Finding]:
    longest = int(view.lengths.max())
    is_longest = view.lengths == longest
    if not ends_terminated(view)[is_longest].all():
        return  # The source can tell the two endings apart, so these terminations are real.
    count, just_short = int(is_longest.sum()), int((view.lengths == longest - 1).sum())
    environment = view.about["environment"]
    is_declared = environment is not None and longest == environment.get("max_episode_steps")
    piles_up = longest >= 10 and count >= max(2, len(view.lengths) / 100, 3 * just_short)
    if piles_up or (is_declared and count > just_short):
        rows = (view.starts + view.lengths - 1)[is_longest]
        verb = "terminates" if count == 1 else "terminate"
        yield Finding(
            kind="time-limit-as-terminal",
            severity="error" if is_declared else "warning",
            message=f"{count:,} of {counted(len(view.lengths), 'episode')} {verb} "
            f"at exactly {counted(longest, 'step')}, "
            + ("the environment's time limit." if is_declared else "and none is longer. That looks like a time limit."),
            remedy=f"Values should bootstrap there. The repair, like time_limit={longest}, makes them truncations.",
            rows=rows,
            _view=view,
            _repair=partial(_as_truncated, view, rows),
        )


def _states(steps: Steps, keys: list[Key], ahead: int | Array) -> Array:
    return np.concatenate([table(steps, key, ahead) for key in keys], axis=1, dtype=np.float64)


def _surprise(steps: Steps, keys: list[Key]) -> tuple[Array, Array, Array]:
    """Three tables with a row a step: the surprise, the disagreement and the next state.

    The surprise is how far a step's change is from the mean of the changes before and after it, so smooth motion
    has little, however fast it is. The disagreement is half the difference between those two changes.
    """
    room = steps.last_step - steps.step + steps.view.final_known[steps.episode]
    before, here = _states(steps, keys, -np.minimum(steps.step, 1)), _states(steps, keys, 0)
    there, after = _states(steps, keys, np.minimum(room, 1)), _states(steps, keys, np.minimum(room, 2))
    earlier, later = here - before, after - there
    surprise = np.abs(there - here - (earlier + later) / 2)
    surprise[(steps.step == 0) | (room < 2)] = np.nan
    return surprise, np.abs(later - earlier) / 2, there


def _start_region(view: View, keys: list[Key], spread: Array) -> tuple[Array, Array]:
    episodes = np.unique(np.linspace(0, len(view.lengths) - 1, 1000).astype(np.int64))
    firsts = _states(Steps(view, episodes, np.zeros_like(episodes)), keys, 0)
    low, high = firsts.min(axis=0), firsts.max(axis=0)
    margin = (high - low) * 0.25 + spread * 1.5 / len(episodes) + 1e-6  # Few starts say little about the others.
    return low - margin, high + margin


def _reset_rows(view: View, keys: list[Key]) -> Array:
    surprise, _, states = _surprise(spread_over(view, keys), keys)
    known = np.isfinite(surprise).all(axis=1)
    if known.sum() < 20:
        return np.empty(0, np.int64)
    states, changes = states[known], np.abs(np.diff(states[known], axis=0))
    usual = np.maximum(np.quantile(surprise[known], 0.9, axis=0), 0.05 * states.std(axis=0))
    # Switches and cells jump by nature, so only what takes many values, and mostly moves, is evidence.
    values = (np.diff(np.sort(states, axis=0), axis=0) != 0).sum(axis=0)
    flows = (values >= 8) & ((changes > 0).mean(axis=0) > 0.5)
    low, high = _start_region(view, keys, states.std(axis=0))
    starts_stand_out = ((states >= low) & (states <= high)).all(axis=1).mean() < 0.5

    def is_reset(steps: Steps) -> Array:
        surprise, disagreement, there = _surprise(steps, keys)
        jumps = ((surprise > _JUMP * np.maximum(usual, disagreement)) & flows).sum(axis=1)
        # An impact or a wrapped angle moves a few dimensions. A reset moves most, or lands where episodes start.
        lands_at_start = ((there >= low) & (there <= high)).all(axis=1)
        is_most = (jumps > flows.sum() / 2) & (lands_at_start | (len(view.lengths) < 10))
        return np.asarray(
            is_most | ((jumps >= (1 if len(view.lengths) >= 5 else 2)) & lands_at_start & starts_stand_out)
        )

    return rows_where(view, keys, is_reset)


def unflagged_resets(view: View) -> Iterator[Finding]:
    keys = [key for key in numeric_keys(view, OBSERVATION, "f") if len(view.columns[key].row_shape) < 3]
    with np.errstate(invalid="ignore", over="ignore"):
        rows = _reset_rows(view, keys) if keys else ()
    if len(rows):
        yield Finding(
            kind="unflagged-reset",
            severity="warning",
            message=f"After {counted(len(rows), 'row')} the state jumps as at a reset, and no episode ends.",
            remedy="Values would flow from one episode into another. The repair ends an episode at each.",
            rows=np.asarray(rows),
            _view=view,
            _repair=partial(cut_after, view, np.asarray(rows)),
        )
