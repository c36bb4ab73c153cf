"""`Cursor`: a position in the order of batches, and what has been made ahead of it."""

import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
from tensordict import TensorDict
from torch.utils.data import get_worker_info

from rlhub.core.timers import Timers
from rlhub.core.trees import Array
from rlhub.errors import UsageError, check_count
from rlhub.replay.batch_source import BatchSource, Gathered, Order
from rlhub.replay.distributed import started_later, worker_shard
from rlhub.replay.index_sampler import BatchChunk, Shard
from rlhub.replay.lookahead import Lookahead
from rlhub.replay.passes import Passes
from rlhub.replay.transforms import transformed
from rlhub.replay.turns import Positioned, Turns

# An endless sampler's passes in a DataLoader start this many batches apart, so that they never overlap.
_PASS_BATCHES = 1 << 28
# A chunk of small batches takes about 2 MB, and more of them ahead would gain nothing.
_MOST_CHUNKS_AHEAD = 4096


class Cursor:
    """Reads a rank's batches in order. In a `DataLoader` worker it reads that worker's shard of them.

    The seed and `position` say what comes next. Whatever was made ahead is used only if it starts at the position.
    """

    def __init__(
        self, source: BatchSource, rank: Shard, prefetch: int, timers: Timers | None = None, turns: Turns | None = None
    ) -> None:
        """Cursors that share priorities must share `turns`."""
        self.source, self.rank, self.prefetch, self.timers = source, rank, prefetch, timers
        self.position, self.passes, self.turns = 0, Passes(source.order.seed), turns or Turns()
        self._has_begun_pass = self._is_iterated = False
        """Both are about a worker. One that only calls `sample()` does not say where its passes begin."""
        self.loaders: weakref.WeakSet[Positioned] = weakref.WeakSet()
        """The places of the loaders that were made from it, which are not its own."""
        self.forget(rank)
        _LIVE.add(self)

    def forget(self, shard: Shard) -> None:
        """Drop all that was made ahead. A thread that is still at work keeps the old index sampler to itself."""
        self._ready: tuple[list[TensorDict], int] = [], -1
        """Batches, the last first, and the position after them."""
        self._ahead: deque[tuple[BatchChunk, Future[Gathered]]] = deque()
        self._thread: ThreadPoolExecutor | None = None
        self.indices = self.source.index_sampler(shard)
        self._lookahead = Lookahead(self.source, self.indices) if self.source.streamed else None

    def _gatherer(self, stride: int = 1) -> Callable[[BatchChunk], Gathered]:
        if self._lookahead:
            return partial(self._lookahead.gather, stride=stride)
        return partial(self.source.gather, self.indices)

    @property
    def pass_batches(self) -> int:
        """How far apart the starts of two passes are."""
        return self.indices.epoch_batches or _PASS_BATCHES

    def seek(self, position: int, order: Order | None = None) -> None:
        """Go there, and send the next pass of any workers to that epoch."""

        def go() -> None:
            if order is not None:
                self.source.reorder(order)
            self.forget(self.indices.shard)
            self.position, self._has_begun_pass = position, False
            epoch, batch = divmod(position, self.pass_batches)
            self.passes.restart(epoch, self.source.order.seed, is_within_epoch=batch > 0)

        self.turns.complete(go)

    def sample(self) -> TensorDict:
        if get_worker_info() is not None:
            self._keep_up_with_parent()
        return self.turns.advance(self, self._take)

    def _take(self) -> TensorDict:
        position, (ready, end) = self.position, self._ready
        if not ready or position + len(ready) != end:
            ready = self._delivered()[::-1]
            self._ready = ready, position + len(ready)
        transform = self.source.settings.transform
        batch = ready.pop() if transform is None else transformed(ready.pop(), transform)
        self.position = position + 1
        return batch

    def batch_at(self, position: int, stride: int) -> TensorDict:
        """One batch, gathered alone. The cursor stays where it is. The next is likely to be `stride` further on."""
        source = self.source
        (batch,) = source.deliver(self._gatherer(stride)(self.indices.chunk(position, 1)))
        return batch if source.settings.transform is None else transformed(batch, source.settings.transform)

    def _delivered(self) -> list[TensorDict]:
        if not self.rank.is_given and (complaint := started_later(self.rank)):
            warnings.warn(complaint, stacklevel=6)
        if not self.timers:
            return self.source.deliver(self._next_gathered())
        with self.timers("sampling"):
            gathered = self._next_gathered()
        with self.timers("transfer"):
            return self.source.deliver(gathered)

    def _next_gathered(self) -> Gathered:
        source = self.source
        ahead = max(self.prefetch, 2) if source.needs_prefetch else self.prefetch
        if not ahead or source.priorities:
            return self._gatherer()(self.indices.chunk(self.position, source.chunk_batches))
        if self._ahead and self._ahead[0][0].position != self.position:
            self.forget(self.indices.shard)
        try:
            indices, waiting = self.indices, self._ahead
            self._thread = self._thread or ThreadPoolExecutor(1, thread_name_prefix="rlhub-prefetch")
            while len(waiting) < 2 or (
                waiting[-1][0].end < waiting[0][0].end + ahead and len(waiting) < _MOST_CHUNKS_AHEAD
            ):
                chunk = indices.chunk(waiting[-1][0].end if waiting else self.position, source.chunk_batches)
                waiting.append((chunk, self._thread.submit(self._gatherer(), chunk)))
            return waiting.popleft()[1].result()
        except BaseException:  # An interrupt may leave the executor in any state.
            self.forget(self.indices.shard)
            raise

    def draw(self, count: int) -> dict[str, Array]:
        """Pass over the next `count` batches, and give only what is random in them."""
        check_count("count", count)
        if get_worker_info() is not None:
            self._keep_up_with_parent()
        if self.indices.has_short_batches:
            raise UsageError("Batches that are drawn together must all have one size. Use Epochs(drop_last=True).")
        return self.turns.advance(self, lambda: self._draw(count))

    def _draw(self, count: int) -> dict[str, Array]:
        if self._ahead:
            self.forget(self.indices.shard)
        source, position, end = self.source, self.position, self.position + count
        pieces = []
        while position < end:
            chunk = self.indices.chunk(position, 1 if source.priorities else end - position)
            pieces.append(source.draw(self.indices, chunk))
            position = chunk.end
        joined = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        self.position = end
        return {name: rows.reshape(count, -1, *rows.shape[1:]) for name, rows in joined.items()}

    def rest_of_pass(self, sample: Callable[[], TensorDict]) -> Iterator[TensorDict]:
        """What `sample` gives up to the end of the epoch, if there is one. In a worker, this begins its next pass."""
        if get_worker_info() is not None:
            self._is_iterated = True
            self._begin_pass()
        if (length := self.indices.epoch_batches) is None:
            return _Batches(self, sample, None)
        first = self.position // length * length
        return _Batches(self, sample, range(first, first + length))

    def _keep_up_with_parent(self) -> None:
        if not self._has_begun_pass or (not self._is_iterated and self.passes.has_news):
            self._begin_pass()

    def _begin_pass(self) -> None:
        """Go to the start of this worker's next pass."""
        shard, passes = worker_shard(self.rank), self.passes
        if self.source.priorities:
            raise UsageError("Priorities cannot reach a DataLoader's workers. Call sample() in the training loop.")
        if not self._has_begun_pass:
            epoch, batch = divmod(self.position, self.pass_batches)
            passes.moved_on(epoch, is_within_epoch=batch > 0)
        epoch = passes.begin(shard)
        if passes.start.is_within_epoch:
            raise UsageError(
                "The workers of a plain DataLoader cannot resume from within an epoch. Load the state into "
                "buffer.dataloader(num_workers=...), which can, or start a whole epoch with buffer.set_epoch()."
            )
        self.source.reorder(self.source.order._replace(seed=passes.start.seed))
        self.forget(shard)
        self.position, self._has_begun_pass = epoch * self.pass_batches, True


class _Batches(Iterator[TensorDict]):
    """Unlike a generator, it may be shared by threads, and goes on after an interrupt."""

    def __init__(self, cursor: Cursor, sample: Callable[[], TensorDict], positions: range | None) -> None:
        self._cursor, self._sample, self._positions = cursor, sample, positions

    def __next__(self) -> TensorDict:
        return self._cursor.turns.advance(self._cursor, self._take)

    def _take(self) -> TensorDict:
        if self._positions is not None and self._cursor.position not in self._positions:
            self._positions = range(0)
            raise StopIteration
        return self._sample()


_LIVE: weakref.WeakSet[Cursor] = weakref.WeakSet()


def _before_fork() -> None:
    for cursor in list(_LIVE):
        cursor.passes.share()


def _after_fork() -> None:
    """A child has none of its parent's threads, and must not hand out its parent's batches."""
    for cursor in _LIVE:
        cursor.forget(cursor.indices.shard)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
