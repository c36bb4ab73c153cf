"""`rlhub.record`: Gymnasium wrappers that write down what passes through them."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from rlhub.core import spaces
from rlhub.core.episode import ACTION, OBSERVATION
from rlhub.core.spec import PASSIVE_WRAPPERS, Description, Environment
from rlhub.errors import UsageError
from rlhub.recording.folder import Recording
from rlhub.recording.trajectory import UNSEEDED, Trajectory, check_space

_NOT_SETTINGS = ("render_mode", "num_envs", "vectorization_mode", "vector_kwargs", "wrappers")
_NEXT_STEP, _SAME_STEP = "NextStep", "SameStep"


def record(env: Any, path: str | os.PathLike[str], *, resume: bool = False, overwrite: bool = False) -> Any:
    """Wrap a Gymnasium environment, so that all that is played in it is written to a store.

    Each episode is on disk when it ends, so it survives a kill. `close()`, or the end of a `with` block, makes
    `path` a store. An episode that is still going at a reset or at the close is kept as truncated.

    Args:
        env: A `gymnasium.Env` or a `gymnasium.vector.VectorEnv`.
        path: The folder to record to.
        resume: Add to the episodes that `path` has.
        overwrite: Replace them.

    Returns:
        A wrapper that is used just as `env` is.

    Example:
        >>> import gymnasium
        >>> import rlhub
        >>> with rlhub.record(gymnasium.make("CartPole-v1"), "cartpole-recording") as env:
        ...     observation, info = env.reset(seed=0)
        ...     for action in (0, 1, 0):
        ...         observation, reward, terminated, truncated, info = env.step(action)
        >>> rlhub.load_dataset("cartpole-recording")[:]["action"]
        tensor([0, 1, 0])
    """
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise UsageError(f"record takes an environment, such as gymnasium.make('CartPole-v1'), not {env!r:.60}.")
    recording = open_recording(env, environment_of(env), path, resume=resume, overwrite=overwrite)
    return VectorRecorder(env, recording) if isinstance(env, VectorEnv) else Recorder(env, recording)


def open_recording(
    env: Any, environment: Environment | None, path: str | os.PathLike[str], *, resume: bool, overwrite: bool
) -> Recording:
    observation_space, action_space = _single_spaces(env)
    check_space(observation_space, OBSERVATION)
    check_space(action_space, ACTION)
    about = Description(
        environment=environment,
        observation_space=spaces.from_gymnasium(observation_space),
        action_space=spaces.from_gymnasium(action_space),
    )
    return Recording(Path(path).expanduser().resolve(), about, resume=resume, overwrite=overwrite)


def _single_spaces(env: Any) -> tuple[Any, Any]:
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def _wrapper_names(env: Any) -> Iterator[str]:
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield type(env).__name__
        env = env.env


def environment_of(env: Any) -> Environment | None:
    inner = env.unwrapped
    spec = inner.get_attr("spec")[0] if isinstance(env, VectorEnv) and hasattr(inner, "get_attr") else env.spec
    spec = spec or inner.spec
    if spec is None:
        return None
    wrappers = dict.fromkeys([*(wrapper.name for wrapper in spec.additional_wrappers), *_wrapper_names(env)])
    settings = {}
    for name, value in spec.kwargs.items():
        try:
            if name not in _NOT_SETTINGS:
                settings[name] = json.loads(json.dumps(value, default=lambda array: array.tolist()))
        except (AttributeError, TypeError, ValueError):
            wrappers[f"the setting {name}"] = None  # Without it, make_env would build another environment.
    return Environment(
        id=spec.id,
        kwargs=settings,
        max_episode_steps=settings.pop("max_episode_steps", None) or spec.max_episode_steps,
        wrappers=tuple(name for name in wrappers if name not in PASSIVE_WRAPPERS),
    )


class _Tracks:
    """The episode that is going on in each environment."""

    def __init__(self, env: Any, recording: Recording) -> None:
        self.recording, self._spaces = recording, _single_spaces(env)
        self._is_vector = isinstance(env, VectorEnv)
        self._going: dict[int, Trajectory] = {}

    def __getitem__(self, number: int) -> Trajectory:
        if number not in self._going:
            raise UsageError("Call reset() before step()." if self.recording.is_open else "The recording is closed.")
        return self._going[number]

    def begin(self, number: int, observation: Any, info: Mapping[str, Any], seed: int | None = None) -> None:
        self.end(number)
        if not self.recording.is_open:
            raise UsageError("The recording is closed. Open it again with resume=True.")
        metadata = {"seed": UNSEEDED if seed is None else seed} | ({"env_index": number} if self._is_vector else {})
        trajectory = Trajectory(*self._spaces, metadata)
        trajectory.see(observation, info, number if self._is_vector else None)
        self._going[number] = trajectory

    def end(self, number: int, *, final_known: bool = True) -> None:
        if (trajectory := self._going.pop(number, None)) and trajectory.has_steps:
            self.recording.add(trajectory.episode(self.recording.conversion.warn, final_known=final_known))

    def close(self) -> None:
        try:
            for number in sorted(self._going):
                self.end(number)
        finally:
            self.recording.close()


class Recorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], recording: Recording) -> None:
        super().__init__(env)
        self._tracks = _Tracks(env, recording)
        self._resets_itself, self._is_resetting = "Autoreset" in _wrapper_names(env), False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._tracks.begin(0, observation, info, seed)
        self._is_resetting = False
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        trajectory = self._tracks[0]
        taken = trajectory.copy_of(ACTION, action)  # Before the step, which may clip it in place.
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        is_done = bool(terminated or truncated)
        if not self._is_resetting:
            trajectory.act(taken, reward, terminated, truncated)
            trajectory.see(observation, info)
        if is_done or self._is_resetting:
            self._tracks.begin(0, observation, info)  # If play goes on with no reset, it does so from here.
        self._is_resetting = is_done and self._resets_itself
        return result

    def close(self) -> None:
        try:
            self._tracks.close()
        finally:
            super().close()


def _info_of(infos: Mapping[str, Any], number: int) -> dict[str, Any]:
    """One environment's part of a vector environment's infos, where `_name` says who has `name`."""
    return {
        name: _info_of(values, number) if isinstance(values, Mapping) else values[number]
        for name, values in infos.items()
        if not (name.startswith("_") and name[1:] in infos)
        and (f"_{name}" not in infos or infos[f"_{name}"][number])
        and (isinstance(values, Mapping) or np.ndim(values))
    }


def _mode_name(mode: Any) -> str:
    """The value of an `AutoresetMode`. Gymnasium 1.0 has no such class, and always resets on the next step."""
    return _NEXT_STEP if mode == _NEXT_STEP else str(gymnasium.vector.AutoresetMode(mode).value)


class VectorRecorder(VectorWrapper):
    def __init__(self, env: "VectorEnv[Any]", recording: Recording) -> None:
        super().__init__(env)
        self._tracks = _Tracks(env, recording)
        # The attribute first: vector environments of one class share their metadata.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode", _NEXT_STEP))
        self._mode = _mode_name(mode)
        self._is_resetting = np.zeros(env.num_envs, bool)

    def _info(self, infos: Any, number: int) -> dict[str, Any]:
        return dict(infos[number]) if isinstance(infos, list) else _info_of(infos, number)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        chosen = np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs)))
        observations, infos = self.env.reset(seed=seed, options=options)
        # Only the general vector environments seed each member on its own.
        is_seeded = seed is not None and hasattr(self.env.unwrapped, "get_attr")
        for number in chosen.tolist():
            own_seed = None if not is_seeded else seed + number if isinstance(seed, int) else seed[number]
            self._tracks.begin(number, observations, self._info(infos, number), own_seed)
        self._is_resetting[chosen] = False
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        taken = [self._tracks[number].copy_of(ACTION, actions, number) for number in range(self.num_envs)]
        observations, rewards, terminated, truncated, infos = result = self.env.step(actions)
        done = np.logical_or(terminated, truncated)
        for number in range(self.num_envs):
            info, trajectory = self._info(infos, number), self._tracks[number]
            if not self._is_resetting[number]:
                trajectory.act(taken[number], rewards[number], terminated[number], truncated[number])
                if done[number] and self._mode == _SAME_STEP:
                    self._end_on_same_step(number, observations, info.pop("final_obs"), info.pop("final_info", {}))
                else:
                    trajectory.see(observations, info, number)
            if done[number] or self._is_resetting[number]:
                self._tracks.begin(number, observations, info)
        self._is_resetting = done & (self._mode == _NEXT_STEP)
        return result

    def _end_on_same_step(self, number: int, observations: Any, final: Any, final_info: dict[str, Any]) -> None:
        # Gymnasium does not copy the final observation, so the reset overwrites an array that is reused.
        trajectory = self._tracks[number]
        last, first = trajectory.copy_of(OBSERVATION, final), trajectory.copy_of(OBSERVATION, observations, number)
        arrays = [key for key, values in last.items() if np.ndim(values)]
        is_lost = bool(arrays) and all(np.array_equal(last[key], first[key]) for key in arrays)
        if is_lost:
            self._tracks.recording.conversion.warn(
                "A final observation equals the next episode's first, so it is stored as unknown. If the environment "
                "reuses its array, return a copy from step(), or use the next-step autoreset mode."
            )
        trajectory.see(final, final_info)
        self._tracks.end(number, final_known=not is_lost)

    def close(self, **kwargs: Any) -> None:
        try:
            self._tracks.close()
        finally:
            super().close(**kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
