"""Implicit Q-learning (Kostrikov, Nair, Levine, arXiv:2110.06169), for continuous and discrete actions."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhub.training.algorithms.base import Algorithm, Batch, Group, Noise, Terms
from rlhub.training.config import Fraction, NotNegative, Positive, ValueConfig
from rlhub.training.io_spec import Task
from rlhub.training.networks.actors import Actor, Gaussian
from rlhub.training.networks.mlp import Network, Orthogonal


@dataclass(frozen=True, kw_only=True)
class IQLConfig(ValueConfig):
    expectile: Fraction = 0.7
    beta: NotNegative = 3.0
    """Multiplies the advantage in the actor's weights."""
    max_weight: Positive = 100.0
    actor_dropout: Fraction = 0.0
    actor_rate_decays: bool = True


class IQL(Algorithm):
    Config = IQLConfig

    def __init__(self, task: Task, config: IQLConfig) -> None:
        super().__init__(task, config)
        self.config = config
        if task.is_discrete:
            self.actor = Actor(task, config, Orthogonal(0.01))
            self.critic = Network(task, config, task.action_size, Orthogonal(1), members=2)
        else:
            self.actor = Gaussian(task, config)
            self.critic = Network(task, config, 1, Orthogonal(), members=2, actions=task.action_size)
        self.value = Network(task, config, 1, Orthogonal(1) if task.is_discrete else Orthogonal())
        self.target_critic = self.target_of(self.critic)

    def groups(self) -> list[Group]:
        rate = self.config.learning_rate
        return [
            Group(self.actor.parameters(), rate, decays=self.config.actor_rate_decays),
            Group([*self.critic.parameters(), *self.value.parameters()], rate),
        ]

    def noise(self, batch_size: int) -> dict[str, Noise]:
        units = Noise((batch_size, sum(self.config.hidden_sizes)), is_uniform=True)
        return {"dropout": units} if self.config.actor_dropout else {}

    def terms(self, batch: Batch, noise: dict[str, Tensor], is_full: bool) -> Terms:
        config = self.config
        with torch.no_grad():
            target_q = self.q_of(self.target_critic, batch).amin(0)
            backup = batch.reward + batch.discount * self.value(batch.next_observation)[0, :, 0]
        advantage = target_q - self.value(batch.observation)[0, :, 0]
        side = torch.where(advantage > 0, config.expectile, 1 - config.expectile)
        weight = (config.beta * advantage.detach()).clamp(max=math.log(config.max_weight)).exp()
        kept = (noise["dropout"] >= config.actor_dropout) / (1 - config.actor_dropout) if noise else None
        q = self.q_of(self.critic, batch)
        return {
            "value_loss": (side * advantage.square()).mean(),
            "critic_loss": (q - backup).square().sum(0).mean(),
            "actor_loss": -(weight * self.actor.log_prob(batch.observation, batch.action, kept)).mean(),
            "q": q.mean(),
        }
