"""What a fit of Q starts from and what it gives, whether it is a table or a network."""

import math
from dataclasses import dataclass

import numpy as np

from rlhub.core.trees import Array
from rlhub.dataset.gather import Steps
from rlhub.dataset.view import View
from rlhub.errors import UsageError

# Without a discount, an episode that lasts this many times as long as the log's longest is taken to be endless.
_LONGEST_STRETCH = 10


class Backups:
    """The rewards of a log's steps, and which of them a value can be learnt from."""

    def __init__(self, view: View, gamma: float) -> None:
        episode = np.repeat(np.arange(len(view.lengths)), view.lengths)
        self.steps = Steps(view, episode, np.arange(view.size) - view.starts.take(episode))
        self.view, self.gamma, self.rewards = view, gamma, self.steps.reward.astype(np.float64)
        if not np.isfinite(self.rewards).all():
            raise UsageError(
                "The rewards have NaN or infinity. Fill those in with relabel(), or leave their episodes out."
            )

    @property
    def usable(self) -> Array:
        """A step that was cut with no known observation after it has no backup."""
        usable: Array = self.steps.valid | self.steps.terminated
        return usable

    @property
    def cuts(self) -> Array:
        """The discount at which each episode was cut, or 0 if it terminated."""
        ended = self.steps.terminated.take(self.view.starts + self.view.lengths - 1)
        cuts = np.zeros(len(ended))
        cuts[~ended] = self.gamma ** self.view.lengths[~ended]
        return cuts

    @property
    def obstacle(self) -> str | None:
        """Why no Q can be fitted, if none can."""
        if not self.usable.any():
            return (
                "every episode was cut after one step. If each row is a decision of its own, load it with bandit=True"
            )
        if self.gamma == 1 and not self.steps.terminated.any():
            return "no episode terminates, so at gamma 1 the value has no end. Give a gamma below 1"
        return None

    @property
    def horizon(self) -> float:
        """The most steps that a value can add up."""
        if self.steps.terminated.all():
            return 1.0
        return 1 / (1 - self.gamma) if self.gamma < 1 else _LONGEST_STRETCH * float(self.view.lengths.max())

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the most that a value can be."""
        return min(self.rewards.min(), 0) * self.horizon, max(self.rewards.max(), 0) * self.horizon


@dataclass(frozen=True, kw_only=True)
class QFit:
    value: float = math.nan
    """The mean over the episodes' first states."""
    refitted: Array
    """Each refit's value, over its own episodes."""
    q: Array
    v: Array
    """These two are for each step, from the refits that never saw its episode."""
    trouble: str | None = None
    """Why the fit did not converge, if it did not."""
    drift: float = 0.0
    """How far the value still moved over the last checks."""
    guesses: float | None = None
    """How often in an episode, with the discount, the policy does what a table has no example of."""
