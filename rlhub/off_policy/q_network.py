"""Fitted Q evaluation with networks. The refits are members of one ensemble, each blind to half of the episodes."""

import numpy as np
import torch
from torch import Tensor

from rlhub.core.episode import NEXT
from rlhub.core.trees import Array, Key
from rlhub.dataset.gather import Steps
from rlhub.off_policy.fitting import Models, Networks
from rlhub.off_policy.q_fit import Backups, QFit
from rlhub.off_policy.targets import Target
from rlhub.training.algorithm import Algorithm, Metrics
from rlhub.training.batch import Batch
from rlhub.training.learner import seeded
from rlhub.training.networks.mlp import Critic, FanIn
from rlhub.training.networks.scalers import Observation
from rlhub.values.over_dataset import episode_returns_to_go

_CHOICE = "policy_choice"
_LEAST_UPDATES = 300
_CHECKS_COMPARED = 3
_TOLERANCE = 0.02
"""How far a settled value still moves, in standard deviations of the logged returns."""


class FQE(Algorithm):
    """Batches have the policy's choice at the next observation: an action, or a probability for each."""

    halves: Tensor

    def __init__(self, networks: Networks, backups: Backups, halves: Array) -> None:
        super().__init__(networks.spec, networks.config)
        self.lists_actions = self.spec.is_discrete and not self.spec.is_multi_discrete
        self.bootstraps, self.bounds = backups.horizon > 1, backups.bounds
        self.batch_keys = ("episode", _CHOICE) if self.bootstraps else ("episode",)
        # The networks learn only how a value differs from the log's usual one, in units of its spread.
        going_on = backups.gamma * (1 - backups.steps.terminated[backups.usable].mean())
        self.usual_horizon = float(1 / (1 - going_on))
        self.center = float(backups.rewards[backups.usable].mean()) * self.usual_horizon
        spread = max(episode_returns_to_go(backups.view, backups.gamma, np.float64).std(), backups.rewards.std())
        self.spread = float(max(spread, 1e-3 * abs(self.center))) or 1.0
        self.register_buffer("halves", torch.from_numpy(halves))
        self.critic = Critic(
            self.spec, self.config, ensemble_size=len(halves), layer_norm=True, init=FanIn(last_bound=1e-3)
        )
        self.target_critic = self.target_of(self.critic)

    def use_micro_batches(self) -> bool:
        return self.spec.has_frames

    def in_rewards(self, outputs: Tensor) -> Tensor:
        """Clamped to what the rewards allow, which keeps unseen actions from making the fit diverge."""
        return (self.center + self.spread * outputs).clamp(*self.bounds)

    def value(self, critic: Critic, observation: Observation, choice: Tensor) -> Tensor:
        """Each member's V, of shape (members, rows)."""
        if not self.lists_actions:
            return self.in_rewards(critic(observation, choice))
        every = torch.arange(choice.shape[1], device=choice.device)[:, None].expand(-1, len(choice))
        return (self.in_rewards(critic(observation, every)) * choice.mT).sum(1)

    def losses(self, batch: Batch) -> tuple[Tensor, Metrics]:
        backup = batch.reward
        if self.bootstraps:
            with torch.no_grad():
                backup = backup + batch.discount * self.value(
                    self.target_critic, batch.next_observation, batch[_CHOICE]
                )
        errors = self.critic(batch.observation, batch.action) - (backup - self.center) / self.spread
        loss = (errors.square() * self.halves[:, batch["episode"]]).mean()
        return loss, {"critic_loss": loss}


def _choices(target: Target, networks: Networks, steps: Steps, prefix: Key = ()) -> Tensor:
    """What the policy does, as the critic takes it. Where its actions are too many to list, that is a sample."""
    if not target.is_discrete:
        actions = networks.tensor(target.actions(steps, prefix)).split([leaf.size for leaf in target.leaves], 1)
        shaped = [values.reshape(-1, *leaf.shape) for values, leaf in zip(actions, target.leaves, strict=True)]
        return networks.scalers.action.from_data(shaped)
    chances = torch.tensor(target.chances(steps, prefix), dtype=torch.float32)
    if networks.spec.is_multi_discrete:
        return chances.flatten(0, 1).multinomial(1).view(chances.shape[:2]).to(networks.device)
    return chances[:, 0].to(networks.device)


def _next_choices(target: Target, networks: Networks) -> Array:
    """The policy is asked only where an episode goes on, since a final observation may be any filler."""
    like = _choices(target, networks, Steps.at(target.view, np.arange(1))).numpy(force=True)
    choices = np.zeros((target.view.size, *like.shape[1:]), like.dtype)
    for steps in target.runs():
        if len(index := steps.index[steps.valid & ~steps.terminated]):
            choices[index] = _choices(target, networks, Steps.at(target.view, index), NEXT).numpy(force=True)
    return choices


def _settled(algorithm: FQE, target: Target, networks: Networks) -> tuple[FQE, float, str | None]:
    """The trained networks, how far their value still moved, and what is wrong if that is too far."""
    config, dataset = networks.config, target.dataset
    if algorithm.bootstraps:
        dataset = dataset.with_column(_CHOICE, _next_choices(target, networks))
    watched = [(steps, _choices(target, networks, steps)) for steps in networks.sample(target.view, target.view.starts)]
    # Before a few horizons' worth of backups, a value can move slowly and still have far to go.
    backups_an_update = max(config.target_rate, 1e-9) / config.target_every
    least = max(_LEAST_UPDATES, 2 * (algorithm.usual_horizon - 1) / backups_an_update)
    values: list[float] = []
    for updates, fitted in networks.train(algorithm, dataset, "Fitting Q"):
        starts = [fitted.value(fitted.critic, networks.observation(steps), choice) for steps, choice in watched]
        values.append(float(torch.cat(starts, 1).mean()))
        drift = float(np.ptp(values[-_CHECKS_COMPARED:]))
        has_settled = updates >= least and drift <= _TOLERANCE * algorithm.spread
        if has_settled and config.steps is None:
            break
    if has_settled:
        return fitted, drift, None
    remedy = "Leave out steps, and it trains until it does" if config.steps else "Try more steps, or a lower gamma"
    if updates < least:
        return fitted, drift, f"it needs {least:,.0f} updates or more, and had {updates:,}. {remedy}"
    return fitted, drift, f"after {updates:,} updates its value still moved by {drift:.3g}. {remedy}"


def fit_network(target: Target, models: Models, backups: Backups, halves: Array) -> QFit:
    """With no `halves` there is one network, which learns from all episodes."""
    members = halves if len(halves) else np.ones((1, halves.shape[1]), bool)
    networks = models.networks(target.dataset, len(members))
    with seeded(models.config.seed):
        fitted, drift, trouble = _settled(FQE(networks, backups, members), target, networks)
        q, v, totals = np.zeros(target.view.size), np.zeros(target.view.size), np.zeros(len(members))
        for steps in networks.runs(target.view):
            if not len(halves):
                steps = Steps.at(target.view, steps.index[steps.step == 0])
            if not len(steps.step):
                continue
            observation, seen = networks.observation(steps), members[:, steps.episode]
            own_v = fitted.value(fitted.critic, observation, _choices(target, networks, steps)).numpy(force=True)
            totals += (own_v * seen)[:, steps.step == 0].sum(1, dtype=np.float64)
            if len(halves):
                own_q = fitted.in_rewards(fitted.critic(observation, networks.action(steps))).numpy(force=True)
                q[steps.index], v[steps.index] = (own.mean(0, where=~seen) for own in (own_q, own_v))
    value, refitted = float(totals.sum() / members.sum()), totals / members.sum(1)
    return QFit(value=value, refitted=refitted, drift=drift, q=q, v=v, trouble=trouble)
