"""A table's columns as observations, actions, rewards, flags and infos, still in the file's row order."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from rlhub.core import spaces
from rlhub.core.format import Conversion
from rlhub.core.guesses import with_map
from rlhub.core.spaces import Space
from rlhub.core.trees import Array, Key, Leaves, Tree, cast_exactly, nest
from rlhub.core.wording import listed
from rlhub.errors import FormatError, UsageError

from .._common.field_names import Fields, endings
from .categories import (
    categorical_columns,
    check_units,
    in_order,
    is_declared,
    look_alikes,
    stated_categories,
    warn_of_spellings,
)
from .cells import Cells
from .columns import Table
from .missing import keeps_missing, without_gaps
from .parts import Splits

ENDINGS = ("terminated", "truncated", "done")
_PIECE_BYTES = 8 << 20
_WHOLE_OR_EMPTY = re.compile(r"-?[0-9]+|True|False|")
_FLAG_WORDS = {
    **dict.fromkeys(("yes", "y", "t", "x", "true", "1"), True),
    **dict.fromkeys(("no", "n", "f", "false", "0", ""), False),
}


@dataclass(frozen=True)
class Field:
    """An observation or an action. One that is a single array has the one key ``()``."""

    leaves: Leaves
    space: Space
    gaps: Array
    """Rows with any empty cell."""
    blank: Array
    """Rows with no value at all."""

    def at(self, rows: Array) -> Tree:
        leaves = {key: values.take(rows, axis=0) for key, values in self.leaves.items()}
        return leaves[()] if () in leaves else nest(leaves)

    def pieces(self, rows: int) -> list[slice]:
        """Runs of this many rows in all, of a few megabytes each."""
        size = max(1, _PIECE_BYTES // sum(values[:1].nbytes for values in self.leaves.values()))
        return [slice(start, start + size) for start in range(0, rows, size)]


class Transitions:
    """A table's fields in the file's row order."""

    def __init__(self, table: Table, fields: Fields, splits: Splits, conversion: Conversion) -> None:
        self.table, self.fields, self.conversion = table, fields, conversion
        categories = categorical_columns(table, fields, conversion)
        groups = _groups_of(table, fields["observation"], categories)
        self.observation = _read_field(table, groups, conversion, categories=categories)
        for key, (name, *_) in groups.items():
            if name in categories and self.observation.leaves[key].dtype.hasobject:
                _check_labels(table, name, self.observation.leaves[key], conversion)
        self.following = self._next_observation(groups, categories) if "next_observation" in fields else None
        self.action = None
        if "action" in fields:
            self.action = _read_field(table, _groups_of(table, fields["action"]), conversion, actions_of=splits)
        self.reward = _read_rewards(table, fields["reward"][0]) if "reward" in fields else None
        flagged = [field for field in (*ENDINGS, "start", "end") if field in fields]
        self.flags = {field: _read_flags(table, fields[field][0], field) for field in flagged}
        self.read_endings()
        nowhere = np.zeros(table.rows, bool)
        self.no_reward = self.reward.gaps | np.isnan(self.reward.values) if self.reward else np.ones(table.rows, bool)
        self.is_paid = ~self.no_reward & (self.reward.values != 0) if self.reward else nowhere
        self.blank = nowhere
        """Rows that hold a state, but no step."""
        if self.action:
            self.blank = self.action.blank
        elif self.reward:
            self.blank = self.no_reward
        conversion.describe(
            observation_space=self.observation.space or None,
            action_space=(self.action.space or None) if self.action else None,
        )

    def read_endings(self) -> None:
        """Bring what follows from `flags` up to date."""
        given = [self.flags[field].values if field in self.flags else None for field in ENDINGS]
        self.terminations, self.truncations = endings(*given)
        nowhere = np.zeros(self.table.rows, bool)
        self.flagged = np.logical_or.reduce([nowhere, *(flags for flags in given if flags is not None)])

    def is_broken(self, rows: Array, later: Array) -> Array:
        """Where the next observation of a row is not the observation of the later one."""
        assert self.following
        breaks = self.following.gaps[rows]
        for piece in self.observation.pieces(len(rows)):
            for key, values in self.observation.leaves.items():
                promised, found = self.following.leaves[key][rows[piece]], values[later[piece]]
                if promised.shape == found.shape:
                    differs = (promised != found) & ((promised == promised) | (found == found))
                    breaks[piece] |= differs.reshape(len(found), -1).any(axis=1)
        return breaks

    def _next_observation(self, groups: dict[Key, list[str]], categories: set[str]) -> Field:
        names, current = self.fields["next_observation"], self.fields["observation"]
        table = self.table
        if list(filter(None, map(table.labels.get, names))) != list(filter(None, map(table.labels.get, current))):
            raise FormatError(
                f"The next observation, {listed(names)}, does not declare the labels of {listed(current)}. "
                f"Give both the same features, or leave it out with {with_map('next_observation', '')}."
            )
        alike = {name for name, own in zip(names, current, strict=False) if own in categories}
        if () in groups and (alike or _width(table, names) == _width(table, current)):
            return _read_field(table, {(): names}, self.conversion, categories=alike)
        if () in groups or len(names) != len(current):
            raise FormatError(
                f"The next observation is {listed(names)}, which does not match the observation, {listed(current)}. "
                f"Name its columns with {with_map('next_observation', 'FIRST,SECOND')}, or none with "
                f"{with_map('next_observation', '')}."
            )
        counterparts = {key: [names[current.index(name)]] for key, (name,) in groups.items()}
        return _read_field(self.table, counterparts, self.conversion, categories=alike)


def _width(table: Table, names: list[str]) -> int:
    return sum(math.prod(table.shape(name)) for name in names)


def _groups_of(table: Table, names: Sequence[str], categories: Collection[str] = ()) -> dict[Key, list[str]]:
    """The columns of each leaf: all side by side, unless they are nested, words or matrices."""
    if len(names) == 1 and "/" not in names[0]:
        return {(): list(names)}
    is_nested = all("/" in name and not name.rpartition("/")[2].isdigit() for name in names)
    if is_nested and len({name.partition("/")[0] for name in names}) == 1:
        return {tuple(name.split("/")[1:]): [name] for name in sorted(names)}
    if categories or any(table.has_words(name) or name in table.labels or len(table.shape(name)) > 1 for name in names):
        return {(name,): [name] for name in names}
    return {(): list(names)}


def _read_field(
    table: Table,
    groups: dict[Key, list[str]],
    conversion: Conversion,
    *,
    categories: Collection[str] = (),
    actions_of: Splits | None = None,
) -> Field:
    """An observation, or else an action, whose words are numbered with those of all the splits `actions_of`."""
    leaves, leaf_spaces, is_action = {}, {}, actions_of is not None
    gaps, blank = np.zeros(table.rows, bool), np.ones(table.rows, bool)
    for key, names in groups.items():
        if len(names) == 1 and (labels := table.labels.get(names[0])):
            cells, space = table.numbers(names), {**spaces.discrete(len(labels)), "labels": labels}
        elif actions_of and len(names) == 1 and _is_category(table, names[0], actions_of, conversion):
            cells, space = _categories(table, names[0], actions_of, conversion)
        elif names[0] in categories or table.has_words(names[0]):
            cells, space = table.text(names[0]), {}
        else:
            cells, space = _numbers(table, names, conversion, actions_of)
        empty = cells.gaps
        if not is_action and keeps_missing(conversion):
            if "labels" in space:  # Words have room for a missing one.
                cells, space = Cells(np.where(empty, "", np.array(space["labels"], object)[cells.values]), empty), {}
            cells = without_gaps(table, names, cells)
        is_category = "labels" in space or isinstance(cells.values[empty.argmin()], str)
        if key != (names[0],) and is_category and not is_action:  # The key does not have the column's name.
            space = (space or {"type": "Text", "shape": []}) | {"names": names}
        leaves[key], leaf_spaces[key] = cells.values, space
        gaps |= cells.gaps
        if len(names) > 1 and empty.any():
            empty = np.logical_and.reduce([table.gaps(name) for name in names])
        blank &= (empty | _all_nan(cells.values)) if is_action else empty
    return Field(leaves, spaces.nested(leaf_spaces), gaps, blank)


def _check_labels(table: Table, name: str, values: Array, conversion: Conversion) -> None:
    """Of an observation's column. One pair of look-alikes is told, since free text may have thousands."""
    check_units(table, name, values, conversion)
    texts = values.tolist()
    if pair := next(look_alikes(sorted(text for text in set(texts) if isinstance(text, str))), None):
        warn_of_spellings(table, name, texts, pair, "categories", conversion)


def _all_nan(values: Array) -> Array:
    rows = values.reshape(len(values), -1)
    found = np.isnan(rows[:, 0]) if values.dtype.kind == "f" else np.zeros(len(values), bool)
    if found.any():
        found[found] = np.isnan(rows[found]).all(axis=1)
    return found


def _is_category(table: Table, name: str, splits: Splits, conversion: Conversion) -> bool:
    """Whether actions get labels. Whole numbers stay the actions themselves, unless the user names their column."""
    if name in stated_categories(table.names, conversion) or table.has_words(name):
        return True
    asked = conversion.options.get("discrete")
    if asked is not False and is_declared(table, name, conversion):
        are_whole = all(map(_WHOLE_OR_EMPTY.fullmatch, set(table.text(name).values.tolist())))
        return not are_whole or splits.has_fractions(name)
    try:
        table.shape(name)
    except FormatError as error:
        if not asked:
            raise FormatError(f"{error} If each value names an action, pass discrete=True.") from error
        return True
    return False


def _categories(table: Table, name: str, splits: Splits, conversion: Conversion) -> tuple[Cells, Space]:
    if conversion.options.get("discrete") is False:
        raise UsageError(f"The column {name!r} holds words, which cannot be continuous. Leave discrete= out.")
    cells = table.text(name)
    check_units(table, name, cells.values, conversion)
    texts = cells.values.tolist()
    labels = in_order({*texts, *splits.words(name)} - {""})
    numbers = {"": 0} | {label: number for number, label in enumerate(labels)}
    conversion.note(f"The words in {name!r} became the actions 0 to {len(labels) - 1}: {listed(labels)}.")
    for pair in look_alikes(labels):
        warn_of_spellings(table, name, texts, pair, "actions", conversion)
    codes = np.fromiter(map(numbers.__getitem__, texts), np.int64, len(texts))
    return Cells(codes, cells.gaps), {**spaces.discrete(len(labels)), "labels": labels}


def _numbers(table: Table, names: list[str], conversion: Conversion, actions_of: Splits | None) -> tuple[Cells, Space]:
    cells = table.numbers(names)
    values, asked = cells.values, conversion.options.get("discrete")
    if actions_of and values.size == table.rows and asked is not False:
        nan = _all_nan(values)
        # pandas turns integers into floats to make room for the gaps of final rows.
        if not table.is_typed or values.dtype.kind != "f" or asked or nan.any() or cells.gaps.any():
            whole = cast_exactly(np.where(nan, 0, values.reshape(-1)), np.int64)
            if whole is not None and (asked or table.is_typed or not actions_of.has_fractions(names[0])):
                return Cells(whole, cells.gaps | nan), {}
    if not table.is_typed and (floats := cast_exactly(values, np.float64)) is not None:
        values = floats
    values = values[:, None] if values.ndim == 1 else values
    space = spaces.box(values.shape[1:], values.dtype.name)
    if values.ndim == 2:
        space["names"] = [dimension for name in names for dimension in _dimension_names(name, table.shape(name))]
    if times := {name: unit for name in names if (unit := table.time_unit(name))}:
        space["times"] = times
    return Cells(values, cells.gaps), space


def _dimension_names(column: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{column}[{index}]" for index in range(shape[0])] if shape else [column]


def _one_per_row(table: Table, name: str, field: str) -> Cells:
    cells = table.numbers([name])
    if cells.values.size != table.rows:
        raise FormatError(
            f"{table.place(int(cells.gaps.argmin()), name)}: {field} should be one number a row, but has the shape "
            f"{cells.values.shape[1:]}. Give each step a row, or name another column with {with_map(field, 'COLUMN')}."
        )
    return Cells(cells.values.reshape(-1), cells.gaps)


def _read_rewards(table: Table, name: str) -> Cells:
    cells = _one_per_row(table, name, "reward")
    floats = None if table.is_typed else cast_exactly(cells.values, np.float64)
    return cells if floats is None else Cells(floats, cells.gaps)


def _read_flags(table: Table, name: str, field: str) -> Cells:
    """A column of flags as bools. In a column that marks only the rows where it holds, an empty cell is false."""
    if table.has_words(name):
        cells = table.text(name)
        values = np.array([_FLAG_WORDS.get(text.lower(), 2) for text in cells.values.tolist()])
    else:
        cells = _one_per_row(table, name, field)
        values = cells.values
    gaps = cells.gaps | (values != values)
    if (odd := (values != 0) & (values != 1) & ~gaps).any():
        row = int(odd.argmax())
        raise FormatError(
            f"{table.place(row, name)}: {cells.values[row : row + 1].tolist()[0]!r} is neither true nor false, as "
            f"{field} should be. Name another column with {with_map(field, 'COLUMN')}, or none with "
            f"{with_map(field, '')}."
        )
    flags = values == 1
    writes_false = (~flags & ~gaps).any()
    return Cells(flags, gaps & writes_false)


def read_extra(table: Table, name: str, rows: Array) -> Array:
    """A column that is no field, as an info. Gaps among numbers become NaN, if any of `rows` has one."""
    cells = table.anything(name)
    values = cells.values
    if cells.is_text:
        return values
    if cells.gaps[rows].any():
        floats = values if values.dtype.kind == "f" else cast_exactly(values, np.float64)
        if floats is None:
            return table.text(name).values
        floats[cells.gaps] = np.nan
        return floats
    if table.is_typed or values.dtype.kind == "b":
        return values
    exact = cast_exactly(values, np.int64 if values.ndim == 1 else np.float64)
    return values if exact is None else exact
