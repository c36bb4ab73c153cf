"""The one roll-out: many episodes side by side, for one policy or for one of each seed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
import torch
from torch import Tensor

from rlhub.core.episode import ACTION, OBSERVATION
from rlhub.core.trees import Array, Leaves, dotted, flatten, nest
from rlhub.dataset.simulators.failures import SimulatorFailedError
from rlhub.errors import UsageError
from rlhub.training.acting import Agent, Percept
from rlhub.training.evaluation.simulators import Simulator, SimulatorStuckError
from rlhub.training.evaluation.vector_envs import Outcome, check_fit, shapes_of, stacked
from rlhub.training.info_values import InfoWatcher, as_numbers
from rlhub.training.policy import Policy, agent_of
from rlhub.training.policy_inputs import as_input, with_stack_axis
from rlhub.training.tensor_spec import InfoSpec


class Player(Protocol):
    """Arrays have the shape (policies, episodes, ...)."""

    wants_goals: bool
    infos: Sequence[InfoSpec]

    def check(self, observations: Leaves) -> None:
        """Refuse a batch of the simulator's observations if no action could be right for them."""

    def begin(self, seed: int, goals: Leaves | None) -> None: ...

    def __call__(self, observations: Leaves, rewards: Array, running: Array) -> tuple[Leaves, Array]:
        """The actions of the episodes that it chooses, among which are all that still run, and their numbers."""


class FunctionPlayer:
    """A function may have a memory, so it is asked about finished episodes too, and each keeps its row."""

    wants_goals = False
    infos: Sequence[InfoSpec] = ()

    def __init__(self, function: Callable[[Any], Any], simulator: Simulator) -> None:
        self._function, self._takes_tuples = function, isinstance(simulator.observation_space, gymnasium.spaces.Tuple)

    def check(self, observations: Leaves) -> None:
        for key, values in observations.items():
            if values.dtype.kind == "f" and np.isnan(values).any():
                raise SimulatorFailedError(f"The simulator gave NaN in {dotted(key)}.")

    def begin(self, seed: int, goals: Leaves | None) -> None:
        if hasattr(self._function, "reset"):
            self._function.reset()

    def __call__(self, observations: Leaves, rewards: Array, running: Array) -> tuple[Leaves, Array]:
        tree, rows = nest({key: values[0].copy() for key, values in observations.items()})[OBSERVATION[0]], running.size
        acted = self._function(tuple(tree.values()) if self._takes_tuples else tree)
        actions = {key: np.asarray(values) for key, values in flatten(acted, ACTION).items()}
        if not actions or any(values.shape[:1] != (rows,) for values in actions.values()):
            raise UsageError(
                f"The policy was given a batch of {rows} observations, and must return an action for each."
            )
        if any(values.dtype.kind == "f" and np.isnan(values[running[0]]).any() for values in actions.values()):
            raise UsageError("The policy returned NaN as an action, so it has no score.")
        return {key: values[None] for key, values in actions.items()}, np.arange(rows)


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


class PolicyPlayer:
    """Policies that differ only in their weights. An episode is dropped once it has ended for all of them."""

    def __init__(self, policies: Sequence[Policy], *, deterministic: bool | None = None) -> None:
        self._agent = Agent.together([agent_of(policy) for policy in policies])
        self._spec, self.wants_goals, self._deterministic = self._agent.spec, self._agent.has_goals, deterministic
        self.infos: Sequence[InfoSpec] = self._spec.infos

    def check(self, observations: Leaves) -> None:
        for leaf in self._spec.observations:
            values = observations.get(leaf.key)
            # A table's single column is (1,) or (), whichever the environment's is.
            if values is None or _without_ones(values.shape[1:]) != _without_ones(leaf.shape):
                raise SimulatorFailedError(
                    f"The simulator gave no {dotted(leaf.key)} of shape {leaf.shape}, which the policy needs."
                )
        for leaf in (*self._spec.observations, *self.infos):
            values = observations.get(leaf.key, np.empty(0))  # A goal has no info.
            if values.dtype.kind == "f" and (np.isinf(values) if leaf.fill else ~np.isfinite(values)).any():
                raise SimulatorFailedError(f"The simulator gave NaN or infinity in {dotted(leaf.key)}.")

    def begin(self, seed: int, goals: Leaves | None) -> None:
        self._agent.reset(seed=seed)
        self._goals = goals
        self._episodes: Array | None = None

    def _info_rows(self, leaves: Leaves, episodes: Array) -> list[Tensor]:
        return [
            as_input(as_numbers(leaves[leaf.key][:, episodes], leaf).reshape(-1, *leaf.shape), leaf, self._agent.device)
            for leaf in self.infos
        ]

    def _rows(self, leaves: Leaves, episodes: Array) -> list[Tensor]:
        return [
            as_input(leaves[leaf.key][:, episodes].reshape(-1, *leaf.shape), leaf, self._agent.device)
            for leaf in self._spec.observations
        ]

    @torch.no_grad()
    def __call__(self, observations: Leaves, rewards: Array, running: Array) -> tuple[Leaves, Array]:
        episodes, seeds, device = np.flatnonzero(running.any(0)), len(running), self._agent.device
        if self._episodes is not None and len(episodes) < len(self._episodes):
            self._agent.keep(torch.from_numpy(np.tile(np.isin(self._episodes, episodes), seeds)).to(device))
        self._episodes = episodes
        goals = self._goals and [with_stack_axis(leaf, self._spec) for leaf in self._rows(self._goals, episodes)]
        percept = Percept(
            observation=self._rows(observations, episodes) + self._info_rows(observations, episodes),
            goal=goals or None,
            reward=torch.from_numpy(rewards[:, episodes].astype(np.float32).reshape(-1)).to(device),
            episodes=torch.from_numpy(np.tile(episodes, seeds)).to(device),
        )
        acted = zip(self._spec.actions, self._agent.act(percept, self._deterministic), strict=True)
        return {leaf.key: values.numpy(force=True).reshape(seeds, -1, *leaf.shape) for leaf, values in acted}, episodes


class Played(NamedTuple):
    """Each has the shape (policies, episodes)."""

    returns: Array
    lengths: Array
    success: Array
    """1 or 0, and NaN where the environment never said."""
    tasks: Array
    best_rewards: Array


def roll_out(
    player: Player,
    simulators: Sequence[Simulator],
    count: int,
    seed: int,
    action_scale: float,
    on_step: Callable[[Leaves, Leaves, Outcome], None] | None = None,
    *,
    may_cut: bool = False,
) -> Played:
    """`count` episodes in each simulator. `on_step` gets the observations and actions of a step, and its outcome.

    An episode that does not end has no return, and so is an error unless `may_cut`.
    """
    starts = [
        simulator.reset(count, seed, with_goals=player.wants_goals, infos=player.infos) for simulator in simulators
    ]
    goals = [start.goals for start in starts if start.goals]
    for leaves in (*(start.observations for start in starts), *goals):
        player.check(leaves)
    observations = stacked([start.observations for start in starts])
    player.begin(seed, stacked(goals) if goals else None)
    shape = (len(simulators), count)
    tasks = np.array([start.tasks for start in starts])
    played = Played(np.zeros(shape), np.zeros(shape, np.int64), np.full(shape, np.nan), tasks, np.full(shape, -np.inf))
    rewards, running = np.zeros(shape), np.ones(shape, bool)
    for _ in range(simulators[0].longest_episode):
        actions, episodes = player(observations, rewards, running)
        for number in np.flatnonzero(running.any(1)).tolist():
            simulator, rows = simulators[number], np.flatnonzero(running[number])
            own = {key: values[number, np.searchsorted(episodes, rows)] for key, values in actions.items()}
            outcome = simulator.step(rows, _actions_for(simulator.action_space, own, len(rows), action_scale))
            before = {key: values[number, rows] for key, values in observations.items()}
            goes_on = ~(outcome.terminated | outcome.truncated)
            outcome = outcome._replace(observations=_shaped_like(before, outcome.observations))
            after = {key: values[goes_on] for key, values in outcome.observations.items()}
            player.check(after)
            if on_step:
                on_step(before, own, outcome)
            for key, values in after.items():
                if not np.can_cast(values.dtype, observations[key].dtype):  # A reset may give whole numbers.
                    observations[key] = observations[key].astype(values.dtype)
                observations[key][number, rows[goes_on]] = values
            rewards[number, rows] = outcome.rewards
            played.returns[number, rows] += outcome.rewards
            played.best_rewards[number, rows] = np.maximum(played.best_rewards[number, rows], outcome.rewards)
            played.lengths[number, rows] += 1
            played.success[number, rows] = np.fmax(played.success[number, rows], outcome.success)
            running[number, rows] = goes_on
        if not running.any():
            return played
    if not may_cut:
        raise SimulatorStuckError(
            f"An episode did not end within {played.lengths.max():,} steps, so it has no return. Give the environment "
            "a time limit, as gymnasium.make(..., max_episode_steps=1000) does."
        )
    return played


def _shaped_like(before: Leaves, after: Leaves) -> Leaves:
    if before.keys() != after.keys() or any(
        _without_ones(values.shape) != _without_ones(after[key].shape) for key, values in before.items()
    ):
        was, now = ({dotted(key): values.shape[1:] for key, values in own.items()} for own in (before, after))
        raise SimulatorFailedError(f"The simulator's reset gave the shapes {was}, and a step {now}.")
    return {key: values.reshape(before[key].shape) for key, values in after.items()}


def _actions_for(space: Any, actions: Leaves, rows: int, scale: float) -> list[Any]:
    tree = nest(actions)[ACTION[0]]
    try:
        return [_one_action(tree, row, space, scale) for row in range(rows)]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"The policy returned {shapes_of(actions)}, which is no batch of {space}.") from error


def player_of(
    policy: Policy, env: gymnasium.Env[Any, Any], name: str
) -> Callable[[int, dict[str, Any]], Callable[[Any, float, Any], Any]]:
    """For one environment: given an episode's seed and first info, a function of an observation, reward and info."""
    check_fit(env, agent_of(policy).spec, name)
    player = PolicyPlayer([policy])

    def batch_of(observation: Any) -> Leaves:
        return {key: np.array(values)[None, None] for key, values in flatten(observation, OBSERVATION).items()}

    def act(watcher: InfoWatcher, observation: Any, reward: float, info: Any) -> Any:
        fields = watcher.read([0], [observation], [info])
        seen = batch_of(observation) | {key: values[None] for key, values in fields.items()}
        player.check({key: values[0] for key, values in seen.items()})
        actions, _ = player(seen, np.full((1, 1), reward), np.ones((1, 1), bool))
        tree = nest({key: values[0] for key, values in actions.items()})[ACTION[0]]
        return _one_action(tree, 0, env.action_space, policy.action_scale)

    def begin(seed: int, info: dict[str, Any]) -> Callable[[Any, float, Any], Any]:
        player.begin(seed, batch_of(info["goal"]) if player.wants_goals and "goal" in info else None)
        return partial(act, InfoWatcher(player.infos))

    return begin


def _one_action(actions: Any, row: int, space: Any, scale: float) -> Any:
    if isinstance(space, gymnasium.spaces.Dict):
        return {name: _one_action(actions[name], row, member, scale) for name, member in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(_one_action(actions[str(n)], row, member, scale) for n, member in enumerate(space))
    if isinstance(space, gymnasium.spaces.Box):
        return (actions[row] * scale).astype(space.dtype).reshape(space.shape)
    if isinstance(space, gymnasium.spaces.MultiDiscrete | gymnasium.spaces.MultiBinary):
        return actions[row].astype(space.dtype)
    return actions[row].item() if isinstance(space, gymnasium.spaces.Discrete) else actions[row]
