"""`Cursor`: a position in the order of batches, and what has been made ahead of it."""

import os
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from tensordict import TensorDict

from rlhub.core.timers import Timers
from rlhub.core.trees import Array
from rlhub.errors import UsageError, check_count
from rlhub.replay.batch_source import BatchSource, Gathered
from rlhub.replay.distributed import Passes, worker_shard
from rlhub.replay.index_sampler import Shard
from rlhub.replay.transforms import transformed

# An endless sampler's passes in a DataLoader start this many batches apart, so that they never overlap.
_PASS_BATCHES = 1 << 28


class Cursor:
    """Reads a rank's batches in order. In a `DataLoader` worker it reads that worker's shard of them."""

    def __init__(self, source: BatchSource, rank: Shard, prefetch: int, timers: Timers | None = None) -> None:
        self.source, self.rank, self.prefetch, self.timers = source, rank, prefetch, timers
        self.position, self.passes = 0, Passes()
        self._first_pass: int | None = None
        """In a worker, the epoch that the cursor was in when it left the parent."""
        self.forget(rank)
        _LIVE.add(self)

    def forget(self, shard: Shard) -> None:
        """Drop all that was made ahead. A thread that is still at work keeps the old index sampler to itself."""
        self.indices = self.source.index_sampler(shard)
        self._ready: list[TensorDict] = []
        self._ahead: deque[tuple[int, Future[Gathered]]] = deque()
        self._thread: ThreadPoolExecutor | None = None

    @property
    def pass_batches(self) -> int:
        """How far apart the starts of two passes are."""
        return self.indices.epoch_batches or _PASS_BATCHES

    def seek(self, position: int) -> None:
        self.forget(self.indices.shard)
        self.passes.clear()
        self.position = position

    def sample(self) -> TensorDict:
        if not self._ready:
            self._refill()
        self.position += 1
        transform = self.source.settings.transform
        return self._ready.pop() if transform is None else transformed(self._ready.pop(), transform)

    def batch_at(self, position: int) -> TensorDict:
        """One batch, gathered alone. The cursor stays where it is."""
        source = self.source
        (batch,) = source.deliver(source.gather(self.indices, self.indices.chunk(position, 1)))
        return batch if source.settings.transform is None else transformed(batch, source.settings.transform)

    def _refill(self) -> None:
        if self._first_pass is None:
            self.begin_pass_if_worker()
        if not self.timers:
            self._ready = self.source.deliver(self._next_gathered())[::-1]
            return
        with self.timers("sampling"):
            gathered = self._next_gathered()
        with self.timers("transfer"):
            self._ready = self.source.deliver(gathered)[::-1]

    def _next_gathered(self) -> Gathered:
        source, indices = self.source, self.indices
        ahead = max(self.prefetch, 2) if source.needs_prefetch else self.prefetch
        if not ahead or source.priorities:
            return source.gather(indices, indices.chunk(self.position, source.chunk_batches))
        self._thread = self._thread or ThreadPoolExecutor(1, thread_name_prefix="rlhub-prefetch")
        while len(self._ahead) < 2 or self._ahead[-1][0] < self._ahead[0][0] + ahead:
            chunk = indices.chunk(self._ahead[-1][0] if self._ahead else self.position, source.chunk_batches)
            self._ahead.append((chunk.position + chunk.batches, self._thread.submit(source.gather, indices, chunk)))
        try:
            return self._ahead.popleft()[1].result()
        except BaseException:  # After Ctrl-C too, the next call must give the batch that this one did not.
            self.forget(indices.shard)
            raise

    def draw(self, count: int) -> dict[str, Array]:
        """Pass over the next `count` batches, and give only what is random in them."""
        check_count("count", count)
        if self._first_pass is None:
            self.begin_pass_if_worker()
        if self.indices.has_short_batches:
            raise UsageError("Batches that are drawn together must all have one size. Use Epochs(drop_last=True).")
        if self._ahead:
            self.forget(self.indices.shard)
        source, position, end = self.source, self.position, self.position + count
        pieces = []
        while position < end:
            chunk = self.indices.chunk(position, 1 if source.priorities else end - position)
            pieces.append(source.draw(self.indices, chunk))
            position += chunk.batches
        joined = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        self._ready, self.position = [], end
        return {name: rows.reshape(count, -1, *rows.shape[1:]) for name, rows in joined.items()}

    def begin_pass_if_worker(self) -> None:
        """In a `DataLoader` worker, go to the start of that worker's next pass."""
        if (shard := worker_shard(self.rank)) is None:
            return
        if self.source.priorities:
            raise UsageError("Priorities cannot reach a DataLoader's workers. Call sample() in the training loop.")
        if self._first_pass is None:
            self._first_pass = self.position // self.pass_batches
        self.forget(shard)
        self.position = (self._first_pass + self.passes.begin(shard)) * self.pass_batches


_LIVE: weakref.WeakSet[Cursor] = weakref.WeakSet()


def _after_fork() -> None:
    """A child has none of its parent's threads, and must not hand out its parent's batches."""
    for cursor in _LIVE:
        cursor.forget(cursor.indices.shard)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
