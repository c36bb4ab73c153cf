"""Evaluation during a run: roll-outs in a simulator, and losses on held-out data."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

import gymnasium
import numpy as np
import torch

from rlhub.core.progress import logger
from rlhub.errors import MissingExtraError, SimulatorError, UsageError
from rlhub.replay.buffer import ReplayBuffer
from rlhub.training.config import Schedule
from rlhub.training.evaluation.evaluate import Evaluation, evaluate_together
from rlhub.training.evaluation.vector_envs import EnvLike, check_fit, environment_of, open_episodes, splits_of
from rlhub.training.io_spec import ObsActionSpec
from rlhub.training.learner import Learner
from rlhub.training.noise import Keys
from rlhub.training.objective import INDEX, leaves_of
from rlhub.training.policy import Policy, agent_of
from rlhub.training.seed_stack import SeedStack

# Apart from the small seeds that data is usually recorded with, and the same for every run.
_SEED = 1_000_000
_VALIDATION_BATCHES = 40


def usable_splits(env: EnvLike, spec: ObsActionSpec, schedule: Schedule, *, needs_goals: bool) -> tuple[str, ...]:
    """The splits to evaluate on: none without a simulator. An environment that the user named must fit."""
    if not schedule.eval_episodes or (env is None and spec.environment is None):
        return ()
    environment = environment_of(env, spec.environment)
    splits = splits_of(environment)
    try:
        with closing(open_episodes(env, environment, splits[0])) as simulator:
            check_fit(simulator, spec, environment["id"] if environment else "that was given")
            if needs_goals and simulator.reset(1, _SEED, with_goals=True).goals is None:
                raise UsageError(
                    'The policy needs goals, and the reset of this environment gives no info["goal"]. '
                    "Wrap it so that it does, and pass a function that makes it as env=."
                )
            _hint_at_action_scale(simulator.action_space, spec, schedule.action_scale)
    except (SimulatorError, MissingExtraError, UsageError) as error:
        is_missing = isinstance(error.__cause__, ImportError | gymnasium.error.DependencyNotInstalled)
        if env is not None and not is_missing:
            raise
        logger.warning("Training without evaluation. %s", error)
        return ()
    return splits


def _hint_at_action_scale(space: Any, spec: ObsActionSpec, scale: float) -> None:
    if not isinstance(space, gymnasium.spaces.Box) or not space.is_bounded() or len(spec.actions) > 1:
        return
    reach, allowed = scale * np.max(np.abs(spec.actions[0].center) + spec.actions[0].scale), np.abs(space.high).max()
    if abs(reach - 1) < 0.02 and abs(allowed - 1) > 0.1:
        logger.warning(
            "The data's actions reach 1, and the environment's %g. If the data was scaled, set action_scale=%g.",
            allowed,
            allowed,
        )


class Evaluator:
    """`validation` goes through the held-out data in epochs."""

    def __init__(
        self, env: EnvLike, splits: tuple[str, ...], schedule: Schedule, validation: ReplayBuffer | None
    ) -> None:
        self._env, self.splits, self._schedule, self._validation = env, splits, schedule, validation

    @property
    def validates(self) -> bool:
        return self._validation is not None

    def play(self, policies: Sequence[Policy], *, is_final: bool) -> list[dict[str, Evaluation]]:
        """Each policy's results by split. Test levels are seen only at the end, where there are others to steer by."""
        splits = [split for split in self.splits if is_final or split != "test" or len(self.splits) == 1]
        episodes, scale = self._schedule.eval_episodes, self._schedule.action_scale
        found = [evaluate_together(policies, self._env, split, episodes, _SEED, scale) for split in splits]
        return [dict(zip(splits, results, strict=True)) for results in zip(*found, strict=True)]

    def validate(self, learner: Learner, policies: Sequence[Policy]) -> list[dict[str, float]]:
        """Each policy's metrics. Batches and noise are the same each time, so that only the weights differ."""
        assert self._validation is not None
        stack = SeedStack([agent_of(policy).algorithm for policy in policies])
        stack.is_vectorised, objective = learner.stack.is_vectorised, learner.objective.without_priority()
        self._validation.set_epoch(0)
        keys, totals, rows = Keys(_SEED), torch.zeros((), dtype=torch.float64), 0
        for number, batch in enumerate(islice(self._validation, _VALIDATION_BATCHES)):
            # Each seed gets a copy, which a transform may edit.
            leaves = {key: torch.stack([v.to(learner.device)] * stack.size) for key, v in leaves_of(batch).items()}
            key = torch.from_numpy(keys.read(number, 1)).to(learner.device).expand(stack.size, -1)
            metrics = stack.map(partial(objective, update_actor=True), leaves, key)[1]
            totals, rows = totals + metrics.cpu().double() * leaves[INDEX].shape[1], rows + leaves[INDEX].shape[1]
        names = [f"validation/{name}" for name in objective.names[False, True]]
        return [dict(zip(names, values, strict=True)) for values in (totals / rows).tolist()]
