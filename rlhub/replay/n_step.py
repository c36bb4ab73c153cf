"""n-step transitions: how far each step reaches, and the reward on the way."""

from dataclasses import dataclass

import numpy as np

from rlhub.core.trees import Array
from rlhub.dataset.gather import Steps


@dataclass(frozen=True)
class Span:
    end: Steps
    """The last step taken."""
    taken: Array
    reward: Array | None
    """The discounted sum. None if there are no rewards, or if it is the one step's own."""


def span_of(steps: Steps, n: int, gamma: float, *, has_rewards: bool, needs_next_action: bool) -> Span:
    """Up to `n` steps: to the first done one, and never to one whose successor is needed but unknown."""
    xp = steps.view.xp
    taken = xp.ones(steps.step.shape, xp.int64)
    if n == 1:
        return Span(steps, taken, None)
    reward = xp.astype(steps.reward, xp.float64) if has_rewards else None
    going = ~steps.done
    for ahead in range(1, n):
        following = steps.moved_to(xp.minimum(steps.step + ahead, steps.last_step))
        going &= (~following.last if needs_next_action else following.valid) | following.terminated
        if xp is np and not going.any():  # A device would have to be waited for.
            break
        taken += going
        if reward is not None:
            reward = reward + gamma**ahead * xp.astype(xp.where(going, following.reward, 0), xp.float64)
        going &= ~following.done
    if reward is not None:
        reward = xp.astype(reward, xp.promote_types(steps.reward.dtype, xp.float32))
    return Span(steps.moved_to(steps.step + taken - 1), taken, reward)
