"""Roll-outs: raw returns, and normalised scores where the dataset has references."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from rlhub.environments import LONGEST_EPISODE, SPLITS, normalized_score
from rlhub.episode import ACTION, OBSERVATION, take
from rlhub.errors import UsageError, check_count, unknown_choice
from rlhub.progress import progress_bar
from rlhub.training.evaluation.vector_envs import EnvLike, Episodes, check_fit, environment_of, open_episodes
from rlhub.training.policy import Policy, load_policy
from rlhub.trees import Array, Leaves, flatten, nest


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    returns: Array
    """Each episode's raw, undiscounted return."""
    lengths: Array
    environment: str
    split: str
    normalized: float | None
    """The mean on the scale where the reference scores are 0 and 100, or None without references."""
    stand_in_for: str | None
    """The data's original simulator, if this one is only a newer relative of it."""

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())

    def __float__(self) -> float:
        return self.mean

    def __str__(self) -> str:
        score = "not available" if self.normalized is None else f"{self.normalized:.1f}"
        stand_in = f" (a stand-in for {self.stand_in_for})" if self.stand_in_for else ""
        return (
            f"return {self.mean:.1f} +- {self.std:.1f} over {len(self.returns)} episodes of "
            f"{self.environment}{stand_in}; normalised score {score}"
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "mean": self.mean,
            "std": self.std,
            **vars(self),
            "returns": self.returns.tolist(),
            "lengths": self.lengths.tolist(),
        }


def as_policy(policy: Any) -> Callable[[Any], Any]:
    """A policy from itself, a run or a run's folder."""
    policy = load_policy(policy) if isinstance(policy, str | os.PathLike) else getattr(policy, "policy", policy)
    if not callable(policy):
        raise UsageError(
            f"A policy is a run, its folder, or a function from observations to actions, not {policy!r:.60}."
        )
    return policy  # type: ignore[no-any-return]


def evaluate(
    policy: Any,
    env: EnvLike = None,
    *,
    split: str = "test",
    episodes: int = 100,
    seed: int = 0,
    action_scale: float | None = None,
) -> Evaluation:
    """Roll a policy out, many episodes at a time.

    Args:
        policy: A policy, a run, a run's folder, or any function from a NumPy batch of observations to actions.
        env: A Gymnasium id, or a function that makes an environment. By default, the data's.
        split: Procgen's `train`, `validation` or `test` levels. Other environments have only one kind.
        action_scale: The environment takes this many times the policy's action. By default, as in training.
    """
    policy, episodes = as_policy(policy), check_count("episodes", episodes)
    if split not in SPLITS:
        raise unknown_choice("split", split, SPLITS)
    task = policy._task if isinstance(policy, Policy) else None
    own = task.environment if task else None
    environment = environment_of(env, own)
    name = environment["id"] if environment else "the given environment"
    scale = getattr(policy, "action_scale", 1.0) if action_scale is None else action_scale
    results = []
    with (
        closing(open_episodes(env, environment, split)) as simulator,
        progress_bar("Evaluating", episodes, "episode") as bar,
    ):
        if task:
            check_fit(simulator, task, name)
        for first in range(0, episodes, simulator.width):
            count = min(simulator.width, episodes - first)
            results.append(_roll_out(policy, simulator, count, check_count("seed", seed, least=0) + first, scale))
            bar.update(count)
    returns, lengths = map(np.concatenate, zip(*results, strict=True))
    score = normalized_score(task.reference_scores if task else None, float(returns.mean()))
    original = own and (own["stand_in_for"] or (own["id"] if environment and own["id"] != name else None))
    return Evaluation(
        returns=returns, lengths=lengths, environment=name, split=split, normalized=score, stand_in_for=original or None
    )


def _roll_out(
    policy: Callable[[Any], Any], simulator: Episodes, count: int, seed: int, scale: float
) -> tuple[Array, Array]:
    observations = simulator.reset(count, seed)
    if isinstance(policy, Policy):
        policy.reset(seed=seed)
    elif hasattr(policy, "reset"):
        policy.reset()
    # A policy with a memory needs each episode to keep its row, so it is also asked about finished ones.
    is_stateless = isinstance(policy, Policy) and policy.frame_stack == 1
    returns, lengths, running = np.zeros(count), np.zeros(count, np.int64), np.arange(count)
    while len(running):
        shown = (
            take(observations, running) if is_stateless else {key: rows.copy() for key, rows in observations.items()}
        )
        actions = _actions(policy, shown, simulator)
        rows = range(len(running)) if is_stateless else running.tolist()
        seen, rewards, ended = simulator.step(
            running, [_one_action(actions, row, simulator.action_space, scale) for row in rows]
        )
        for key, values in seen.items():
            observations[key][running] = values
        returns[running] += rewards
        lengths[running] += 1
        running = running[~ended & (lengths[running] < LONGEST_EPISODE)]
    if isinstance(policy, Policy):
        policy.reset()
    return returns, lengths


def player_of(policy: Policy, env: gymnasium.Env[Any, Any], name: str) -> Callable[[int], Callable[[Any], Any]]:
    """For one environment: given an episode's seed, the function from an observation to an action."""
    check_fit(env, policy._task, name)

    def act(observation: Any) -> Any:
        batch = {key: np.array(values)[None] for key, values in flatten(observation, OBSERVATION).items()}
        return _one_action(_actions(policy, batch, env), 0, env.action_space, policy.action_scale)

    def begin(seed: int) -> Callable[[Any], Any]:
        policy.reset(seed=seed)
        return act

    return begin


def _actions(policy: Callable[[Any], Any], observations: Leaves, simulator: Episodes | gymnasium.Env[Any, Any]) -> Any:
    rows = len(next(iter(observations.values())))
    if isinstance(policy, Policy):  # A table's single column is (1,) or (), whichever the environment's is.
        observations |= {f.key: observations[f.key].reshape(rows, *f.shape) for f in policy._task.observations}
    tree = nest(observations)[OBSERVATION[0]]
    if isinstance(simulator.observation_space, gymnasium.spaces.Tuple):
        tree = tuple(tree.values())
    actions = {key: np.asarray(values) for key, values in flatten(policy(tree), ACTION).items()}
    if not actions or any(values.shape[:1] != (rows,) for values in actions.values()):
        raise UsageError(f"The policy was given a batch of {rows} observations, and must return an action for each.")
    return nest(actions)[ACTION[0]]


def _one_action(actions: Any, row: int, space: Any, scale: float) -> Any:
    if isinstance(space, gymnasium.spaces.Dict):
        return {name: _one_action(actions[name], row, member, scale) for name, member in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(_one_action(actions[str(n)], row, member, scale) for n, member in enumerate(space))
    if isinstance(space, gymnasium.spaces.Box):
        return (actions[row] * scale).astype(space.dtype).reshape(space.shape)
    return actions[row].item() if isinstance(space, gymnasium.spaces.Discrete) else actions[row]
