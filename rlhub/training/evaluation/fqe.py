"""Fitted Q evaluation (Le, Voloshin, Yue, arXiv:1903.08738): a policy's value from data alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhub.dataset.dataset import Dataset
from rlhub.dataset.steps import Steps, scan
from rlhub.dataset.tensors import checked_device, floats_as_single
from rlhub.episode import ACTION, NEXT, OBSERVATION
from rlhub.errors import UsageError, unknown_choice
from rlhub.progress import progress_bar
from rlhub.replay.buffer import ReplayBuffer
from rlhub.replay.gather import Gather
from rlhub.training.algorithms.base import Algorithm, Batch, Group, Terms
from rlhub.training.compile import Updater
from rlhub.training.config import Count, Fraction, Natural, Positive, ValueConfig, build, names_of
from rlhub.training.evaluation.rollout import as_policy
from rlhub.training.io_spec import Task, task_of
from rlhub.training.learner import Learner
from rlhub.training.networks.action_scaler import ActionUnits
from rlhub.training.networks.encoders import Observation
from rlhub.training.networks.mlp import FanIn, Network
from rlhub.training.policy import Policy
from rlhub.training.preprocess import check_rewards, rescaled
from rlhub.trees import Array, Key, Leaves, dotted, flatten, nest

_CHOICE: Key = ("policy_choice",)
_ROWS_AT_ONCE = 512


@dataclass(frozen=True, kw_only=True)
class FQEConfig(ValueConfig):
    steps: Count = 10_000
    seed: Natural = 0
    learning_rate: Positive = 1e-3
    target_rate: Fraction = 0.05
    """Higher than in training: the value needs several times 1 / (1 - gamma) backups to settle."""


# The estimate is of one-step backups and raw rewards.
_FIXED = ("n_step", "reward_scale", "reward_shift", "return_range")


class FQE(Algorithm):
    """`batch.next_action` is the policy's: an action, or a probability for each discrete one."""

    Config = FQEConfig

    def __init__(self, task: Task, config: FQEConfig, bounds: tuple[float, float]) -> None:
        super().__init__(task, config)
        self.config, self.bounds = config, bounds
        outputs, actions = (task.action_size, 0) if task.is_discrete else (1, task.action_size)
        self.critic = Network(task, config, outputs, FanIn(), actions=actions, layer_norm=True)
        self.target_critic = self.target_of(self.critic)

    def groups(self) -> list[Group]:
        return [Group(self.critic.parameters(), self.config.learning_rate, decays=True)]

    def value(self, critic: Network, observation: Observation, choice: Tensor) -> Tensor:
        """Clamped to what the rewards allow, which keeps unseen actions from making it diverge."""
        value = (critic(observation) * choice).sum(-1) if self.task.is_discrete else critic.q(observation, choice)
        return value[0].clamp(*self.bounds)

    def terms(self, batch: Batch, noise: dict[str, Tensor], is_full: bool) -> Terms:
        with torch.no_grad():
            next_value = self.value(self.target_critic, batch.next_observation, batch.next_action)
            backup = batch.reward + batch.discount * next_value
        q = self.q_of(self.critic, batch)
        return {"critic_loss": (q[0] - backup).square().mean()}


class _Learner(Learner):
    def batch_keys(self) -> list[Key]:
        return [*super().batch_keys(), _CHOICE]

    def batch(self, tensors: Any) -> Batch:
        return super().batch(tensors)._replace(next_action=tensors[dotted(_CHOICE)])


def fqe(policy: Any, dataset: Dataset, *, device: str | torch.device | None = None, **settings: Any) -> float:
    """The policy's discounted value at the data's first states, in raw reward units. It is no benchmark score.

    Args:
        policy: A policy, a run, a run's folder, or any function from a NumPy batch of observations to actions.
        settings: `steps`, `seed`, `gamma`, `batch_size`, `hidden_sizes`, `learning_rate` and others.
    """
    policy = as_policy(policy)
    known = [name for name in names_of(FQEConfig) if name not in _FIXED]
    for name in settings.keys() - set(known):
        raise unknown_choice("fqe setting", name, known)
    stack = policy.frame_stack if isinstance(policy, Policy) else 1
    config = build(FQEConfig, {"frame_stack": stack, **settings})
    check_rewards(dataset, "Fitted Q evaluation")
    task, view = task_of(dataset, config), dataset._view
    rewards = dataset.stats(keys=["reward"])["reward"]
    # Values of about 10 at most are what the network learns fastest.
    horizon = min(1 / max(1 - config.gamma, 1e-9), 10.0 * view.lengths.max())
    scale = 10 / horizon / (float(max(rewards["max"].abs(), rewards["min"].abs())) or 1.0)
    low, high = (
        float(reward) * scale * horizon for reward in (rewards["min"].clamp(max=0), rewards["max"].clamp(min=0))
    )

    def observed(steps: Steps, prefix: Key, frames: int) -> Leaves:
        gather = Gather(view, None, [prefix + OBSERVATION], n_step=1, gamma=1, frame_stack=frames)
        return {key[len(prefix) :]: floats_as_single(v) for key, v in gather.read(steps).items() if key != ("index",)}

    choices = [_choices(policy, observed(steps, NEXT, stack), task) for steps in scan(view, [], _ROWS_AT_ONCE)]
    labelled = rescaled(dataset, scale, 0).with_column(_CHOICE, np.concatenate(choices))
    place = checked_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        algorithm = FQE(task, config, (low, high))
    _fit(_Learner(algorithm, config, ranks=1, device=place), labelled, config, place)

    total = 0.0
    for starts in _first_steps(dataset):
        leaves = observed(starts, (), config.frame_stack)
        observation = [torch.from_numpy(leaves[field.key]).to(place) for field in task.observations]
        choice = torch.from_numpy(_choices(policy, observed(starts, (), stack), task)).to(place)
        with torch.no_grad():
            total += float(algorithm.value(algorithm.critic, observation, choice).sum())
    return total / dataset.num_episodes / scale


def _first_steps(dataset: Dataset) -> Iterator[Steps]:
    starts = dataset._view.starts
    return (Steps.at(dataset._view, starts[n : n + _ROWS_AT_ONCE]) for n in range(0, len(starts), _ROWS_AT_ONCE))


def _choices(policy: Callable[[Any], Any], observations: Leaves, task: Task) -> Array:
    """What the policy does at these observations, as the critic takes it."""
    tree, rows = nest(observations)[OBSERVATION[0]], len(next(iter(observations.values())))
    if isinstance(policy, Policy) and policy._task.is_discrete and policy._task.actions == task.actions:
        return policy._probabilities(policy._batch(tree)[0]).astype(np.float32)
    actions = {key: np.asarray(values) for key, values in flatten(policy(tree), ACTION).items()}
    for field in task.actions:
        if field.key not in actions or actions[field.key].size != rows * np.prod(field.shape):
            raise UsageError(
                f"The policy does not fit the data, whose {dotted(field.key)} has the shape {field.shape}."
            )
    choice = ActionUnits(task).from_data([torch.tensor(actions[f.key]).reshape(rows, *f.shape) for f in task.actions])
    if not task.is_discrete:
        return choice.numpy()
    if choice.is_floating_point() or choice.min() < 0 or choice.max() >= task.action_size:
        raise UsageError(f"The policy chose an action that is not among the data's {task.action_size} discrete ones.")
    return np.eye(task.action_size, dtype=np.float32).take(choice.numpy(), axis=0)


def _fit(learner: Learner, dataset: Dataset, config: FQEConfig, device: torch.device | None) -> None:
    learner.steps = config.steps
    shared = {name: getattr(config, name) for name in ("gamma", "frame_stack", "random_shift", "seed")}
    buffer = ReplayBuffer(
        dataset, config.batch_size, keys=learner.batch_keys(), device=device, rank=0, world_size=1, **shared
    )
    updater = Updater(learner, seed=config.seed)
    with progress_bar("Fitting Q", config.steps, " updates") as bar:
        for step in range(config.steps):
            updater(buffer.sample(), step)
            bar.update()
    learner.check_finite()
