"""Text in an observation as categories: each label has a code, and networks see which code a value has."""

import re
import unicodedata
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from rlhub.core.episode import OBSERVATION
from rlhub.core.spaces import leaf_spaces
from rlhub.core.trees import Array, Key, dotted, starts_of
from rlhub.core.wording import listed
from rlhub.dataset.columns import Column, Layout
from rlhub.dataset.gather import Steps
from rlhub.dataset.view import View
from rlhub.errors import DataWarning
from rlhub.store.reader import Leaf
from rlhub.training.info_inputs import as_text

MISSING = ""
"""The label of an empty cell."""

_ROWS_AT_ONCE = 1 << 18
_NUMBER = re.compile(r"-?[0-9]{1,15}(\.[0-9]+)?")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class Vocabulary:
    """A label that is a whole number is its own code, so that a number never stands for another label."""

    def __init__(self, labels: Sequence[str]) -> None:
        own = {label: int(label) for label in labels if _WHOLE_NUMBER.fullmatch(label)}
        taken = set(own.values())
        free = (code for code in count() if code not in taken)
        self.codes = {label: own[label] if label in own else next(free) for label in labels}
        self.unknown_code = min([0, *taken]) - 1
        """For any other value. Networks then see none of the categories."""

    @cached_property
    def _by_number(self) -> dict[float, str]:
        """Other libraries read the 007 of a text file as 7."""
        return {float(label): label for label in self.codes if _NUMBER.fullmatch(label)}

    def label_of(self, value: Any) -> str:
        """A value as the reader of tables would have stored it. None is an empty cell."""
        if value is None:
            return MISSING
        value = value.item() if isinstance(value, np.generic) else value
        if (text := str(value) if isinstance(value, bool) else as_text(value)) in self.codes:
            return text
        if isinstance(value, int | float):
            return self._by_number.get(value, text)
        return unicodedata.normalize("NFC", text.strip())

    def encoded(self, labels: Array) -> Array:
        """The codes of an array of labels."""
        codes = dict.fromkeys(labels.flat, self.unknown_code) | self.codes
        return np.fromiter(map(codes.__getitem__, labels.flat), np.int64, labels.size).reshape(labels.shape)

    def warn_of_unknown(self, labels: Sequence[str], key: Key, subject: str) -> None:
        if unknown := [repr(label) if label else "an empty cell" for label in labels if label not in self.codes]:
            warnings.warn(
                f"{dotted(key)} has {listed(unknown)} in {subject}, which the policy did not learn as a category. "
                "The networks see such a value as none of those in policy.categories.",
                DataWarning,
                stacklevel=2,
            )


class _Texts:
    """A column's distinct texts, and which of them each observation has, the final ones included."""

    def __init__(self, view: View, key: Key) -> None:
        starts, total = starts_of(view.lengths + 1), view.size + len(view.lengths)
        places: dict[str, int] = {}
        self.numbers = np.empty((total, *view.columns[key].row_shape), np.int32)
        for first in range(0, total, _ROWS_AT_ONCE):
            rows = np.arange(first, min(first + _ROWS_AT_ONCE, total))
            episodes = np.searchsorted(starts, rows, side="right") - 1
            texts = Steps(view, episodes, rows - starts[episodes]).column(key)
            for text in dict.fromkeys(texts.flat):
                places.setdefault(text, len(places))
            self.numbers[rows] = np.fromiter(map(places.__getitem__, texts.flat), np.int32).reshape(texts.shape)
        self.distinct = np.fromiter(places, object)
        self.counts = np.bincount(np.delete(self.numbers, starts + view.lengths, 0).ravel(), minlength=len(places))


_READ: weakref.WeakKeyDictionary[View, dict[Key, _Texts]] = weakref.WeakKeyDictionary()


def _texts_of(view: View, key: Key) -> _Texts:
    known = _READ.setdefault(view, {})
    if key not in known:
        known[key] = _Texts(view, key)
    return known[key]


def label_counts(view: View, key: Key) -> dict[str, int]:
    """How often the view's steps have each text of an observation, in sorted order."""
    texts = _texts_of(view, key)
    return {
        label: number for label, number in sorted(zip(texts.distinct, texts.counts.tolist(), strict=True)) if number
    }


def with_codes(view: View, vocabularies: Mapping[Key, Vocabulary]) -> View:
    """The view with codes in place of these observations' texts."""
    if not (keys := [key for key in vocabularies if view.columns[key].dtype.hasobject]):
        return view
    columns, layout = dict(view.columns), Layout(starts_of(view.lengths + 1))
    for key in keys:
        texts = _texts_of(view, key)
        columns[key] = Column((Leaf(vocabularies[key].encoded(texts.distinct)[texts.numbers]),), layout)
    return replace(view, columns=columns, store=None)


def with_own_codes(view: View) -> View:
    """The view with a code for each text that its observations have."""
    observed = leaf_spaces(view.about["observation_space"], OBSERVATION)
    keys = [key for key, space in observed.items() if space["type"] == "Text"]
    return with_codes(view, {key: Vocabulary(list(label_counts(view, key))) for key in keys})


def by_value(given: Any, values: Array, labels: Sequence[str]) -> Array:
    """Where all labels are numbers, floats and a table's column hold those numbers, and become the labels.

    Arrays of integers stay as they are. They count through the labels, as a dataset's and a policy's do.
    """
    if not labels or not (values.dtype.kind == "f" or hasattr(given, "to_numpy")) or not are_numbers(labels):
        return values
    vocabulary = Vocabulary(labels)
    return np.array([vocabulary.label_of(value) for value in values.flat], object).reshape(values.shape)


def are_numbers(labels: Sequence[str]) -> bool:
    return all(map(_NUMBER.fullmatch, labels))
