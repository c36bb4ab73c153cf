"""Simulators at arm's length: whatever one does wrong becomes an RlhubError."""

import itertools
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from rlhub.core.opengl import has_display
from rlhub.core.progress import logger
from rlhub.core.trees import Array
from rlhub.dataset.simulators.failures import SimulatorFailedError, SimulatorMissingError
from rlhub.errors import RlhubError, UsageError
from rlhub.training.config import Schedule
from rlhub.training.evaluation.isolation import CAN_FORK, Child, CrashedError, Hung, NotPortableError, alarm
from rlhub.training.evaluation.shared_state import shares_state
from rlhub.training.evaluation.vector_envs import EnvLike, Episodes, Outcome, Start, open_episodes
from rlhub.training.tensor_spec import InfoSpec

_MAKING = ("open", "grow")
_TIMEOUTS_TO_MAKE = 5
_IF_ONLY_ISOLATED = " If it only fails in a process of its own, set isolate_simulator=False."


class SimulatorStuckError(SimulatorFailedError):
    """A failure that takes long to show: a call that does not return, or an episode that does not end."""


class StoppedError(Exception):
    """A signal asks the run to stop, so the episodes that are being played are given up."""


def _phase(method: str) -> str:
    return "while it was being made" if method in _MAKING else f"in {method}()"


class _Bench:
    """The open simulators by number, in whichever process they run."""

    def __init__(self, env: EnvLike) -> None:
        self._env, self._open = env, dict[int, Episodes]()

    def __call__(self, number: int, method: str, *arguments: Any) -> Any:
        try:
            if method == "open":
                own = self._open[number] = open_episodes(self._env, *arguments)
                return own.observation_space, own.action_space, own.width, own.longest_episode
            own = self._open.pop(number) if method == "close" else self._open[number]
            return getattr(own, method)(*arguments)
        except (RlhubError, KeyboardInterrupt, Hung):
            raise
        except BaseException as error:  # Some simulators call sys.exit().
            place = traceback.extract_tb(error.__traceback__)[-1]
            is_missing = method == "open" and isinstance(error, ImportError | gymnasium.error.DependencyNotInstalled)
            raise (SimulatorMissingError if is_missing else SimulatorFailedError)(
                f"The simulator raised {error!r:.500} {_phase(method)}, at {Path(place.filename).name}:{place.lineno}."
            ) from error


def _maker(env: EnvLike) -> Any:
    spec = gymnasium.registry.get(env) if isinstance(env, str) else None
    return (spec.entry_point, *spec.kwargs.values()) if spec and callable(spec.entry_point) else env


class Simulators:
    """Opens the simulators of one run, or of one call of `evaluate`, in a process that lasts until it fails."""

    def __init__(self, env: EnvLike, settings: Schedule) -> None:
        timeout, isolate = settings.simulator_timeout, settings.isolate_simulator
        if isolate and not CAN_FORK:
            raise UsageError("isolate_simulator needs Linux. Leave it out.")
        self.env, self._timeout, self._may_move = env, timeout, isolate is None
        can_isolate = CAN_FORK and not has_display()
        self._is_isolated = can_isolate and not shares_state(_maker(env)) if isolate is None else isolate
        self._bench, self._numbers = _Bench(env), itertools.count()
        self._child: Child | None = None
        self._live: set[int] = set()
        self.is_stopping: Callable[[], bool] = lambda: False

    def open(self, environment: Mapping[str, Any] | None, split: str) -> "Simulator":
        number = next(self._numbers)
        try:
            about = self.call(number, "open", environment, split)
        except SimulatorFailedError as error:
            # CUDA refuses to work after a fork, and says so. And a space of the user's own may not pickle.
            needs_this_process = "forked" in str(error) or isinstance(error.__cause__, NotPortableError)
            if not (needs_this_process and self._is_isolated and self._may_move):
                raise
            self.close()
            self._is_isolated = False
            about = self.call(number, "open", environment, split)
        self._live.add(number)
        return Simulator(self, number, *about)

    def _check_not_stopping(self) -> None:
        if self.is_stopping():
            raise StoppedError

    def call(self, number: int, method: str, *arguments: Any) -> Any:
        seconds = self._timeout and self._timeout * (_TIMEOUTS_TO_MAKE if method in _MAKING else 1)
        check: Callable[[], None] = (lambda: None) if method == "close" else self._check_not_stopping
        check()
        phase, advice = _phase(method), _IF_ONLY_ISOLATED if self._is_isolated else ""
        try:
            if not self._is_isolated:
                with alarm(seconds):
                    return self._bench(number, method, *arguments)
            self._child = self._child or Child(self._bench)
            return self._child.call((number, method, *arguments), seconds, check)
        except RlhubError:
            raise
        except BaseException as error:
            self.close()  # The process is gone, or still busy with the call.
            if isinstance(error, Hung):
                raise SimulatorStuckError(
                    f"The simulator hung {phase}, for {seconds:g} s. If it is slow, raise simulator_timeout.{advice}"
                ) from None
            if isinstance(error, CrashedError | NotPortableError | OSError):
                raise SimulatorFailedError(f"The simulator's process failed {phase} ({error}).{advice}") from error
            raise

    def release(self, number: int) -> None:
        """Close one simulator. What it played stands even if that fails."""
        if number in self._live:
            self._live.remove(number)
            try:
                self.call(number, "close")
            except RlhubError as error:
                logger.warning("%s", error)

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child, self._live = None, set()


class Simulator:
    """Episodes side by side. After a failure it is only good for closing."""

    def __init__(
        self, host: Simulators, number: int, observation_space: Any, action_space: Any, width: int, longest_episode: int
    ) -> None:
        self._host, self._number, self._size = host, number, 1
        self.observation_space, self.action_space = observation_space, action_space
        self.width, self.longest_episode = width, longest_episode

    def reset(self, count: int, seed: int, *, with_goals: bool = False, infos: Sequence[InfoSpec] = ()) -> Start:
        if infos:
            self._host.call(self._number, "watch", infos)
        while self._size < count:  # One by one, so that each has its own time to be made in.
            self._host.call(self._number, "grow")
            self._size += 1
        return self._host.call(self._number, "reset", count, seed, with_goals)  # type: ignore[no-any-return]

    def step(self, rows: Array, actions: list[Any]) -> Outcome:
        return self._host.call(self._number, "step", rows, actions)  # type: ignore[no-any-return]

    def close(self) -> None:
        self._host.release(self._number)
