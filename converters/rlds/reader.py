"""One RLDS record as an episode, by what `features.json` declares."""

from typing import Any

import numpy as np

from rlhub.core.episode import ACTION, INFO, OBSERVATION, REWARD, Episode, as_flags
from rlhub.core.format import Conversion
from rlhub.core.trees import Key, Leaves, dotted, nest
from rlhub.errors import FormatError

from .._common.episode_fields import kept
from .._common.tf_example import Example
from .features import Feature
from .folder import FEATURES
from .values import UnstorableError, read_values

_IS_FIRST, IS_LAST, _IS_TERMINAL = FLAGS = (("is_first",), ("is_last",), ("is_terminal",))
_DISCOUNT: Key = (*INFO, "discount")
_METADATA: Key = ("metadata",)


def _place(feature: Feature) -> Key:
    """Where a feature goes in an episode."""
    if not feature.is_per_step:
        return _METADATA + feature.path
    key = feature.path[1:]
    is_reward = key == REWARD and feature.depth == 1 and feature.shape in ((), (1,))
    return key if is_reward or key in FLAGS or key[:1] in (OBSERVATION, ACTION) else INFO + key


def _under(leaves: Leaves, group: Key) -> Any:
    return nest({key: values for key, values in leaves.items() if key[:1] == group}).get(group[0])


class Reader:
    def __init__(self, features: list[Feature], conversion: Conversion) -> None:
        self._conversion = conversion
        declared = {_place(feature): feature for feature in features if feature.path}
        if _IS_FIRST not in declared or not any(key[:1] == OBSERVATION for key in declared):
            has = ", ".join(feature.key for feature in features[:12])
            raise FormatError(f"RLDS needs steps/is_first and steps/observation, but {FEATURES} declares {has}")
        if any(key[:2] == INFO + REWARD for key in declared):
            conversion.warn("The reward is not one number a step. It is kept as info.reward.")
        self._counter = declared.pop(_IS_FIRST)
        # Whatever keys= keeps, these decide what a last row is.
        self._signals = {key: f for key, f in declared.items() if key[:1] in (ACTION, REWARD, *FLAGS)}
        self._others = {key: f for key, f in kept(declared, conversion).items() if key not in self._signals}

    def _leaves(self, example: Example, features: dict[Key, Feature], rows: int) -> Leaves:
        leaves = {}
        for key, feature in features.items():
            try:
                values = read_values(example, feature, rows, may_stay_encoded=key[:1] == OBSERVATION)
            except UnstorableError as error:
                if key[:1] in (INFO, _METADATA):
                    self._conversion.warn(f"Skipped {dotted(INFO + key[1:])}: {error}.")
                elif self._conversion.wants(key):
                    raise FormatError(f"{error}. Load the other fields with keys=") from error
                continue
            if values is not None:
                leaves[key] = as_flags(values, key) if key in FLAGS else values
        return leaves

    def rows(self, example: Example) -> int:
        if self._counter.key not in example:
            raise FormatError(f"the record lacks {self._counter.key}")
        return len(example[self._counter.key])

    def signals(self, example: Example, rows: int) -> Leaves:
        return self._leaves(example, self._signals, rows)

    def episode(self, example: Example, signals: Leaves, rows: int, *, ends_in_final: bool, name: str) -> Episode:
        leaves = signals | self._leaves(example, self._others, rows)
        length = rows - ends_in_final
        leaves |= {key: v[:length] for key, v in leaves.items() if key[:1] in (ACTION, REWARD) or key == _DISCOUNT}
        # is_terminal describes a row's observation, which is the result of the step before it.
        terminations = leaves[_IS_TERMINAL][rows - length :] if _IS_TERMINAL in leaves else np.zeros(length, bool)
        truncations = np.zeros(length, bool)
        truncations[-1] = IS_LAST in leaves and leaves[IS_LAST][-1] and not terminations[-1]
        return Episode(
            observations=_under(leaves, OBSERVATION),
            actions=_under(leaves, ACTION),
            rewards=leaves.get(REWARD),
            terminations=terminations,
            truncations=truncations,
            infos=_under(leaves, INFO) or {},
            facts=_under(leaves, _METADATA) or {},
            name=name,
        )
