"""Many episodes side by side, in Gymnasium or in Procgen, behind one small interface."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rlhub.core import spaces
from rlhub.core.episode import ACTION, OBSERVATION
from rlhub.core.spec import DatasetSpec
from rlhub.core.trees import Array, Leaves, dotted, flatten
from rlhub.dataset.environments import LONGEST_EPISODE, SPLITS, environment_named, make_env, split_settings
from rlhub.dataset.old_entries import corrected
from rlhub.dataset.simulators import TASK
from rlhub.dataset.simulators.failures import SimulatorFailedError
from rlhub.dataset.simulators.procgen import make_pool
from rlhub.errors import SimulatorError, UsageError
from rlhub.loading.registry import listed_spec
from rlhub.training.info_values import InfoWatcher
from rlhub.training.io_spec import DISCRETE_SPACES, ObsActionSpec
from rlhub.training.tensor_spec import InfoSpec, category_of, holds

EnvLike = str | Callable[[], Any] | None

_SUCCESS_KEYS = ("success", "is_success")


class Start(NamedTuple):
    observations: Leaves
    goals: Leaves | None
    """The observations to reach, if the environment's reset gives them as `info["goal"]`."""
    tasks: list[str]
    """Each episode's task, which is empty unless the benchmark has several."""


class Outcome(NamedTuple):
    """What one step gave, with a row for each environment."""

    observations: Leaves
    rewards: Array
    terminated: Array
    truncated: Array
    success: Array
    """1 or 0, and NaN where the environment does not say."""


def _success(info: Mapping[str, Any]) -> float:
    reported = next((info[key] for key in _SUCCESS_KEYS if key in info), None)
    is_flag = reported is not None and not isinstance(reported, Mapping) and np.size(reported) == 1
    return float(bool(reported)) if is_flag else np.nan


class GymnasiumEpisodes:
    """Episode n is reset with the seed `seed + n`, however many run at once."""

    width = 16

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._factory, self._envs, self._info = factory, [factory()], InfoWatcher()
        if not isinstance(self._envs[0], gymnasium.Env):
            raise UsageError(f"env must make one Gymnasium environment, but made a {type(self._envs[0]).__name__}.")
        self.observation_space, self.action_space = self._envs[0].observation_space, self._envs[0].action_space
        if not all(isinstance(space, gymnasium.Space) for space in (self.observation_space, self.action_space)):
            raise UsageError("The environment needs an observation_space and an action_space from gymnasium.spaces.")
        self.longest_episode = max(LONGEST_EPISODE, getattr(self._envs[0].spec, "max_episode_steps", None) or 0)

    def grow(self) -> None:
        """Make room for one more episode at a time."""
        self._envs.append(self._factory())
        if len({id(env.unwrapped) for env in self._envs}) < len(self._envs):
            raise UsageError("env must make a new environment on each call, since episodes run side by side.")

    def watch(self, fields: Sequence[InfoSpec]) -> None:
        """Before a reset: give these fields of the info among the observations' leaves."""
        self._info = InfoWatcher(fields)

    def reset(self, count: int, seed: int, with_goals: bool) -> Start:
        observations, infos = zip(
            *(env.reset(seed=seed + row) for row, env in enumerate(self._envs[:count])), strict=True
        )
        has_goals = with_goals and all("goal" in info for info in infos)
        goals = _stacked([info["goal"] for info in infos]) if has_goals else None
        seen = _stacked(observations) | self._info.read(range(count), observations, infos)
        return Start(seen, goals, [str(info.get(TASK, "")) for info in infos])

    def step(self, rows: Array, actions: list[Any]) -> Outcome:
        results = [self._envs[row].step(action) for row, action in zip(rows, actions, strict=True)]
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        return Outcome(
            _stacked(observations) | self._info.read(rows.tolist(), observations, infos),
            _one_each(rewards, "reward"),
            _one_each(terminated, "terminated") != 0,
            _one_each(truncated, "truncated") != 0,
            np.array([_success(info) for info in infos]),
        )

    def close(self) -> None:
        with ExitStack() as closing:  # One that fails does not keep the others open.
            for env in self._envs:
                closing.callback(env.close)


def _one_each(values: Sequence[Any], name: str) -> Array:
    numbers = np.array(values, np.float64).reshape(-1)
    if len(numbers) != len(values) or not np.isfinite(numbers).all():
        raise SimulatorFailedError(f"The simulator's {name} must be one finite number each step, not {values!r:.80}.")
    return numbers


def shapes_of(leaves: Leaves) -> dict[str, tuple[int, ...]]:
    return {dotted(key): values.shape for key, values in leaves.items()}


def stacked(parts: Sequence[Leaves]) -> Leaves:
    try:
        return {key: np.stack([part[key] for part in parts]) for key in parts[0]}
    except (KeyError, ValueError):
        other = next((shapes for shapes in map(shapes_of, parts) if shapes != shapes_of(parts[0])), "other types")
        raise SimulatorFailedError(f"The simulator gave both {shapes_of(parts[0])} and {other}.") from None


def _stacked(observations: Any) -> Leaves:
    return stacked([flatten(observation, OBSERVATION) for observation in observations])


class ProcgenEpisodes:
    """Only each environment's first episode counts, so short episodes are not over-represented."""

    width, longest_episode = 64, LONGEST_EPISODE

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self._name, self._settings = name, settings
        self._pool = make_pool(name, settings, size=1, seed=0)
        self.observation_space, self.action_space = self._pool.observation_space, self._pool.action_space

    def grow(self) -> None:
        """Each reset makes a pool of the size that it needs."""

    def watch(self, fields: Sequence[InfoSpec]) -> None:
        raise UsageError(f"The policy needs {fields[0].name}, which Procgen does not give. Train without info_inputs.")

    def reset(self, count: int, seed: int, with_goals: bool) -> Start:
        self._pool = make_pool(self._name, self._settings, size=count, seed=seed)
        frames, info = self._pool.reset()
        return Start({OBSERVATION: frames[np.argsort(info["env_id"])]}, None, [""] * count)

    def step(self, rows: Array, actions: list[Any]) -> Outcome:
        frames, rewards, terminated, truncated, info = self._pool.step(
            np.array(actions, np.int32), rows.astype(np.int32)
        )
        order = np.argsort(info["env_id"])
        unknown = np.full(len(order), np.nan)
        return Outcome({OBSERVATION: frames[order]}, rewards[order], terminated[order], truncated[order], unknown)

    def close(self) -> None:
        self._pool.close()


Episodes = GymnasiumEpisodes | ProcgenEpisodes


def dataset_named(env: EnvLike) -> DatasetSpec | None:
    """`env` may be a dataset's id, to lend its simulator and reference scores to data that has none."""
    spec = listed_spec(env) if isinstance(env, str) and env not in gymnasium.registry else None
    return spec if spec and spec.environment else None


def environment_of(env: EnvLike, own: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The entry for an id, or for None the data's own. A factory has none."""
    if env is None:
        if own is None:
            raise SimulatorError(
                "The data names no environment. Pass env= with a Gymnasium id, or use `rlhub eval --ope`."
            )
        return corrected(own)  # type: ignore[no-any-return]
    if lender := dataset_named(env):
        return lender.as_json()["environment"]  # type: ignore[no-any-return]
    if isinstance(env, str):
        return environment_named(env, corrected(own))
    if isinstance(env, gymnasium.Env) or not callable(env):
        raise UsageError("env is an id, or a function that makes an environment, such as lambda: gymnasium.make(...).")
    return None


def splits_of(environment: Mapping[str, Any] | None) -> tuple[str, ...]:
    return tuple(split for split in SPLITS if split in ((environment and environment["splits"]) or ("test",)))


def open_episodes(env: EnvLike, environment: Mapping[str, Any] | None, split: str) -> Episodes:
    if environment is None:
        assert callable(env)
        return GymnasiumEpisodes(env)
    if environment["library"] == "procgen":
        return ProcgenEpisodes(environment["id"], split_settings(environment, split))
    return GymnasiumEpisodes(lambda: make_env(environment, split))


def check_fit(episodes: Any, spec: ObsActionSpec, name: str) -> None:
    """The environment must give every field that the policy reads, and take its actions."""
    theirs = spaces.leaf_spaces(spaces.from_gymnasium(episodes.observation_space), OBSERVATION)
    theirs |= spaces.leaf_spaces(spaces.from_gymnasium(episodes.action_space), ACTION)
    ours = spaces.leaf_spaces(spec.observation_space, OBSERVATION) | spaces.leaf_spaces(spec.action_space, ACTION)
    for leaf in (*spec.observations, *spec.actions):
        space = theirs.get(leaf.key)
        if space is None:
            fits = False
        elif leaf.key == ACTION and (spec.is_discrete or space["type"] == "Discrete"):
            fits = spec.is_discrete and space["type"] in DISCRETE_SPACES and holds(category_of(ACTION, space), leaf)
        else:
            fits = spaces.shape_of(space) == leaf.shape or {spaces.shape_of(space), leaf.shape} == {(), (1,)}
        if not fits:
            raise UsageError(
                f"The environment {name} does not fit the data: its {dotted(leaf.key)} is {spaces.summary(space)}, "
                f"and the data's is {spaces.summary(ours[leaf.key])}. Pass the one that the data came from."
            )
