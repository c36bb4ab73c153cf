"""A trained policy: observations in, actions in the data's units out. It needs no dataset."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhub.core.episode import ACTION, OBSERVATION
from rlhub.core.trees import Key, as_leaf, dotted, flatten, nest
from rlhub.errors import FormatError, UsageError
from rlhub.samplers import Goals
from rlhub.training.acting import Agent, Percept
from rlhub.training.algorithm import Algorithm
from rlhub.training.io_spec import TensorSpec
from rlhub.training.networks.scalers import Scalers
from rlhub.training.precision import set_convolution_precision
from rlhub.training.preprocess import RewardScaling


def _tensors_by_key(tree: Any, prefix: Key) -> dict[Key, Any]:
    """Like `flatten`, but plain enough for `torch.export` to trace."""
    if not isinstance(tree, Mapping | tuple):
        return {prefix: tree}
    members = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {key: leaf for name, sub in members for key, leaf in _tensors_by_key(sub, (*prefix, str(name))).items()}


def as_input(values: Any, key: Key, device: torch.device) -> Tensor:
    """Numbers of any kind as a tensor that is the policy's own, with floats in single precision."""
    try:
        array = as_leaf(values, key)
    except FormatError as error:
        raise UsageError(f"The policy cannot read its input: {error}.") from error
    if array.dtype.kind not in "biuf":
        raise UsageError(f"The policy needs numbers for {dotted(key)}, and was given {array.dtype} values.")
    return torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else array.dtype)).to(device)


class Policy(nn.Module):
    """Call it with a batch of observations, nested as the data's are, for one action each.

    It remembers each row's earlier frames, and whatever else its algorithm keeps, until `reset`. NumPy in gives NumPy
    out. Tensors in give tensors out, by default with no randomness; that form is what `torch.export` takes.
    """

    def __init__(self, algorithm: Algorithm, scaling: RewardScaling, action_scale: float) -> None:
        super().__init__()
        self._algorithm, self._spec, self._scaling = algorithm, algorithm.spec, scaling
        set_convolution_precision(algorithm, torch.float32)
        self._scalers = Scalers(self._spec, algorithm.config.pixel_scale).to(next(algorithm.parameters()).device)
        self._agent, self._has_goals = agent_of([self]), isinstance(algorithm.sampler(), Goals)
        self.frame_stack = self._spec.frame_stack
        self.action_scale = action_scale
        """The environment takes this many times the policy's action. `evaluate` applies it."""

    @property
    def observation_names(self) -> list[str] | None:
        """The columns that make up an observation, in order, if the data came from a table."""
        return self._spec.observation_space.get("names")

    @property
    def action_names(self) -> list[str] | None:
        return self._spec.action_space.get("names")

    @property
    def action_labels(self) -> list[str] | None:
        """The word for each discrete action, if the data had words."""
        return self._spec.action_space.get("labels")

    def reset(self, *, seed: int | None = None, rows: Any = None) -> None:
        """Forget earlier steps: call it when episodes begin.

        Args:
            seed: Restarts the random numbers of a policy that samples.
            rows: The rows whose episodes begin, as a mask or as numbers. By default, all.
        """
        if rows is None:
            self._agent.reset(seed=seed)
        elif seed is None:
            self._agent.restart(rows)
        else:
            raise UsageError("seed restarts all rows. Leave out either it or rows.")

    def forward(
        self,
        observations: Any,
        *,
        goal: Any = None,
        reward: Any = None,
        deterministic: bool | None = None,
        labels: bool = False,
    ) -> Any:
        """One action for each row.

        Args:
            goal: An observation to reach, for each row or for all, if the algorithm learnt from goals.
            reward: What each row's last action earned, if the algorithm reads it.
            deterministic: True gives the most likely action, and False a sample. By default the policy acts as it is
                evaluated, which is deterministically unless `sample_actions` or `epsilon` was set.
            labels: Give discrete actions as their words.
        """
        percept, is_single, is_tensor = self._percept(observations, goal, reward)
        with torch.set_grad_enabled(is_tensor and torch.is_grad_enabled()):
            actions = self._agent.act(percept, True if is_tensor and deterministic is None else deterministic)
        if labels:
            return self._labelled(actions[0], is_single)
        leaves = [self._output(action, is_single, is_tensor) for action in actions]
        tree = nest({leaf.key: values for leaf, values in zip(self._spec.actions, leaves, strict=True)})[ACTION[0]]
        return tuple(tree[str(n)] for n in range(len(tree))) if self._spec.action_space["type"] == "Tuple" else tree

    def probabilities(self, observations: Any, *, goal: Any = None, deterministic: bool | None = False) -> Any:
        """How likely each discrete action is to be sampled, of shape (rows, choices). It remembers nothing.

        A multi-discrete action has (rows, dimensions, choices). `deterministic` means what it does in a call.
        """
        if not self._spec.is_discrete:
            raise UsageError("Continuous actions have no probabilities. Sample some with deterministic=False.")
        percept, is_single, is_tensor = self._percept(observations, goal, None)
        return self._output(self._agent.probabilities(percept, deterministic), is_single, is_tensor)

    def q(self, observations: Any, actions: Any = None, *, goal: Any = None) -> Any:
        """The learnt value of each row's action, in the scaled rewards of training. It remembers nothing.

        Without `actions`, it gives the value of every discrete action, of shape (rows, choices).
        """
        percept, is_single, is_tensor = self._percept(observations, goal, None)
        rows, device = len(percept.observation[0]), self._agent.device
        if actions is not None:
            values = self._agent.q(percept, self._scaled_actions(actions, rows))
        elif self._spec.is_discrete and not self._spec.is_multi_discrete:
            each = (torch.full((rows,), action, device=device) for action in range(self._spec.action_size))
            values = torch.stack([self._agent.q(percept, action) for action in each], -1)
        else:
            raise UsageError("These actions are too many to list. Pass one for each observation.")
        return self._output(values, is_single, is_tensor)

    @staticmethod
    def _output(values: Tensor, is_single: bool, is_tensor: bool) -> Any:
        converted = values if is_tensor else values.numpy(force=True)
        return converted[0] if is_single else converted

    def _labelled(self, actions: Tensor, is_single: bool) -> Any:
        if self.action_labels is None:
            raise UsageError("The data's actions had no words. Leave out labels=True.")
        words = np.array(self.action_labels, object)[(actions - self._scalers.action.start).numpy(force=True)]
        return words[0] if is_single else words

    def _scaled_actions(self, actions: Any, rows: int) -> Tensor:
        """Actions in the data's units, as the networks take them."""
        given, leaves = flatten(actions, ACTION), []
        for leaf in self._spec.actions:
            values = as_input(given[leaf.key], leaf.key, self._agent.device) if leaf.key in given else None
            if values is None or not _holds_rows(values, rows, leaf):
                raise UsageError(f"The actions need {dotted(leaf.key)} of shape {(rows, *leaf.shape)}, as in the data.")
            leaves.append(values.reshape(rows, *leaf.shape))
        scaled = self._scalers.action.from_data(leaves)
        if self._spec.is_discrete:
            counts = scaled.new_tensor(self._spec.actions[0].count)
            if ((scaled < 0) | (scaled >= counts)).any() or (leaves[0] != leaves[0].long()).any():
                raise UsageError(f"An action is not among the data's {self._spec.action_size} discrete ones.")
        return scaled

    def _percept(self, observations: Any, goal: Any, reward: Any) -> tuple[Percept, bool, bool]:
        """What was given with a batch axis, whether it was one observation, and whether it was tensors."""
        leaves, axes, is_tensor = self._leaves(observations)
        rows = leaves[0].shape[0]
        if goal is not None:
            if not self._has_goals and type(self._algorithm).act is Algorithm.act:
                raise UsageError("This policy learnt without goals, and would ignore one. Leave out goal=.")
            goal, goal_axes, _ = self._leaves(goal)
            if goal_axes and goal[0].shape[0] != rows:
                raise UsageError(f"There are {len(goal[0])} goals for {rows} observations. Give one each, or one.")
            goal = [leaf if goal_axes == 2 else with_stack_axis(leaf, self.frame_stack) for leaf in goal]
            goal = [leaf.expand(rows, *leaf.shape[1:]) for leaf in goal]
        if reward is not None:
            reward = as_input(reward, ("reward",), self._agent.device).float().reshape(-1)
            if len(reward) != rows:
                raise UsageError(f"There are {len(reward)} rewards for {rows} observations. Give one each.")
        return Percept(observation=leaves, is_stacked=axes == 2, goal=goal, reward=reward), not axes, is_tensor

    def _leaves(self, observations: Any) -> tuple[list[Tensor], int, bool]:
        """The leaves that the networks read, with a batch axis; how many leading axes they came with; if tensors."""
        specs, device = self._spec.observations, self._agent.device
        given = _tensors_by_key(observations, OBSERVATION)
        is_tensor = all(isinstance(given.get(leaf.key), Tensor) for leaf in specs)
        if not is_tensor:
            given = flatten(observations, OBSERVATION)
            if (names := self.observation_names) and all((*OBSERVATION, name) in given for name in names):
                given = {OBSERVATION: np.stack([given[*OBSERVATION, name] for name in names], -1)}
        leaves: list[Tensor] = []
        for leaf in specs:
            if leaf.key not in given:
                raise UsageError(f"The policy needs {dotted(leaf.key)}, and was given {', '.join(map(dotted, given))}.")
            values = self._shaped(given[leaf.key], leaf) if is_tensor else as_input(given[leaf.key], leaf.key, device)
            axes = values.shape[: max(0, values.ndim - len(leaf.shape))]
            is_stack = self.frame_stack > 1 and axes[1:] == (self.frame_stack,)
            differs = bool(leaves) and axes != leaves[0].shape[: leaves[0].ndim - len(specs[0].shape)]
            if values.shape[len(axes) :] != leaf.shape or (len(axes) > 1 and not is_stack) or differs:
                raise UsageError(
                    f"The policy needs {dotted(leaf.key)} as a batch of shape {leaf.shape} each, "
                    f"not {tuple(values.shape)}."
                )
            if leaf.kind == "category" and not is_tensor:
                _check_category(values, leaf)
            leaves.append(values)
        return leaves if axes else [values[None] for values in leaves], len(axes), is_tensor

    def _shaped(self, values: Tensor, leaf: TensorSpec) -> Tensor:
        """A tensor's rows may also come flat, stack and all."""
        stack = (self.frame_stack,) if self.frame_stack > 1 else ()
        is_flat = (
            values.ndim > 0
            and leaf.kind != "image"
            and values.shape[1:].numel() == torch.Size((*stack, *leaf.shape)).numel()
        )
        values = values if values.device == self._agent.device else values.to(self._agent.device)
        return values.reshape(values.shape[0], *stack, *leaf.shape) if is_flat else values

    def _example(self) -> Any:
        """Two observations of the right kind."""
        stack, examples = (self.frame_stack,) if self.frame_stack > 1 else (), {}
        for leaf in self._spec.observations:
            dtype = torch.float32 if leaf.dtype.startswith("float") else getattr(torch, leaf.dtype)
            shape = (2, *stack, *leaf.shape)
            examples[leaf.key] = torch.full(shape, leaf.start, dtype=dtype, device=self._agent.device)  # type: ignore[arg-type]
        return nest(examples)[OBSERVATION[0]]

    def _try(self) -> None:
        """Act twice, so that a mistake in the algorithm shows before it trains."""
        percept = self._percept(self._example(), None, [0, 0])[0]
        agent = agent_of([self])
        with torch.no_grad():
            for _ in range(2):
                agent.act(replace(percept, goal=percept.observation), None)

    def export(self) -> torch.export.ExportedProgram:
        """The policy as a program for any batch size, which `torch.export.save` writes and runs without rlhub.

        It takes observations with their frame stack, and `goal=` if the algorithm learnt from goals.
        """
        if self._agent.initial_state(2):
            raise UsageError(
                f"{type(self._algorithm).__name__} remembers earlier steps, which an exported program cannot. "
                "Deploy it with rlhub.load_policy."
            )
        algorithm = copy.deepcopy(self._algorithm)
        signature = (program := self._exported(algorithm)).graph_signature
        names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
        used = {names[node.name].split(".")[1] for node in program.graph.nodes if node.users and node.name in names}
        # Critics and targets would make the file several times as large.
        for name, child in list(algorithm.named_children()):
            if name not in used and child.state_dict():
                delattr(algorithm, name)
        return self._exported(algorithm)

    def _exported(self, algorithm: Algorithm) -> torch.export.ExportedProgram:
        batch = torch.export.Dim("batch", max=2**16 - 1)
        axes = nest({leaf.key: {0: batch} for leaf in self._spec.observations})[OBSERVATION[0]]
        goal = {"goal": self._example()} if self._has_goals else {}
        policy, dynamic = (
            Policy(algorithm, self._scaling, self.action_scale),
            dict.fromkeys(["observations", *goal], axes),
        )
        return torch.export.export(policy, (self._example(),), goal, dynamic_shapes=dynamic)


def _holds_rows(values: Tensor, rows: int, leaf: TensorSpec) -> bool:
    """One row may come without its batch axis, and a lone number with or without an axis of its own."""
    shapes = [leaf.shape, *([(), (1,)] if torch.Size(leaf.shape).numel() == 1 else [])]
    return any(values.shape == (rows, *shape) or (rows == 1 and values.shape == shape) for shape in shapes)


def _check_category(values: Tensor, leaf: TensorSpec) -> None:
    numbers = values.long() - leaf.start  # type: ignore[operator]
    if ((numbers < 0) | (numbers >= leaf.size)).any():
        raise UsageError(f"{dotted(leaf.key)} has a value that is not among the data's {leaf.size} categories.")


def with_stack_axis(leaf: Tensor, frame_stack: int) -> Tensor:
    """A goal is one observation, which stands for its whole frame stack."""
    return leaf if frame_stack == 1 else torch.stack([leaf] * frame_stack, 1)


def agent_of(policies: Sequence[Policy]) -> Agent:
    """An agent with a memory of its own, for policies that differ only in their weights."""
    first = policies[0]
    return Agent([policy._algorithm for policy in policies], first._scalers, first._scaling)
