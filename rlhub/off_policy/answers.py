"""Reading what a policy answers: probabilities, actions, their labels, or a distribution."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributions import Bernoulli, Categorical, Distribution

from rlhub.core.episode import ACTION
from rlhub.core.spaces import Space
from rlhub.core.trees import Array, dotted
from rlhub.core.wording import listed
from rlhub.errors import UsageError
from rlhub.training.categories import are_numbers, by_value
from rlhub.training.named_inputs import fields_of
from rlhub.training.tensor_spec import TensorSpec

_SUM_TOLERANCE = 1e-3


def _array(values: Any) -> Array:
    try:
        return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"The policy must answer with an array that has a row for each observation ({error})."
        ) from None


def _places(words: Sequence[Any], labels: Sequence[str]) -> Array:
    places = {label: place for place, label in enumerate(labels)}
    if unknown := [word for word in dict.fromkeys(words) if word not in places]:
        raise UsageError(
            f"The policy names the action {unknown[0]!r:.60}, and the data's are {listed(labels)}. "
            "Nothing says what another is worth."
        )
    return np.array([places[word] for word in words], np.int64)


def _by_name(answer: Any, rows: int, names: Sequence[Any]) -> Array:
    """Probabilities from a dict or a table with a column for each action. One that is left out has none."""
    columns = list(answer if isinstance(answer, Mapping) else getattr(answer, "column_names", None) or answer.columns)
    chances = np.zeros((rows, len(names)))
    for column, place in zip(columns, _places(list(map(str, columns)), list(map(str, names))), strict=True):
        values = _array(answer[column])
        if values.shape not in ((), (rows,)) or values.dtype.kind not in "biuf":
            raise UsageError(f"The policy must give {column!r} one probability, or one for each observation.")
        chances[:, place] = values
    return chances


def _chances_of(distribution: Distribution) -> torch.Tensor:
    if isinstance(distribution, Bernoulli):
        return torch.stack([1 - distribution.probs, distribution.probs], -1)
    if isinstance(distribution, Categorical):
        return distribution.probs
    raise UsageError(
        f"The data's actions are discrete, and the policy gave a {type(distribution).__name__} distribution. Answer "
        "with a Categorical, or with a probability for each action."
    )


def _checked(chances: Array, counts: Array) -> Array:
    sums = chances.reshape(-1, chances.shape[-1]) @ np.ones(chances.shape[-1], chances.dtype)
    is_absent = np.arange(chances.shape[-1]) >= counts[:, None]
    add_up = max(sums.max() - 1, 1 - sums.min()) <= _SUM_TOLERANCE
    if not (chances.min() >= 0 and add_up) or chances[:, is_absent].any():
        raise UsageError(
            "The policy's probabilities must be at least 0, and add up to 1 for each observation. Their sums go from "
            f"{sums.min():.4g} to {sums.max():.4g}. If they are logits, take their softmax."
        )
    return chances


def _check_unambiguous(values: Array, labels: Sequence[str]) -> None:
    if values.dtype.kind in "iu" and are_numbers(labels) and list(map(float, labels)) != list(range(len(labels))):
        raise UsageError(
            f"The data's actions are {listed(labels)}, so integers could be those, or their places in that list. "
            "Answer with the actions as floats or as text, as a policy does with labels=True."
        )


def chances_in(answer: Any, rows: int, leaf: TensorSpec, labels: Sequence[str]) -> Array:
    """A discrete policy's answer as probabilities of shape (rows, dimensions, choices). An action has them all."""
    counts, answer = np.array(leaf.counts), _chances_of(answer) if isinstance(answer, Distribution) else answer
    shape, is_single = (rows, len(counts), max(leaf.counts)), isinstance(leaf.count, int)
    if is_single and (isinstance(answer, Mapping) or hasattr(answer, "columns")):
        answer = _by_name(answer, rows, labels or (leaf.start + np.arange(leaf.size)).tolist())
    values = _array(answer)
    if labels and values.size == rows and len(labels) > 1:  # With one action, these may be probabilities.
        values = by_value(answer, values, labels)
        _check_unambiguous(values, labels)
    if labels and values.dtype.kind in "OU" and values.size == rows:
        values = leaf.start + _places(values.ravel().tolist(), labels)
    if values.dtype.kind in "biuf" and values.shape[:1] == (rows,):
        if values.size == math.prod(shape) and values.shape[-1] == shape[-1] > 1:
            return _checked(values.reshape(shape).astype(np.result_type(values, np.float32), copy=False), counts)
        if values.size == rows * len(counts):
            chosen = values.reshape(shape[:2]) - np.array(leaf.start)
            if ((chosen < 0) | (chosen >= counts) | (chosen != chosen.round())).any():
                raise UsageError(
                    f"The policy chose an action that is not among the data's {leaf.size} discrete ones. Answer with "
                    "actions as the data has them, or with a probability for each."
                )
            return np.asarray(chosen[..., None] == np.arange(shape[-1]), np.float32)
    raise UsageError(
        f"The policy does not fit the data. For {rows} observations it gave {values.dtype} of shape {values.shape}. "
        f"Give probabilities of shape {shape[::2] if is_single else shape}, or actions of shape {(rows, *leaf.shape)}."
    )


def actions_in(answer: Any, rows: int, leaves: Sequence[TensorSpec], space: Space) -> Array:
    """A continuous policy's actions, or a sample of its distribution, as one float64 vector for each row."""
    if isinstance(answer, Distribution):
        return _array(_for_each_row(answer, rows, leaves).sample()).reshape(rows, -1).astype(np.float64)
    fields = [_array(field) for field in fields_of(answer, space, [leaf.key for leaf in leaves])]
    for leaf, values in zip(leaves, fields, strict=True):
        if values.shape[:1] != (rows,) or values.size != rows * leaf.size or values.dtype.kind not in "biuf":
            raise UsageError(f"The policy does not fit the data, whose {dotted(leaf.key)} has the shape {leaf.shape}.")
    actions = np.concatenate([values.reshape(rows, -1) for values in fields], 1, dtype=np.float64)
    if not np.isfinite(actions).all():
        raise UsageError("The policy answered with NaN or infinity. It needs an action for every observation.")
    return actions


def _for_each_row(distribution: Distribution, rows: int, leaves: Sequence[TensorSpec]) -> Distribution:
    shape, size = (*distribution.batch_shape, *distribution.event_shape), sum(leaf.size for leaf in leaves)
    if [leaf.key for leaf in leaves] == [ACTION]:
        if distribution.batch_shape[:1] == (rows,) and math.prod(shape) == rows * size:
            return distribution
        if math.prod(shape) == size:
            return distribution.expand(torch.Size((rows, *distribution.batch_shape)))  # type: ignore[no-any-return]
    raise UsageError(
        f"The policy's distribution has the shape {shape}, and must be over one array of shape {(rows, size)}. "
        "For nested actions, answer with the actions themselves."
    )


def log_density(distribution: Distribution, actions: Array, leaves: Sequence[TensorSpec]) -> Array:
    """The log density of each row's action, which is -inf where the distribution never goes."""
    rows, distribution = len(actions), _for_each_row(distribution, len(actions), leaves)
    sample = distribution.sample()
    values = torch.from_numpy(actions).to(sample).reshape(sample.shape)
    is_inside = distribution.support.check(values).reshape(rows, -1).all(1)  # type: ignore[union-attr]
    safe = values.where(is_inside.view(-1, *(1,) * (values.ndim - 1)), sample)  # torch raises outside the support.
    logs = distribution.log_prob(safe).reshape(rows, -1).double().sum(1).where(is_inside, -math.inf)
    if not (logs < math.inf).all():
        raise UsageError("The policy's density is NaN or infinite at a logged action. Answer with actions instead.")
    return _array(logs)
