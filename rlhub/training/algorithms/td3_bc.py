"""TD3+BC (Fujimoto, Gu, arXiv:2106.06860)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhub.training.algorithms.base import Algorithm, Batch, Group, Noise, Terms
from rlhub.training.config import Count, NotNegative, ValueConfig
from rlhub.training.io_spec import Task
from rlhub.training.networks.actors import Actor
from rlhub.training.networks.mlp import FanIn, Network


@dataclass(frozen=True, kw_only=True)
class TD3Config(ValueConfig):
    target_noise: NotNegative = 0.2
    target_noise_clip: NotNegative = 0.5
    actor_delay: Count = 2


@dataclass(frozen=True, kw_only=True)
class TD3BCConfig(TD3Config):
    alpha: NotNegative = 2.5
    """The weight of the normalised Q-value against cloning."""


def smoothed(action: Tensor, noise: Tensor, config: TD3Config) -> Tensor:
    """The target policy's action with clipped noise on it."""
    clipped = (config.target_noise * noise).clamp(-config.target_noise_clip, config.target_noise_clip)
    return (action + clipped).clamp(-1, 1)


class TD3BC(Algorithm):
    Config = TD3BCConfig
    is_better_in_parts = False  # The actor's loss divides by a mean over the whole batch.

    def __init__(self, task: Task, config: TD3BCConfig) -> None:
        super().__init__(task, config)
        self.config, self.delay = config, config.actor_delay
        self.actor = Actor(task, config, FanIn())
        self.critic = Network(task, config, 1, FanIn(), members=2, actions=task.action_size)
        self.target_actor, self.target_critic = self.target_of(self.actor), self.target_of(self.critic)

    def groups(self) -> list[Group]:
        rate = self.config.learning_rate
        return [Group(self.actor.parameters(), rate, is_delayed=True), Group(self.critic.parameters(), rate)]

    def noise(self, batch_size: int) -> dict[str, Noise]:
        return {"target": Noise((batch_size, self.task.action_size))}

    def terms(self, batch: Batch, noise: dict[str, Tensor], is_full: bool) -> Terms:
        with torch.no_grad():
            next_action = smoothed(self.target_actor(batch.next_observation), noise["target"], self.config)
            backup = batch.reward + batch.discount * self.target_critic.q(batch.next_observation, next_action).amin(0)
        features = self.critic.encode(batch.observation)
        q = self.critic.score(features, batch.action)
        terms = {"critic_loss": (q - backup).square().mean(-1).sum(), "q": q.mean()}
        if is_full:
            action = self.actor(batch.observation)
            policy_q = self.critic.score(features, action, frozen=True)[0]
            terms["actor_loss"] = -self.config.alpha * policy_q.mean() / policy_q.detach().abs().mean()
            terms["cloning_loss"] = (action - batch.action).square().mean()
        return terms
