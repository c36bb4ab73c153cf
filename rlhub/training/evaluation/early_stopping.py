"""Evaluation during a run: which simulator and splits, and when to stop early."""

from contextlib import closing
from typing import Any

import gymnasium
import numpy as np

from rlhub.errors import MissingExtraError, SimulatorError, UsageError
from rlhub.progress import logger
from rlhub.training.config import Schedule
from rlhub.training.evaluation.rollout import Evaluation, evaluate
from rlhub.training.evaluation.vector_envs import EnvLike, check_fit, environment_of, open_episodes, splits_of
from rlhub.training.io_spec import Task
from rlhub.training.policy import Policy

# Apart from the small seeds that data is usually recorded with, and the same for every run.
_SEED = 1_000_000


def usable_splits(env: EnvLike, task: Task, schedule: Schedule) -> tuple[str, ...]:
    """The splits to evaluate on: none without a simulator. An environment that the user named must fit."""
    if not schedule.eval_episodes or (env is None and task.environment is None):
        return ()
    environment = environment_of(env, task.environment)
    splits = splits_of(environment)
    try:
        with closing(open_episodes(env, environment, splits[0])) as simulator:
            check_fit(simulator, task, environment["id"] if environment else "that was given")
            _hint_at_action_scale(simulator.action_space, task, schedule.action_scale)
    except (SimulatorError, MissingExtraError, UsageError) as error:
        is_missing = isinstance(error.__cause__, ImportError | gymnasium.error.DependencyNotInstalled)
        if env is not None and not is_missing:
            raise
        logger.warning("Training without evaluation. %s", error)
        return ()
    return splits


def _hint_at_action_scale(space: Any, task: Task, scale: float) -> None:
    if not isinstance(space, gymnasium.spaces.Box) or not space.is_bounded() or len(task.actions) > 1:
        return
    reach, allowed = scale * np.max(np.abs(task.actions[0].center) + task.actions[0].scale), np.abs(space.high).max()
    if abs(reach - 1) < 0.02 and abs(allowed - 1) > 0.1:
        logger.warning(
            "The data's actions reach 1, and the environment's %g. If the data was scaled, set action_scale=%g.",
            allowed,
            allowed,
        )


def generalisation_gap(evaluations: dict[str, Evaluation]) -> float | None:
    """How much better the training levels went than unseen ones."""
    unseen = evaluations.get("test") or evaluations.get("validation")
    return evaluations["train"].mean - unseen.mean if "train" in evaluations and unseen else None


class Judge:
    def __init__(self, env: EnvLike, splits: tuple[str, ...], schedule: Schedule) -> None:
        self._env, self.splits, self._schedule = env, splits, schedule
        self.state: dict[str, Any] = {"best": None, "best_step": None, "to_beat": None, "stale": 0}

    def evaluate(self, policy: Policy, *, is_final: bool) -> dict[str, Evaluation]:
        """Test levels are seen only at the end, where there are others to steer by."""
        splits = [split for split in self.splits if is_final or split != "test" or len(self.splits) == 1]
        episodes = self._schedule.eval_episodes
        return {split: evaluate(policy, self._env, split=split, episodes=episodes, seed=_SEED) for split in splits}

    def record(self, evaluations: dict[str, Evaluation], step: int) -> None:
        score, state = evaluations.get("validation", next(iter(evaluations.values()))).mean, self.state
        if state["best"] is None or score > state["best"]:
            state.update(best=score, best_step=step)
        if state["to_beat"] is None or score > state["to_beat"]:
            state.update(to_beat=score + self._schedule.min_gain, stale=0)
        else:
            state["stale"] += 1

    @property
    def is_out_of_patience(self) -> bool:
        return self._schedule.patience is not None and self.state["stale"] >= self._schedule.patience
