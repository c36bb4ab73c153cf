"""A buffer's settings, checked, and the batches that they give at any position."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDict

from rlhub.core.episode import OBSERVATION
from rlhub.core.images import is_image
from rlhub.core.trees import Array, Key, KeyLike
from rlhub.dataset.dataset import Dataset, concat, view_behind
from rlhub.dataset.gather import Steps
from rlhub.dataset.sampleable import Drawable
from rlhub.dataset.tensors import checked_device
from rlhub.errors import UsageError, check_count, check_fraction
from rlhub.replay import placement
from rlhub.replay.batch_spec import Gather, source_of
from rlhub.replay.collate import Delivery
from rlhub.replay.goals import with_goals
from rlhub.replay.index_sampler import GOALS, SHIFTS, Order, Run, Shard
from rlhub.replay.normalization import Rule, moments
from rlhub.replay.transforms import Finish, Transform
from rlhub.samplers import Goals, Prioritized, Sampler, Slices, Weighted, check_sampler

if TYPE_CHECKING:
    from rlhub.replay.sum_tree import Priorities

# Small batches are gathered many at a time, which spreads NumPy's cost for each call. More would leave the cache.
_RUN_BYTES = 2 << 20
_RUN_BATCHES = 64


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


@dataclass(frozen=True)
class Gathered:
    run: Run
    values: dict[Key, Any]
    shifts: Array | None


def read_drawn(gather: Gather, steps: Steps, draws: Mapping[str, Any]) -> dict[Key, Any]:
    """The values at the steps that `Batches.draw` chose, on the host or on a device."""
    if isinstance(gather.shape, Goals):
        steps = with_goals(steps, gather.shape, draws["goals"])
    values = gather.read(steps)
    if "weights" in draws:
        values["priority_weight",] = steps.view.xp.array(draws["weights"])
    return values


class Batches:
    def __init__(self, settings: Settings, *, only_draws: bool = False) -> None:
        """With `only_draws` the host will hardly read, so its compiled gather is not loaded."""
        self.settings, sampler = settings, settings.sampler
        check_sampler(sampler)
        if settings.transform is not None and not callable(settings.transform):
            raise UsageError(f"transform takes one function from a batch to a batch, not {settings.transform!r:.60}.")
        check_count("batch_size", settings.batch_size)
        check_count("seed", settings.seed, least=0)
        self.dataset = concat(settings.datasets)
        self.shape = sampler.layout
        self.reader = Gather(
            view_behind(self.dataset),
            self.shape,
            settings.keys,
            n_step=check_count("n_step", settings.n_step),
            gamma=check_fraction("gamma", settings.gamma),
            frame_stack=check_count("frame_stack", settings.frame_stack),
        )
        counts = self.reader.drawable_counts()
        self._sizes, self._shares = self._sources(counts)
        frames = self._frames_to_shift()
        device = checked_device(settings.device)
        self.finish = Finish(settings.dtype, moments(self.dataset, settings.normalize), frames, settings.random_shift)
        self._delivery = Delivery(device, self.finish)

        self.view = view = self.reader.readable_view(np.float32 if settings.dtype == torch.float32 else np.float64)
        read = [key for key in dict.fromkeys(map(source_of, self.reader.keys)) if key in view.columns]
        resident = device and placement.on_device(view, read, device, settings.dtype)
        self.needs_prefetch = self._delivery.is_remote and not resident
        self.drawable = Drawable(resident or (view if only_draws else placement.on_host(view, read)), counts)

        self._weight_trees: list[Priorities] = []
        if isinstance(sampler, Weighted):
            from rlhub.replay.weighting import weight_trees

            self._weight_trees = weight_trees(sampler, self.dataset, self.drawable, self._sizes)
        self.priorities = self._new_priorities()
        fitting = _RUN_BYTES // (self.reader.bytes_per_draw() * settings.batch_size)
        # With priorities, the next batch depends on the update after this one.
        self.run_batches = 1 if self.priorities else min(max(fitting, 1), _RUN_BATCHES)

    def _new_priorities(self) -> list[Priorities]:
        sampler = self.settings.sampler
        if not isinstance(sampler, Prioritized):
            return []
        from rlhub.replay import sum_tree

        self._drawable_numbers = sum_tree.drawable_numbers
        return [sum_tree.Priorities(size, (1 + sampler.epsilon) ** sampler.alpha) for size in self._sizes]

    def _sources(self, counts: Array) -> tuple[list[int], list[float]]:
        """How many steps can be drawn from each source, and its share of the rows."""
        datasets, weights = self.settings.datasets, self.settings.weights
        if weights is None:
            datasets, weights = [self.dataset], [1.0]
        if len(weights) != len(datasets) or not all(0 < weight < np.inf for weight in weights):
            raise UsageError(f"weights needs a positive number for each of the {len(datasets)} datasets: {weights}.")
        parts = np.split(counts, np.cumsum([dataset.num_episodes for dataset in datasets])[:-1])
        for number, (dataset, part) in enumerate(zip(datasets, parts, strict=True)):
            name = f"Dataset {number}" if len(datasets) > 1 else "The dataset"
            if not len(dataset):
                raise UsageError(f"{name} is empty: its view selects no episode. Check the selection.")
            if not part.any() and isinstance(self.shape, Slices):
                raise UsageError(
                    f"{name} has no window of {self.shape.length} steps: its longest episode has "
                    f"{view_behind(dataset).lengths.max()}. Use a shorter window, or pad=True."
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

    def reseed(self, seed: int) -> None:
        self.settings = replace(self.settings, seed=seed)

    def with_seed(self, seed: int) -> Batches:
        """The batches of another seed. They share every table with these, except for the priorities."""
        other = copy.copy(self)
        other.reseed(check_count("seed", seed, least=0))
        other.priorities = other._new_priorities()
        return other

    def order(self, shard: Shard) -> Order:
        settings = self.settings
        return Order(
            settings.sampler,
            self._sizes,
            self._shares,
            batch_size=settings.batch_size,
            seed=settings.seed,
            shard=shard,
            trees=self.priorities or self._weight_trees,
        )

    def draw(self, order: Order, run: Run) -> dict[str, Array]:
        """All that is random in a run, with a row for each of its rows."""
        numbers, importance = order.choose(run)
        draws = {"numbers": numbers}
        if importance is not None:
            draws["weights"] = importance
        if isinstance(self.shape, Goals):
            draws["goals"] = order.randomness(GOALS, run, 2)
        if self.finish.frames:
            uniform = np.stack([order.randomness(SHIFTS, run, 2, part) for part in range(len(self.finish.frames))], 1)
            draws["shifts"] = (uniform * (2 * self.settings.random_shift + 1)).astype(np.int64)
        return draws

    def gather(self, order: Order, run: Run) -> Gathered:
        """The work on the host, which may run on a background thread."""
        draws = self.draw(order, run)
        values = read_drawn(self.reader, self.drawable.steps(draws["numbers"]), draws)
        return Gathered(run, self._delivery.stage(values), draws.get("shifts"))

    def deliver(self, gathered: Gathered) -> list[TensorDict]:
        run, window = gathered.run, (self.shape.length,) if isinstance(self.shape, Slices) else ()
        return self._delivery.batches(
            gathered.values, gathered.shifts, run.batches, torch.Size((run.batch_size, *window))
        )

    def set_priorities(self, index: Array, priority: Array) -> None:
        sampler, drawable = self.settings.sampler, self.drawable
        assert isinstance(sampler, Prioritized)
        numbers, first = self._drawable_numbers(drawable.view.starts, drawable.firsts, drawable.counts, index), 0
        for size, tree in zip(self._sizes, self.priorities, strict=True):
            tree.update(numbers, first, priority, sampler.epsilon, sampler.alpha)
            first += size
