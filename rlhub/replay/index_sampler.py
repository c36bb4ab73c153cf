"""Which drawable steps each batch takes: a function of seed, rank, worker and position, and of nothing else.

Rows are numbered along a consumer's whole run, and every random number belongs to a row's number. So batches
can be made ahead or several at once, and a run resumes from one integer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rlhub.core.trees import Array
from rlhub.dataset.view import index_dtype
from rlhub.errors import UsageError
from rlhub.samplers import Epochs, Prioritized, Sampler

if TYPE_CHECKING:
    from rlhub.replay.sum_tree import Priorities

_CHOICE, _SHUFFLE, GOALS, SHIFTS = range(4)
# Smaller orders stay in the cache, and are not worth loading Numba for.
_COMPILED_SHUFFLES = range(500_000, 2**32)


@dataclass(frozen=True)
class Shard:
    """One consumer among all ranks and their workers."""

    rank: int = 0
    ranks: int = 1
    worker: int = 0
    workers: int = 1

    @property
    def number(self) -> int:
        return self.rank * self.workers + self.worker

    @property
    def count(self) -> int:
        return self.ranks * self.workers


class Stream:
    """An endless sequence of uniform numbers in [0, 1), which can be read from any place."""

    def __init__(self, *key: int) -> None:
        self._bits = np.random.PCG64(np.random.SeedSequence(key[0], spawn_key=key[1:]))
        self._start, self._generator = self._bits.state, np.random.Generator(self._bits)
        self._next = 0

    def read(self, first: int, count: int) -> Array:
        if first != self._next:
            self._bits.state = self._start
            self._bits.advance(first)
        self._next = -1  # Unknown, if an interrupt comes before the next line is through.
        numbers, self._next = self._generator.random(count), first + count
        return numbers


@dataclass(frozen=True)
class Run:
    """Consecutive batches of one size."""

    position: int
    batches: int
    batch_size: int
    first_row: int

    @property
    def rows(self) -> int:
        return self.batches * self.batch_size


class _Shuffles:
    """One shard's part of a new permutation for each epoch, end to end."""

    def __init__(self, size: int, seed: int, source: int, shard: Shard, most: int | None) -> None:
        self._size, self._key, self._shard = size, (seed, source), shard
        self._length = min(len(range(shard.number, size, shard.count)), most or size)
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def read(self, first: int, count: int) -> Array:
        pieces = [np.empty(0, np.int64)]
        while count:
            epoch, start = divmod(first, self._length)
            if epoch != self._epoch:
                self._shuffle(epoch)
            pieces.append(self._order[start : min(start + count, self._length)])
            first, count = first + len(pieces[-1]), count - len(pieces[-1])
        return np.concatenate(pieces)

    def _shuffle(self, epoch: int) -> None:
        self._order = np.empty(0, np.int64)  # Freed before the next one is made.
        order = np.arange(self._size, dtype=index_dtype(self._size))
        seed, source = self._key
        bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(_SHUFFLE, source, epoch)))
        if self._size in _COMPILED_SHUFFLES:
            from rlhub.replay.shuffling import shuffle

            shuffle(order, bits)
        else:
            np.random.Generator(bits).shuffle(order)
        self._epoch, self._order = epoch, np.ascontiguousarray(order[self._shard.number :: self._shard.count])


class Order:
    """`sizes` counts the drawable steps of each source, and `shares` says how the rows are dealt among them.

    With a sampler that draws by priority or by weight, `trees` has a sum tree for each source.
    """

    def __init__(
        self,
        sampler: Sampler,
        sizes: Sequence[int],
        shares: Sequence[float],
        *,
        batch_size: int,
        seed: int,
        shard: Shard,
        trees: Sequence[Priorities] = (),
    ) -> None:
        self._sampler, self._sizes, self._shares, self._trees = sampler, sizes, shares, trees
        self._batch_size, self._seed, self.shard = batch_size, seed, shard
        self._streams: dict[tuple[int, int], Stream] = {}
        self._shuffles: list[_Shuffles] = []
        self.epoch_batches: int | None = None
        self.has_short_batches = False
        if isinstance(sampler, Epochs):
            # Every shard gets the same number of batches, or ranks would wait for each other for ever.
            least = sum(sizes) // shard.count
            self.epoch_batches = least // batch_size if sampler.drop_last else -(-least // batch_size)
            if not self.epoch_batches or min(sizes) < shard.count:
                raise UsageError(
                    f"{min(sizes)} steps are too few for an epoch of {shard.count} shards with batches of "
                    f"{batch_size}. Use fewer workers, a smaller batch_size, or drop_last=False."
                )
            own = len(range(shard.number, sum(sizes), shard.count))
            self._epoch_rows = min(own, self.epoch_batches * batch_size)
            self.has_short_batches = self._epoch_rows % batch_size != 0
            most = self._epoch_rows if len(sizes) == 1 else None
            self._shuffles = [_Shuffles(size, seed, source, shard, most) for source, size in enumerate(sizes)]

    def run(self, position: int, most: int) -> Run:
        """Up to `most` batches from `position` on. An epoch's short last batch is a run of its own."""
        size = self._batch_size
        if self.epoch_batches is None:
            return Run(position, most, size, position * size)
        epoch, batch = divmod(position, self.epoch_batches)
        left = self._epoch_rows - batch * size
        return Run(position, max(1, min(most, left // size)), min(size, left), epoch * self._epoch_rows + batch * size)

    def _stream(self, purpose: int, part: int) -> Stream:
        if (purpose, part) not in self._streams:
            self._streams[purpose, part] = Stream(self._seed, purpose, part, self.shard.rank, self.shard.worker)
        return self._streams[purpose, part]

    def randomness(self, purpose: int, run: Run, per_row: int, part: int = 0) -> Array:
        """`per_row` uniform numbers for each row of the run."""
        return self._stream(purpose, part).read(run.first_row * per_row, run.rows * per_row).reshape(-1, per_row)

    def choose(self, run: Run) -> tuple[Array, Array | None]:
        """The drawable numbers of the run's rows, and their importance weights if they are prioritised."""
        if len(self._sizes) == 1:
            return self._choose_in(0, run.first_row, run.rows, run.position)
        numbers, weights = np.empty(run.rows, np.int64), np.ones(run.rows)
        rows, first = np.arange(run.rows), run.first_row
        for source, share in enumerate(self._shares):
            # Of the rows still left, a source takes each one at which its running quota passes a whole number.
            quota = np.floor((first + np.arange(len(rows) + 1)) * (share / sum(self._shares[source:]))).astype(np.int64)
            taken = quota[1:] > quota[:-1]
            chosen, importance = self._choose_in(source, int(quota[0]), int(taken.sum()), run.position)
            numbers[rows[taken]] = chosen + sum(self._sizes[:source])
            weights[rows[taken]] = 1 if importance is None else importance
            rows, first = rows[~taken], first - int(quota[0])
        return numbers, weights if isinstance(self._sampler, Prioritized) else None

    def _choose_in(self, source: int, first: int, count: int, position: int) -> tuple[Array, Array | None]:
        if self._shuffles:
            return self._shuffles[source].read(first, count), None
        uniform = self._stream(_CHOICE, source).read(first, count)
        if isinstance(self._sampler, Prioritized):
            beta, batches = self._sampler.beta, self._sampler.anneal_batches
            return self._trees[source].draw(uniform, beta + (1 - beta) * min(1, position / (batches or np.inf)))
        if self._trees:
            return self._trees[source].draw(uniform, 0)[0], None
        uniform *= self._sizes[source]
        return uniform.astype(np.int64), None
