"""Running a learner's updates: eagerly, compiled, or many in one CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhub.core.progress import logger
from rlhub.core.timers import Timers
from rlhub.core.trees import Key
from rlhub.training.compile import Compiled, CompileError, has_compiler
from rlhub.training.config import Schedule
from rlhub.training.cuda_graphs import CudaGraphs
from rlhub.training.distributed import DistributedContext
from rlhub.training.feed import AnyFeed, Feed
from rlhub.training.learner import Learner, restored
from rlhub.training.noise import Keys, folded
from rlhub.training.objective import INDEX, Tensors
from rlhub.training.precision import cuda_math, set_convolution_precision, wants_bfloat16
from rlhub.training.trial import try_update

_KEYS: Key = ("noise", "keys")
_MICRO_BATCH_ROWS = 64
_BYTES_GATHERED_AHEAD = 2 << 20


def _micro_batches(learner: Learner, rows: int) -> int:
    """On a CPU, large activations cost more in page faults and cache misses than accumulating gradients does."""
    # A user's encoder or transform may mix the rows of a batch.
    is_by_row = not callable(learner.config.encoder) and learner.objective.transform is None
    is_worth_it = learner.device.type == "cpu" and learner.algorithm.use_micro_batches()
    return rows // _MICRO_BATCH_ROWS if is_by_row and is_worth_it and rows % _MICRO_BATCH_ROWS == 0 else 1


class Updater:
    """The host puts the draws for several updates in place, and each update takes the next of them by itself."""

    def __init__(
        self,
        learner: Learner,
        feed: AnyFeed,
        seeds: Sequence[int],
        schedule: Schedule,
        context: DistributedContext,
        timers: Timers,
    ) -> None:
        self.learner, self.feed, self._context, self._timers = learner, feed, context, timers
        self._keys = [Keys(seed, context.rank) for seed in seeds]
        self._is_cuda, self._tf32 = learner.device.type == "cuda", schedule.tf32
        if wants_bfloat16(schedule.bfloat16, learner.device):
            set_convolution_precision(learner.algorithm, torch.bfloat16)

        example = feed.example()
        self._micro_batches = _micro_batches(learner, len(example[INDEX]))
        is_pure = try_update(learner, {key: rows.chunk(self._micro_batches)[0] for key, rows in example.items()})
        self._leaf_keys = list(example)
        self._batches_at_once = max(1, _BYTES_GATHERED_AHEAD // (len(seeds) * sum(v.nbytes for v in example.values())))
        self._gathered: Iterator[list[Tensor]] | None = None
        self._inputs: Tensors = {}
        self._cursor = torch.zeros(1, dtype=torch.int64, device=learner.device)
        self._index = example[INDEX].new_zeros(len(seeds), *example[INDEX].shape)
        self._priority = torch.zeros(self._index.shape[:2], device=learner.device)
        self.state = [*learner.tensors, self._cursor]
        """All that an update changes, and that a later one depends on."""

        if schedule.compile and not has_compiler():
            logger.info("No C++ compiler was found, so updates run eagerly.")
        self._compiles = bool(schedule.compile) and is_pure and has_compiler()
        self._compiled: dict[tuple[Any, ...], Compiled] = {}
        self._is_proven: set[bool] = set()
        self._graphs = None
        if self._is_cuda and schedule.cuda_graphs and is_pure:
            if context.can_be_captured:
                self._graphs = CudaGraphs(self.update, self.state, learner.device)
            else:
                logger.info("CUDA graphs need the NCCL backend on several ranks, so updates run without them.")

    @property
    def uses_graphs(self) -> bool:
        return self._graphs is not None

    def run(self, step: int, count: int) -> None:
        """Updates `step` to `step + count - 1`, counted from 0. It does not wait for the device."""
        self.load(step, count)
        cases = tuple(self.learner.updates_actor(number) for number in range(step, step + count))
        with self._timers("update"), cuda_math(tf32=self._tf32) if self._is_cuda else nullcontext():
            if self._graphs is None:
                for update_actor in cases:
                    self.update(update_actor)
            else:
                # The few updates before a log or a checkpoint go singly, which spares a graph of each length.
                for part in [cases] if count == self.feed.capacity else [(case,) for case in cases]:
                    self._graphs.run(part)
        if isinstance(self.feed, Feed) and self.feed.is_prioritised:
            with self._timers("sampling"):
                self.feed.update_priorities(self._index, self._priority)

    def load(self, step: int, count: int) -> None:
        with self._timers("sampling"):
            drawn = self.feed.draw(step, count)
            drawn[_KEYS] = torch.from_numpy(np.stack([keys.read(step, count) for keys in self._keys], 1))
        with self._timers("transfer"):
            if self._is_cuda:
                drawn = {key: values.pin_memory() if values.is_cpu else values for key, values in drawn.items()}
            if not self._compiles and self._graphs is None:
                self._gathered = self._gather_ahead(drawn, count)
                return
            for key, values in drawn.items():
                if key not in self._inputs:
                    shape = (self.feed.capacity, *values.shape[1:])
                    self._inputs[key] = torch.zeros(shape, dtype=values.dtype, device=self.learner.device)
                self._inputs[key][:count].copy_(values, non_blocking=self._is_cuda)
            self._cursor.zero_()

    def _gather_ahead(self, drawn: Tensors, count: int) -> Iterator[list[Tensor]]:
        """Eagerly, each of the gather's operations has a fixed cost, which small batches can share."""
        drawn = {key: values.to(self.learner.device, non_blocking=self._is_cuda) for key, values in drawn.items()}
        for first in range(0, count, self._batches_at_once):
            together = {
                key: values[first : first + self._batches_at_once].flatten(0, 1) for key, values in drawn.items()
            }
            # Unlike views, these do not share a version counter, so a transform may edit them.
            yield from map(
                list, zip(*(leaf.unsafe_split(len(self._keys)) for leaf in self._gather(together)), strict=True)
            )

    def update(self, update_actor: bool) -> None:
        """One update, from the next of the draws that are in place."""
        if self._compiles and update_actor not in self._is_proven:
            try:
                with restored(self.state):
                    self._update(update_actor)
            except CompileError as error:
                if self._context.world_size > 1:  # The others may be waiting at another point of the update.
                    raise
                logger.warning("Compiling failed, so updates run eagerly: %s", error)
                self._compiles = False
            self._is_proven.add(update_actor)
        self._update(update_actor)

    def _update(self, update_actor: bool) -> None:
        if self._micro_batches == self._context.world_size == 1:
            self._call(self.whole_update, update_actor)
            return
        keys, *leaves = self._next_batch()
        found = []
        for part in range(self._micro_batches):
            # Copies, so that every part has one layout, and one compiled function serves all.
            rows = [
                leaf.chunk(self._micro_batches, 1)[part].clone(memory_format=torch.contiguous_format) for leaf in leaves
            ]
            found.append(self._call(self._compute, update_actor, folded(keys, part), *rows))
        if self.feed.is_prioritised:
            self._priority.copy_(torch.cat([own[-1] for own in found], 1))
            found = [own[:-1] for own in found]
        if self._context.world_size > 1:
            found = [self._context.all_reduce_mean(_mean_of_parts(len(found), [t for own in found for t in own]))]
        self._call(self._apply, update_actor, *(tensor for own in found for tensor in own))

    def _call(self, stage: Callable[..., Any], update_actor: bool, *arguments: Tensor) -> Any:
        if not self._compiles:
            return stage(update_actor, *arguments)
        key = (stage.__name__, update_actor)
        if key not in self._compiled:
            self._compiled[key] = Compiled(partial(stage, update_actor), self.state)
        return self._compiled[key](*arguments)

    def _gather(self, drawn: Tensors) -> list[Tensor]:
        """The noise keys, and then the leaves."""
        leaves = self.feed.gather({key: values for key, values in drawn.items() if key != _KEYS})
        return [drawn[_KEYS], *(leaves[key] for key in self._leaf_keys)]

    def _next_batch(self) -> list[Tensor]:
        if self._gathered is None:
            batch = self._gather({key: values.index_select(0, self._cursor)[0] for key, values in self._inputs.items()})
            self._cursor.add_(1)
        else:
            batch = next(self._gathered)
        if self.feed.is_prioritised:
            self._index.copy_(batch[1 + self._leaf_keys.index(INDEX)])
        return batch

    def _compute(self, update_actor: bool, keys: Tensor, *leaves: Tensor) -> list[Tensor]:
        return self.learner.compute_gradients(dict(zip(self._leaf_keys, leaves, strict=True)), keys, update_actor)

    def _apply(self, update_actor: bool, *found: Tensor) -> None:
        metrics, *grads = _mean_of_parts(1 if self._context.world_size > 1 else self._micro_batches, found)
        self.learner.apply_gradients(metrics, grads, update_actor, is_traced=self._compiles)

    def whole_update(self, update_actor: bool) -> None:
        """The gather, the gradients and the step, for one rank and a batch in one piece."""
        found = self._compute(update_actor, *self._next_batch())
        if self.feed.is_prioritised:
            self._priority.copy_(found.pop())
        self._apply(update_actor, *found)

    def close(self) -> None:
        if self._graphs:
            self._graphs.close()


def _mean_of_parts(parts: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    """`tensors` has the same list for each part, end to end."""
    if parts == 1:
        return list(tensors)
    each = len(tensors) // parts
    return [sum(tensors[number + each :: each], tensors[number]) / parts for number in range(each)]
