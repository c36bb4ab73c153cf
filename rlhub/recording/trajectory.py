"""One episode while it is being played."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlhub.core.episode import ACTION, INFO, OBSERVATION, Episode, Warn
from rlhub.core.trees import Key, as_leaf, cast_exactly, dotted, flatten, nest
from rlhub.errors import FormatError, UsageError

UNSEEDED = -1


def check_space(space: Space[Any], key: Key) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, member in _members(space):
            check_space(member, (*key, str(name)))
    elif isinstance(space, spaces.Graph | spaces.Sequence | spaces.OneOf):
        raise UsageError(
            f"{dotted(key)} is a {type(space).__name__} space, whose values vary in shape. "
            "Wrap the environment so that it pads them to one shape."
        )


def _members(space: Any) -> Any:
    return space.items() if isinstance(space, spaces.Dict) else enumerate(space)


def _copied(space: Space[Any], value: Any, key: Key, row: int | None) -> dict[Key, Any]:
    """The leaves of a value, or of one row of a batch. They are copies, since environments reuse their arrays."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        leaves: dict[Key, Any] = {}
        for name, member in _members(space):
            leaves |= _copied(member, value[name], (*key, str(name)), row)
        return leaves
    array = np.array(as_leaf(value if row is None else value[row], key))
    if space.shape is not None and array.size == np.prod(space.shape):
        array = array.reshape(space.shape)
    # A list of Python numbers becomes the space's dtype, but never at the cost of a digit.
    exact = None if array.dtype.hasobject or space.dtype is None else cast_exactly(array, space.dtype)
    return {key: array if exact is None else exact}


class Trajectory:
    """One episode while it is played. `row` says which row of a vector environment's batch a value is in."""

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], metadata: Mapping[str, Any]) -> None:
        self._spaces, self._metadata = {OBSERVATION: observation_space, ACTION: action_space}, metadata
        self._rows: dict[Key, list[Any]] = defaultdict(list)
        self._infos: dict[Key, dict[int, Any]] = defaultdict(dict)
        self._outcomes: list[tuple[float, bool, bool]] = []
        self._seen = 0

    @property
    def has_steps(self) -> bool:
        return self._seen > 1

    def copy_of(self, field: Key, value: Any, row: int | None = None) -> dict[Key, Any]:
        return _copied(self._spaces[field], value, field, row)

    def see(self, observation: Any, info: Mapping[str, Any], row: int | None = None) -> None:
        self._append(self.copy_of(OBSERVATION, observation, row))
        for key, value in flatten(info, INFO).items():
            self._infos[key][self._seen] = copy.deepcopy(value) if isinstance(value, np.ndarray | list) else value
        self._seen += 1

    def act(self, action: dict[Key, Any], reward: Any, terminated: Any, truncated: Any) -> None:
        if np.size(reward) != 1:
            raise FormatError(f"A reward must be one number, not {np.size(reward)}. Put the parts into the info.")
        self._append(action)
        self._outcomes.append((float(np.asarray(reward).item()), bool(terminated), bool(truncated)))

    def _append(self, leaves: dict[Key, Any]) -> None:
        for key, value in leaves.items():
            self._rows[key].append(value)

    def episode(self, warn: Warn, *, final_known: bool = True) -> Episode:
        length = self._seen - 1  # Ctrl-C can land between an action and its observation.
        fields = {
            key: _stacked(rows[: length + (final_known and key[:1] == OBSERVATION)], key)
            for key, rows in self._rows.items()
        }
        infos, metadata = {}, {(*INFO, name): value for name, value in self._metadata.items()}
        for key, by_step in self._infos.items():
            if all(step in by_step for step in range(1, length + 1)):
                infos[key] = [by_step[step] for step in range(0 if 0 in by_step else 1, length + 1)]
            elif by_step.keys() in ({0}, {length}):
                metadata.setdefault(key, *by_step.values())
            else:
                warn(f"Skipped {dotted(key)}: only some steps have it.")
        rewards, terminations, truncations = map(np.array, zip(*self._outcomes[:length], strict=True))
        trees = nest(fields)
        return Episode(
            observations=trees[OBSERVATION[0]],
            actions=trees[ACTION[0]],
            rewards=rewards,
            terminations=terminations,
            truncations=truncations,
            infos=nest(infos).get(INFO[0], {}),
            metadata=nest(metadata)[INFO[0]],
        )


def _stacked(rows: list[Any], key: Key) -> Any:
    try:
        return np.stack(rows)
    except ValueError as error:
        raise FormatError(f"{dotted(key)} changes its shape within an episode. Pad it to one shape.") from error
