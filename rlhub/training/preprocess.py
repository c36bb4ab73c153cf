"""The data that an algorithm trains on: which episodes, which rewards, and which keys."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rlhub.core.episode import ACTION, NEXT, OBSERVATION, REWARD
from rlhub.core.progress import logger
from rlhub.core.trees import Array, Key, KeyLike
from rlhub.core.wording import counted
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.dataset.gather import scan
from rlhub.errors import UsageError, check_fraction
from rlhub.replay.batch_spec import info_keys
from rlhub.replay.buffer import ReplayBuffer
from rlhub.replay.device_gather import DrawingBuffer
from rlhub.replay.goals import GOAL, goal_groups
from rlhub.samplers import Goals, Sampler, Uniform
from rlhub.training.algorithm import Algorithm
from rlhub.training.categories import with_codes
from rlhub.training.config import Config, ValueConfig
from rlhub.training.io_spec import double_keys
from rlhub.values.estimators import td1
from rlhub.values.over_dataset import episode_returns_to_go

_LOWER_BOUND = "return_lower_bound"


def check_rewards(dataset: Dataset, purpose: str) -> None:
    if REWARD not in view_behind(dataset).columns:
        raise UsageError(
            f"{purpose} needs rewards, and the dataset has none. Add some with relabel(), or train plain bc."
        )


def discounted_returns(dataset: Dataset, *, gamma: float = 1.0) -> Array:
    """Give each episode's discounted return.

    Example:
        >>> import rlhub
        >>> ds = rlhub.load_dataset("pendulum-mixed")
        >>> len(rlhub.algorithms.discounted_returns(ds, gamma=0.99)) == ds.num_episodes
        True
    """
    check_rewards(dataset, "A return")
    view = view_behind(dataset)
    returns: Array = episode_returns_to_go(view, check_fraction("gamma", gamma), np.float64)[view.starts]
    return returns


def best_episodes(dataset: Dataset, fraction: float, *, gamma: float = 1.0) -> Dataset:
    """Select the episodes with the highest discounted returns.

    Args:
        dataset: The episodes to choose from.
        fraction: The share to keep. At least one episode is kept.
        gamma: The discount of the returns.

    Example:
        >>> import rlhub
        >>> ds = rlhub.load_dataset("pendulum-mixed")
        >>> rlhub.algorithms.best_episodes(ds, 0.1).num_episodes == ds.num_episodes // 10
        True
    """
    if check_fraction("top_fraction", fraction) == 1:
        return dataset
    check_rewards(dataset, "top_fraction")
    returns = discounted_returns(dataset, gamma=gamma)
    count = max(1, math.floor(fraction * len(returns) + 1e-9))
    logger.info("Keeping the best %d of %s.", count, counted(len(returns), "episode"))
    return dataset.select(np.sort(np.argsort(-returns, kind="stable")[:count]))


@dataclass(frozen=True)
class RewardScaling:
    """Training sees `scale * r + shift`."""

    scale: float = 1.0
    shift: float = 0.0

    def __call__(self, reward: Any) -> Any:
        return reward * self.scale + self.shift

    def applied_to(self, dataset: Dataset) -> Dataset:
        if self == RewardScaling() or REWARD not in view_behind(dataset).columns:
            return dataset
        return dataset.relabel(lambda batch: self(batch["next", "reward"].double()).float(), keys=["next.reward"])


def reward_scaling(dataset: Dataset, config: Config) -> RewardScaling:
    if not isinstance(config, ValueConfig):
        return RewardScaling()
    scale = config.reward_scale
    if config.return_range is not None:
        check_rewards(dataset, "return_range")
        spread = float(np.ptp(dataset.episodes["return"].numpy()))
        if not spread > 0:
            raise UsageError("return_range needs episodes whose returns differ. Set return_range=None.")
        scale *= config.return_range / spread
    return RewardScaling(scale, config.reward_shift)


def with_return_lower_bound(dataset: Dataset, gamma: float, lowest_reward: float) -> Dataset:
    """Each step's discounted return up to a termination. Where an episode was cut, the worst reward follows for ever.

    A sum that just stopped at the cut would make the last steps of a failure look good.
    """
    pieces = [(steps.reward, steps.terminated, steps.done) for steps in scan(view_behind(dataset), [])]
    reward, terminated, done = (torch.from_numpy(np.concatenate(piece)) for piece in zip(*pieces, strict=True))
    worst = min(lowest_reward, float(reward.min()), 0.0)
    tail = worst / (1 - gamma) if gamma < 1 else -math.inf if worst else 0.0
    next_value = reward.new_full(reward.shape, tail).double()
    bound = td1(reward=reward.double(), next_value=next_value, terminated=terminated, done=done, gamma=gamma)
    return dataset.with_column(_LOWER_BOUND, bound.float())


class BatchRecipe:
    """How one algorithm's batches are made, from the training data, the validation data or new episodes."""

    def __init__(self, algorithm: Algorithm, name: str, scaling: RewardScaling, sampler: Sampler | None) -> None:
        self._config, self._name, self._scaling = algorithm.config, name, scaling
        self.sampler = _combined(algorithm, name, Uniform() if sampler is None else sampler)
        if isinstance(self.sampler.layout, Goals):
            goals = self.sampler.layout
            self.sampler = self.sampler.with_layout(replace(goals, rewards=tuple(map(scaling, goals.rewards))))
        self.has_goals = isinstance(self.sampler.layout, Goals)
        self.keys = _keys(algorithm, self.sampler.layout if isinstance(self.sampler.layout, Goals) else None)
        self._dtype = None if double_keys(algorithm.spec) else torch.float32
        self._vocabularies = {leaf.key: leaf.vocabulary for leaf in algorithm.spec.observations if leaf.labels}
        self._lowest_reward = 0.0
        self.added_keys: set[Key] = set()
        """The columns that the user added to the datasets seen so far."""

    def _prepared(self, datasets: Sequence[Dataset]) -> list[Dataset]:
        needs_rewards = isinstance(self._config, ValueConfig) and not self.has_goals
        for dataset in datasets if needs_rewards or _LOWER_BOUND in self.keys else ():
            check_rewards(dataset, self._name)
        self.added_keys.update(key for dataset in datasets for key in view_behind(dataset).added_keys)
        coded = (Dataset(with_codes(view_behind(dataset), self._vocabularies)) for dataset in datasets)
        scaled = [self._scaling.applied_to(dataset) for dataset in coded]
        if _LOWER_BOUND not in self.keys:
            return scaled
        lowest = (float(dataset.stats(keys=["reward"])["reward", "min"]) for dataset in scaled)
        self._lowest_reward = min(self._lowest_reward, *lowest)
        return [with_return_lower_bound(dataset, self._config.gamma, self._lowest_reward) for dataset in scaled]

    def buffer(
        self, datasets: Sequence[Dataset], batch_size: int, *, only_draws: bool = False, **options: Any
    ) -> ReplayBuffer:
        """`options` are those of `ReplayBuffer`, and override the algorithm's."""
        names = ("n_step", "gamma", "frame_stack", "random_shift")
        own = {name: getattr(self._config, name) for name in names if hasattr(self._config, name)}
        own["dtype"] = self._dtype
        return (DrawingBuffer if only_draws else ReplayBuffer)(
            self._prepared(datasets), batch_size, **{"sampler": self.sampler, "keys": self.keys, **own, **options}
        )


def _combined(algorithm: Algorithm, name: str, given: Sampler) -> Sampler:
    """The algorithm says what a row is, and the user how often each is drawn."""
    if not isinstance(given, Sampler):
        raise UsageError(f"sampler takes one of rlhub.samplers, such as Prioritized(), not {given!r:.60}.")
    own = algorithm.sampler()
    if own is not None and getattr(own, "layout", None) is not own:
        raise UsageError(f"{type(algorithm).__name__}.sampler() must return Slices, Offsets, Goals or None.")
    if given.layout is not None and type(given.layout) is not type(own):
        rows = "single steps" if own is None else type(own).__name__
        raise UsageError(
            f"{name} learns from {rows}, and would misread {type(given.layout).__name__}. "
            "Pass a sampler that only says how often steps are drawn, such as Prioritized()."
        )
    if isinstance(own, Goals) and isinstance(given.layout, Goals) and given.layout.others is None:
        return given.with_layout(replace(given.layout, others=own.others, waypoint_steps=own.waypoint_steps))
    return given if given.layout is not None or own is None else given.with_layout(own)


def _keys(algorithm: Algorithm, goals: Goals | None) -> list[KeyLike]:
    """Observations and actions are named leaf by leaf, which leaves out those that the networks do not see."""
    observed, acted = (
        [leaf.key for leaf in leaves] for leaves in (algorithm.spec.observations, algorithm.spec.actions)
    )
    infos = info_keys([leaf.key for leaf in algorithm.spec.infos], goals)
    groups: dict[KeyLike, list[Any]] = {
        "next.observation": [NEXT + key for key in observed] + [key for key in infos if key[:1] == NEXT],
        "next.action": [NEXT + key for key in acted],
        "goal": [group + key[1:] for group in (goal_groups(goals) if goals else [GOAL]) for key in observed],
        OBSERVATION[0]: observed + [key for key in infos if key[:1] != NEXT],
        ACTION[0]: acted,
    }
    names = [OBSERVATION[0], ACTION[0], *(["goal"] if goals else [])]
    if isinstance(algorithm.config, ValueConfig):
        names += ["next.reward", "next.discount", "next.observation"]
    names += [algorithm.batch_keys] if isinstance(algorithm.batch_keys, str) else algorithm.batch_keys
    return list(dict.fromkeys(key for name in names for key in groups.get(name, [name])))
