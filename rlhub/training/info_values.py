"""The fields of `info_inputs` when a policy acts: from a call's `info=` or a simulator's info, to checked tensors."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhub.core.trees import Array, Leaves, as_leaf
from rlhub.core.wording import listed
from rlhub.errors import DataWarning, FormatError, UsageError
from rlhub.training.info_inputs import as_text, other_names
from rlhub.training.io_spec import ObsActionSpec
from rlhub.training.policy_inputs import as_input, stack_axis
from rlhub.training.sentences import vector_of, words_of
from rlhub.training.table_columns import columns_of
from rlhub.training.tensor_spec import InfoSpec


def _member(tree: Any, name: str) -> Any:
    """A field of a dict, a table or a list of dicts, or None. Dots mean nesting, and also match dots in a name."""
    if isinstance(tree, list) and tree and isinstance(tree[0], Mapping):
        rows = [_member(row, name) for row in tree]
        return None if any(row is None for row in rows) else rows
    if not hasattr(tree, "keys"):
        return columns_of(tree).get(name)
    if name in tree:
        is_given = tree.get(f"_{name}")  # A vector environment fills in zeros for those that gave none.
        return tree[name] if is_given is None or np.all(is_given) else None
    group, _, rest = name.partition(".")
    return _member(tree[group], rest) if rest and group in tree else None


def _value(leaf: InfoSpec, info: Any, observation: Any = None) -> Any:
    """Text may also have another name, or be a part of the observation."""
    is_text = leaf.kind == "text"
    names, trees = ([leaf.name, *other_names(leaf.name)], [info, observation]) if is_text else ([leaf.name], [info])
    return next((found for name in names for tree in trees if (found := _member(tree, name)) is not None), None)


def _array(values: Any, leaf: InfoSpec) -> Array:
    try:
        return as_leaf(values, (leaf.name,))
    except FormatError as error:
        raise UsageError(f"The policy cannot read its info: {error}.") from error


def _vector(text: str, leaf: InfoSpec) -> Array:
    words = words_of(text, is_category=leaf.is_category)
    if leaf.known.isdisjoint(words):
        kind = "values" if leaf.is_category else "words"
        raise UsageError(
            f"The policy never learnt what {text!r:.200} means as its {leaf.name}. "
            f"The {kind} that it knows are {listed(map(repr, leaf.words))}."
        )
    if unknown := leaf.unknown(words):
        warnings.warn(
            f"The policy's data never had {listed(map(repr, unknown))} in its {leaf.name}, so it may misread "
            f"{text!r:.200}. Say it in the words of policy.info_words.",
            DataWarning,
            stacklevel=2,
        )
    return vector_of(words)


def as_numbers(values: Any, leaf: InfoSpec) -> Any:
    """Text and categories become vectors, on a new last axis. A tensor of such vectors stays as it is."""
    if leaf.kind != "text" or (
        isinstance(values, Tensor) and values.is_floating_point() and values.shape[-1:] == leaf.shape
    ):
        return values
    array = _array(values, leaf)
    if not (array.dtype.hasobject or leaf.is_category):
        raise UsageError(f"The policy needs text as its {leaf.name}, and was given {array.dtype} values.")
    texts = [as_text(value) for value in array.ravel().tolist()]
    vectors = {text: _vector(text, leaf) for text in dict.fromkeys(texts)}
    return np.array([vectors[text] for text in texts], np.float32).reshape(*array.shape, *leaf.shape)


def _for_each_row(values: Tensor, leaf: InfoSpec, rows: int, stack: tuple[int, ...]) -> Tensor:
    """`stack` is the axis of a history, if the observations came with theirs."""
    axes = values.shape[: max(0, values.ndim - len(leaf.shape))]
    if values.shape[len(axes) :] == leaf.shape:
        is_lone = leaf.kind == "text" or not leaf.shape
        axes = axes[:-1] if is_lone and len(axes) > 1 and axes[-1] == 1 else axes
        # One step's value stands for its history only if the field is constant.
        if axes == (rows, *stack) or (axes in ((), (1,), (rows,)) and not (stack and leaf.varies)):
            ones = (1,) * (1 + len(stack) - len(axes))
            return values.reshape(*axes, *ones, *leaf.shape).expand(rows, *stack, *leaf.shape)
    each, found = ((), axes) if leaf.kind == "text" else (leaf.shape, values.shape)
    other = ", as the observations come with their history" if stack and leaf.varies else f", or {each} for all rows"
    raise UsageError(
        f"The policy needs its {leaf.name} in the shape {(rows, *stack, *each)}{other}, not {tuple(found)}."
    )


def read_info(
    info: Any, observations: Any, rows: int, spec: ObsActionSpec, device: torch.device, *, is_stacked: bool
) -> list[Tensor]:
    """Each field with a row for each observation, and with the frame stack's axis where those have it."""
    if info is not None and not spec.infos:
        raise UsageError("This policy learnt without info_inputs, and would ignore info. Leave out info=.")
    leaves = []
    for leaf in spec.infos:
        values = _value(leaf, info)
        if values is None and (values := _value(leaf, None, observations)) is None:
            raise UsageError(
                f"The policy learnt with {leaf.name} as an input. Pass info={{{leaf.name!r}: ...}}, with one value for "
                "all rows or one for each."
            )
        tensor = as_input(as_numbers(values, leaf), leaf, device)
        leaves.append(_for_each_row(tensor, leaf, rows, stack_axis(spec) if is_stacked else ()))
    return leaves


def example_info(spec: ObsActionSpec, device: torch.device) -> dict[str, Tensor]:
    """The fields for two observations with their frame stack."""
    return {
        leaf.name: torch.zeros(
            (2, *stack_axis(spec), *leaf.shape), dtype=torch.float64 if leaf.is_double else torch.float32, device=device
        )
        for leaf in spec.infos
    }


class InfoWatcher:
    """The fields in one episode of each environment. One that is constant in the data need only come with the reset."""

    def __init__(self, fields: Sequence[InfoSpec] = ()) -> None:
        self._fields, self._latest = fields, dict[tuple[int, str], Array]()

    def read(self, rows: Sequence[int], observations: Sequence[Any], infos: Sequence[Any]) -> Leaves:
        """Each field's value in these environments. Text is still text."""
        for leaf in self._fields:
            for row, observation, info in zip(rows, observations, infos, strict=True):
                is_reset = (row, leaf.name) not in self._latest
                if (value := _value(leaf, info, observation)) is not None:
                    self._latest[row, leaf.name] = _one_value(value, leaf)
                elif is_reset or leaf.varies:
                    raise UsageError(
                        f"The policy needs {leaf.name}, and the {'reset' if is_reset else 'step'} of this environment "
                        f"gives no info[{leaf.name!r}]. Wrap it so that it does, and pass a function that makes it "
                        "as env=."
                    )
        return {leaf.key: np.stack([self._latest[row, leaf.name] for row in rows]) for leaf in self._fields}


def _one_value(value: Any, leaf: InfoSpec) -> Array:
    array, shape = _array(value, leaf).copy(), () if leaf.kind == "text" else leaf.shape
    fits = array.shape == shape or (array.size == 1 and not shape)
    if not fits or (array.dtype.hasobject != (leaf.kind == "text") and not leaf.is_category):
        kind = "one category" if leaf.is_category else "text" if leaf.kind == "text" else f"numbers of shape {shape}"
        raise UsageError(f"The policy needs {kind} as its {leaf.name}, and the environment gave {value!r:.80}.")
    return array.reshape(shape)
