"""Which valid steps each batch takes: a function of seed, rank, worker and position, and of nothing else.

Rows are numbered along a consumer's whole run, and every random number belongs to a row's number. So batches
can be made ahead or several at once, and a run resumes from one integer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from rlhub.core.trees import Array
from rlhub.dataset.gather import lazy
from rlhub.dataset.sampleable import ValidIndices
from rlhub.dataset.view import index_dtype
from rlhub.errors import UsageError, check_count
from rlhub.replay.epochs import Epoch
from rlhub.samplers import Draw, Sampler

if TYPE_CHECKING:
    from rlhub.replay.sum_tree import Priorities

# What a stream of random numbers is for. A sampler that asks for more than one gets those from _MORE_CHOICES on.
_CHOICE, _SHUFFLE, GOALS, SHIFTS, _MORE_CHOICES = range(5)
# Smaller orders stay in the cache, and are not worth loading Numba for.
_COMPILED_SHUFFLES = range(500_000, 2**32)


@dataclass(frozen=True)
class Shard:
    """One consumer among all ranks and their workers."""

    rank: int = 0
    ranks: int = 1
    worker: int = 0
    workers: int = 1
    is_given: bool = False
    """Whether the user chose the rank."""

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
        is_next, self._next = first == self._next, -1  # Unknown, if an interrupt comes before this is through.
        if not is_next:
            self._bits.state = self._start
            self._bits.advance(first)
        numbers, self._next = self._generator.random(count), first + count
        return numbers


@dataclass(frozen=True)
class BatchChunk:
    """Consecutive batches of one size."""

    position: int
    batches: int
    batch_size: int
    first_row: int

    @property
    def rows(self) -> int:
        return self.batches * self.batch_size

    @property
    def end(self) -> int:
        """The position after the last batch."""
        return self.position + self.batches


class _Shuffles:
    """One shard's part of one permutation after another.

    With `epoch_rows`, each run of that many rows starts with a new one, and with the same one on all shards.
    """

    def __init__(self, size: int, seed: int, source: int, shard: Shard, epoch_rows: int | None) -> None:
        self._size, self._key, self._shard = size, (seed, source), shard
        self._length = len(range(shard.number, size, shard.count))
        self._epoch_rows = epoch_rows or self._length
        self._laps = len(range(0, self._epoch_rows, len(range(0, size, shard.count))))
        """How many permutations an epoch has."""
        self._number, self._order, self._blocks = -1, np.empty(0, np.int64), (1, 1)

    def read(self, first: int, count: int, blocks: tuple[int, int]) -> Array:
        """`blocks` is their size, and how many are mixed."""
        if blocks != self._blocks:
            self._number, self._blocks = -1, blocks
        if not self._length:
            raise UsageError(f"Some of the {self._shard.count} shards have no step to shuffle. Use fewer workers.")
        pieces = [np.empty(0, np.int64)]
        while count:
            epoch, row = divmod(first, self._epoch_rows)
            lap, start = divmod(row, self._length)
            if (number := epoch * self._laps + lap % self._laps) != self._number:
                self._shuffle(number)
            pieces.append(self._order[start : start + min(count, self._epoch_rows - row)])
            first, count = first + len(pieces[-1]), count - len(pieces[-1])
        return np.concatenate(pieces)

    def _shuffle(self, number: int) -> None:
        self._number, self._order = -1, np.empty(0, np.int64)  # Freed before the next one is made.
        seed, source = self._key
        bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(_SHUFFLE, source, number)))
        order = self._by_steps(bits) if self._blocks[0] == 1 else self._by_blocks(np.random.Generator(bits))
        self._order, self._number = order, number

    def _by_steps(self, bits: np.random.PCG64) -> Array:
        order = np.arange(self._size, dtype=index_dtype(self._size))
        if self._size in _COMPILED_SHUFFLES:
            from rlhub.replay.shuffling import shuffle

            shuffle(order, bits)
        else:
            np.random.Generator(bits).shuffle(order)
        return np.ascontiguousarray(order[self._shard.number :: self._shard.count])

    def _by_blocks(self, generator: np.random.Generator) -> Array:
        """A shard takes one stretch of the shuffled blocks, so that only those at its two ends are shared."""
        size, mixed = min(self._blocks[0], self._size), self._blocks[0] * self._blocks[1]
        dtype = index_dtype(self._size + size)
        starts = generator.permutation(np.arange(0, self._size, size, dtype=dtype))
        steps = (starts[:, None] + np.arange(size, dtype=dtype)).ravel()
        shortest, longer = divmod(self._size, self._shard.count)
        first = self._shard.number * shortest + min(self._shard.number, longer)
        order: Array = steps[steps < self._size][first : first + self._length].copy()
        for start in range(0, len(order), mixed):
            generator.shuffle(order[start : start + mixed])
        return order


class _Source:
    """What one shard draws from one of the datasets that a buffer mixes by weight."""

    def __init__(
        self, valid: ValidIndices, numbers: range, shuffles: _Shuffles, tree: Priorities | None, number: int
    ) -> None:
        """`numbers` are those of its steps among all valid ones, and `number` is its place among the sources."""
        self.number, self.first, self.size = number, numbers.start, len(numbers)
        self.shuffles, self.tree, self._valid = shuffles, tree, valid

    @lazy
    def index(self) -> Array:
        index = self._valid.dataset_indices()[self.first : self.first + self.size]
        index.flags.writeable = False
        return index


class _Draw(Draw):
    """The draw of `count` rows from a source, after the `first` rows that the shard has drawn from it."""

    def __init__(self, streams: _Streams, source: _Source, first: int, count: int, position: int) -> None:
        self.size, self.count, self.position = source.size, count, position
        self._streams, self._source, self._first, self._calls = streams, source, first, 0
        self.importance: Array | None = None
        self.beta = 0.0

    @property
    def index(self) -> Array:
        return self._source.index

    def random(self) -> Array:
        purpose = _MORE_CHOICES + self._calls if self._calls else _CHOICE
        self._calls += 1
        return self._streams[purpose, self._source.number].read(self._first, self.count)

    def uniform(self) -> Array:
        numbers = self.random()
        numbers *= self.size
        return numbers.astype(np.int64)

    def shuffled(self, *, block_size: int = 1, blocks_at_once: int = 1) -> Array:
        blocks = check_count("block_size", block_size), check_count("blocks_at_once", blocks_at_once)
        return self._source.shuffles.read(self._first, self.count, blocks)

    def weighted(self, *, beta: float | None = None) -> Array:
        if self._source.tree is None:
            raise UsageError("draw.weighted() needs weights or priorities. Subclass Weighted or Prioritized.")
        numbers, importance = self._source.tree.draw(self.random(), beta or 0)
        if beta is not None:
            self.importance, self.beta = importance, beta
        return numbers


class _Streams(dict[tuple[int, int], Stream]):
    """A shard's streams by purpose and part, each made when it is first asked for."""

    def __init__(self, seed: int, shard: Shard) -> None:
        self._seed, self._shard = seed, shard

    def __missing__(self, key: tuple[int, int]) -> Stream:
        stream = self[key] = Stream(self._seed, *key, self._shard.rank, self._shard.worker)
        return stream


class IndexSampler:
    """Deals a shard's rows among the sources, and has the sampler choose a valid step for each.

    `sizes` counts the valid steps of each source, and `fractions` says how the rows are dealt among them. With a
    sampler that draws by priority or by weight, `trees` has a sum tree for each source.
    """

    def __init__(
        self,
        sampler: Sampler,
        sizes: Sequence[int],
        fractions: Sequence[float],
        *,
        epoch: Epoch | None,
        batch_size: int,
        seed: int,
        shard: Shard,
        trees: Sequence[Priorities],
        valid: ValidIndices,
    ) -> None:
        self._sampler, self._batch_size, self.shard = sampler, batch_size, shard
        self._streams, self._fractions, self._epoch = _Streams(seed, shard), fractions, epoch
        self._is_built_in = str(type(sampler).choose.__module__).startswith("rlhub.samplers.")
        self.epoch_batches = epoch.batches if epoch else None
        self.has_short_batches = epoch is not None and epoch.rows < epoch.batches * batch_size
        self._sources = []
        for number, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True)):
            epoch_rows = epoch.source_rows[number] if epoch and epoch.source_rows else None
            shuffles, tree = _Shuffles(size, seed, number, shard, epoch_rows), trees[number] if trees else None
            self._sources.append(_Source(valid, range(end - size, end), shuffles, tree, number))

    @property
    def largest_batch(self) -> int:
        return min(self._batch_size, self._epoch.rows) if self._epoch else self._batch_size

    def chunk(self, position: int, most: int) -> BatchChunk:
        """Up to `most` batches from `position` on. A short batch at an epoch's end is a chunk of its own."""
        size, epoch = self._batch_size, self._epoch
        if epoch is None:
            return BatchChunk(position, most, size, position * size)
        number, batch = divmod(position, epoch.batches)
        # No batch is empty: if the rows would run out before the last batch, the one before leaves it a row.
        first, last = min(batch * size, epoch.rows - 1), epoch.batches - 1
        left = epoch.rows - first - (batch < last and epoch.rows == last * size)
        return BatchChunk(position, max(1, min(most, left // size)), min(size, left), number * epoch.rows + first)

    def randomness(self, purpose: int, chunk: BatchChunk, per_row: int, part: int = 0) -> Array:
        """`per_row` uniform numbers for each row of the chunk."""
        return self._streams[purpose, part].read(chunk.first_row * per_row, chunk.rows * per_row).reshape(-1, per_row)

    def choose(self, chunk: BatchChunk) -> tuple[Array, Array | None]:
        """The number of each row's valid step, and the rows' importance weights if the sampler gives any."""
        if self._is_built_in:  # These give the same rows however many are asked for at once.
            return self._choose_rows(chunk.first_row, chunk.rows, chunk.position)
        size = chunk.batch_size
        batches = [
            self._choose_rows(chunk.first_row + n * size, size, chunk.position + n) for n in range(chunk.batches)
        ]
        numbers = np.concatenate([numbers for numbers, _ in batches])
        if all(weights is None for _, weights in batches):
            return numbers, None
        return numbers, np.concatenate([np.ones(size) if weights is None else weights for _, weights in batches])

    def _choose_rows(self, first: int, count: int, position: int) -> tuple[Array, Array | None]:
        if len(self._sources) == 1:
            chosen, draw = self._choose_in(self._sources[0], first, count, position)
            return chosen, draw.importance
        numbers, weights, has_weights = np.empty(count, np.int64), np.ones(count), False
        rows, earlier = np.arange(count), [0] * len(self._sources)
        if self._epoch and self._epoch.source_rows:
            epochs, first = divmod(first, self._epoch.rows)
            earlier = [epochs * own for own in self._epoch.source_rows]
        scales = self._importance_scales()
        for source, fraction in zip(self._sources, self._fractions, strict=True):
            # Of the rows still left, a source takes each one at which its running quota passes a whole number.
            quota = np.floor((first + np.arange(len(rows) + 1)) * fraction).astype(np.int64)
            taken, before = quota[1:] > quota[:-1], int(quota[0])
            if taken.any():
                chosen, draw = self._choose_in(source, earlier[source.number] + before, int(taken.sum()), position)
                numbers[rows[taken]] = chosen + source.first
                if draw.importance is not None:
                    weights[rows[taken]], has_weights = draw.importance * scales[source.number] ** draw.beta, True
            rows, first = rows[~taken], first - before
        return numbers, weights if has_weights else None

    def _importance_scales(self) -> list[float]:
        """What puts the sources' importance weights on one scale, so that they leave each source its share."""
        largest = [source.tree.log_largest_ratio for source in self._sources if source.tree]
        top = max(largest, default=0.0)
        return [math.exp(own - top) for own in largest]

    def _choose_in(self, source: _Source, first: int, count: int, position: int) -> tuple[Array, _Draw]:
        draw = _Draw(self._streams, source, first, count, position)
        chosen = self._sampler.choose(draw)
        return chosen if self._is_built_in else self._checked(chosen, count, source.size), draw

    def _checked(self, chosen: object, count: int, size: int) -> Array:
        numbers, method = np.asarray(chosen), f"{type(self._sampler).__name__}.choose"
        if numbers.dtype.kind not in "iu" or numbers.shape != (count,):
            raise UsageError(
                f"{method} returned {numbers.dtype} of shape {numbers.shape}. Return draw.count ({count}) integers."
            )
        if len(outside := numbers[(numbers < 0) | (numbers >= size)]):
            raise UsageError(
                f"{method} returned {outside[0]}. Return numbers from 0 to below draw.size ({size}), which count "
                "the valid steps only. draw.index has the dataset's index of each."
            )
        return numbers.astype(np.int64)
