"""Conservative Q-learning on SAC, for continuous actions."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlhub.algorithms import (
    Algorithm,
    Batch,
    Count,
    Critic,
    Metrics,
    NotNegative,
    ObsActionSpec,
    Orthogonal,
    ParamGroup,
    Positive,
    Sizes,
    SquashedGaussianActor,
    ValueConfig,
)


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
    calibrated: bool = False
    """Cal-QL (Nakamoto et al., arXiv:2303.05479): never push the policy's values below the data's own return."""


class CQL(Algorithm):
    """Conservative Q-learning (Kumar, Zhou, Tucker, Levine, arXiv:2006.04779), for continuous actions."""

    Config = CQLConfig
    config: CQLConfig
    action_kinds = ("continuous",)

    def __init__(self, spec: ObsActionSpec, config: CQLConfig) -> None:
        super().__init__(spec, config)
        self.batch_keys = ("return_lower_bound",) if config.calibrated else ()
        self.actor = SquashedGaussianActor(spec, config)
        self.critic = Critic(spec, config, init=Orthogonal(last_gain=0.01), hidden_sizes=config.critic_hidden_sizes)
        self.target_critic = self.target_of(self.critic)
        self.log_alpha, self.log_multiplier = nn.Parameter(torch.tensor(0.0)), nn.Parameter(torch.tensor(1.0))

    def param_groups(self) -> list[ParamGroup]:
        multiplier = [] if self.config.lagrange_threshold is None else [self.log_multiplier]
        return [
            ParamGroup([*self.actor.parameters(), self.log_alpha], self.config.actor_learning_rate),
            ParamGroup([*self.critic.parameters(), *multiplier], self.config.learning_rate),
        ]

    def use_micro_batches(self) -> bool:
        return True

    def losses(self, batch: Batch) -> tuple[Tensor, Metrics]:
        config, count, size = self.config, self.config.proposals, self.spec.action_size
        alpha = self.log_alpha.detach().exp()
        # Each policy's last `count` samples are the penalty's. The others are the actor's and the backup's.
        actions, log_probs = self.actor.sample_many(batch.observation, batch.noise, 1 + count)
        with torch.no_grad():
            backups = count if config.max_q_backup else 1
            next_actions, next_log_probs = self.actor.sample_many(batch.next_observation, batch.noise, backups + count)
            next_q, best = self.target_critic(batch.next_observation, next_actions[:backups]).amin(0).max(0)
            if config.entropy_backup:
                next_q = next_q - alpha * next_log_probs.gather(0, best[None])[0]
            backup = batch.reward + batch.discount * next_q
            uniform = 2 * batch.noise.uniform(actions[1:].shape) - 1
            scored = torch.cat([batch.action[None], uniform, actions[1:], next_actions[backups:]])
            uniform_density = torch.full_like(log_probs[1:], size * math.log(0.5))
            log_densities = torch.cat([uniform_density, log_probs[1:], next_log_probs[backups:]])

        features = self.critic.encode(batch.observation)
        scores = self.critic.score(features, scored)  # Every proposal is scored at this observation.
        q, gap = scores[:, 0], self._gap(batch, scores, log_densities)
        policy_q = self.critic.score(features, actions[0], frozen=True).amin(0)
        losses = {
            "critic_loss": batch.mean((q - backup).square().sum(0)),
            **self._penalty(gap),
            "actor_loss": batch.mean(alpha * log_probs[0] - policy_q),
            "alpha_loss": -self.log_alpha * batch.mean(log_probs[0].detach() - size),
        }
        metrics = {**losses, "q": q, "gap": gap, "alpha": alpha, "priority": q[0].detach() - backup}
        return torch.stack(list(losses.values())).sum(), metrics

    def _gap(self, batch: Batch, scores: Tensor, log_densities: Tensor) -> Tensor:
        """How far each critic's soft maximum over the proposals lies above its value of the data's action."""
        config, q = self.config, scores[:, 0]
        if config.calibrated:
            others, of_the_policy = scores[:, : 1 + config.proposals], scores[:, 1 + config.proposals :]
            scores = torch.cat([others, of_the_policy.maximum(batch["return_lower_bound"])], 1)
        candidates = scores[:, 1:] - log_densities if config.importance_sampling else scores
        gaps = config.temperature * (candidates / config.temperature).logsumexp(1) - q
        return batch.mean(gaps if config.min_gap is None else gaps.clamp(min=config.min_gap))

    def _penalty(self, gap: Tensor) -> Metrics:
        weight, threshold = self.config.conservative_weight, self.config.lagrange_threshold
        if threshold is None:
            return {"conservative_loss": weight * gap.sum()}
        multiplier, excess = self.log_multiplier.exp().clamp(max=1e6), weight * (gap - threshold)
        return {
            "conservative_loss": multiplier.detach() * excess.sum(),
            "multiplier_loss": -multiplier * excess.detach().mean(),
        }
