"""Acting on tensors, for one seed or several at once, with what is remembered for each environment."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhub.errors import UsageError
from rlhub.samplers import Goals
from rlhub.training.algorithm import Algorithm, PolicyInput, State
from rlhub.training.networks.scalers import Scalers
from rlhub.training.noise import GeneratorNoise, Keys, Noise
from rlhub.training.preprocess import RewardScaling
from rlhub.training.seed_stack import SeedStack, map_tensors
from rlhub.training.torch_random import TorchRandom


@dataclass(frozen=True, kw_only=True)
class Percept:
    """What the environments show, in the data's units. The rows are those of the first seed, then the next one's."""

    observation: list[Tensor]
    """Its leaves, and then those of any `info_inputs`."""
    is_stacked: bool = False
    """Whether the observations come with their frame stack."""
    goal: list[Tensor] | None = None
    """It always has the frame stack's axis, if there is one."""
    reward: Tensor | None = None
    episodes: Tensor | None = None
    """A number for each row that stays with its episode."""


def _where(rows: Tensor, these: Tensor, others: Tensor) -> Tensor:
    return these.where(rows.view(-1, *(1,) * (these.ndim - 1)), others)


class Agent:
    """An algorithm that acts. Its memory is a frame history and the algorithm's own state, by environment."""

    def __init__(self, algorithms: Sequence[Algorithm], scalers: Scalers, scaling: RewardScaling) -> None:
        self.algorithm, self.spec, self.scalers, self.scaling = algorithms[0], algorithms[0].spec, scalers, scaling
        self.has_goals = isinstance(self.algorithm.sampler(), Goals)
        self.data_digests: frozenset[str] = frozenset()
        """Those of the datasets that its run was given."""
        self.held_out_digest: str | None = None
        """That of the share of their episodes which it was not trained on."""
        self._stack, self._torch_random = SeedStack(algorithms), TorchRandom()
        self.reset(seed=0)

    @staticmethod
    def together(agents: Sequence["Agent"]) -> "Agent":
        """A new agent, with a memory of its own, for agents that differ only in their weights."""
        return Agent([agent.algorithm for agent in agents], agents[0].scalers, agents[0].scaling)

    @property
    def device(self) -> torch.device:
        return self.scalers.action.start.device

    def reset(self, *, seed: int | None = None) -> None:
        self._history: list[Tensor] | None = None
        self._state: State | None = None
        self._restarted: Tensor | None = None
        self._rows = 0
        if seed is not None:
            self._keys, self._calls = Keys(seed), 0

    def restart(self, rows: Any) -> None:
        """New episodes begin in these rows, which are numbers or a mask."""
        if self._state is None:
            return
        given = torch.as_tensor(rows).cpu()
        try:
            chosen = torch.arange(self._rows)[given if given.dtype == torch.bool else given.long()]
        except IndexError as error:
            raise UsageError(f"rows must be a mask over the {self._rows} rows, or their numbers.") from error
        if self._restarted is None:
            self._restarted = torch.zeros(self._rows, dtype=torch.bool, device=self.device)
        self._restarted[chosen] = True

    def keep(self, rows: Tensor) -> None:
        """Forget all other rows."""
        if self._state is not None:
            self._state = {name: values[rows] for name, values in self._state.items()}
        if self._history is not None:
            self._history = [frames[rows] for frames in self._history]

    @contextmanager
    def remembering(self, state: State) -> Iterator[Callable[[], State]]:
        """Act from a state that the caller keeps. It yields a function that gives the latest state."""
        self._state = state
        try:
            yield lambda: self._state or {}
        finally:
            self.reset()

    def act(self, percept: Percept, deterministic: bool | None) -> list[Tensor]:
        """The actions' leaves, in the data's units."""

        def act(algorithm: Algorithm, inputs: PolicyInput) -> Any:
            return self._checked(algorithm, algorithm.act(inputs), inputs)

        observation = self._with_history(percept)
        action, state = self._call("act", act, percept, observation, deterministic)
        if state and self._state is None and torch.compiler.is_exporting():
            raise UsageError(
                f"{type(self.algorithm).__name__} remembers earlier steps, which this program would forget. "
                "Use policy.export(), which makes the state an argument."
            )
        self._history = None if percept.is_stacked or self.spec.frame_stack == 1 else observation
        self._state, self._restarted, self._rows = state, None, action.shape[0]
        self._calls += 1
        return self.scalers.action.to_data(action)

    def probabilities(self, percept: Percept, deterministic: bool | None) -> Tensor:
        """It changes no memory."""
        return self._call(  # type: ignore[no-any-return]
            "probabilities",
            lambda algorithm, inputs: algorithm.probabilities(inputs),
            percept,
            self._with_history(percept),
            deterministic,
        )

    def q(self, percept: Percept, action: Tensor) -> Tensor:
        """For one seed, and actions in the networks' units. It changes no memory."""
        return self._call(  # type: ignore[no-any-return]
            "q", lambda algorithm, inputs: algorithm.q(inputs, action), percept, self._with_history(percept), True
        )

    def _check_rows(self, remembered: Sequence[Tensor], percept: Percept) -> None:
        if remembered and remembered[0].shape[0] != percept.observation[0].shape[0]:
            raise UsageError("The batch changed its size while the policy remembers earlier steps. Call reset() first.")

    def _with_history(self, percept: Percept) -> list[Tensor]:
        stack = self.spec.frame_stack
        if stack == 1 or percept.is_stacked:
            return percept.observation
        fresh = [torch.stack([leaf] * stack, 1) for leaf in percept.observation]
        if self._history is None:
            return fresh
        self._check_rows(self._history, percept)
        pairs = zip(self._history, percept.observation, strict=True)
        stacked = [torch.cat([earlier[:, 1:], leaf[:, None]], 1) for earlier, leaf in pairs]
        if self._restarted is None:
            return stacked
        return [_where(self._restarted, *pair) for pair in zip(fresh, stacked, strict=True)]

    def initial_state(self, rows: int) -> State:
        each, marks = rows // self._stack.size, torch.zeros(self._stack.size)

        def initial(algorithm: Algorithm, _: Tensor) -> State:
            return self._checked_state(algorithm, algorithm.initial_state(each), each, "initial_state()")

        return {name: values.flatten(0, 1).to(self.device) for name, values in self._stack.map(initial, marks).items()}

    def _given(self, percept: Percept, observation: list[Tensor]) -> dict[str, Any]:
        """All that has a row for each environment."""
        rows = observation[0].shape[0]
        given: dict[str, Any] = {"observation": observation, "state": self._state}
        if self._state is None:
            given |= {"state": self.initial_state(rows), "reward": torch.zeros(rows, device=self.device)}
        else:
            self._check_rows([*self._state.values(), *([] if self._restarted is None else [self._restarted])], percept)
            given["reward"] = None if percept.reward is None else self.scaling(percept.reward)
            if self._restarted is not None:
                fresh = {"state": self.initial_state(rows), "reward": torch.zeros(rows, device=self.device)}
                for name in (name for name in fresh if given[name] is not None):
                    given[name] = map_tensors(lambda *pair: _where(self._restarted, *pair), fresh[name], given[name])  # type: ignore[arg-type]
        given |= {"goal": percept.goal, "episodes": percept.episodes}
        return {name: values for name, values in given.items() if values is not None}

    def _call(
        self,
        case: str,
        method: Callable[[Algorithm, PolicyInput], Any],
        percept: Percept,
        observation: list[Tensor],
        deterministic: bool | None,
    ) -> Any:
        def call(algorithm: Algorithm, given: dict[str, Any], key: Tensor) -> Any:
            noise = (GeneratorNoise if torch.compiler.is_exporting() else Noise)(key, given.get("episodes"))
            scaled = self.scalers.observation
            goal = scaled(given["goal"]) if "goal" in given else None
            inputs = PolicyInput(
                scaled(given["observation"]), goal, given.get("reward"), dict(given["state"]), noise, deterministic
            )
            with self._torch_random(noise, (case, deterministic)):
                return method(algorithm, inputs)

        seeds, given = self._stack.size, self._given(percept, observation)
        key = torch.from_numpy(self._keys.read(self._calls, 1)).to(self.device)
        if seeds == 1:
            return call(self._stack.algorithms[0], given, key[0])
        stacked = map_tensors(lambda values: values.unflatten(0, (seeds, -1)), given), key.expand(seeds, -1)
        try:
            result = self._stack.map(call, *stacked)
        except RuntimeError:
            if not self._stack.is_vectorised:
                raise
            self._stack.is_vectorised = False  # An author's way of acting need not be one that vmap takes.
            result = self._stack.map(call, *stacked)
        return map_tensors(lambda values: values.flatten(0, 1), result)

    def _checked(self, algorithm: Algorithm, result: Any, inputs: PolicyInput) -> tuple[Tensor, State]:
        name, spec = type(algorithm).__name__, self.spec
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor)):
            raise UsageError(
                f"{name} must act with a tensor. Its act() returns the action and the state, and without an act() "
                "its actor returns the action alone."
            )
        action, state = result
        leaf = inputs.observation
        while isinstance(leaf, dict):
            leaf = next(iter(leaf.values()))
        rows, each = leaf.shape[0], self.scalers.action.start.shape if spec.is_discrete else (spec.action_size,)
        if action.shape != (rows, *each) or action.is_floating_point() == spec.is_discrete:
            raise UsageError(
                f"{name} acted with {action.dtype} of shape {tuple(action.shape)}, and the data's actions need "
                f"{'integers' if spec.is_discrete else 'floats'} of shape {(rows, *each)}. Size it by spec.action_size."
            )
        return action, self._checked_state(algorithm, state, rows, "act()")

    @staticmethod
    def _checked_state(algorithm: Algorithm, state: Any, rows: int, method: str) -> State:
        if not isinstance(state, dict) or not all(
            isinstance(v, Tensor) and v.shape[:1] == (rows,) for v in state.values()
        ):
            raise UsageError(
                f"The state from {type(algorithm).__name__}.{method} must be a dict of tensors, each with a row for "
                f"each of the {rows} environments."
            )
        return state
