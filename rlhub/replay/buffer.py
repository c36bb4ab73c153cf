"""`ReplayBuffer`: a position in the order of batches, and what has been made ahead of it."""

import itertools
import os
import re
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch.utils.data import IterableDataset

from rlhub.core.timers import Timers
from rlhub.core.trees import Array, KeyLike, as_leaf, key_list
from rlhub.dataset.arguments import positions
from rlhub.dataset.dataset import Dataset
from rlhub.errors import UsageError, check_count
from rlhub.replay.batch_source import Batches, Gathered, Settings
from rlhub.replay.distributed import Passes, pass_batches_through, rank_shard, worker_shard
from rlhub.replay.index_sampler import Shard
from rlhub.replay.normalization import Normalize, rules_of
from rlhub.replay.transforms import Transform, transformed
from rlhub.samplers import Sampler, Slices, Uniform

# An endless sampler's passes in a DataLoader start this many batches apart, so that they never overlap.
_PASS_BATCHES = 1 << 28


class ReplayBuffer(IterableDataset[TensorDict]):
    """Batches in TorchRL's layout. Their order depends only on the seed, the rank, the worker and the position.

    Args:
        dataset: A dataset, or a list of them to mix. `index` then counts through their concatenation.
        sampler: One of `rlhub.samplers`, or your own subclass of its `Weighted`. By default, uniform.
        keys: The keys to read, with dots for nesting. Beyond the usual ones there are `episode`, `step`, `info`,
            `return_to_go`, `next.action`, `next.last`, `next.valid` and `next.discount`.
        n_step: Make `next.*` describe the step up to this many ahead.
        gamma: The discount for `n_step` and `return_to_go`.
        frame_stack: Give each observation with those before it, oldest first, on a new axis.
        weights: Each listed dataset's share of the rows. By default, its share of the steps.
        normalize: Standardise float observations, or the named fields, by the dataset's statistics. A dict gives
            each field a method ("standard", "minmax" or "quantile"), another dataset whose statistics to use, or
            both as a pair. Any of these three alone applies to the observations.
        random_shift: Move frames by up to this many pixels each way.
        transform: A function that gets each batch after all else, and returns the batch to hand out.
        dtype: What floats are cast to. None keeps the stored dtypes.
        device: Where batches arrive. The data stays there if it fits, and is prefetched otherwise.
        prefetch: Gather at least this many batches ahead, on a thread.
        rank: With `world_size`, which shard to draw. By default they are those of torch.distributed.
        timers: Receives the time spent on `sampling` and on `transfer`.
    """

    _only_draws = False

    def __init__(
        self,
        dataset: Dataset | Sequence[Dataset],
        batch_size: int = 256,
        *,
        sampler: Sampler | None = None,
        keys: str | Iterable[KeyLike] | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
        weights: Sequence[float] | None = None,
        normalize: Normalize = False,
        random_shift: int = 0,
        transform: Transform | None = None,
        dtype: torch.dtype | None = torch.float32,
        device: str | torch.device | None = None,
        prefetch: int = 0,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        timers: Timers | None = None,
    ) -> None:
        datasets = list(dataset) if isinstance(dataset, list | tuple) else [dataset]
        if not datasets or not all(isinstance(item, Dataset) for item in datasets):
            raise UsageError(f"ReplayBuffer takes a dataset from load_dataset, or a list of them, not {dataset!r:.60}.")
        settings = Settings(
            datasets=datasets,  # type: ignore[arg-type]
            weights=None if weights is None else list(weights),
            batch_size=batch_size,
            sampler=Uniform() if sampler is None else sampler,
            keys=None if keys is None else key_list(keys),
            n_step=n_step,
            gamma=gamma,
            frame_stack=frame_stack,
            normalize=rules_of(normalize, datasets[0]),  # type: ignore[arg-type]
            random_shift=random_shift,
            transform=transform,
            dtype=dtype,
            device=device,
            seed=seed,
        )
        shard, prefetch = rank_shard(rank, world_size), check_count("prefetch", prefetch, least=0)
        self._start(Batches(settings, only_draws=self._only_draws), shard, prefetch)
        self._timers = timers

    def _start(self, batches: Batches, shard: Shard, prefetch: int) -> None:
        self._batches, self._rank, self._prefetch, self._passes = batches, shard, prefetch, Passes()
        self._timers = None
        self._position = 0
        self._first_pass: int | None = None
        """In a worker, the epoch that the buffer was in when it left the parent."""
        self._forget(shard)
        _LIVE.add(self)

    def _with_seed(self, seed: int) -> "ReplayBuffer":
        """A buffer at the start of another seed's order. It shares this one's tables, but not its priorities."""
        other = object.__new__(type(self))
        other._start(self._batches.with_seed(seed), self._rank, self._prefetch)
        other._timers = self._timers
        return other

    def _forget(self, shard: Shard) -> None:
        """Drop all that was made ahead. A thread that is still at work keeps the old order to itself."""
        self._order = self._batches.order(shard)
        self._ready: list[TensorDict] = []
        self._ahead: deque[tuple[int, Future[Gathered]]] = deque()
        self._thread: ThreadPoolExecutor | None = None

    @property
    def dataset(self) -> Dataset:
        """The dataset that `index` counts in."""
        return self._batches.dataset

    def __len__(self) -> int:
        """How many steps, or windows, can be drawn."""
        return self._batches.drawable.size

    def __repr__(self) -> str:
        settings = self._batches.settings
        return f"ReplayBuffer({len(self):,} to draw from, batch_size={settings.batch_size}, {settings.sampler})"

    def sample(self) -> TensorDict:
        """The next batch. It is the caller's own."""
        if not self._ready:
            self._refill()
        self._position += 1
        transform = self._batches.settings.transform
        return self._ready.pop() if transform is None else transformed(self._ready.pop(), transform)

    def _refill(self) -> None:
        if self._first_pass is None:
            self._begin_pass_if_worker()
        with self._timers("sampling") if self._timers else nullcontext():
            gathered = self._next_gathered()
        with self._timers("transfer") if self._timers else nullcontext():
            self._ready = self._batches.deliver(gathered)[::-1]

    def _next_gathered(self) -> Gathered:
        batches, order = self._batches, self._order
        ahead = max(self._prefetch, 2 * batches.needs_prefetch)
        if not ahead or batches.priorities:
            return batches.gather(order, order.run(self._position, batches.run_batches))
        self._thread = self._thread or ThreadPoolExecutor(1, thread_name_prefix="rlhub-prefetch")
        while len(self._ahead) < 2 or self._ahead[-1][0] < self._ahead[0][0] + ahead:
            run = order.run(self._ahead[-1][0] if self._ahead else self._position, batches.run_batches)
            self._ahead.append((run.position + run.batches, self._thread.submit(batches.gather, order, run)))
        try:
            return self._ahead.popleft()[1].result()
        except BaseException:  # After Ctrl-C too, the next call must give the batch that this one did not.
            self._forget(order.shard)
            raise

    def _draw(self, count: int) -> dict[str, Array]:
        """Pass over the next `count` batches, and give only what is random in them."""
        check_count("count", count)
        if self._first_pass is None:
            self._begin_pass_if_worker()
        if self._order.has_short_batches:
            raise UsageError("Batches that are drawn together must all have one size. Use Epochs(drop_last=True).")
        if self._ahead:
            self._forget(self._order.shard)
        batches, position, end = self._batches, self._position, self._position + count
        pieces = []
        while position < end:
            run = self._order.run(position, 1 if batches.priorities else end - position)
            pieces.append(batches.draw(self._order, run))
            position += run.batches
        joined = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        self._ready, self._position = [], end
        return {name: rows.reshape(count, -1, *rows.shape[1:]) for name, rows in joined.items()}

    def _begin_pass_if_worker(self) -> None:
        if (shard := worker_shard(self._rank)) is None:
            return
        if self._batches.priorities:
            raise UsageError("Priorities cannot reach a DataLoader's workers. Call sample() in the training loop.")
        if self._first_pass is None:
            self._first_pass = self._position // (self._order.epoch_batches or _PASS_BATCHES)
        self._forget(shard)
        self._position = (self._first_pass + self._passes.begin(shard)) * (self._order.epoch_batches or _PASS_BATCHES)

    def __iter__(self) -> Iterator[TensorDict]:
        """With `Epochs`, the rest of the current epoch. Otherwise batches without end."""
        pass_batches_through(sys._getframe(1))
        self._begin_pass_if_worker()
        epoch = self._order.epoch_batches
        return (self.sample() for _ in (range(epoch - self._position % epoch) if epoch else itertools.count()))

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, or of a `DataLoader`'s pass. Only needed to resume or to repeat one."""
        self._seek(check_count("epoch", epoch, least=0) * (self._order.epoch_batches or _PASS_BATCHES))

    def _seek(self, position: int) -> None:
        self._forget(self._order.shard)
        self._passes.clear()
        self._position = position

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of a batch's steps. A window takes the largest of its steps' priorities."""
        if not self._batches.priorities:
            raise UsageError("update_priority needs sampler=rlhub.samplers.Prioritized().")
        steps = np.atleast_1d(positions(index, len(self.dataset), "step"))
        values = as_leaf(priority, ("priority",))
        if not steps.size:
            return
        if values.dtype.kind not in "biuf" or (values.ndim and values.size not in (len(steps), steps.size)):
            raise UsageError(f"There are {values.size} priorities for an index of shape {steps.shape}. Give one a row.")
        values = values.astype(np.float64, order="C", copy=False)
        if not self._batches.priorities[0].accepts(values.reshape(-1)):
            raise UsageError("Priorities must be finite and not negative. Pass an absolute error, and check for NaN.")
        if isinstance(self._batches.shape, Slices):
            steps = steps.reshape(len(steps), -1)[:, 0]
            values = values.reshape(len(steps), -1).max(axis=1) if values.ndim else values
        if values.size != steps.size:
            values = values.repeat(steps.size // values.size)
        self._batches.set_priorities(steps.reshape(-1), values.reshape(-1))

    def _identity(self) -> dict[str, Any]:
        """What a position is only meaningful with."""
        settings = self._batches.settings
        return {
            "dataset": self.dataset.digest,
            # A user's sampler may hold a function or an object, whose address differs in the next process.
            "sampler": re.sub(r" at 0x[0-9a-fA-F]+", "", repr(settings.sampler)),
            "batch_size": int(settings.batch_size),
            "weights": settings.weights and [float(weight) for weight in settings.weights],
            "drawable": len(self),
            "world_size": self._rank.ranks,
        }

    def state_dict(self) -> dict[str, Any]:
        """All that `load_state_dict` needs to go on with the same batches. Prefetched ones do not count."""
        state = {**self._identity(), "seed": int(self._batches.settings.seed), "position": self._position}
        if self._batches.priorities:
            state["priorities"] = torch.from_numpy(np.concatenate([tree.weights for tree in self._batches.priorities]))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, with its seed."""
        for name, own in self._identity().items():
            if state.get(name) != own:
                raise UsageError(
                    f"The state was saved with {name} {state.get(name)!r}, but this buffer has {own!r}. "
                    "Build the buffer as it was built then."
                )
        self._batches.reseed(state["seed"])
        first = 0
        for tree in self._batches.priorities:
            tree.reset(as_leaf(state["priorities"], ("priorities",))[first : first + len(tree.weights)])
            first += len(tree.weights)
        self._seek(state["position"])

    def __getstate__(self) -> tuple[Any, ...]:
        return self._batches.settings, self._rank, self._prefetch, self._passes, self.state_dict()

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        settings, rank, prefetch, passes, state = pickled
        self._start(Batches(settings), rank, prefetch)
        self.load_state_dict(state)
        self._passes = passes  # Only now, since loading a state clears the count that other workers share.


_LIVE: weakref.WeakSet[ReplayBuffer] = weakref.WeakSet()


def _after_fork() -> None:
    """A child has none of its parent's threads, and must not hand out its parent's batches."""
    for buffer in _LIVE:
        buffer._forget(buffer._order.shard)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
