"""Named arrays sorted into fields, for files that have no layout beyond their names."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from rlhub.core.format import Conversion
from rlhub.core.trees import Tree, flatten, nest
from rlhub.core.wording import listed
from rlhub.errors import FormatError

from ..field_names import Fields, find_fields, other_names

FLAGS = ("terminated", "truncated", "done")

_INFO_GROUPS = ("info", "infos", "env_infos")
_REPORTED = ("observation", "next_observation", "action", "reward")


@dataclass(frozen=True)
class Sorted:
    names: Fields
    """What the source calls each field that it has."""
    fields: dict[str, Tree]
    others: dict[str, Tree]

    def called(self, field: str) -> str:
        return ", ".join(self.names[field])

    def marks(self) -> dict[str, Tree]:
        """The arrays that number steps and episodes, which are worth keeping as extras."""
        return {self.called(field): self.fields[field] for field in ("episode", "step") if field in self.fields}


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape of an array, or of the first leaf of a dict, or of lists by their first items. Nothing is read."""
    if isinstance(value, Mapping):
        return shape_of(next(iter(value.values()), None))
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim):
        return (len(value), *shape_of(value[0])) if len(value) else (0,)
    return tuple(getattr(value, "shape", ()))


def loaded(tree: Tree) -> Tree:
    """The same tree, with what was still on disk in memory."""
    if isinstance(tree, Mapping):
        return {name: loaded(child) for name, child in tree.items()}
    is_lazy = hasattr(tree, "shape") and not isinstance(tree, np.ndarray | np.generic)
    return tree[()] if is_lazy else tree


def rows_at(tree: Tree, rows: Any) -> Tree:
    return {name: rows_at(child, rows) for name, child in tree.items()} if isinstance(tree, Mapping) else tree[rows]


def _named(arrays: Mapping[Any, Tree], mapping: Mapping[str, Any]) -> dict[str, Tree]:
    """The top level by name, with the members of any group that `map` reaches into as `group/member`."""
    asked = [name for value in mapping.values() if value for name in re.findall(r"[^\s,'\[\]]+", str(value))]
    named = {str(name): value for name, value in arrays.items()}
    while groups := [
        name
        for name, value in named.items()
        if isinstance(value, Mapping) and any(wanted.startswith(f"{name}/") for wanted in asked)
    ]:
        for group in groups:
            named |= {f"{group}/{name}": value for name, value in named.pop(group).items()}
    return named


@lru_cache(maxsize=16)
def _fields_among(names: tuple[str, ...], mapping: str) -> Fields:
    """Cached, because thousands of trajectories have the same names."""
    return find_fields(names, json.loads(mapping))


def has_observations(arrays: Mapping[Any, Tree], mapping: Mapping[str, Any]) -> bool:
    try:
        return "observation" in _fields_among(tuple(_named(arrays, mapping)), json.dumps(mapping))
    except FormatError:
        return False


def sort_arrays(arrays: Mapping[Any, Tree], mapping: Mapping[str, Any], conversion: Conversion) -> Sorted:
    named = _named(arrays, mapping)
    names = _fields_among(tuple(name for name, value in named.items() if value is not None), json.dumps(mapping))
    if "observation" not in names:
        raise FormatError(
            f"nothing in it has a usual name for observations. It has: {listed(named)}. "
            'Name them with map={"observation": NAME} (--map observation=NAME)'
        )
    if "next_observation" in names and len(names["next_observation"]) != len(names["observation"]):
        raise FormatError(
            f"the observation is {listed(names['observation'])}, but the next one is "
            f'{listed(names["next_observation"])}. Name both with map=, or map next_observation to ""'
        )
    fields = {}
    for field, members in names.items():
        values = [named[name] for name in members]
        labels = names["observation" if field == "next_observation" else field]
        # In a file of named arrays, a tuple is a sequence of rows, as `zip` gives them.
        values = [list(value) if isinstance(value, tuple) else value for value in values]
        fields[field] = values[0] if len(values) == 1 else dict(zip(labels, values, strict=True))
    chosen = [f"{field} from {listed(members, 6)}" for field, members in names.items() if field in _REPORTED]
    conversion.note(f"Took {'; '.join(chosen)}.")
    return Sorted(names, fields, _with_infos_unpacked({name: named[name] for name in other_names(named, names)}))


def _with_infos_unpacked(others: dict[str, Tree]) -> dict[str, Tree]:
    """The members of `infos` beside the other extras, unless a name is taken."""
    for group in [name for name in _INFO_GROUPS if name in others]:
        if isinstance(others[group], Mapping | list | np.ndarray):
            members = {key[1:]: values for key, values in flatten(others[group], (group,)).items()}
            if () not in members and not any(key[0] in others for key in members):
                del others[group]
                others |= nest(members)
    return others
