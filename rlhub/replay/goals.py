"""Goal relabelling: steps whose reward and termination come from a goal."""

import math
from itertools import accumulate
from typing import Self

from rlhub.core.trees import Array
from rlhub.dataset.gather import Steps, lazy, widened
from rlhub.samplers import Goals


class GoalSteps(Steps):
    """Steps with the index of a goal each. Everything built on `Steps`, such as n-step, follows the goal."""

    def __init__(self, steps: Steps, goal_index: Array, rewards: tuple[float, float]) -> None:
        super().__init__(steps.view, steps.episode, steps.step)
        self.goal_index, self._rewards = goal_index, rewards

    def moved_to(self, step: Array) -> Self:
        moved = Steps(self.view, widened(self.episode, step), step)
        return type(self)(moved, widened(self.goal_index, step), self._rewards)

    @lazy
    def terminated(self) -> Array:
        reached: Array = self.index == self.goal_index
        return reached

    @lazy
    def reward(self) -> Array:
        xp = self.view.xp
        reward: Array = xp.astype(xp.where(self.terminated, self._rewards[1], self._rewards[0]), xp.float32)
        return reward

    @lazy
    def goal(self) -> Steps:
        return Steps.at(self.view, self.goal_index)


def with_goals(steps: Steps, goals: Goals, uniform: Array) -> GoalSteps:
    """`uniform` has two numbers for each step: one for the kind of goal, and one for its place."""
    xp, kind, place = steps.view.xp, uniform[:, 0], uniform[:, 1]
    remaining = steps.last_step - steps.step
    if goals.geometric is None:
        ahead = 1 + xp.floor(place * remaining)
    else:
        ahead = 1 + xp.floor(xp.log1p(-place) / math.log(goals.geometric))
    future = steps.index + xp.astype(xp.minimum(ahead, remaining), xp.int64)
    final = steps.index + remaining
    random = xp.astype(place * steps.view.size, xp.int64)
    *shares_before, total = accumulate([goals.current, goals.future, goals.final, goals.random])
    goal_index = steps.index
    for before, candidate in zip(shares_before, (future, final, random), strict=True):
        goal_index = xp.where(kind >= before / total, candidate, goal_index)
    return GoalSteps(steps, goal_index, goals.rewards)
