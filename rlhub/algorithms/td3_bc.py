"""TD3+BC."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhub.algorithms import (
    Actor,
    Algorithm,
    Batch,
    Count,
    Critic,
    Metrics,
    NotNegative,
    ObsActionSpec,
    ParamGroup,
    PolicyInput,
    State,
    ValueConfig,
)


@dataclass(frozen=True, kw_only=True)
class TD3BCConfig(ValueConfig):
    alpha: NotNegative = 2.5
    """The weight of the normalised Q-value against cloning."""
    target_noise: NotNegative = 0.2
    target_noise_clip: NotNegative = 0.5
    actor_delay: Count = 2
    exploration_noise: NotNegative = 0.1
    """The standard deviation of a sampled action, as in fine-tuning."""


class TD3BC(Algorithm):
    """TD3+BC (Fujimoto, Gu, arXiv:2106.06860)."""

    Config = TD3BCConfig
    config: TD3BCConfig
    action_kinds = ("continuous",)

    def __init__(self, spec: ObsActionSpec, config: TD3BCConfig) -> None:
        super().__init__(spec, config)
        self.policy_delay = config.actor_delay
        self.actor, self.critic = Actor(spec, config), Critic(spec, config)
        self.target_actor, self.target_critic = self.target_of(self.actor), self.target_of(self.critic)

    def param_groups(self) -> list[ParamGroup]:
        lr = self.config.learning_rate
        return [ParamGroup(self.actor.parameters(), lr, delayed=True), ParamGroup(self.critic.parameters(), lr)]

    def losses(self, batch: Batch) -> tuple[Tensor, Metrics]:
        config, clip = self.config, self.config.target_noise_clip
        with torch.no_grad():
            noise = (config.target_noise * batch.noise.normal(batch.action.shape)).clamp(-clip, clip)
            next_action = (self.target_actor(batch.next_observation) + noise).clamp(-1, 1)
            backup = batch.reward + batch.discount * self.target_critic(batch.next_observation, next_action).amin(0)
        features = self.critic.encode(batch.observation)
        q = self.critic.score(features, batch.action)
        losses = {"critic_loss": batch.mean((q - backup).square().sum(0))}
        if batch.update_actor:
            action = self.actor(batch.observation)
            policy_q = self.critic.score(features, action, frozen=True)[0]
            losses["actor_loss"] = -config.alpha * batch.mean(policy_q) / policy_q.detach().abs().mean()
            losses["cloning_loss"] = batch.mean((action - batch.action).square().mean(-1))
        return torch.stack(list(losses.values())).sum(), {**losses, "q": q, "priority": q[0].detach() - backup}

    def act(self, inputs: PolicyInput) -> tuple[Tensor, State]:
        action = self.actor(inputs.observation)
        if inputs.deterministic is False:
            action = action + self.config.exploration_noise * inputs.noise.normal(action.shape)
        return action, inputs.state
