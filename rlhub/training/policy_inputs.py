"""From what a user or an environment passes to a policy, to checked tensors with a batch axis."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhub.core.episode import ACTION, OBSERVATION
from rlhub.core.trees import Key, as_leaf, dotted, flatten, nest
from rlhub.errors import FormatError, UsageError
from rlhub.training.io_spec import ObsActionSpec, TensorSpec


@dataclass(frozen=True)
class Observations:
    """The leaves that the networks read, each with a batch axis, and the form in which they came."""

    leaves: list[Tensor]
    is_single: bool
    is_stacked: bool
    is_tensor: bool

    @property
    def rows(self) -> int:
        return self.leaves[0].shape[0]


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


def stack_axis(spec: ObsActionSpec) -> tuple[int, ...]:
    return (spec.frame_stack,) if spec.frame_stack > 1 else ()


def with_stack_axis(leaf: Tensor, spec: ObsActionSpec) -> Tensor:
    """A goal is one observation, which stands for its whole frame stack."""
    return leaf if spec.frame_stack == 1 else torch.stack([leaf] * spec.frame_stack, 1)


def check_categories(values: Tensor, leaf: TensorSpec) -> None:
    """A value that the data never had would be a one-hot vector of zeros, or another action's number."""
    is_traced = torch.compiler.is_compiling() or torch.compiler.is_exporting()
    if leaf.kind != "category" or is_traced:
        return
    rows = values.reshape(-1, len(leaf.counts))
    numbers = rows.long() - torch.tensor(leaf.start, device=rows.device)
    if ((numbers < 0) | (numbers >= torch.tensor(leaf.counts, device=rows.device)) | (rows != rows.long())).any():
        raise UsageError(f"{dotted(leaf.key)} has a value that is not among the data's {leaf.size} categories.")


def read_observations(observations: Any, spec: ObsActionSpec, device: torch.device) -> Observations:
    given = _tensors_by_key(observations, OBSERVATION)
    is_tensor = all(isinstance(given.get(leaf.key), Tensor) for leaf in spec.observations)
    if not is_tensor:
        given = flatten(observations, OBSERVATION)
        names = spec.observation_space.get("names")
        if names and all((*OBSERVATION, name) in given for name in names):
            given = {OBSERVATION: np.stack([given[*OBSERVATION, name] for name in names], -1)}
    leaves, leading = [], []
    for leaf in spec.observations:
        if leaf.key not in given:
            raise UsageError(f"The policy needs {dotted(leaf.key)}, and was given {', '.join(map(dotted, given))}.")
        values = (
            _unflattened(given[leaf.key], leaf, spec, device)
            if is_tensor
            else as_input(given[leaf.key], leaf.key, device)
        )
        axes = values.shape[: max(0, values.ndim - len(leaf.shape))]
        leading.append(axes)
        has_batch_axes = len(axes) < 2 or axes[1:] == stack_axis(spec)
        if values.shape[len(axes) :] != leaf.shape or not has_batch_axes or axes != leading[0]:
            raise UsageError(
                f"The policy needs {dotted(leaf.key)} as a batch of shape {leaf.shape} each, not {tuple(values.shape)}."
            )
        check_categories(values, leaf)
        leaves.append(values if axes else values[None])
    return Observations(leaves, is_single=not leading[0], is_stacked=len(leading[0]) == 2, is_tensor=is_tensor)


def _unflattened(values: Tensor, leaf: TensorSpec, spec: ObsActionSpec, device: torch.device) -> Tensor:
    """A tensor's rows may also come flat, frame stack and all."""
    shape = torch.Size((*stack_axis(spec), *leaf.shape))
    values = values if values.device == device else values.to(device)
    is_flat = values.ndim > 0 and leaf.kind != "image" and values.shape[1:].numel() == shape.numel()
    return values.reshape(values.shape[0], *shape) if is_flat else values


def read_goals(goal: Any, rows: int, spec: ObsActionSpec, device: torch.device) -> list[Tensor]:
    """One goal serves all rows."""
    goals = read_observations(goal, spec, device)
    if not goals.is_single and goals.rows != rows:
        raise UsageError(f"There are {goals.rows} goals for {rows} observations. Give one each, or one for all.")
    stacked = goals.leaves if goals.is_stacked else [with_stack_axis(leaf, spec) for leaf in goals.leaves]
    return [leaf.expand(rows, *leaf.shape[1:]) for leaf in stacked]


def read_rewards(reward: Any, rows: int, device: torch.device) -> Tensor:
    rewards = as_input(reward, ("reward",), device).float().reshape(-1)
    if len(rewards) != rows:
        raise UsageError(f"There are {len(rewards)} rewards for {rows} observations. Give one each.")
    return rewards


def read_actions(actions: Any, rows: int, spec: ObsActionSpec, device: torch.device) -> list[Tensor]:
    given, leaves = flatten(actions, ACTION), []
    for leaf in spec.actions:
        values = as_input(given[leaf.key], leaf.key, device) if leaf.key in given else None
        if values is None or not _holds_rows(values, rows, leaf):
            raise UsageError(f"The actions need {dotted(leaf.key)} of shape {(rows, *leaf.shape)}, as in the data.")
        check_categories(values, leaf)
        leaves.append(values.reshape(rows, *leaf.shape))
    return leaves


def _holds_rows(values: Tensor, rows: int, leaf: TensorSpec) -> bool:
    """One row may come without its batch axis, and a lone number with or without an axis of its own."""
    shapes = [leaf.shape, *([(), (1,)] if torch.Size(leaf.shape).numel() == 1 else [])]
    return any(values.shape == (rows, *shape) or (rows == 1 and values.shape == shape) for shape in shapes)


def example_observations(spec: ObsActionSpec, device: torch.device) -> Any:
    """Two observations of the right kind, with their frame stack."""
    examples = {}
    for leaf in spec.observations:
        dtype = torch.float32 if leaf.dtype.startswith("float") else getattr(torch, leaf.dtype)
        shape = (2, *stack_axis(spec), *leaf.shape)
        examples[leaf.key] = torch.full(shape, leaf.start, dtype=dtype, device=device)  # type: ignore[arg-type]
    return nest(examples)[OBSERVATION[0]]
