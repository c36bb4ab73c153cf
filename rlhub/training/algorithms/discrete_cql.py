"""Conservative Q-learning (Kumar, Zhou, Tucker, Levine, arXiv:2006.04779) on double DQN, for discrete actions."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rlhub.training.algorithms.base import Algorithm, Batch, Group, Terms
from rlhub.training.config import Fraction, NotNegative, Positive, ValueConfig
from rlhub.training.io_spec import Task
from rlhub.training.networks.actors import Actor
from rlhub.training.networks.mlp import Orthogonal


@dataclass(frozen=True, kw_only=True)
class DiscreteCQLConfig(ValueConfig):
    """Slower than the other algorithms, and on raw states: with their defaults it does not solve CartPole."""

    learning_rate: Positive = 1e-4
    target_rate: Fraction = 0.001
    normalize_observations: bool = False
    conservative_weight: NotNegative = 1.0
    epsilon: Fraction = 0.0
    """How often the policy acts at random."""


class DiscreteCQL(Algorithm):
    """The actor is the Q-network: it acts by the largest value."""

    Config = DiscreteCQLConfig

    def __init__(self, task: Task, config: DiscreteCQLConfig) -> None:
        super().__init__(task, config)
        self.config = config
        self.actor = Actor(task, config, Orthogonal(1))
        self.target_actor = self.target_of(self.actor)

    def groups(self) -> list[Group]:
        return [Group(self.actor.parameters(), self.config.learning_rate)]

    def terms(self, batch: Batch, noise: dict[str, Tensor], is_full: bool) -> Terms:
        with torch.no_grad():
            best = self.actor(batch.next_observation).argmax(-1, keepdim=True)
            backup = batch.reward + batch.discount * self.target_actor(batch.next_observation).gather(-1, best)[:, 0]
        q_values = self.actor(batch.observation)
        q = q_values.gather(-1, batch.action[:, None])[:, 0]
        return {
            "critic_loss": functional.huber_loss(q, backup),
            "conservative_loss": self.config.conservative_weight * (q_values.logsumexp(-1) - q).mean(),
            "q": q.mean(),
        }
