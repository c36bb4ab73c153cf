"""Episodes kept as dm_env time steps: row t holds an observation, and the action and reward that led to it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlhub.core.episode import ACTION, INFO, OBSERVATION, REWARD, TERMINATED, Episode, as_flags, check_rows, row_leaves
from rlhub.core.format import Conversion
from rlhub.core.trees import Array, Key, Leaves, nest
from rlhub.errors import FormatError

from .episode_fields import kept, observations_and_infos

_DISCOUNT: Key = ("discount",)
_IS_FIRST: Key = ("is_first",)
_CORE = {"action": ACTION, "reward": REWARD, "discount": _DISCOUNT, "is_first": _IS_FIRST, "is_terminal": TERMINATED}
_REDUNDANT = ("is_last", "step_type")
_OBSERVED: tuple[str, ...] = ("observation", "image")
_OF_THE_ACTION: Key = (*INFO, "logprob")


def is_padding(action: Array) -> bool:
    """Whether this could be the action beside a first observation, which no action led to."""
    return action.dtype.kind in "biuf" and bool(((action == 0) | (action != action)).all())


def time_step_fields(arrays: Mapping[str, Any], conversion: Conversion) -> dict[Key, Any]:
    """The arrays that have to be read, under the keys that `shifted_episode` takes."""
    if "action" not in arrays:
        raise FormatError(f"action is missing. It has: {', '.join(arrays)}")
    others = {name: values for name, values in arrays.items() if name not in (*_CORE, *_REDUNDANT)}
    # Beside frames, the simulator's state is an extra: files of one folder differ in whether they have it.
    usual = [name for name in _OBSERVED if name in others][:1]
    usual = usual or [name for name in others if not name.startswith(("log_", "logprob"))]
    core = {key: arrays[name] for name, key in _CORE.items() if name in arrays}
    return kept(observations_and_infos(others, usual, conversion) | core, conversion)


def shifted_episode(leaves: Leaves, name: str, conversion: Conversion) -> Episode:
    """The T steps in T + 1 rows, with each action and its results moved to the step that took it."""
    rows = len(row_leaves(leaves[ACTION], ACTION)[ACTION])
    per_row = {key: row_leaves(values, key)[key] for key, values in leaves.items() if key[:1] != INFO}
    check_rows(per_row, rows, "action")
    if _IS_FIRST in leaves and np.flatnonzero(leaves[_IS_FIRST]).tolist() != [0]:
        raise FormatError("is_first should be set on the first row and on no other, as in one whole episode")
    if not is_padding(leaves[ACTION][:1]):
        conversion.warn("Some episodes' first action is not zero. It was dropped all the same, as padding.")
    conversion.note("Each row's action and reward led to its observation, so they moved up to the step before.")

    steps = {key: values[1:] for key, values in per_row.items() if key[:1] != OBSERVATION}
    infos = {key: values[1:] if key == _OF_THE_ACTION else values for key, values in leaves.items() if key[:1] == INFO}
    if REWARD in steps and steps[REWARD].size > len(steps[REWARD]):
        infos[INFO + REWARD] = steps.pop(REWARD)
        conversion.warn("There are several rewards a step. They are kept as info.reward; choose one with relabel().")
    terminations = np.zeros(max(0, rows - 1), bool)
    if _DISCOUNT in steps:
        infos[INFO + _DISCOUNT] = steps[_DISCOUNT]
        terminations = as_flags(steps[_DISCOUNT] == 0, _DISCOUNT)
    if TERMINATED in steps:
        terminations = as_flags(steps[TERMINATED], TERMINATED)
    truncations = np.zeros_like(terminations)
    truncations[-1:] = ~terminations[-1:]
    return Episode(
        observations=nest(leaves).get("observation"),
        actions=steps[ACTION],
        rewards=steps.get(REWARD),
        terminations=terminations,
        truncations=truncations,
        infos=nest(infos).get("info", {}),
        name=name,
    )
