"""From what a user or an environment passes to a policy, to checked tensors with a batch axis."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhub.core.episode import ACTION, OBSERVATION
from rlhub.core.spaces import Space, leaf_spaces
from rlhub.core.trees import Array, Key, as_leaf, dotted, nest
from rlhub.core.wording import listed
from rlhub.errors import DataWarning, FormatError, UsageError
from rlhub.training.categories import by_value
from rlhub.training.imputing import with_names
from rlhub.training.io_spec import ObsActionSpec
from rlhub.training.named_inputs import fields_of
from rlhub.training.table_columns import cells_of
from rlhub.training.tensor_spec import TensorSpec

_HOW_TO_IMPUTE = 'A policy fills in missing values if it is trained with impute="mean" or impute="median".'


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


def _array(values: Any, key: Key) -> Array:
    try:
        return as_leaf(values, key)
    except FormatError as error:
        raise UsageError(f"The policy cannot read its input: {error}.") from error


def _numbers(values: Any, key: Key, labels: Sequence[str] = (), start: Any = 0) -> Array:
    """A category may come as one of its words."""
    array = by_value(values, _array(values, key), labels)
    if labels and array.dtype.hasobject:
        numbers = {label: start + place for place, label in enumerate(labels)}
        if unknown := set(array.flat) - numbers.keys():
            raise UsageError(f"{dotted(key)} is one of {listed(labels)} in the data, and never {min(unknown)!r}.")
        return np.array([numbers[word] for word in array.flat], np.int64).reshape(array.shape)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"The policy needs numbers for {dotted(key)}, and was given {array.dtype} values.")
    return array


def _codes(values: Any, leaf: TensorSpec) -> Tensor:
    """A category that the policy did not learn gets a code of its own, and a warning."""
    cells, vocabulary = cells_of(values), leaf.vocabulary
    try:
        labels = {cell: vocabulary.label_of(cell) for cell in dict.fromkeys(cells.flat)}
    except TypeError as error:
        raise UsageError(f"The policy needs one category for each {dotted(leaf.key)} ({error}).") from error
    if None in labels and not leaf.takes_missing:
        raise UsageError(f"{dotted(leaf.key)} lacks a value, as it never did in the data. {_HOW_TO_IMPUTE}")
    vocabulary.warn_of_unknown(list(labels.values()), leaf.key, "these observations")
    texts = np.fromiter(map(labels.__getitem__, cells.flat), object, cells.size).reshape(cells.shape)
    return torch.from_numpy(vocabulary.encoded(texts))


def _are_codes(values: Any) -> bool:
    return isinstance(values, Tensor) and not values.is_floating_point() and values.dtype != torch.bool


def as_input(values: Any, leaf: TensorSpec, device: torch.device, space: Space | None = None) -> Tensor:
    """Values of any kind as a checked tensor on the policy's device. An array is copied."""
    space = space or {}
    if leaf.labels and not _are_codes(values):
        values = _codes(values, leaf)
    elif not isinstance(values, Tensor):
        array = _numbers(values, leaf.key, space.get("labels", ()), leaf.start)
        is_narrowed = array.dtype == np.float64 and not leaf.is_double
        with np.errstate(over="ignore"):
            values = torch.from_numpy(array.astype(np.float32 if is_narrowed else array.dtype, order="C"))
    if not (torch.compiler.is_compiling() or torch.compiler.is_exporting()):
        _check_values(values.detach(), leaf, space.get("names"))
    placed: Tensor = values if values.device == device else values.to(device)
    return placed


def _check_values(values: Tensor, leaf: TensorSpec, names: list[str] | None) -> None:
    name = dotted(leaf.key)
    if values.is_complex():
        raise UsageError(f"The policy needs real numbers for {name}, and was given {values.dtype} values.")
    if leaf.labels:
        known = torch.tensor([*leaf.vocabulary.codes.values(), leaf.vocabulary.unknown_code], device=values.device)
        strays = values[~torch.isin(values.long(), known)].unique().tolist()
        leaf.vocabulary.warn_of_unknown(list(map(str, strays)), leaf.key, "these observations")
    elif leaf.kind == "category":
        _check_categories(values, leaf)
    if not values.is_floating_point() or not values.numel():
        return
    low, high = (float(end) for end in torch.aminmax(values.where(~values.isnan(), 0) if leaf.fill else values))
    if not np.isfinite([low, high]).all():
        raise _not_finite(values, leaf, names)
    if leaf.kind == "image" and high <= 1 and (values != values.round()).any():
        raise UsageError(f"{name} has pixels up to {high:.2g}, and the data's go from 0 to 255. Pass them unscaled.")
    if leaf.is_double and leaf.dtype != str(values.dtype).removeprefix("torch."):
        rounding, scale = torch.finfo(values.dtype).eps * np.abs(leaf.center), np.array(leaf.scale)
        if ((rounding > scale / 10) & (scale > 0)).any():
            warnings.warn(
                f"{name} came as {values.dtype}, which rounds away the differences between its values. Pass it as "
                f"{leaf.dtype}, as in the data. A ReplayBuffer keeps that with dtype=None.",
                DataWarning,
                stacklevel=2,
            )


def _not_finite(values: Tensor, leaf: TensorSpec, names: list[str] | None) -> UsageError:
    wrong = values.isinf() if leaf.fill else ~values.isfinite()
    subject = with_names(leaf.key, names, torch.atleast_2d(wrong).flatten(0, -2).any(0).numpy(force=True))
    may_impute = leaf.kind == "vector" and not leaf.fill and leaf.key[:1] != ACTION and bool(values.isnan().any())
    return UsageError(
        f"{subject} has {'infinity' if leaf.fill else 'NaN or infinity'}, for which the policy has no action. "
        "Fill it in or leave the row out." + f" {_HOW_TO_IMPUTE}" * may_impute
    )


def _check_categories(values: Tensor, leaf: TensorSpec) -> None:
    """A value that the data never had would be a one-hot vector of zeros, or another action's number."""
    if values.numel() % len(leaf.counts):
        return  # The check of its shape says more.
    rows = values.reshape(-1, len(leaf.counts))
    numbers = rows.long() - torch.tensor(leaf.start, device=rows.device)
    is_whole = not rows.is_floating_point() or bool((rows == rows.long()).all())
    if not is_whole or ((numbers < 0) | (numbers >= torch.tensor(leaf.counts, device=rows.device))).any():
        raise UsageError(f"{dotted(leaf.key)} has a value that is not among the data's {leaf.size} categories.")


def stack_axis(spec: ObsActionSpec) -> tuple[int, ...]:
    return (spec.frame_stack,) if spec.frame_stack > 1 else ()


def with_stack_axis(leaf: Tensor, spec: ObsActionSpec) -> Tensor:
    """A goal is one observation, which stands for its whole frame stack."""
    return leaf if spec.frame_stack == 1 else torch.stack([leaf] * spec.frame_stack, 1)


def read_observations(observations: Any, spec: ObsActionSpec, device: torch.device) -> Observations:
    given = fields_of(observations, spec.observation_space, [leaf.key for leaf in spec.observations])
    spaces, leaves, leading = leaf_spaces(spec.observation_space, OBSERVATION), [], []
    for leaf, field in zip(spec.observations, given, strict=True):
        values = as_input(field, leaf, device, spaces[leaf.key])
        axes = values.shape[: max(0, values.ndim - len(leaf.shape))]
        leading.append(axes)
        has_batch_axes = len(axes) < 2 or axes[1:] == stack_axis(spec)
        if values.shape[len(axes) :] != leaf.shape or not has_batch_axes:
            raise UsageError(
                f"The policy needs {dotted(leaf.key)} as a batch of shape {leaf.shape} each, not {tuple(values.shape)}."
            )
        if axes != leading[0]:
            raise UsageError(
                f"The policy needs as many rows of {dotted(leaf.key)} as of {dotted(spec.observations[0].key)}. It was "
                f"given the batch shapes {tuple(axes)} and {tuple(leading[0])}."
            )
        leaves.append(values if axes else values[None])
    # A batch of tensors has its text as text.
    numbers = [field for leaf, field in zip(spec.observations, given, strict=True) if not leaf.labels]
    is_tensor = all(isinstance(field, Tensor) for field in numbers or given)
    return Observations(leaves, is_single=not leading[0], is_stacked=len(leading[0]) == 2, is_tensor=is_tensor)


def read_goals(goal: Any, rows: int, spec: ObsActionSpec, device: torch.device) -> list[Tensor]:
    """One goal serves all rows."""
    goals = read_observations(goal, spec, device)
    if not goals.is_single and goals.rows != rows:
        raise UsageError(f"There are {goals.rows} goals for {rows} observations. Give one each, or one for all.")
    stacked = goals.leaves if goals.is_stacked else [with_stack_axis(leaf, spec) for leaf in goals.leaves]
    return [leaf.expand(rows, *leaf.shape[1:]) for leaf in stacked]


def read_rewards(reward: Any, rows: int, device: torch.device) -> Tensor:
    if not (isinstance(reward, Tensor) and torch.compiler.is_exporting()):
        reward = torch.from_numpy(_numbers(reward, ("reward",)).astype(np.float32))
    rewards: Tensor = reward.to(device).reshape(-1)
    if rewards.shape[0] != rows:
        raise UsageError(f"There are {len(rewards)} rewards for {rows} observations. Give one each.")
    return rewards


def read_actions(actions: Any, rows: int, spec: ObsActionSpec, device: torch.device) -> list[Tensor]:
    given = fields_of(actions, spec.action_space, [leaf.key for leaf in spec.actions])
    spaces, leaves = leaf_spaces(spec.action_space, ACTION), []
    for leaf, field in zip(spec.actions, given, strict=True):
        values = as_input(field, leaf, device, spaces[leaf.key])
        if not _holds_rows(values, rows, leaf):
            raise UsageError(f"The actions need {dotted(leaf.key)} of shape {(rows, *leaf.shape)}, as in the data.")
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
        value = leaf.vocabulary.unknown_code if leaf.labels else leaf.start
        shape = (2, *stack_axis(spec), *leaf.shape)
        examples[leaf.key] = torch.full(shape, value, dtype=exported_dtype(leaf), device=device)  # type: ignore[arg-type]
    return nest(examples)[OBSERVATION[0]]


def exported_dtype(leaf: TensorSpec) -> torch.dtype:
    """That in which an exported program takes an observation. Whole numbers that may be missing come as floats."""
    if leaf.fill or leaf.dtype.startswith("float"):
        return torch.float64 if leaf.is_double else torch.float32
    return getattr(torch, leaf.dtype)  # type: ignore[no-any-return]
