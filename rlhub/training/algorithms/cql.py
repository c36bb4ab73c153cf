"""Conservative Q-learning (Kumar, Zhou, Tucker, Levine, arXiv:2006.04779) on SAC, for continuous actions."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlhub.training.algorithms.base import Algorithm, Batch, Group, Noise, Terms
from rlhub.training.config import Count, NotNegative, Positive, Sizes, ValueConfig
from rlhub.training.io_spec import Task
from rlhub.training.networks.actors import SquashedGaussian
from rlhub.training.networks.mlp import Network, Orthogonal


@dataclass(frozen=True, kw_only=True)
class CQLConfig(ValueConfig):
    critic_hidden_sizes: Sizes | None = None
    """By default `hidden_sizes`."""
    actor_learning_rate: Positive = 1e-4
    conservative_weight: NotNegative = 5.0
    proposals: Count = 10
    """Actions from each of three sources: uniform, the policy here, and the policy at the next observation."""
    importance_sampling: bool = True
    temperature: Positive = 1.0
    min_gap: float | None = None
    lagrange_threshold: float | None = None
    """If set, a learnt multiplier holds the gap at this value."""
    max_q_backup: bool = False
    entropy_backup: bool = False


class CQL(Algorithm):
    Config = CQLConfig
    is_better_in_parts = True
    actor: SquashedGaussian

    def __init__(self, task: Task, config: CQLConfig) -> None:
        super().__init__(task, config)
        self.config = config
        self.actor = SquashedGaussian(task, config)
        sizes = config.critic_hidden_sizes
        self.critic = Network(
            task, config, 1, Orthogonal(0.01), members=2, actions=task.action_size, hidden_sizes=sizes
        )
        self.target_critic = self.target_of(self.critic)
        self.log_alpha, self.log_multiplier = nn.Parameter(torch.tensor(0.0)), nn.Parameter(torch.tensor(1.0))

    def groups(self) -> list[Group]:
        multiplier = [] if self.config.lagrange_threshold is None else [self.log_multiplier]
        return [
            Group([*self.actor.parameters(), self.log_alpha], self.config.actor_learning_rate),
            Group([*self.critic.parameters(), *multiplier], self.config.learning_rate),
        ]

    def noise(self, batch_size: int) -> dict[str, Noise]:
        """The last `proposals` samples of each policy are the penalty's. The others are for the actor and backup."""
        count, each = self.config.proposals, (batch_size, self.task.action_size)
        return {
            "here": Noise((1 + count, *each)),
            "next": Noise(((count if self.config.max_q_backup else 1) + count, *each)),
            "uniform": Noise((count, *each), is_uniform=True),
        }

    def terms(self, batch: Batch, noise: dict[str, Tensor], is_full: bool) -> Terms:
        config, count, size = self.config, self.config.proposals, self.task.action_size
        alpha = self.log_alpha.detach().exp()
        actions, log_probs = self.actor.sample(batch.observation, noise["here"])
        with torch.no_grad():
            next_actions, next_log_probs = self.actor.sample(batch.next_observation, noise["next"])
            next_q, best = self.target_critic.q(batch.next_observation, next_actions[:-count]).amin(0).max(0)
            if config.entropy_backup:
                next_q = next_q - alpha * next_log_probs.gather(0, best[None])[0]
            backup = batch.reward + batch.discount * next_q
            scored = torch.cat([batch.action[None], 2 * noise["uniform"] - 1, actions[1:], next_actions[-count:]])
            uniform_density = torch.full_like(log_probs[1:], size * math.log(0.5))
            log_densities = torch.cat([uniform_density, log_probs[1:], next_log_probs[-count:]])

        features = self.critic.encode(batch.observation)
        scores = self.critic.score(features, scored)  # Every proposal is scored at this observation.
        q, candidates = scores[:, 0], scores[:, 1:] - log_densities if config.importance_sampling else scores
        gaps = config.temperature * (candidates / config.temperature).logsumexp(1) - q
        gap = (gaps if config.min_gap is None else gaps.clamp(min=config.min_gap)).mean(-1)
        policy_q = self.critic.score(features, actions[0], frozen=True).amin(0)
        return {
            "critic_loss": (q - backup).square().mean(-1).sum(),
            **self._penalty(gap),
            "actor_loss": (alpha * log_probs[0] - policy_q).mean(),
            "alpha_loss": -self.log_alpha * (log_probs[0].detach() - size).mean(),
            "q": q.mean(),
            "gap": gap.mean(),
            "alpha": alpha,
        }

    def _penalty(self, gap: Tensor) -> Terms:
        weight, threshold = self.config.conservative_weight, self.config.lagrange_threshold
        if threshold is None:
            return {"conservative_loss": weight * gap.sum()}
        multiplier, excess = self.log_multiplier.exp().clamp(max=1e6), weight * (gap - threshold)
        return {
            "conservative_loss": multiplier.detach() * excess.sum(),
            "multiplier_loss": -multiplier * excess.detach().mean(),
        }
