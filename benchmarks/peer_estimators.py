"""A log with known propensities, and SCOPE-RL's estimators on it."""

import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np

import rlhub
from rlhub.off_policy import study

GAMMA = 0.99
STATES, ACTIONS = 20, 4
CLASSES = {
    "is": "TrajectoryWiseImportanceSampling",
    "wis": "SelfNormalizedTIS",
    "pdis": "PerDecisionImportanceSampling",
    "wpdis": "SelfNormalizedPDIS",
    "dr": "DoublyRobust",
    "wdr": "SelfNormalizedDR",
}


@dataclass(frozen=True)
class Log:
    dataset: rlhub.Dataset
    lengths: np.ndarray
    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    propensities: np.ndarray
    policy: Callable[[np.ndarray], np.ndarray]
    """The one to evaluate: a table of probabilities, so that asking it costs little beside the estimators."""


def make_log(path: Path, lengths: np.ndarray) -> Log:
    rng, steps = np.random.default_rng(0), int(lengths.sum())
    logging = rng.dirichlet(np.full(ACTIONS, 10), STATES)
    target = 0.9 * logging + 0.1 * rng.dirichlet(np.ones(ACTIONS), STATES)
    states = rng.integers(STATES, size=steps)
    actions = (rng.random((steps, 1)) > logging.cumsum(1)[states, :-1]).sum(1)
    rewards = (rng.random((STATES, ACTIONS))[states, actions] + rng.normal(0, 0.3, steps)).astype(np.float32)
    is_last = np.zeros(steps, bool)
    is_last[lengths.cumsum() - 1] = True
    propensities = logging[states, actions]
    stored = rlhub.from_arrays(
        path, observations=states, actions=actions, rewards=rewards, terminals=is_last, infos={"p": propensities}
    )
    return Log(stored, lengths, states, actions, rewards, propensities, lambda seen: target.take(seen.ravel(), axis=0))


@cache
def _module() -> ModuleType:
    """The estimators alone. Their packages also import trainers and plots, which need d3rlpy, Gym and more."""
    for name in ("scipy.stats", "sklearn.utils"):  # Outside the block below, which forgets what it imports.
        importlib.import_module(name)
    root = Path(importlib.import_module("scope_rl").__file__).parent
    stand_ins: dict[str, Any] = {name: mock.MagicMock() for name in ("gym", "d3rlpy", "d3rlpy.preprocessing")}
    for name in ("ope", "ope.discrete"):
        stand_ins[f"scope_rl.{name}"] = package = ModuleType(name)
        package.__path__ = [str(root.joinpath(*name.split(".")))]
    with mock.patch.dict(sys.modules, stand_ins):
        return importlib.import_module("scope_rl.ope.discrete.basic_estimators")


def estimator(name: str) -> Any:
    return getattr(_module(), CLASSES[name])()


def inputs(log: Log, q: np.ndarray | None = None) -> dict[str, Any]:
    """SCOPE-RL takes episodes of one length. A shorter one goes on with a certain action that earns nothing."""
    horizon = int(log.lengths.max())
    is_real = (np.arange(horizon) < log.lengths[:, None]).ravel()

    def padded(values: np.ndarray, filler: Any) -> np.ndarray:
        if is_real.all():
            return values
        whole = np.full((len(is_real), *values.shape[1:]), filler, values.dtype)
        whole[is_real] = values
        return whole

    return {
        "step_per_trajectory": horizon,
        "action": padded(log.actions, 0),
        "reward": padded(log.rewards, 0),
        "pscore": padded(log.propensities, 1),
        "evaluation_policy_action_dist": padded(log.policy(log.states), np.eye(ACTIONS)[0]),
        "gamma": GAMMA,
    } | ({} if q is None else {"state_action_value_prediction": padded(q, 0)})


def both_estimates(log: Log, names: Sequence[str] = tuple(CLASSES)) -> dict[str, tuple[float, float]]:
    """Each estimator's value by `rlhub.ope` and by SCOPE-RL. The doubly robust ones share rlhub's fit of Q."""
    fits, fit_q = [], study.fit_q

    def recorded(*arguments: Any, **options: Any) -> Any:
        fits.append(fit_q(*arguments, **options))
        return fits[-1]

    with mock.patch.object(study, "fit_q", recorded):
        ours = rlhub.ope(log.policy, log.dataset, gamma=GAMMA, propensity="info.p", estimators=names, resamples=2)
    q = None
    if fits:  # SCOPE-RL reads only the logged action's Q and the policy's mean of Q, so the other actions share one.
        rows = np.arange(len(log.actions))
        chance = log.policy(log.states)[rows, log.actions]
        q = np.repeat(((fits[0].v - chance * fits[0].q) / (1 - chance))[:, None], ACTIONS, 1)
        q[rows, log.actions] = fits[0].q
    given = inputs(log, q)
    return {name: (ours[name].value, float(estimator(name).estimate_policy_value(**given))) for name in names}
