"""ReBRAC (Tarasov, Kurenkov, Nikulin, Kolesnikov, arXiv:2305.09836)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhub.training.algorithms.base import Algorithm, Batch, Group, Noise, Terms
from rlhub.training.algorithms.td3_bc import TD3Config, smoothed
from rlhub.training.config import NotNegative, Positive, Sizes
from rlhub.training.io_spec import Task
from rlhub.training.networks.actors import Actor
from rlhub.training.networks.mlp import FanIn, Network


@dataclass(frozen=True, kw_only=True)
class ReBRACConfig(TD3Config):
    hidden_sizes: Sizes = (256, 256, 256)
    learning_rate: Positive = 1e-3
    actor_learning_rate: Positive = 1e-3
    actor_penalty: NotNegative = 0.05
    critic_penalty: NotNegative = 0.05


class ReBRAC(Algorithm):
    Config = ReBRACConfig
    is_better_in_parts = False  # The actor's loss divides by a mean over the whole batch.
    needs_next_action = True

    def __init__(self, task: Task, config: ReBRACConfig) -> None:
        super().__init__(task, config)
        self.config, self.delay = config, config.actor_delay
        self.actor = Actor(task, config, FanIn(0.1, 1e-3))
        self.critic = Network(task, config, 1, FanIn(0.1, 3e-3), members=2, actions=task.action_size, layer_norm=True)
        self.target_actor, self.target_critic = self.target_of(self.actor), self.target_of(self.critic)

    def groups(self) -> list[Group]:
        return [
            Group(self.actor.parameters(), self.config.actor_learning_rate, is_delayed=True),
            Group(self.critic.parameters(), self.config.learning_rate),
        ]

    def noise(self, batch_size: int) -> dict[str, Noise]:
        return {"target": Noise((batch_size, self.task.action_size))}

    def terms(self, batch: Batch, noise: dict[str, Tensor], is_full: bool) -> Terms:
        config = self.config
        with torch.no_grad():
            next_action = smoothed(self.target_actor(batch.next_observation), noise["target"], config)
            next_q = self.target_critic.q(batch.next_observation, next_action).amin(0)
            departure = (next_action - batch.next_action).square().sum(-1)
            backup = batch.reward + batch.discount * (next_q - config.critic_penalty * departure)
        features = self.critic.encode(batch.observation)
        q = self.critic.score(features, batch.action)
        terms = {"critic_loss": (q - backup).square().mean(-1).sum(), "q": q.mean()}
        if is_full:
            action = self.actor(batch.observation)
            policy_q = self.critic.score(features, action, frozen=True).amin(0)
            terms["actor_loss"] = -policy_q.mean() / policy_q.detach().abs().mean()
            terms["cloning_loss"] = config.actor_penalty * (action - batch.action).square().sum(-1).mean()
        return terms
