"""The one gather: some steps of a view, and the value of any batch key at them.

It also runs on tensors, over a view on a device. So it calls only `view.xp` and what arrays and tensors share.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from rlhub.core.episode import ACTION, FINAL_INFO, INFO, NEXT, OBSERVATION, REWARD, TERMINATED, TRUNCATED
from rlhub.core.trees import Array, Key
from rlhub.dataset.columns import Column, Layout
from rlhub.dataset.view import View

T = TypeVar("T")

FLAG_KEYS: list[Key] = [("next", "terminated"), ("next", "truncated"), ("next", "done")]
_SCAN_BYTES = 16 << 20


class lazy(Generic[T]):
    """`cached_property` without its lock, which is slow and which a fork can leave held."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, _owner: type | None = None) -> T:
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value


class Steps:
    """Steps in an array of any shape. `episode` broadcasts against `step`, the position within it."""

    def __init__(self, view: View, episode: Array, step: Array) -> None:
        self.view, self.episode, self.step = view, episode, step
        self._rows: dict[Layout, Array] = {}

    @staticmethod
    def at(view: View, index: Array) -> "Steps":
        episode = view.xp.searchsorted(view.starts, index, side="right") - 1
        return Steps(view, episode, index - view.starts.take(episode))

    def moved_to(self, step: Array) -> Self:
        """Other steps of the same episodes. `step` may have further axes at its end."""
        return type(self)(self.view, widened(self.episode, step), step)

    @lazy
    def index(self) -> Array:
        index: Array = self.view.starts.take(self.episode) + self.step
        return index

    @lazy
    def last_step(self) -> Array:
        return self.view.lengths.take(self.episode) - 1

    @lazy
    def last(self) -> Array:
        last: Array = self.step == self.last_step
        return last

    @lazy
    def valid(self) -> Array:
        """Whether the next observation is known."""
        valid: Array = ~self.last | self.view.final_known.take(self.episode)
        return valid

    @lazy
    def reward(self) -> Array:
        return self.column(REWARD)

    @lazy
    def terminated(self) -> Array:
        return self.column(TERMINATED)

    @lazy
    def truncated(self) -> Array:
        truncated: Array = self.column(TRUNCATED) | (self.last & ~self.terminated)
        return truncated

    @lazy
    def done(self) -> Array:
        done: Array = self.terminated | self.truncated
        return done

    def _rows_in(self, layout: Layout) -> Array:
        first_rows = layout.first_rows
        rows = self.index if first_rows is self.view.starts else first_rows.take(self.episode) + self.step
        self._rows[layout] = rows
        return rows

    def column(self, key: Key, ahead: int | Array = 0) -> Array:
        """A stored column's rows at these steps, or `ahead` rows later."""
        column = self.view.columns[key]
        rows = self._rows.get(column.layout)
        if rows is None:
            rows = self._rows_in(column.layout)
        if not isinstance(ahead, int) or ahead != 0:
            rows = rows + ahead
        return column.take(rows, self.episode)

    def read(self, key: Key) -> Array:
        """The value of a batch key. Each call gives an array of its own."""
        match key:
            case ("next", "observation" | "info_inputs", *_):
                return self.column(key[1:], ahead=1)
            case ("next", "action", *_):
                return self.column(key[1:], ahead=~self.last)  # A last step has none, and repeats its own.
            case ("next", "info", *name):  # Only on the host, since the number of last steps depends on the data.
                values = self.column(key[1:], ahead=~self.last)
                ended = np.broadcast_to(self.episode, self.step.shape)[self.last]
                values[self.last] = self.view.episode_columns[*FINAL_INFO, *name].per_episode(ended)
                return values
            case ("next", "reward" | "terminated" | "truncated" | "done" | "last" | "valid" as signal):
                signals: Array = self.view.xp.array(getattr(self, signal)[..., None])
                return signals
            case ("index" | "episode" | "step" as position,):
                numbers: Array = self.view.xp.empty(self.step.shape, self.view.xp.int64)
                numbers[...] = getattr(self, position)
                return numbers
        return self.column(key)

    def ask(self, key: Key) -> "Array | Asked":
        """As `read`, except that frames of video are only named, for `answered` to decode."""
        is_next = key[:1] == NEXT
        column = self.view.columns.get(key[is_next:])
        if column is None or not column.decodes_video:
            return self.read(key)
        return Asked(column, self._rows_in(column.layout) + is_next, self.episode)

    def read_all(self, keys: Iterable[Key]) -> dict[Key, Array]:
        return answered({key: self.ask(key) for key in keys})


class Asked(NamedTuple):
    column: Column
    rows: Array
    episodes: Array


def answered(values: dict[Key, Any]) -> dict[Key, Array]:
    """The values with their frames. Each camera is read once, so keys that need one group of pictures share a pass."""
    cameras: dict[Column, dict[Key, Asked]] = {}
    for key, value in values.items():
        if isinstance(value, Asked):
            cameras.setdefault(value.column, {})[key] = value
    for column, asked in cameras.items():
        rows = np.concatenate([one.rows.ravel() for one in asked.values()])
        episodes = np.concatenate([np.broadcast_to(one.episodes, one.rows.shape).ravel() for one in asked.values()])
        frames = column.take(rows, episodes)
        for key, one in asked.items():
            values[key], frames = (
                frames[: one.rows.size].reshape(one.rows.shape + column.row_shape),
                frames[one.rows.size :],
            )
    return values


def widened(values: Array, like: Array) -> Array:
    """`values` with axes of one added at its end, so that it broadcasts against `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def transition_keys(view: View) -> list[Key]:
    """The keys of a plain batch."""
    observations = view.keys_under(OBSERVATION)
    following = [NEXT + key for key in (*observations, *view.keys_under(REWARD))]
    return [*observations, *view.keys_under(ACTION), *view.added_keys, *following, *FLAG_KEYS, ("index",)]


def all_keys(view: View) -> list[Key]:
    """The keys that indexing gives."""
    next_infos = [NEXT + INFO + key[1:] for key in view.episode_columns if key[:1] == FINAL_INFO]
    positions: list[Key] = [("episode",), ("step",), ("next", "last"), ("next", "valid")]
    return [*transition_keys(view), *positions, *view.keys_under(INFO), *next_infos]


def episode_table(view: View) -> dict[Key, Array]:
    """What there is one of for each episode, in arrays of its own."""
    index = {"start": view.starts, "length": view.lengths, "final_known": view.final_known}
    numbers = np.arange(len(view.lengths))
    others = {key: column.per_episode(numbers) for key, column in view.episode_columns.items() if key[:1] != FINAL_INFO}
    return {(name,): values.copy() for name, values in index.items()} | others


def row_bytes(view: View, keys: Iterable[Key]) -> int:
    """About how many bytes one step takes in a batch with these keys."""
    columns = (view.columns.get(key[1:] if key[:1] == NEXT else key) for key in keys)
    return sum(column.row_bytes if column else 8 for column in columns)


def scan(view: View, keys: Iterable[Key], most: int | None = None) -> Iterator[Steps]:
    """All steps in order, in runs small enough that reading `keys` takes bounded memory."""
    size = most or max(1, _SCAN_BYTES // (row_bytes(view, keys) + 64))
    for start in range(0, view.size, size):
        # Steps in order need no search of their own.
        stop = min(start + size, view.size)
        first, end = np.searchsorted(view.starts, [start, stop - 1], side="right") - (1, 0)
        starts = view.starts[first:end]
        counts = np.diff(starts.clip(min=start), append=stop)
        yield Steps(view, np.arange(first, end).repeat(counts), np.arange(start, stop) - starts.repeat(counts))


def spread_over(view: View, keys: Iterable[Key], most: int = 50_000) -> Steps:
    """A fixed random sample of the steps, in order, that is small enough to hold with `keys`."""
    count = min(most, max(1, _SCAN_BYTES // 2 // (row_bytes(view, keys) + 1)), view.size)
    return Steps.at(view, np.sort(np.random.default_rng(0).choice(view.size, count, replace=False, shuffle=False)))
