"""The simulators that rlhub drives: Gymnasium's own in `registered`, and a module for each of the `LIBRARIES`.

Each has `make(environment, settings)`. From a dataset's entry and its keyword arguments, that gives a plain
Gymnasium environment whose observations, actions, rewards and time limit are the data's.
"""

import math
from dataclasses import dataclass

TASK = "benchmark_task"
"""Where a benchmark has several tasks, a reset names the episode's own under this key of its info."""


@dataclass(frozen=True, kw_only=True)
class Library:
    """What is known about an `Environment.library` without importing it."""

    module: str
    extra: str
    scores_by_success: bool = False
    """Whether the benchmark's score is the percentage of episodes that succeed, and not a return."""
    reward_limit: float = math.inf
    """The data's rewards are the simulator's clipped to this size, while scores count them whole."""


LIBRARIES = {
    "atari": Library(module="atari", extra="atari", reward_limit=1),
    "dm_control": Library(module="control_suite", extra="dm-control"),
    "d4rl": Library(module="d4rl", extra="d4rl"),
    "ogbench": Library(module="ogbench", extra="ogbench", scores_by_success=True),
    "procgen": Library(module="procgen", extra="procgen"),
    "pusht": Library(module="pusht", extra="pusht"),
}
