"""What `normalize=` asks for: a centre and a scale for each column."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeGuard

import torch

from rlhub.core.episode import OBSERVATION, REWARD, TERMINATED, TRUNCATED
from rlhub.core.trees import Key, KeyLike, covers, dotted, key_list
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.dataset.stats import column_quantiles
from rlhub.dataset.view import match_keys
from rlhub.errors import UsageError, did_you_mean

Moments = tuple[torch.Tensor, torch.Tensor]
"""What is subtracted, and what the rest is divided by."""
How: TypeAlias = str | Dataset | tuple[str, Dataset]
Normalize: TypeAlias = bool | How | Iterable[KeyLike] | Mapping[KeyLike, How]

_METHODS = ("standard", "minmax", "quantile")
_QUANTILES = (0.01, 0.99)
_LEAST_SCALE = 1e-8


@dataclass(frozen=True)
class Rule:
    names: list[KeyLike]
    method: str = "standard"
    source: Dataset | None = None
    """Whose statistics to use, if not those of the buffer's own dataset."""


def rules_of(normalize: Normalize, dataset: Dataset) -> list[Rule]:
    """The argument in one form. Where two rules cover a column, the later one holds.

    A lone word is a field if the dataset has one of that name, and otherwise a method for the observations.
    """
    if normalize is False:
        return []
    if isinstance(normalize, Mapping):
        # A field's own rule comes after its group's.
        names = sorted(key_list(normalize), key=lambda name: len(dotted(name)))
        return [_rule(name, normalize[name]) for name in names]
    if normalize is True or isinstance(normalize, Dataset) or _is_pair(normalize):
        return [_rule(OBSERVATION, normalize)]
    if isinstance(normalize, str) and not any(covers(normalize, key) for key in view_behind(dataset).columns):
        if normalize in _METHODS:
            return [_rule(OBSERVATION, normalize)]
        known = [*_METHODS, *map(dotted, _fields(dataset))]
        raise UsageError(
            f"There is no key {normalize!r} to normalise, and no such method.{did_you_mean(normalize, known)} "
            f"The methods and keys are: {', '.join(known)}."
        )
    if not isinstance(normalize, Iterable):
        raise UsageError(f'normalize takes True, fields, or a dict such as {{"action": "minmax"}}, not {normalize!r}.')
    return [Rule(key_list(normalize))]  # type: ignore[arg-type]


def _is_pair(how: object) -> TypeGuard[tuple[object, Dataset]]:
    return isinstance(how, tuple | list) and len(how) == 2 and isinstance(how[1], Dataset)


def _rule(name: KeyLike, how: object) -> Rule:
    if how is True:
        return Rule([name])
    if isinstance(how, Dataset):
        return Rule([name], source=how)
    method, source = how if _is_pair(how) else (how, None)
    if not isinstance(method, str) or method not in _METHODS:
        raise UsageError(
            f"normalize has no method {method!r:.60} for {dotted(name)}.{did_you_mean(str(method), _METHODS)} "
            f"Give one of {', '.join(_METHODS)}, a dataset whose statistics to use, or (method, dataset)."
        )
    return Rule([name], method, source)


def _fields(dataset: Dataset) -> list[Key]:
    return [key for key in view_behind(dataset).columns if key not in (REWARD, TERMINATED, TRUNCATED)]


def moments(dataset: Dataset, rules: Iterable[Rule]) -> dict[Key, Moments]:
    """The centre and the scale of each column to normalise. A feature with no spread is only centred."""
    columns = view_behind(dataset).columns
    chosen: dict[Key, Rule] = {}
    for rule in rules:
        keys = [key for key in match_keys(rule.names, _fields(dataset)) if columns[key].dtype.kind == "f"]
        if not keys:
            raise UsageError(
                f"normalize applies to floats, and {', '.join(map(dotted, rule.names))} has none. Frames stay uint8: "
                "scale them in the network."
            )
        chosen |= dict.fromkeys(keys, rule)
    found = {}
    for key, rule in chosen.items():
        source = dataset if rule.source is None else rule.source
        _check_source(source, key, columns[key].row_shape)
        centre, scale = _centre_and_scale(source, key, rule.method)
        found[key] = centre, scale.where(scale > _LEAST_SCALE, 1.0)
    return found


def _check_source(source: Dataset, key: Key, row_shape: tuple[int, ...]) -> None:
    column = view_behind(source).columns.get(key)
    if column is None or column.dtype.kind != "f" or column.row_shape != row_shape:
        there = "is absent" if column is None else f"holds {column.dtype} of shape {column.row_shape}"
        raise UsageError(
            f"{dotted(key)} holds floats of shape {row_shape}, but {there} in the dataset given to normalize. "
            "Take the statistics from a dataset with the same fields."
        )


def _centre_and_scale(source: Dataset, key: Key, method: str) -> Moments:
    if method == "quantile":
        low, high = torch.from_numpy(column_quantiles(view_behind(source), key, _QUANTILES))
    else:
        stats = source.stats(keys=[key])[key]
        if method == "standard":
            return stats["mean"], stats["std"]
        low, high = stats["min"], stats["max"]
    return (high + low) / 2, (high - low) / 2
