"""The `DataLoader` of `ReplayBuffer.dataloader`.

The main process deals out positions, and a worker gathers the batch at each. So the batches do not depend on the
number of workers, and the state is one integer in the main process.
"""

import copy
import math
import sys
import warnings
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

from rlhub.errors import UsageError, check_count, check_flag, unknown_choice, wrong_type
from rlhub.replay.batch_source import BatchSource, Order
from rlhub.replay.cursor import Cursor
from rlhub.replay.distributed import started_later
from rlhub.replay.passes import MOST_WORKERS
from rlhub.replay.state import checked_state, restore, state_of
from rlhub.replay.turns import Turns

# DataLoader's other options would batch or reorder the batches.
_OPTIONS = (
    "generator",
    "multiprocessing_context",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


class _Batches(Dataset[TensorDict]):
    """A rank's batches, by order and position. A loaded state may bring a new order to workers that already run."""

    def __init__(self, cursor: Cursor, length: int) -> None:
        self.cursor, self._length = cursor, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, place: tuple[Order, int]) -> TensorDict:
        (order, position), cursor = place, self.cursor
        if order != cursor.source.order:
            cursor.seek(position, order)
        if (worker := get_worker_info()) is not None:  # The batches that follow are other workers'.
            return cursor.batch_at(position, worker.num_workers)
        cursor.position = position
        return cursor.sample()

    def __getstate__(self) -> tuple[Any, ...]:
        cursor = self.cursor
        return cursor.source.settings, cursor.rank, cursor.prefetch, state_of(cursor), self._length

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        settings, rank, prefetch, state, self._length = pickled
        self.cursor = Cursor(BatchSource(settings), rank, prefetch)
        restore(self.cursor, *checked_state(self.cursor, state))


class _Positions(DistributedSampler[tuple[Order, int]]):
    """The order and the positions of each pass.

    A rank's batches are its own already. The base class tells Lightning so, which would otherwise shard them again.
    """

    def __init__(self, batches: _Batches) -> None:
        cursor = batches.cursor
        super().__init__(batches, cursor.rank.ranks, cursor.rank.rank, shuffle=False)
        self._length, self._shard, self.turns = len(batches), cursor.rank, Turns()
        self.order, self.position = cursor.source.order, 0
        """The position is of the next batch that the training loop gets. Workers may be ahead of it."""
        self.chosen: int | None = None
        """Where the next pass starts, if `set_epoch` or a state has said so."""
        self.starts = self.loads = 0
        """How often the workers have been set to work, and a state has been loaded."""

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[tuple[Order, int]]:
        order, end = self.order, (self.position // self._length + 1) * self._length
        return ((order, position) for position in range(self.position, end))

    def next_pass(self) -> range:
        """What is left of a pass that was broken off is skipped, unless a state resumes it."""
        if complaint := started_later(self._shard):
            raise UsageError(complaint)
        first = self.position + -self.position % self._length if self.chosen is None else self.chosen
        return range(first, (first // self._length + 1) * self._length)

    def set_epoch(self, epoch: int) -> None:
        start = check_count("epoch", epoch, least=0) * self._length

        def go() -> None:
            if self.chosen is None or not start <= self.chosen < start + self._length:
                self.position = self.chosen = start

        self.turns.complete(go)


class _Pass(Iterator[TensorDict]):
    """One pass of a loader. Threads may share it, and after an interrupt it goes on with the batch that was due."""

    def __init__(self, loader: "BatchLoader") -> None:
        self._loader, self._positions = loader, loader.sampler
        self._range: range | None = None
        """It is settled with the first batch, since Lightning sets the epoch after iter()."""
        self._taken = self._fetched = self._start = self._loads = 0
        self._batches: Iterator[TensorDict] | None = None

    @property
    def position(self) -> tuple[Any, ...]:
        """All that taking a batch changes."""
        return self._range, self._taken, self._positions.position, self._positions.chosen

    @position.setter
    def position(self, earlier: tuple[Any, ...]) -> None:
        self._range, self._taken, self._positions.position, self._positions.chosen = earlier

    def __next__(self) -> TensorDict:
        return self._positions.turns.advance(self, self._take)

    def _take(self) -> TensorDict:
        positions = self._positions
        if self._range is None:
            self._range, self._loads, self._batches = positions.next_pass(), positions.loads, None
            positions.chosen = None
        position = self._range.start + self._taken
        if position == self._range.stop:
            if self._batches is not None and self._start == positions.starts:
                next(self._batches, None)  # Its workers end only once it is asked for more.
            self._batches = None
            raise StopIteration
        if self._loads != positions.loads:
            raise UsageError("A state was loaded during this pass. Iterate over the loader anew, to go on from it.")
        batch = self._fetch(position)
        self._taken += 1
        is_last = position + 1 == self._range.stop
        positions.position = positions.chosen if is_last and positions.chosen is not None else position + 1
        return batch

    def _fetch(self, position: int) -> TensorDict:
        loader, positions = self._loader, self._positions
        is_displaced = loader.persistent_workers and self._start != positions.starts  # They serve one pass at a time.
        try:
            if self._batches is None or self._fetched != position or is_displaced:
                positions.position, positions.starts = position, positions.starts + 1
                self._batches, self._start = DataLoader.__iter__(loader), positions.starts
            batch, self._fetched = next(self._batches), position + 1
        except BaseException:
            # Ctrl-C ends the workers too, so persistent ones must not be used again.
            self._batches = loader._iterator = None  # noqa: SLF001
            raise
        return batch


class BatchLoader(DataLoader[TensorDict]):
    """A `DataLoader` of a buffer's batches, which has a length and a state. `ReplayBuffer.dataloader` makes one.

    It keeps `DataLoader`'s constructor, through which Lightning copies a loader.
    """

    dataset: _Batches
    sampler: _Positions

    def __iter__(self) -> Iterator[TensorDict]:  # type: ignore[override]
        return _Pass(self)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. A state that was just loaded from within that epoch keeps its place."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """All that `load_state_dict` needs. Only the batches that were handed out count, not those made ahead."""
        positions = self.sampler

        def read() -> dict[str, Any]:
            return state_of(self.dataset.cursor) | {"position": positions.position, "batches_per_epoch": len(self)}

        return positions.turns.complete(read)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the one that the state was saved in, with any number of workers."""
        positions, cursor = self.sampler, self.dataset.cursor
        order, position, priorities = checked_state(cursor, state)
        if (length := state.get("batches_per_epoch", len(self))) != len(self):
            raise UsageError(
                f"The state was saved with batches_per_epoch {length}, but this loader has {len(self)}. "
                f"Build the loader with batches_per_epoch={length}."
            )

        def load() -> None:
            restore(cursor, order, position, priorities)
            positions.order, positions.loads = order, positions.loads + 1
            positions.position = positions.chosen = position

        positions.turns.complete(load)


def _as_it_is(batch: Any) -> Any:
    return batch


def _check_options(options: Mapping[str, Any], num_workers: int) -> None:
    """What `DataLoader` would ignore, or only fail on once it is iterated."""
    for name, value in options.items():
        if name not in _OPTIONS:
            raise unknown_choice("DataLoader option", name, _OPTIONS)
        if name in ("persistent_workers", "pin_memory"):
            check_flag(name, value)
        elif name == "timeout" and not isinstance(value, Real):
            raise wrong_type(name, "a number of seconds", value)
        elif value is None:
            continue
        elif name == "prefetch_factor":
            check_count(name, value)
        elif name == "generator" and not isinstance(value, torch.Generator):
            raise wrong_type(name, "a torch.Generator", value)
        elif name == "worker_init_fn" and not callable(value):
            raise wrong_type(name, "a function of the worker's number", value)
        if value and not num_workers and name == "worker_init_fn":
            warnings.warn("worker_init_fn has no effect without workers. Set num_workers.", stacklevel=4)
        elif value and not num_workers and name not in ("generator", "pin_memory"):
            raise UsageError(f"{name} is about workers, and there are none. Set num_workers, or leave it out.")


def loader_of(cursor: Cursor, num_workers: int, length: int | None, options: Mapping[str, Any]) -> BatchLoader:
    """A loader with a position and a seed of its own, over the tables and the priorities of a buffer's cursor."""
    if (num_workers := check_count("num_workers", num_workers, least=0)) > MOST_WORKERS:
        raise UsageError(f"num_workers is a number of processes, and {num_workers:,} are too many. Use one a core.")
    _check_options(options, num_workers)
    if cursor.passes.start.epoch or cursor.passes.start.is_within_epoch:
        warnings.warn(
            "A loader starts at position 0, and not where the buffer's set_epoch or load_state_dict went. Call those "
            "on the loader.",
            stacklevel=3,
        )
    source = copy.copy(cursor.source)
    if num_workers:
        if source.priorities:
            raise UsageError("Priorities cannot reach a DataLoader's workers. Use num_workers=0.")
        if source.is_off_host:
            raise UsageError(
                f"Workers cannot make batches on {source.settings.device}. Use num_workers=0, or build the buffer "
                "without device and move each batch."
            )
        if cursor.timers:
            warnings.warn(
                "timers has no effect on workers, which are other processes. Use num_workers=0.", stacklevel=3
            )
        if cursor.prefetch and options.get("prefetch_factor") is None:
            options = {**options, "prefetch_factor": max(2, math.ceil(cursor.prefetch / num_workers))}
    if length is None:
        rows = source.settings.batch_size * cursor.rank.ranks
        length = cursor.indices.epoch_batches or math.ceil(source.valid.size / rows)
    if (length := check_count("batches_per_epoch", length)) > sys.maxsize:
        raise UsageError(f"batches_per_epoch is the loader's len(), which can be {sys.maxsize:,} at most.")
    batches = _Batches(Cursor(source, cursor.rank, cursor.prefetch, cursor.timers, cursor.turns), length)
    positions = _Positions(batches)
    cursor.loaders.add(positions)
    try:
        return BatchLoader(batches, None, sampler=positions, num_workers=num_workers, collate_fn=_as_it_is, **options)
    except (TypeError, ValueError) as error:
        raise UsageError(f"DataLoader refuses these options: {error}") from error
