"""The `DataLoader` of `ReplayBuffer.dataloader`.

The main process deals out positions, and a worker gathers the batch at each. So the batches do not depend on the
number of workers, and the state is one integer in the main process.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

from tensordict import TensorDict
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

from rlhub.errors import UsageError, check_count, unknown_choice
from rlhub.replay.batch_source import BatchSource
from rlhub.replay.cursor import Cursor
from rlhub.replay.distributed import rank_shard
from rlhub.replay.state import restore, state_of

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
    """A rank's batches, by seed and position. A loaded state may bring a new seed to workers that already run."""

    def __init__(self, cursor: Cursor, length: int) -> None:
        self.cursor, self._length = cursor, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, place: tuple[int, int]) -> TensorDict:
        (seed, position), cursor = place, self.cursor
        if seed != cursor.source.settings.seed:
            cursor.source.reseed(seed)
            cursor.seek(position)
        if get_worker_info() is not None:  # The batches that follow are other workers'.
            return cursor.batch_at(position)
        if position != cursor.position:
            cursor.seek(position)
        return cursor.sample()

    def __getstate__(self) -> tuple[Any, ...]:
        cursor = self.cursor
        return cursor.source.settings, cursor.rank, cursor.prefetch, state_of(cursor), self._length

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        settings, rank, prefetch, state, self._length = pickled
        self.cursor = Cursor(BatchSource(settings), rank, prefetch)
        restore(self.cursor, state)


class _Positions(DistributedSampler[tuple[int, int]]):
    """The seed and the positions of each pass.

    A rank's batches are its own already. The base class tells Lightning so, which would otherwise shard them again.
    """

    def __init__(self, batches: _Batches, *, is_rank_given: bool) -> None:
        cursor = batches.cursor
        super().__init__(batches, cursor.rank.ranks, cursor.rank.rank, False, cursor.source.settings.seed)
        self._length, self._is_rank_given = len(batches), is_rank_given
        self.position = 0
        """The next batch that the training loop gets. Workers may be ahead of it."""
        self.is_resuming = False
        """Whether the position comes from a state, and no batch has been taken since."""

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[tuple[int, int]]:
        end = (self.position // self._length + 1) * self._length
        return ((self.seed, position) for position in range(self.position, end))

    def begin_pass(self) -> None:
        """Skip what is left of a pass that was broken off, unless a state resumes it."""
        if not self._is_rank_given and (ranks := rank_shard(None, None).ranks) > self.num_replicas:
            raise UsageError(
                f"The buffer was built before torch.distributed started, so all {ranks} ranks would get the same "
                "batches. Build it afterwards, as in Lightning's train_dataloader(), or give it rank and world_size."
            )
        if not self.is_resuming:
            self.position += -self.position % self._length

    def set_epoch(self, epoch: int) -> None:
        start = check_count("epoch", epoch, least=0) * self._length
        if not (self.is_resuming and start <= self.position < start + self._length):
            self.position, self.is_resuming = start, False


class BatchLoader(DataLoader[TensorDict]):
    """A `DataLoader` of a buffer's batches, which has a length and a state. `ReplayBuffer.dataloader` makes one.

    It keeps `DataLoader`'s constructor, through which Lightning copies a loader.
    """

    dataset: _Batches
    sampler: _Positions

    def __iter__(self) -> Iterator[TensorDict]:  # type: ignore[override]
        # This is a generator, so the pass begins with its first batch. Lightning sets the epoch after iter().
        positions = self.sampler
        positions.begin_pass()
        for batch in super().__iter__():
            positions.position += 1
            positions.is_resuming = False
            yield batch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. A state that was just loaded from within that epoch keeps its place."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """All that `load_state_dict` needs. Only the batches that were handed out count, not those made ahead."""
        own = {"seed": int(self.sampler.seed), "position": self.sampler.position, "batches_per_epoch": len(self)}
        return state_of(self.dataset.cursor) | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the one that the state was saved in, with any number of workers."""
        if (length := state.get("batches_per_epoch", len(self))) != len(self):
            raise UsageError(
                f"The state was saved with batches_per_epoch {length}, but this loader has {len(self)}. "
                "Build the loader as it was built then."
            )
        restore(self.dataset.cursor, state)
        self.sampler.seed, self.sampler.position, self.sampler.is_resuming = state["seed"], state["position"], True


def _as_it_is(batch: Any) -> Any:
    return batch


def loader_of(
    cursor: Cursor, num_workers: int, length: int | None, options: Mapping[str, Any], *, is_rank_given: bool
) -> BatchLoader:
    """A loader with a position and a seed of its own, over the tables and the priorities of a buffer's cursor."""
    for name in options:
        if name not in _OPTIONS:
            raise unknown_choice("DataLoader option", name, _OPTIONS)
    source = copy.copy(cursor.source)
    if check_count("num_workers", num_workers, least=0):
        if source.priorities:
            raise UsageError("Priorities cannot reach a DataLoader's workers. Use num_workers=0.")
        if source.is_off_host:
            raise UsageError(
                f"Workers cannot make batches on {source.settings.device}. Use num_workers=0, or build the buffer "
                "without device and move each batch."
            )
    if length is None:
        rows = source.settings.batch_size * cursor.rank.ranks
        length = cursor.indices.epoch_batches or math.ceil(source.valid.size / rows)
    own = Cursor(source, cursor.rank, cursor.prefetch, cursor.timers)
    batches = _Batches(own, check_count("batches_per_epoch", length))
    positions = _Positions(batches, is_rank_given=is_rank_given)
    return BatchLoader(batches, None, sampler=positions, num_workers=num_workers, collate_fn=_as_it_is, **options)
