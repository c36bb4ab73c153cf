"""Finding a policy's fields in what it was given, by name: in dicts, tuples, records, and tables such as DataFrames."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict.utils import is_non_tensor
from torch import Tensor

from rlhub.core.spaces import Space, leaf_spaces, shape_of
from rlhub.core.trees import Key, dotted, flatten
from rlhub.core.wording import listed
from rlhub.dataset.alignment import only_count
from rlhub.errors import FormatError, UsageError
from rlhub.training.table_columns import collected, columns_of, has_text_names, numbers_of, times_of

_PART_OF_A_COLUMN = re.compile(r"(.*)\[(\d+)\]", re.DOTALL)


@dataclass(frozen=True)
class _Absent:
    """Stands for a field that was not found."""

    names: list[str]


def _by_key(tree: Any, prefix: Key) -> dict[Key, Any]:
    """Like `flatten`, with tables too. For tensors it is plain enough for `torch.export` to trace."""
    if isinstance(tree, Tensor):
        return {prefix: tree}
    if is_non_tensor(tree):
        return {prefix: tree.tolist()}
    if isinstance(tree, tuple):
        members: Any = dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    elif isinstance(tree, Mapping):
        members = tree
    elif columns := columns_of(tree := collected(tree)):
        return {prefix: tree} | {(*prefix, name): column for name, column in columns.items()}
    else:
        try:
            return flatten(np.asarray(tree) if isinstance(tree, np.void) else tree, prefix) or {prefix: tree}
        except FormatError as error:
            raise UsageError(f"The policy cannot read its input: {error}") from error
    return {key: leaf for name, sub in members.items() for key, leaf in _by_key(sub, (*prefix, str(name))).items()}


def _column(values: Any, name: str, space: Space) -> Any:
    if isinstance(values, Tensor) or space["type"] != "Box":
        return values
    unit = space.get("times", {}).get(name)
    return times_of(values, name, unit) if unit else numbers_of(values, name)


def _dimension(given: Mapping[Key, Any], group: Key, name: str, space: Space) -> Any:
    """A named dimension. `position[2]` may be the third entry of a column of lists."""
    if (*group, name) in given:
        values = _column(given[*group, name], name, space)
        # A dataset that has a field for each column gives each an axis of one.
        return values[..., 0] if space["type"] == "Box" and values.ndim > 1 and values.shape[-1] == 1 else values
    part = _PART_OF_A_COLUMN.fullmatch(name)
    if not part or (*group, part[1]) not in given:
        return None
    values, place = _column(given[*group, part[1]], part[1], space), int(part[2])
    return values[..., place] if values.ndim and place < values.shape[-1] else None


def _stacked(dimensions: Sequence[Any], key: Key) -> Any:
    try:
        if all(isinstance(values, Tensor) for values in dimensions):
            return torch.stack(list(dimensions), -1)
        return np.stack([np.asarray(values) for values in dimensions], -1)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"The columns of {dotted(key)} must be numbers, and as many in each ({error}).") from error


def _is_own_column(given: Mapping[Key, Any], key: Key, space: Space) -> bool:
    """Whether this is a table's column that the dataset has as a field of its own, with an axis of one."""
    return space.get("names") == [key[-1]] and key in given and len(key) > 1


def _field(given: Mapping[Key, Any], key: Key, space: Space, *, is_only_named: bool) -> Any:
    root, names = key[:1], space.get("names") or []
    if _is_own_column(given, key, space):
        values = _column(given[key], key[-1], space)
        return values if values.ndim > 1 and values.shape[-1] == 1 else values[..., None]
    missing = list(names)
    # Names that two fields share, as positions and velocities do, must stand under their field.
    for group in (key, root) if is_only_named else (key,) if names else ():
        dimensions = [_dimension(given, group, name, space) for name in names]
        if all(values is not None for values in dimensions):
            return _stacked(dimensions, key) if shape_of(space) else dimensions[0]
        absent = [name for name, values in zip(names, dimensions, strict=True) if values is None]
        missing = min(missing, absent, key=len)
    places = (key, (*root, dotted(key[1:])), (*root, dotted(key)))
    if (place := next((place for place in places if place in given), None)) is None:
        return _Absent(missing or [dotted(key[1:] or key)])
    whole = given[place]
    if isinstance(whole, Tensor) or not names:
        return whole
    is_by_position = len(missing) == len(names) and (only_count(names) or not has_text_names(whole))
    return whole if is_by_position else _Absent(missing)


def _not_found(absent: Mapping[Key, _Absent], given: Mapping[Key, Any], leaves: Mapping[Key, Space]) -> UsageError:
    found = listed(dotted(own[1:] or own) for own in given if len(own) > 1 or len(given) == 1)
    (key, *others), missing = absent, listed(name for field in absent.values() for name in field.names)
    names = leaves[key].get("names") or []
    if others or names in ([], [key[-1]]):
        return UsageError(f"The policy needs {listed(map(dotted, absent))}, and was given {found}. Add {missing}.")
    return UsageError(
        f"The policy needs {dotted(key)}, which is made of {listed(names)}. It was given {found}, and finds no single "
        f"{missing}. Name the columns as in the data, or pass an array with them in that order."
    )


def fields_of(tree: Any, space: Space, keys: Sequence[Key]) -> list[Any]:
    """The values of these leaves of a space. Dimensions are matched by name where both sides have names."""
    given, leaves = _by_key(tree, keys[0][:1]), leaf_spaces(space, keys[0][:1])
    names = {key: leaves[key].get("names") or [] for key in keys}
    uses = Counter(name for own in names.values() for name in own)
    fields = {
        key: _field(given, key, leaves[key], is_only_named=bool(own) and all(uses[name] == 1 for name in own))
        for key, own in names.items()
    }
    if absent := {key: field for key, field in fields.items() if isinstance(field, _Absent)}:
        raise _not_found(absent, given, leaves)
    # One number in a list is a batch of one, unless another field shows that this is a single observation.
    own_columns = [key for key in keys if _is_own_column(given, key, leaves[key])]
    if own_columns and any(np.ndim(field) == len(shape_of(leaves[key])) for key, field in fields.items()):
        fields |= {key: fields[key][0] for key in own_columns if fields[key].shape == (1, 1)}
    return list(fields.values())
