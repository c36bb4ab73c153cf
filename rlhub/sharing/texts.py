"""A pass over a field of text or bytes, since any one value can be what a format does not hold."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rlhub.core.episode import OBSERVATION
from rlhub.core.trees import Array, Key
from rlhub.dataset.columns import Column
from rlhub.dataset.gather import Steps, scan
from rlhub.dataset.saving import steps_at_once
from rlhub.dataset.view import View


def text_fields(view: View) -> Iterator[tuple[str, Key, Iterator[Array]]]:
    """Each field of text or bytes: its table, its key, and all its rows, a few at a time."""
    for key, column in view.columns.items():
        if column.dtype.hasobject:
            yield "observations" if key[:1] == OBSERVATION else "steps", key, _step_rows(view, key)
    for key, column in view.episode_columns.items():
        if column.dtype.hasobject:
            yield "episodes", key, _episode_rows(view, column)


def _step_rows(view: View, key: Key) -> Iterator[Array]:
    for steps in scan(view, [key], most=steps_at_once(view, [key])):
        yield steps.column(key)
        if key[:1] == OBSERVATION:
            ended = steps.episode[steps.last & steps.valid]
            yield Steps(view, ended, view.lengths[ended]).column(key)


def _episode_rows(view: View, column: Column) -> Iterator[Array]:
    for episodes in np.array_split(np.arange(len(view.lengths)), len(view.lengths) // 1024 + 1):
        yield column.per_episode(episodes)


def is_utf8(item: Any) -> bool:
    """Whether this is text without half a surrogate pair."""
    return isinstance(item, str) and item.encode(errors="replace").decode() == item


def failing(view: View, test: Callable[[Any], bool]) -> list[tuple[str, Key]]:
    """The table and the key of each field with a value that fails the test."""
    return [
        (table, key) for table, key, parts in text_fields(view) if not all(all(map(test, set(p.flat))) for p in parts)
    ]
