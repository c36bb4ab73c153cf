"""Conservative Q-learning on double DQN, for discrete actions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhub.algorithms import (
    Actor,
    Algorithm,
    Batch,
    Fraction,
    Metrics,
    NotNegative,
    ObsActionSpec,
    Orthogonal,
    PolicyInput,
    Positive,
    ValueConfig,
)


@dataclass(frozen=True, kw_only=True)
class DiscreteCQLConfig(ValueConfig):
    """Slower than the other algorithms, and on raw states: with their defaults it does not solve CartPole."""

    learning_rate: Positive = 1e-4
    target_rate: Fraction = 0.001
    normalize_observations: bool = False
    conservative_weight: NotNegative = 1.0
    epsilon: Fraction = 0.0
    """How often the policy acts at random."""


def _summed(values: Tensor) -> Tensor:
    """One value for each row, over a multi-discrete action's dimensions."""
    return values.sum(-1) if values.ndim > 1 else values


def _value_of(action: Tensor, q_values: Tensor) -> Tensor:
    return _summed(q_values.gather(-1, action[..., None]).squeeze(-1))


class DiscreteCQL(Algorithm):
    """Conservative Q-learning (Kumar, Zhou, Tucker, Levine, arXiv:2006.04779), for discrete actions.

    The actor is the Q-network. A multi-discrete action's value is a sum over its dimensions, so that the maximum and
    the soft maximum over all combinations can be taken dimension by dimension.
    """

    name = "cql"
    Config = DiscreteCQLConfig
    config: DiscreteCQLConfig
    action_kinds = ("discrete",)

    def __init__(self, spec: ObsActionSpec, config: DiscreteCQLConfig) -> None:
        super().__init__(spec, config)
        self.actor = Actor(spec, config, init=Orthogonal(last_gain=1))
        self.target_actor = self.target_of(self.actor)

    def use_micro_batches(self) -> bool:
        return self.spec.has_frames

    def losses(self, batch: Batch) -> tuple[Tensor, Metrics]:
        with torch.no_grad():
            best = self.actor(batch.next_observation).argmax(-1)
            backup = batch.reward + batch.discount * _value_of(best, self.target_actor(batch.next_observation))
        q_values = self.actor(batch.observation)
        q = _value_of(batch.action, q_values)
        error = (q - backup).abs()
        critic_loss = batch.mean(torch.where(error < 1, error.square() / 2, error - 0.5))  # Huber's loss
        penalty = self.config.conservative_weight * batch.mean(_summed(q_values.logsumexp(-1)) - q)
        metrics = {"critic_loss": critic_loss, "conservative_loss": penalty, "q": q, "priority": error}
        return critic_loss + penalty, metrics

    def probabilities(self, inputs: PolicyInput) -> Tensor:
        chosen, epsilon = super().probabilities(inputs), self.config.epsilon
        if inputs.deterministic or not epsilon:
            return chosen
        exists = self.actor(inputs.observation).isfinite() if self.spec.is_multi_discrete else torch.ones_like(chosen)
        return (1 - epsilon) * chosen + epsilon * exists / exists.sum(-1, keepdim=True)

    def q(self, inputs: PolicyInput, action: Tensor) -> Tensor:
        return _value_of(action, self.actor(inputs.observation))
