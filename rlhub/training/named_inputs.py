"""Finding a policy's fields in what it was given, by name: in dicts, tuples, records, and tables such as DataFrames."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhub.core.spaces import Space, leaf_spaces
from rlhub.core.trees import Key, dotted, flatten
from rlhub.core.wording import listed
from rlhub.dataset.alignment import only_count
from rlhub.errors import FormatError, UsageError

_PART_OF_A_COLUMN = re.compile(r"(.*)\[(\d+)\]", re.DOTALL)


def _columns(table: Any) -> dict[str, Any] | None:
    """The columns of a pandas, polars or Arrow table, or the entries of a pandas row. None if they have no names."""
    if hasattr(table, "iloc") and table.ndim == 1:
        names = list(table.index)
    else:
        names = list(getattr(table, "column_names", getattr(table, "columns", ())))
    if not any(isinstance(name, str) for name in names):
        return None
    # A name that stands twice is left out, so it is an error only if the policy needs it.
    return {str(name): table[name] for name, count in Counter(names).items() if count == 1}


def _by_key(tree: Any, prefix: Key) -> dict[Key, Any]:
    """Like `flatten`, with tables too. For tensors it is plain enough for `torch.export` to trace."""
    if isinstance(tree, Tensor):
        return {prefix: tree}
    if isinstance(tree, tuple):
        members: Any = dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    elif isinstance(tree, Mapping):
        members = tree
    elif columns := _columns(tree):
        return {prefix: tree} | {(*prefix, name): column for name, column in columns.items()}
    else:
        try:
            return flatten(np.asarray(tree) if isinstance(tree, np.void) else tree, prefix)
        except FormatError as error:
            raise UsageError(f"The policy cannot read its input: {error}") from error
    return {key: leaf for name, sub in members.items() for key, leaf in _by_key(sub, (*prefix, str(name))).items()}


def _dimension(given: Mapping[Key, Any], group: Key, name: str) -> Any:
    """A named dimension. `position[2]` may be the third entry of a column of lists."""
    if (*group, name) in given:
        return given[*group, name]
    part = _PART_OF_A_COLUMN.fullmatch(name)
    if not part or (*group, part[1]) not in given:
        return None
    column = given[*group, part[1]]
    values = column if isinstance(column, Tensor) else np.array(np.asarray(column).tolist())
    return values[..., int(part[2])] if values.ndim and int(part[2]) < values.shape[-1] else None


def _stacked(dimensions: Sequence[Any], key: Key) -> Any:
    try:
        if all(isinstance(values, Tensor) for values in dimensions):
            return torch.stack(list(dimensions), -1)
        return np.stack([np.asarray(values) for values in dimensions], -1)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"The columns of {dotted(key)} must be numbers, and as many in each ({error}).") from error


def _field(given: Mapping[Key, Any], key: Key, names: Sequence[str], *, is_only_named: bool) -> Any:
    root, missing = key[:1], list(names)
    if list(names) == [key[-1]] and key in given and np.shape(given[key])[1:][-1:] == (1,):
        return given[key]  # A table's column that is a field of its own, with the axis that the dataset gives it.
    # Names that two fields share, as positions and velocities do, must stand under their field.
    for group in (key, root) if is_only_named else (key,) if names else ():
        dimensions = [_dimension(given, group, name) for name in names]
        if all(values is not None for values in dimensions):
            return _stacked(dimensions, key)
        absent = [name for name, values in zip(names, dimensions, strict=True) if values is None]
        missing = min(missing, absent, key=len)
    places = (key, (*root, dotted(key[1:])), (*root, dotted(key)))
    whole = next((given[place] for place in places if place in given), None)
    columns = None if whole is None or isinstance(whole, Tensor) else _columns(whole)
    is_by_position = columns is None or not names or (only_count(names) and len(missing) == len(names))
    if whole is not None and is_by_position:
        return whole
    found = listed(dotted(own[1:] or own) for own in given if own != root or len(given) == 1)
    if not names:
        raise UsageError(f"The policy needs {dotted(key)}, and was given {found}.")
    raise UsageError(
        f"The policy needs {dotted(key)}, which is made of {listed(names)}. It was given {found}, and finds no single "
        f"{listed(missing)}. Name the columns as in the data, or pass an array with them in that order."
    )


def fields_of(tree: Any, space: Space, keys: Sequence[Key]) -> list[Any]:
    """The values of these leaves of a space. Dimensions are matched by name where both sides have names."""
    given, leaves = _by_key(tree, keys[0][:1]), leaf_spaces(space, keys[0][:1])
    names = [leaves[key].get("names") or [] for key in keys]
    uses = Counter(name for own in names for name in own)
    return [
        _field(given, key, own, is_only_named=bool(own) and all(uses[name] == 1 for name in own))
        for key, own in zip(keys, names, strict=True)
    ]
