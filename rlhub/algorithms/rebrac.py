"""ReBRAC."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhub.algorithms import (
    Actor,
    Algorithm,
    Batch,
    Count,
    Critic,
    FanIn,
    Metrics,
    NotNegative,
    ObsActionSpec,
    ParamGroup,
    PolicyInput,
    Positive,
    Sizes,
    State,
    ValueConfig,
)


@dataclass(frozen=True, kw_only=True)
class ReBRACConfig(ValueConfig):
    hidden_sizes: Sizes = (256, 256, 256)
    learning_rate: Positive = 1e-3
    actor_learning_rate: Positive = 1e-3
    actor_penalty: NotNegative = 0.05
    critic_penalty: NotNegative = 0.05
    target_noise: NotNegative = 0.2
    target_noise_clip: NotNegative = 0.5
    actor_delay: Count = 2
    exploration_noise: NotNegative = 0.1
    """The standard deviation of a sampled action, as in fine-tuning."""


class ReBRAC(Algorithm):
    """ReBRAC (Tarasov, Kurenkov, Nikulin, Kolesnikov, arXiv:2305.09836)."""

    Config = ReBRACConfig
    config: ReBRACConfig
    action_kinds = ("continuous",)
    batch_keys = ("next.action",)

    def __init__(self, spec: ObsActionSpec, config: ReBRACConfig) -> None:
        super().__init__(spec, config)
        self.policy_delay = config.actor_delay
        self.actor = Actor(spec, config, init=FanIn(hidden_bias=0.1, last_bound=1e-3))
        self.critic = Critic(spec, config, init=FanIn(hidden_bias=0.1, last_bound=3e-3), layer_norm=True)
        self.target_actor, self.target_critic = self.target_of(self.actor), self.target_of(self.critic)

    def param_groups(self) -> list[ParamGroup]:
        return [
            ParamGroup(self.actor.parameters(), self.config.actor_learning_rate, delayed=True),
            ParamGroup(self.critic.parameters(), self.config.learning_rate),
        ]

    def losses(self, batch: Batch) -> tuple[Tensor, Metrics]:
        config, clip = self.config, self.config.target_noise_clip
        with torch.no_grad():
            noise = (config.target_noise * batch.noise.normal(batch.action.shape)).clamp(-clip, clip)
            next_action = (self.target_actor(batch.next_observation) + noise).clamp(-1, 1)
            next_q = self.target_critic(batch.next_observation, next_action).amin(0)
            departure = (next_action - batch.next_action).square().sum(-1)
            backup = batch.reward + batch.discount * (next_q - config.critic_penalty * departure)
        features = self.critic.encode(batch.observation)
        q = self.critic.score(features, batch.action)
        losses = {"critic_loss": batch.mean((q - backup).square().sum(0))}
        if batch.update_actor:
            action = self.actor(batch.observation)
            policy_q = self.critic.score(features, action, frozen=True).amin(0)
            losses["actor_loss"] = -batch.mean(policy_q) / policy_q.detach().abs().mean()
            losses["cloning_loss"] = config.actor_penalty * batch.mean((action - batch.action).square().sum(-1))
        return torch.stack(list(losses.values())).sum(), {**losses, "q": q, "priority": q[0].detach() - backup}

    def act(self, inputs: PolicyInput) -> tuple[Tensor, State]:
        action = self.actor(inputs.observation)
        if inputs.deterministic is False:
            action = action + self.config.exploration_noise * inputs.noise.normal(action.shape)
        return action, inputs.state
