"""Evaluation during a run: roll-outs in a simulator, and losses on held-out data."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch

from rlhub.core.progress import logger
from rlhub.dataset.environments import showing
from rlhub.dataset.simulators.failures import SimulatorFailedError, SimulatorMissingError
from rlhub.errors import MissingExtraError, RlhubError, UsageError
from rlhub.replay.buffer import ReplayBuffer
from rlhub.training.config import Schedule
from rlhub.training.evaluation.evaluate import Evaluation, play_together
from rlhub.training.evaluation.simulators import Simulators, SimulatorStuckError
from rlhub.training.evaluation.vector_envs import check_fit, environment_of, splits_of
from rlhub.training.io_spec import ObsActionSpec
from rlhub.training.learner import Learner
from rlhub.training.noise import Keys
from rlhub.training.objective import INDEX, leaves_of
from rlhub.training.policy import Policy, agent_of
from rlhub.training.seed_stack import SeedStack

# Apart from the small seeds that data is usually recorded with, and the same for every run.
_SEED = 1_000_000
_VALIDATION_BATCHES = 40
_MOST_TIMES_STUCK = 2


class Prospect(NamedTuple):
    """What a run can be evaluated on."""

    splits: tuple[str, ...] = ()
    """Those that its environment has."""
    obstacle: RlhubError | None = None
    """Why none of them can be played here, if that is so."""

    @property
    def has_simulator(self) -> bool:
        """One that is only not installed here counts, since settings that need it are then no mistake."""
        return bool(self.splits) and isinstance(self.obstacle, SimulatorMissingError | MissingExtraError | None)


def prospect_of(host: Simulators, spec: ObsActionSpec, schedule: Schedule, *, needs_goals: bool) -> Prospect:
    """Try the simulator. An environment that the user named must exist and fit, but it need not work."""
    if not schedule.eval_episodes or (host.env is None and spec.environment is None):
        return Prospect()
    environment = showing(environment_of(host.env, spec.environment), spec.observation_space)
    splits = splits_of(environment)
    try:
        with closing(host.open(environment, splits[0])) as simulator:
            check_fit(simulator, spec, environment["id"] if environment else "that was given")
            if needs_goals and simulator.reset(1, _SEED, with_goals=True).goals is None:
                raise UsageError(
                    'The policy needs goals, and the reset of this environment gives no info["goal"]. '
                    "Wrap it so that it does, and pass a function that makes it as env=."
                )
            if spec.infos:
                simulator.reset(1, _SEED, infos=spec.infos)
            _hint_at_action_scale(simulator.action_space, spec, schedule.action_scale)
    except RlhubError as error:
        is_missing = isinstance(error, SimulatorMissingError | MissingExtraError)
        if isinstance(error, SimulatorFailedError) and not is_missing:
            logger.warning("%s Training goes on, and each evaluation tries it again.", error)
            return Prospect(splits)
        if host.env is not None and not is_missing:
            raise
        logger.warning("Training without evaluation. %s", error)
        return Prospect(splits, error)
    return Prospect(splits)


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
        self, host: Simulators, prospect: Prospect, schedule: Schedule, validation: ReplayBuffer | None
    ) -> None:
        self.host, self._schedule, self._validation = host, schedule, validation
        self.splits, self.obstacle = () if prospect.obstacle else prospect.splits, prospect.obstacle
        self._times_stuck = 0

    @property
    def validates(self) -> bool:
        return self._validation is not None

    def play(self, policies: Sequence[Policy], *, is_final: bool) -> list[dict[str, Evaluation] | RlhubError]:
        """Each policy's results by split, or what kept it from any.

        Test levels are seen only at the end, where there are others to steer by.
        """
        if self._times_stuck >= _MOST_TIMES_STUCK and not is_final:
            resting = SimulatorFailedError("The simulator keeps getting stuck, so it rests until the run's end.")
            return [resting] * len(policies)
        splits = [split for split in self.splits if is_final or split != "test" or len(self.splits) == 1]
        episodes, scale = self._schedule.eval_episodes, self._schedule.action_scale
        try:
            found = [play_together(policies, self.host, split, episodes, _SEED, scale) for split in splits]
        except RlhubError as error:
            self._times_stuck += isinstance(error, SimulatorStuckError)
            if len(policies) == 1:
                return [error]
            # One seed's actions may be what breaks the simulator, which must not cost the others their scores.
            logger.warning("%s The seeds now play one by one.", error)
            return [self.play([policy], is_final=is_final)[0] for policy in policies]
        self._times_stuck = 0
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
