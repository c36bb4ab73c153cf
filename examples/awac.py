"""AWAC (Nair, Gupta, Dalal, Levine, arXiv:2006.09359), as an algorithm of your own.

rlhub train pendulum-mixed --algo examples/awac.py:AWAC
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhub.algorithms import (
    Algorithm,
    Batch,
    Critic,
    FanIn,
    GaussianActor,
    Metrics,
    ObsActionSpec,
    Positive,
    Sizes,
    ValueConfig,
)


@dataclass(frozen=True, kw_only=True)
class AWACConfig(ValueConfig):
    hidden_sizes: Sizes = (256, 256, 256)
    temperature: Positive = 1 / 3
    """Divides the advantage in the actor's weights. It is the paper's lambda."""
    max_weight: Positive = 100.0


class AWAC(Algorithm):
    Config = AWACConfig
    action_kinds = ("continuous",)

    def __init__(self, spec: ObsActionSpec, config: AWACConfig) -> None:
        super().__init__(spec, config)
        self.actor = GaussianActor(spec, config, init=FanIn())
        self.critic = Critic(spec, config)
        self.target_critic = self.target_of(self.critic)

    def losses(self, batch: Batch) -> tuple[Tensor, Metrics]:
        q = self.critic(batch.observation, batch.action)
        with torch.no_grad():
            next_action = self.actor.sample(batch.next_observation, batch.noise)
            backup = batch.reward + batch.discount * self.target_critic(batch.next_observation, next_action).amin(0)
            value = self.critic(batch.observation, self.actor.sample(batch.observation, batch.noise)).amin(0)
            advantage = q.amin(0) - value
            weight = (advantage / self.config.temperature).clamp(max=math.log(self.config.max_weight)).exp()

        critic_loss = batch.mean((q - backup).square().sum(0))
        actor_loss = -batch.mean(weight * self.actor.log_prob(batch.observation, batch.action))
        metrics = {"critic_loss": critic_loss, "actor_loss": actor_loss, "q": q, "priority": q[0] - backup}
        return critic_loss + actor_loss, metrics
