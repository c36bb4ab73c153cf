"""One log, and what it says about each policy. All policies meet the same resamples, halves and propensities."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhub.core.trees import Array
from rlhub.off_policy import verdict
from rlhub.off_policy.fitting import Models
from rlhub.off_policy.fqe import fit_q
from rlhub.off_policy.importance import Resamples, Weights, standing_in, unsupported_share
from rlhub.off_policy.intervals import from_halves, from_resamples, halves_of, with_unseen
from rlhub.off_policy.propensities import Propensities, estimated
from rlhub.off_policy.q_fit import Backups, QFit
from rlhub.off_policy.results import Estimate, OffPolicyResult
from rlhub.off_policy.targets import Target

ESTIMATORS = ("is", "wis", "pdis", "wpdis", "dr", "wdr", "fqe")
_WITH_Q = {"dr", "wdr", "fqe"}
_NEGLIGIBLE_DISCOUNT = 1e-4


class Study:
    """`log_propensities` is None where they are to be estimated."""

    def __init__(
        self,
        models: Models,
        backups: Backups,
        log_propensities: Array | None,
        *,
        estimators: Sequence[str],
        level: float,
        resamples: int,
        refits: int,
    ) -> None:
        self._models, self._backups, self._estimators, self._level = models, backups, estimators, level
        self._refits, self._gamma, self._is_estimated = refits, backups.gamma, log_propensities is None
        lengths, seed = models.view.lengths, models.config.seed
        self._resamples = Resamples(lengths, self._gamma, resamples, seed, models.double_device)
        self._rewards = self._tensor(backups.rewards)
        self._returns = self._resamples.returns(self._rewards)
        self._extremes = float(self._returns.min()), float(self._returns.max())
        self._logged = self._resamples.mean(self._returns)
        self._propensities = None if log_propensities is None else Propensities(log_propensities)

    @cached_property
    def _halves(self) -> Array:
        return halves_of(len(self._returns), self._refits, self._models.config.seed)

    def _tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self._models.double_device)

    def _interval(self, values: Tensor, size: float) -> Estimate:
        return from_resamples(values.numpy(force=True), self._level, min(size, self._resamples.groups))

    def _value(self, values: Tensor, size: float, spread_size: float) -> Estimate:
        return with_unseen(self._interval(values, spread_size), self._extremes, self._level, size)

    def _resampled(self, log_weights: Tensor, fit: QFit | None) -> dict[str, Tensor]:
        """The estimators that weigh episodes, for the data and then for each resample."""
        resamples, found, signals = self._resamples, {}, {}
        if {"is", "wis"} & set(self._estimators):
            found["is"], found["wis"] = resamples.per_episode(log_weights, self._returns)
        if {"pdis", "wpdis"} & set(self._estimators):
            signals["pdis"] = self._rewards, torch.zeros_like(self._logged)
        if fit and {"dr", "wdr"} & set(self._estimators):
            q, v = self._tensor(fit.q), self._tensor(fit.v)
            signals["dr"] = resamples.surprises(self._rewards, q, v, self._gamma), resamples.mean(v[resamples.first])
        sums = resamples.per_decision(log_weights, [signal for signal, _ in signals.values()]) if signals else []
        for (name, (_, direct)), (plain, normalised) in zip(signals.items(), sums, strict=True):
            found[name], found[f"w{name}"] = direct + plain, direct + normalised
        return found

    @cached_property
    def _rarity(self) -> float:
        lowest, highest = self._extremes
        if lowest == highest:
            return math.inf
        squares = (self._returns - self._logged[0]).div_(highest - lowest).square_()
        return float(squares @ squares) / len(squares) / float(squares.mean()) ** 2

    def _evidence(self, log_weights: Tensor, **known: Any) -> verdict.Evidence:
        resamples, gamma = self._resamples, self._gamma
        # Weights are judged where an episode ends, or where the discount has left nothing of its rewards.
        reach = math.inf if gamma == 1 else 1 + math.log(_NEGLIGIBLE_DISCOUNT) // math.log(max(gamma, 1e-300))
        outlasts = resamples.horizon > reach
        judged = torch.minimum(resamples.last, resamples.first + int(reach) - 1) if outlasts else resamples.last
        return verdict.Evidence(
            weights=Weights.of(log_weights.index_select(0, judged)),
            rarity=self._rarity,
            truncated=float(self._backups.cuts.mean()),
            outlasts_discount=outlasts,
            is_estimated=self._is_estimated,
            episodes=len(self._returns),
            **known,
        )

    def judge(self, target: Target, bandwidth: Array | None, *, is_trained_on: bool) -> OffPolicyResult:
        log_chances = target.log_chances(bandwidth)  # First, so that a policy that does not fit costs no training.
        if self._propensities is None:
            self._propensities = estimated(self._models, self._backups.steps, self._halves)
        log_ratios = self._tensor(log_chances - self._propensities.logs)
        unsupported = unsupported_share(log_ratios)
        if self._propensities.is_lone is not None:
            log_ratios = standing_in(log_ratios, self._tensor(self._propensities.is_lone))
        log_weights = self._resamples.log_weights(log_ratios)
        fit = fit_q(target, self._models, self._backups, self._halves) if _WITH_Q & set(self._estimators) else None
        evidence = self._evidence(
            log_weights, unsupported=unsupported, fit=fit, has_kernel=bandwidth is not None, is_trained_on=is_trained_on
        )
        weights, resampled = evidence.weights, self._resampled(log_weights, fit)
        size, spread_size = weights.effective_size, weights.spread_size
        estimates = {name: self._value(values, size, spread_size) for name, values in resampled.items()}
        gains = {name: self._interval(values - self._logged, spread_size) for name, values in resampled.items()}
        if fit:
            estimates["fqe"] = from_halves(fit.value, fit.refitted, self._level, fit.drift)
        if fit and not evidence.fqe_looks_further:
            logged = self._halves @ self._returns.numpy(force=True) / self._halves.sum(1)
            gain = fit.value - float(self._logged[0])
            gains["fqe"] = from_halves(gain, fit.refitted - logged, self._level, fit.drift)
        recommended, reasons = verdict.recommendation(evidence, self._estimators)
        return OffPolicyResult(
            recommended=recommended,
            reasons=tuple(reasons),
            notes=tuple(verdict.notes(evidence)),
            estimates={name: estimates[name] for name in self._estimators},
            gains={name: gains[name] for name in self._estimators if name in gains},
            logged=self._value(self._logged, evidence.episodes, evidence.episodes),
            effective_size=size,
            largest_weight=weights.largest_share,
            mean_weight=weights.mean,
            unsupported=evidence.unsupported,
            truncated=evidence.truncated,
            converged=None if fit is None else fit.trouble is None,
            trained_on_data=is_trained_on,
            propensity="estimated" if self._is_estimated else "logged",
            model=self._models.kind if fit or self._is_estimated else None,
            bandwidth=None if bandwidth is None else tuple(np.asarray(bandwidth).tolist()),
            episodes=evidence.episodes,
            gamma=self._gamma,
            level=self._level,
            _resampled=None if recommended is None else (resampled[recommended] - self._logged).numpy(force=True),
        )
