"""Importance sampling on episodes of any length, for the data and for all of its resamples at once.

A resample is a row of counts, one for each group of episodes. Every estimator is a sum over episodes, or a ratio of
such sums, so the steps are added up by group and time once, and all resamples are then one matrix product.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlhub.core.trees import Array

# Random groups of episodes are as independent as episodes are, and this many pin the spread down well enough.
_MOST_GROUPS = 256
_BLOCK_STEPS = 128
# A ratio below this is 0 in float64, and its logarithm would cost the running sum its digits.
_LOG_OF_NOTHING = -745.0
# Satterthwaite's count alone makes intervals too wide, since the heaviest episode's error is also in their width.
_MORE_FREEDOM = 4
_ROUNDING = 1e-3  # Of logged propensities.
MOST_STANDARD_ERRORS = 3
"""A mean that is further than this from what it should be is no chance."""


def _at(values: Tensor, places: Tensor) -> Tensor:
    """`take` does the same, and on a CPU several times slower."""
    return values.index_select(0, places)


def _shift(log_scale: Tensor) -> Tensor:
    """What to subtract from logarithms whose largest is `log_scale`, which may be that of 0."""
    return log_scale.nan_to_num(neginf=0.0)


class Resamples:
    """The episodes and their resamples. Each result has a row for the data itself, and then one for each resample.

    Sums by group and time are kept in blocks of time, each with a row only for the groups that last so long. So
    ragged episodes need little padding.
    """

    def __init__(self, lengths: Array, gamma: float, resamples: int, seed: int, device: torch.device) -> None:
        rng, count = np.random.default_rng([seed, 0]), len(lengths)
        self.groups = min(count, _MOST_GROUPS)
        drawn = np.arange(count) if count == self.groups else rng.integers(self.groups, size=count)
        longest = np.zeros(self.groups, lengths.dtype)
        np.maximum.at(longest, drawn, lengths)
        order = np.argsort(-longest, kind="stable")
        self.horizon = int(longest.max())
        self._width = min(self.horizon, _BLOCK_STEPS)
        self._rows = (longest > np.arange(0, self.horizon, self._width)[:, None]).sum(1).tolist()
        picks = rng.integers(self.groups, size=(resamples, self.groups)) + self.groups * np.arange(resamples)[:, None]
        counts = np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)

        self.lengths = torch.tensor(lengths, dtype=torch.int64, device=device)
        self.last = self.lengths.cumsum(0) - 1
        self.first = self.last + 1 - self.lengths
        self.episode = torch.repeat_interleave(self.lengths)
        self.step = torch.arange(len(self.episode), device=device) - _at(self.first, self.episode)
        self._group = torch.from_numpy(np.argsort(order).take(drawn)).to(device)
        self._counts = torch.from_numpy(np.vstack([np.ones(self.groups), counts])).to(device)
        self._sizes = self._counts @ self._group.bincount(minlength=self.groups).double()
        times = torch.arange(len(self._rows) * self._width, device=device)
        self._discounts = gamma ** times.double()
        first_rows = torch.tensor(np.cumsum([0, *self._rows]), device=device)
        first_cells = first_rows[times // self._width] * self._width + times % self._width
        self._cell = _at(first_cells, self.step).add_(_at(self._group, self.episode), alpha=self._width)

    def _total(self, values: Tensor) -> Tensor:
        return self._counts @ values.new_zeros(self.groups).scatter_add_(0, self._group, values)

    def mean(self, values: Tensor) -> Tensor:
        """The mean of a value for each episode."""
        return self._total(values) / self._sizes

    def returns(self, rewards: Tensor) -> Tensor:
        """Each episode's discounted return."""
        if self.horizon == 1:
            return rewards
        discounted = _at(self._discounts, self.step).mul_(rewards)
        return rewards.new_zeros(len(self.lengths)).scatter_add_(0, self.episode, discounted)

    def log_weights(self, log_ratios: Tensor) -> Tensor:
        """The sum of the episode's log ratios up to each step."""

        def running(values: Tensor) -> Tensor:
            sums = values.cumsum(0)
            return sums.sub_(_at(_at(sums, self.first) - _at(values, self.first), self.episode))

        if self.horizon == 1:
            return log_ratios
        is_zero = log_ratios < _LOG_OF_NOTHING
        if not is_zero.any():
            return running(log_ratios)
        return running(log_ratios.masked_fill(is_zero, 0)).masked_fill_(running(is_zero.long()) > 0, -math.inf)

    def per_episode(self, log_weights: Tensor, returns: Tensor) -> tuple[Tensor, Tensor]:
        """IS and WIS. The latter is NaN where no episode has any weight."""
        finals = _at(log_weights, self.last)
        scale = _shift(finals.max())
        weights = finals.sub_(scale).exp_()
        weighted = self._total(weights * returns)
        return weighted * scale.exp() / self._sizes, weighted / self._total(weights)

    def _largest(self, steps: Tensor, values: Tensor) -> Tensor:
        """The largest value at each time."""
        return torch.full_like(self._discounts, -math.inf).scatter_reduce_(0, steps, values, "amax")

    def _blocks(self, cells: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        sums = values.new_zeros(sum(self._rows) * self._width).scatter_add_(0, cells, values)
        return sums.view(-1, self._width).split(self._rows)  # type: ignore[no-any-return]

    def per_decision(self, log_weights: Tensor, signals: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """PDIS and WPDIS, for each of several kinds of reward.

        An episode that has ended keeps its last weight in the denominators. A time with no weight adds nothing.
        """
        if self.horizon == 1:
            pairs = (self.per_episode(log_weights, signal) for signal in signals)
            return [(plain, normalised.nan_to_num(0.0)) for plain, normalised in pairs]
        early = self.last[self.lengths < self.horizon]
        finals, ends = _at(log_weights, early), _at(self.step, early)
        # Weights differ by any factor from one time to another, so each time has a scale of its own.
        end_scale = self._largest(ends, finals)
        scale = _shift(torch.maximum(self._largest(self.step, log_weights), end_scale.cummax(0).values))
        end_scale = _shift(end_scale)
        weights = (log_weights - _at(scale, self.step)).exp_()
        running = self._blocks(self._cell, weights)
        ending = self._blocks(_at(self._cell, early), (finals - _at(end_scale, ends)).exp())
        paid = [self._blocks(self._cell, weights * signal) for signal in signals]

        plain = weights.new_zeros(len(signals), self.groups)
        normalised = weights.new_zeros(len(signals), len(self._counts))
        ended = weights.new_full((self.groups,), -math.inf)
        for block, rows in enumerate(self._rows):
            times = slice(block * self._width, (block + 1) * self._width)
            counts, held = self._counts[:, :rows], running[block]
            if len(early):
                joining = ending[block].log() + end_scale[times]
                so_far = torch.cat([ended[:rows, None], joining], 1).logcumsumexp(1)
                held, ended[:rows] = held + (so_far[:, :-1] - scale[times]).exp(), so_far[:, -1]
            totals = counts @ held
            if rows < self.groups:
                top = ended[rows:].max()
                totals.addr_(self._counts[:, rows:] @ (ended[rows:] - _shift(top)).exp(), (top - scale[times]).exp())
            totals.clamp_(min=torch.finfo(totals.dtype).tiny)
            for number, sums in enumerate(paid):
                plain[number, :rows] += sums[block] @ (self._discounts[times].log() + scale[times]).exp()
                normalised[number] += (counts @ sums[block]).div_(totals) @ self._discounts[times]
        return [(self._counts @ own / self._sizes, other) for own, other in zip(plain, normalised, strict=True)]

    def surprises(self, rewards: Tensor, q: Tensor, v: Tensor, gamma: float) -> Tensor:
        """r + gamma V' - Q, with no V' after a last step. DR is the mean first V plus the PDIS of these."""
        return rewards + gamma * v.roll(-1).index_fill_(0, self.last, 0) - q


@dataclass(frozen=True)
class Weights:
    """How the episodes' weights are spread."""

    effective_size: float
    largest_share: float
    mean: float
    spread_size: float
    """How many equal episodes would tell the spread of a weighted mean as well."""

    @staticmethod
    def of(log_weights: Tensor) -> "Weights":
        scale = log_weights.max()
        if scale == -math.inf:
            return Weights(0.0, 0.0, 0.0, 0.0)
        weights = (log_weights - scale).exp_()
        total, squares = float(weights.sum()), weights.square()
        size = total**2 / float(squares.sum())
        freedom = float(squares.sum() ** 2 / (squares @ squares))  # By Satterthwaite.
        return Weights(size, 1 / total, float(scale.exp() * weights.mean()), min(freedom + _MORE_FREEDOM, size))


def unsupported_share(log_ratios: Tensor) -> float:
    """How often the policy does what the logging one does not, or 0 where that cannot be told from chance.

    A step's ratio averages the probability that the policy gives to the logging policy's actions, which should be 1.
    """
    ratios = log_ratios.exp()
    shortfall = 1 - float(ratios.mean())
    chance = MOST_STANDARD_ERRORS * float(ratios.std()) / math.sqrt(len(ratios))
    return shortfall if shortfall > max(chance, _ROUNDING) else 0.0


def standing_in(log_ratios: Tensor, is_lone: Tensor) -> Tensor:
    """The log ratios, with the actions that were taken once standing also for those that chance left out.

    Counted propensities give such an action too little weight, and the unseen ones none. By Good and Turing, the
    logging policy does something unseen as often as the log has a lone action. So much of the missing weight is made
    up, and no more than the lone actions have themselves. The rest stays missing.
    """
    ratios = log_ratios.exp()
    lone = float(ratios[is_lone].sum())
    made_up = min(len(ratios) - float(ratios.sum()), float(is_lone.sum()), lone)
    return log_ratios.where(~is_lone, log_ratios + math.log1p(made_up / lone)) if made_up > 0 else log_ratios
