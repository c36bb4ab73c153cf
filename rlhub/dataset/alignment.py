"""Matching data by name: dimensions are put in another's order, and categories get another's numbers."""

import re
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from rlhub.core import spaces
from rlhub.core.episode import ACTION, OBSERVATION
from rlhub.core.guesses import with_option
from rlhub.core.spaces import Space
from rlhub.core.trees import Array, Key, dotted
from rlhub.core.wording import listed
from rlhub.dataset.columns import changed_column
from rlhub.dataset.view import View
from rlhub.errors import DataWarning, UsageError

_NUMBERED = re.compile(r"(?:o|obs|observations?|s|states?|a|act|actions?|motor)?\W*_?(\d*)\]?", re.IGNORECASE)


def _recoded(values: Array, *, numbers: Array, start: int) -> Array:
    return np.asarray(numbers.take(values - start))


def only_count(names: Sequence[str]) -> bool:
    """Whether names such as `obs_0, obs_1` or a lone `action` say no more than each dimension's place."""
    found = [_NUMBERED.fullmatch(name) for name in names]
    numbers = [int(match[1] or 0) for match in found if match]
    return numbers in (list(range(len(names))), list(range(1, len(names) + 1)))


def leaf_spaces_of(about: Mapping[str, Any]) -> dict[Key, Space]:
    """The spaces of every observation and action leaf in a description."""
    observed = spaces.leaf_spaces(about["observation_space"], OBSERVATION)
    return observed | spaces.leaf_spaces(about["action_space"], ACTION)


def _order(key: Key, own: Space, wanted: Space, subject: str, other: str) -> list[int] | None:
    """Where each of the wanted dimensions is among its own, or None if they are matched by position."""
    ours, theirs = (list(space.get("names") or ()) for space in (own, wanted))
    if ours == theirs:
        return None
    if sorted(ours) == sorted(theirs) and len(set(ours)) == len(ours):
        places = {name: place for place, name in enumerate(ours)}
        return [places[name] for name in theirs]
    if not only_count(ours) and not only_count(theirs):
        raise UsageError(
            f"{dotted(key)} is made of {listed(ours)} in {subject}, and of {listed(theirs)} in {other}. Load both with "
            "the same columns, or give them the same names in their files. If they do match by position, make one "
            "without names: rlhub.from_arrays(path, **dataset.to_numpy())."
        )
    named, holder, lacker = (theirs, other, subject) if only_count(ours) else (ours, subject, other)
    if len(named) > 1 and not only_count(named) and spaces.shape_of(own) == spaces.shape_of(wanted):
        warnings.warn(
            f"{dotted(key)} has no names in {lacker}, so it was matched by position with {listed(named)} in {holder}.",
            DataWarning,
            stacklevel=2,
        )
    return None


def _labels(key: Key, own: Space, wanted: Space, subject: str, other: str) -> list[str] | None:
    """The wanted labels and then those that only it has, or None if its numbers stay."""
    ours, theirs = (list(space.get("labels") or ()) for space in (own, wanted))
    if bool(ours) != bool(theirs):
        holder, lacker = (subject, other) if ours else (other, subject)
        raise UsageError(
            f"{dotted(key)} is one of the words {listed(ours or theirs)} in {holder}, and a bare number in {lacker}. "
            "Write it in the same way in both. If the numbers do count through those words, make the first without "
            "them: rlhub.from_arrays(path, **dataset.to_numpy())."
        )
    return list(dict.fromkeys([*theirs, *ours])) if ours != theirs else None


def _check_times(own: Space, wanted: Space, subject: str, other: str) -> None:
    for name, dtype in own.get("times", {}).items():
        if (theirs := wanted.get("times", {}).get(name, dtype)) != dtype:
            raise UsageError(f"{name} is {dtype} in {subject}, and {theirs} in {other}. Give both one unit of time.")


def _check_categories(key: Key, own: Space, wanted: Space, subject: str, other: str) -> None:
    if (own["type"] == "Text") != (wanted["type"] == "Text") and "Box" in (own["type"], wanted["type"]):
        holder, lacker = (subject, other) if own["type"] == "Text" else (other, subject)
        name = next(iter(own.get("names") or wanted.get("names") or ()), key[-1])
        raise UsageError(
            f"{dotted(key)} is text in {holder}, and numbers in {lacker}. If they name categories in a table, load "
            f"both with {with_option('categories', [name])}."
        )


def _check_columns(own: Mapping[Key, Space], wanted: Mapping[Key, Space], subject: str, other: str) -> None:
    """A table's columns are one vector, unless some are categories."""
    categories = [key[1] for key, space in wanted.items() if len(key) == 2 and space["type"] == "Text"]
    if categories and (names := own.get(OBSERVATION, {}).get("names")):
        raise UsageError(
            f"The observation is made of {listed(names)} in {subject}, and has the categories {listed(categories)} in "
            f"{other}. Load both with the same columns, and with {with_option('categories', categories)}."
        )


def aligned(view: View, wanted: Mapping[Key, Space], subject: str, other: str) -> View:
    """The view with the wanted order of dimensions and numbers for categories. Names that clash are an error.

    `subject` and `other` are what messages call the view, and what the wanted spaces belong to.
    """
    columns, changed = {}, {}
    _check_columns(leaves := leaf_spaces_of(view.about), wanted, subject, other)
    for key, own in leaves.items():
        if key not in wanted:
            continue
        column = view.columns[key]
        _check_times(own, wanted[key], subject, other)
        _check_categories(key, own, wanted[key], subject, other)
        if labels := _labels(key, own, wanted[key], subject, other):
            start, places = wanted[key]["start"], {label: place for place, label in enumerate(labels)}
            numbers = np.array([start + places[label] for label in own["labels"]], column.dtype)
            change = partial(_recoded, numbers=numbers, start=own["start"])
            changed[key] = {**own, **spaces.discrete(len(labels), start=start), "labels": labels}
            if np.array_equal(numbers, own["start"] + np.arange(len(numbers))):
                continue
        elif order := _order(key, own, wanted[key], subject, other):
            change = partial(np.take, indices=order, axis=-1)
            low, high = (bound[..., order] for bound in spaces.bounds(own))
            changed[key] = own | spaces.box(own["shape"], own["dtype"], low=low, high=high)
            changed[key]["names"] = list(wanted[key]["names"])
        else:
            continue
        columns[key] = changed_column(column, change)
    return view.with_spaces(changed, columns) if changed else view


def check_frame_rates(own: float | None, wanted: float | None, subject: str, other: str) -> None:
    if own and wanted and own != wanted:
        warnings.warn(
            f"There are {own:g} steps a second in {subject}, and {wanted:g} in {other}. An action lasts longer in one "
            "than in the other.",
            DataWarning,
            stacklevel=2,
        )
