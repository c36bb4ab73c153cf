"""Behaviour cloning, on all episodes or on the best of them."""

from dataclasses import dataclass

from torch import Tensor

from rlhub.training.algorithms.base import Algorithm, Batch, Group, Terms
from rlhub.training.config import Config, Fraction
from rlhub.training.io_spec import Task
from rlhub.training.networks.actors import Actor
from rlhub.training.networks.mlp import FanIn, Orthogonal


@dataclass(frozen=True, kw_only=True)
class BCConfig(Config):
    top_fraction: Fraction = 1.0
    """Keep this share of the episodes, by discounted return."""
    sample_actions: bool = False
    """Act by sampling a discrete policy, and not by its most likely action."""


class BC(Algorithm):
    Config = BCConfig

    def __init__(self, task: Task, config: BCConfig) -> None:
        super().__init__(task, config)
        self.config = config
        self.actor = Actor(task, config, Orthogonal(0.01) if task.is_discrete else FanIn())

    def groups(self) -> list[Group]:
        return [Group(self.actor.parameters(), self.config.learning_rate)]

    def terms(self, batch: Batch, noise: dict[str, Tensor], is_full: bool) -> Terms:
        if self.task.is_discrete:
            return {"actor_loss": -self.actor.log_prob(batch.observation, batch.action).mean()}
        return {"actor_loss": (self.actor(batch.observation) - batch.action).square().mean()}
