"""A buffer's settings, checked, and the batches that they give at any position."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from rlhub.core.episode import OBSERVATION
from rlhub.core.images import is_image
from rlhub.core.trees import Array, Key, KeyLike
from rlhub.core.wording import counted
from rlhub.dataset.dataset import Dataset, concat, view_behind
from rlhub.dataset.gather import Steps
from rlhub.dataset.sampleable import ValidIndices
from rlhub.dataset.tensors import checked_device
from rlhub.errors import UsageError, check_count, check_fraction
from rlhub.replay import placement
from rlhub.replay.batch_spec import Gather, source_of
from rlhub.replay.collate import Collator
from rlhub.replay.epochs import Epoch, cut_epoch_of, epoch_of, fractions_of
from rlhub.replay.goals import with_goals
from rlhub.replay.index_sampler import GOALS, SHIFTS, BatchChunk, IndexSampler, Shard
from rlhub.replay.normalization import Rule, scalings
from rlhub.replay.transforms import Finish, Transform
from rlhub.samplers.base import Sampler, check_sampler

if TYPE_CHECKING:
    from rlhub.replay.sum_tree import Priorities

# Small batches are gathered many at a time, which spreads NumPy's cost for each call. More would leave the cache.
_CHUNK_BYTES = 2 << 20
_CHUNK_BATCHES = 64


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`ReplayBuffer`'s arguments. They are all that a copy in another process needs."""

    datasets: Sequence[Dataset]
    weights: Sequence[float] | None
    batch_size: int
    sampler: Sampler
    keys: Iterable[KeyLike] | None
    n_step: int
    gamma: float
    frame_stack: int
    normalize: Sequence[Rule]
    random_shift: int
    transform: Transform | None
    dtype: torch.dtype | None
    device: str | torch.device | None
    seed: int
    cuts_epochs: bool = False
    """Only a loaded state sets this, as `Order` says."""


class Order(NamedTuple):
    """What a state brings with it, and with a position decides the batch."""

    seed: int
    cuts_epochs: bool = False
    """Whether epochs are those of `cut_epoch_of`, which a state without `epoch_batches` counts in."""


@dataclass(frozen=True)
class Gathered:
    """A chunk's values, before they are moved to the device and split into batches."""

    chunk: BatchChunk
    values: dict[Key, Any]
    shifts: Array | None


def checked_weights(weights: Any, count: int) -> list[float]:
    """The `weights=` of `count` datasets."""
    given = weights.tolist() if hasattr(weights, "tolist") else weights
    is_ordered = isinstance(given, Iterable) and not isinstance(given, Mapping | Set | bytes)
    items = [item.tolist() if hasattr(item, "tolist") else item for item in given] if is_ordered else []
    shares = [float(item) for item in items if isinstance(item, Real) and 0 < float(item) < math.inf]
    if not len(shares) == len(items) == count or sum(shares) == math.inf:
        datasets = counted(count, "dataset")
        raise UsageError(f"weights needs a list with a positive number for each of the {datasets}: {weights!r:.200}.")
    return shares


def read_drawn(gather: Gather, steps: Steps, draws: Mapping[str, Any]) -> dict[Key, Any]:
    """The values at the steps that `BatchSource.draw` chose, on the host or on a device."""
    if gather.goals:
        steps = with_goals(steps, gather.goals, draws["goals"])
    values = gather.read(steps)
    if "weights" in draws:
        values["priority_weight",] = steps.view.xp.array(draws["weights"])
    return values


class BatchSource:
    """The tables that batches are read from. It has no position, so several cursors may share it."""

    def __init__(self, settings: Settings, *, only_draws: bool = False) -> None:
        """With `only_draws` the host will hardly read, so its compiled gather is not loaded."""
        self.settings, sampler = settings, settings.sampler
        check_sampler(sampler)
        if settings.transform is not None and not callable(settings.transform):
            raise UsageError(f"transform takes one function from a batch to a batch, not {settings.transform!r:.60}.")
        check_count("batch_size", settings.batch_size)
        check_count("seed", settings.seed, least=0)
        self.dataset = concat(settings.datasets)
        self.reader = Gather(
            view_behind(self.dataset),
            sampler.layout,
            settings.keys,
            n_step=check_count("n_step", settings.n_step),
            gamma=check_fraction("gamma", settings.gamma),
            frame_stack=check_count("frame_stack", settings.frame_stack),
        )
        counts = self.reader.valid_counts()
        self._sizes, shares = self._sources(counts)
        self._fractions = fractions_of(shares)
        frames = self._frames_to_shift()
        device = checked_device(settings.device)
        self.finish = Finish(settings.dtype, scalings(self.dataset, settings.normalize), frames, settings.random_shift)
        self._collator = Collator(device, self.finish)

        self.view = view = self.reader.readable_view(np.float32 if settings.dtype == torch.float32 else np.float64)
        read = [key for key in dict.fromkeys(map(source_of, self.reader.keys)) if key in view.columns]
        self.streamed = [key for key in read if view.columns[key].is_remote]
        resident = device and placement.on_device(view, read, device, settings.dtype)
        self.is_off_host = self._collator.is_remote
        self.needs_prefetch = self.is_off_host and not resident
        self.valid = ValidIndices(resident or (view if only_draws else placement.on_host(view, read)), counts)

        self._weight_trees: list[Priorities] = []
        if sampler.weight_function is not None:
            from rlhub.replay.weighting import weight_trees

            self._weight_trees = weight_trees(sampler, self.dataset, self.valid, self._sizes)
        self.priorities = self.new_priorities()
        fitting = _CHUNK_BYTES // (self.reader.bytes_per_draw() * int(settings.batch_size))
        # With priorities, the next batch depends on the update after this one. A stream's must not wait for the next.
        self.chunk_batches = 1 if self.priorities or self.streamed else min(max(fitting, 1), _CHUNK_BATCHES)

    @property
    def bytes_per_row(self) -> int:
        """About what a row takes while it is made. A random shift first pads each frame."""
        padding = 2 * int(self.settings.random_shift)
        padded = sum(math.prod(sorted(shape)[:-2]) * padding**2 for shape in self.finish.frames.values())
        return self.reader.bytes_per_draw() + padded

    @property
    def size_settings(self) -> list[str]:
        """The settings in use that make a batch larger."""
        settings = self.settings
        in_use = {
            "batch_size": True,
            "the window's length": self.reader.window,
            "the number of offsets": self.reader.offsets,
            "frame_stack": settings.frame_stack > 1,
            "random_shift": settings.random_shift,
        }
        return [name for name, is_used in in_use.items() if is_used]

    def idle_settings(self) -> dict[str, str]:
        """The settings that change no batch, with the reason."""
        idle = self.reader.idle_settings()
        if self.finish.scalings and self.finish.scalings.keys().isdisjoint(map(source_of, self.reader.keys)):
            idle["normalize"] = "keys has none of its fields"
        return idle

    def new_priorities(self) -> list[Priorities]:
        """A sum tree for each source with all steps at priority 1, or none if the sampler has no priorities."""
        if (scaling := self.settings.sampler.priority_scaling) is None:
            return []
        from rlhub.replay import sum_tree

        self._valid_numbers, self.largest_of = sum_tree.valid_numbers, sum_tree.largest_of
        epsilon, alpha = scaling
        return [sum_tree.Priorities(size, (1 + epsilon) ** alpha) for size in self._sizes]

    def _sources(self, counts: Array) -> tuple[list[int], list[float]]:
        """How many steps can be drawn from each source, and its share of the rows."""
        datasets, weights = self.settings.datasets, self.settings.weights
        if weights is None:
            datasets, weights = [self.dataset], [1.0]
        parts = np.split(counts, np.cumsum([dataset.num_episodes for dataset in datasets])[:-1])
        for number, (dataset, part) in enumerate(zip(datasets, parts, strict=True)):
            name = f"Dataset {number}" if len(datasets) > 1 else "The dataset"
            if not len(dataset):
                raise UsageError(f"{name} is empty: its view selects no episode. Check the selection.")
            if not part.any() and self.reader.window:
                raise UsageError(
                    f"{name} has no window of {counted(self.reader.window.length, 'step')}: its longest episode "
                    f"has {view_behind(dataset).lengths.max()}. Use a shorter window, or pad=True."
                )
            if not part.any():
                raise UsageError(
                    f"{name} has no step whose successor is known: every episode is one truncated step. "
                    "Leave next.observation and next.action out of keys."
                )
        return [int(part.sum()) for part in parts], [float(weight) for weight in weights]

    def _frames_to_shift(self) -> dict[Key, tuple[int, ...]]:
        if not check_count("random_shift", self.settings.random_shift, least=0):
            return {}
        columns = view_behind(self.dataset).columns
        observed = {key: columns[source_of(key)] for key in self.reader.keys if source_of(key)[:1] == OBSERVATION}
        frames = {key: col.row_shape for key, col in observed.items() if is_image(col.dtype, col.row_shape, least=4)}
        if not frames:
            raise UsageError("random_shift moves frames, and the batch has no uint8 images. Leave it at 0.")
        return frames

    @property
    def order(self) -> Order:
        return Order(int(self.settings.seed), self.settings.cuts_epochs)

    def reorder(self, order: Order) -> None:
        self.settings = replace(self.settings, **order._asdict())

    def with_seed(self, seed: int) -> BatchSource:
        """The batches of another seed. They share every table with these, except for the priorities."""
        other = copy.copy(self)
        other.reorder(Order(check_count("seed", seed, least=0)))
        other.priorities = other.new_priorities()
        return other

    def epoch(self, shard: Shard, *, is_cut: bool) -> Epoch | None:
        """A shard's epoch, or None if the sampler is endless."""
        sampler, batch_size = self.settings.sampler, int(self.settings.batch_size)
        if sampler.epoch_batches(self.valid.size // shard.count, batch_size) is None:
            return None
        if is_cut:
            return cut_epoch_of(sampler, self._sizes, batch_size, shard.number, shard.count)
        return epoch_of(sampler, self._sizes, self._fractions, batch_size, shard.number, shard.count)

    def index_sampler(self, shard: Shard) -> IndexSampler:
        settings = self.settings
        return IndexSampler(
            settings.sampler,
            self._sizes,
            self._fractions,
            epoch=self.epoch(shard, is_cut=settings.cuts_epochs),
            batch_size=int(settings.batch_size),
            seed=settings.seed,
            shard=shard,
            trees=self.priorities or self._weight_trees,
            valid=self.valid,
        )

    def draw(self, indices: IndexSampler, chunk: BatchChunk) -> dict[str, Array]:
        """All that is random in a chunk, with a row for each of its rows."""
        numbers, importance = indices.choose(chunk)
        draws = {"numbers": numbers}
        if importance is not None:
            draws["weights"] = importance
        if self.reader.goals:
            draws["goals"] = indices.randomness(GOALS, chunk, 2 * (1 + len(self.reader.goals.others or ())))
        if self.finish.frames:
            parts = range(len(self.finish.frames))
            uniform = np.stack([indices.randomness(SHIFTS, chunk, 2, part) for part in parts], 1)
            draws["shifts"] = (uniform * (2 * self.settings.random_shift + 1)).astype(np.int64)
        return draws

    def gather(self, indices: IndexSampler, chunk: BatchChunk) -> Gathered:
        """The work on the host, which may run on a background thread."""
        draws = self.draw(indices, chunk)
        values = read_drawn(self.reader, self.valid.steps(draws["numbers"]), draws)
        return Gathered(chunk, self._collator.stage(values), draws.get("shifts"))

    def deliver(self, gathered: Gathered) -> list[TensorDict]:
        chunk, window = gathered.chunk, self.reader.window
        size = (chunk.batch_size, window.length) if window else (chunk.batch_size,)
        return self._collator.batches(gathered.values, gathered.shifts, chunk.batches, torch.Size(size))

    def set_priorities(self, index: Array, priority: Array) -> None:
        scaling, valid = self.settings.sampler.priority_scaling, self.valid
        assert scaling is not None
        numbers, first = self._valid_numbers(valid.view.starts, valid.firsts, valid.counts, index), 0
        for size, tree in zip(self._sizes, self.priorities, strict=True):
            tree.update(numbers, first, priority, *scaling)
            first += size
