"""Implicit Q-learning, for continuous and discrete actions."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhub.algorithms import (
    Actor,
    Algorithm,
    Batch,
    Critic,
    Fraction,
    GaussianActor,
    Metrics,
    Network,
    NotNegative,
    ObsActionSpec,
    Orthogonal,
    ParamGroup,
    Positive,
    ValueConfig,
)


@dataclass(frozen=True, kw_only=True)
class IQLConfig(ValueConfig):
    expectile: Fraction = 0.7
    beta: NotNegative = 3.0
    """Multiplies the advantage in the actor's weights."""
    max_weight: Positive = 100.0
    actor_dropout: Fraction = 0.0
    actor_rate_decays: bool = True


class IQL(Algorithm):
    """Implicit Q-learning (Kostrikov, Nair, Levine, arXiv:2110.06169)."""

    Config = IQLConfig
    config: IQLConfig

    def __init__(self, spec: ObsActionSpec, config: IQLConfig) -> None:
        super().__init__(spec, config)
        init = Orthogonal(last_gain=1) if spec.is_discrete else Orthogonal()
        if spec.is_discrete:
            self.actor = Actor(spec, config, init=Orthogonal(last_gain=0.01))
        else:
            self.actor = GaussianActor(spec, config)
        self.critic = Critic(spec, config, init=init)
        self.value = Network(spec, config, 1, init=init)
        self.target_critic = self.target_of(self.critic)

    def param_groups(self) -> list[ParamGroup]:
        lr = self.config.learning_rate
        return [
            ParamGroup(self.actor.parameters(), lr, cosine_schedule=self.config.actor_rate_decays),
            ParamGroup([*self.critic.parameters(), *self.value.parameters()], lr),
        ]

    def use_micro_batches(self) -> bool:
        return self.spec.has_frames

    def losses(self, batch: Batch) -> tuple[Tensor, Metrics]:
        config = self.config
        with torch.no_grad():
            target_q = self.target_critic(batch.observation, batch.action).amin(0)
            backup = batch.reward + batch.discount * self.value(batch.next_observation).squeeze(-1)
        advantage = target_q - self.value(batch.observation).squeeze(-1)
        side = torch.where(advantage > 0, config.expectile, 1 - config.expectile)
        value_loss = batch.mean(side * advantage.square())

        q = self.critic(batch.observation, batch.action)
        critic_loss = batch.mean((q - backup).square().sum(0))

        weight = (config.beta * advantage.detach()).clamp(max=math.log(config.max_weight)).exp()
        log_prob = self.actor.log_prob(batch.observation, batch.action, dropout=self._dropout(batch))
        actor_loss = -batch.mean(weight * log_prob)

        losses = {"value_loss": value_loss, "critic_loss": critic_loss, "actor_loss": actor_loss}
        return value_loss + critic_loss + actor_loss, {**losses, "q": q, "priority": q[0].detach() - backup}

    def _dropout(self, batch: Batch) -> Tensor | None:
        """A factor for each of the actor's hidden units."""
        rate = self.config.actor_dropout
        if not rate or not self.training:
            return None
        return (batch.noise.uniform((len(batch.action), sum(self.config.hidden_sizes))) >= rate) / (1 - rate)
