"""A whole table, gathered batch by batch: its rows may come in any order, so no episode is known before the last."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core.guesses import with_option
from rlhub.core.trees import Array, cast_exactly, starts_of
from rlhub.errors import FormatError

from .cells import NO_VALUE, Cells, Notation, advice, filled, is_number, parsed, words

MEMORY_BYTES = 256 << 20
_SLAB_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Consecutive rows of one file. Nested fields have slashes in their names."""

    columns: dict[str, Cells]
    file: str
    lines: Array
    """Each row's number in its file, from 1."""
    is_typed: bool = False
    """Whether the file states its dtypes. In text, 1 and 1.0 are one value."""
    is_frame: bool = False
    """Whether the rows are those of a DataFrame, and not of a file."""
    notation: Notation = field(default_factory=Notation)
    labels: Mapping[str, list[str]] = field(default_factory=dict)
    """For each column of declared classes, what its numbers stand for."""
    categories: frozenset[str] = frozenset()
    """The columns that the file declares to be categorical."""
    times: Mapping[str, str] = field(default_factory=dict)
    """NumPy's dtype for each column whose numbers are dates or durations."""
    shard_of: str | None = None


class _Scratch:
    """Room for arrays: in memory at first, and then in temporary files without a name."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self.used = folder, 0
        self._free: Array = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if dtype.hasobject:
            return np.full(shape, "", object)
        size = math.prod(shape) * dtype.itemsize
        self.used += size
        if self.used <= MEMORY_BYTES:
            return np.zeros(shape, dtype)
        if size > len(self._free):
            self._free = _mapped(max(size, _SLAB_BYTES), self._folder)
        room, self._free = self._free[:size], self._free[size + -size % 64 :]
        return room.view(dtype).reshape(shape)

    def kept(self, values: Array) -> Array:
        if self.used + values.nbytes <= MEMORY_BYTES or values.dtype.hasobject:
            self.used += values.nbytes
            return values
        copy = self.zeros(values.shape, values.dtype)
        copy[...] = values
        return copy


def _mapped(size: int, folder: Path | None) -> Array:
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # A full disk under a sparse map would kill the process.
            os.posix_fallocate(file.fileno(), 0, size)
        return np.asarray(np.memmap(file, np.uint8, "r+", shape=size))


class Table:
    """Columns by name over all batches. A batch that lacks a column has gaps there."""

    def __init__(self, scratch: Path | None) -> None:
        self._batches: list[Batch] = []
        self._scratch = _Scratch(scratch)
        self.names: dict[str, None] = {}
        self.labels: dict[str, list[str]] = {}
        """The labels of each column of declared classes, in one numbering for all files."""
        self.categories: set[str] = set()
        self.rows = 0

    def append(self, batch: Batch) -> None:
        if not batch.columns.keys() <= self.names.keys():
            # Another file may write the same names in another letter case.
            known = {name.lower(): name for name in self.names if name not in batch.columns}
            names = {name: known.pop(name.lower(), name) for name in batch.columns}
            columns = {names[name]: cells for name, cells in batch.columns.items()}
            labels = {names[name]: own for name, own in batch.labels.items()}
            times = {names[name]: unit for name, unit in batch.times.items()}
            categories = frozenset(names[name] for name in batch.categories if name in names)
            batch = replace(batch, columns=columns, labels=labels, times=times, categories=categories)
            self.names |= dict.fromkeys(batch.columns)
        self.categories |= batch.categories
        if len(batch.lines):
            columns = {name: Cells(self._scratch.kept(c.values), c.gaps) for name, c in batch.columns.items()}
            self._batches.append(replace(batch, columns=columns))
            self.rows += len(batch.lines)

    def number_classes(self, first: Callable[[str], list[str]]) -> None:
        """Give each declared label one number in all files. `first` has the labels that a column starts with."""
        for name in dict.fromkeys(name for batch in self._batches for name in batch.labels):
            numbers = {label: number for number, label in enumerate(first(name))}
            for start, batch, cells in self._parts(name):
                if (own := batch.labels.get(name)) is None:
                    raise FormatError(
                        f"{self.place(start, name)}: other files declare labels for this column, and this one has "
                        "none, so they cannot be matched. Write all files with the same features."
                    )
                gaps = cells.gaps | (cells.values == -1)  # That stands for no label.
                if (beyond := ~gaps & ((cells.values < 0) | (cells.values >= len(own)))).any():
                    raise FormatError(
                        f"{self.place(start + int(beyond.argmax()), name)} is none of its {len(own)} declared "
                        "classes. Correct the value, or the list of labels."
                    )
                codes = np.array([numbers.setdefault(label, len(numbers)) for label in own] + [0], np.int64)
                batch.columns[name] = Cells(codes[np.where(gaps, -1, cells.values)], gaps)
            self.labels[name] = list(numbers)

    @cached_property
    def _starts(self) -> Array:
        return starts_of([len(batch.lines) for batch in self._batches])

    @property
    def is_typed(self) -> bool:
        return all(batch.is_typed for batch in self._batches)

    @property
    def is_frame(self) -> bool:
        return all(batch.is_frame for batch in self._batches)

    @property
    def is_sharded(self) -> bool:
        """Whether the layout says which files continue each other."""
        return all(batch.shard_of is not None for batch in self._batches)

    def files(self) -> tuple[list[str], Array]:
        """The files, and which of them each row is from. The shards of a split count as one."""
        numbers: dict[str, int] = {}
        of_batches = [numbers.setdefault(batch.shard_of or batch.file, len(numbers)) for batch in self._batches]
        return list(numbers), np.repeat(np.array(of_batches, np.int32), np.diff(self._starts, append=self.rows))

    def place(self, row: int, name: str) -> str:
        """What an error calls a cell."""
        number = int(np.searchsorted(self._starts, row, "right")) - 1
        batch = self._batches[number]
        line = batch.lines[row - self._starts[number]]
        return f"{batch.file}, {'row' if batch.is_typed else 'line'} {line}, column {name!r}"

    def _parts(self, name: str) -> Iterator[tuple[int, Batch, Cells]]:
        for start, batch in zip(self._starts.tolist(), self._batches, strict=True):
            if name in batch.columns and not batch.columns[name].gaps.all():
                yield start, batch, batch.columns[name]

    def is_missing(self, row: int, name: str) -> bool:
        """Whether the file that holds this row has no value at all in a column."""
        file = self._batches[int(np.searchsorted(self._starts, row, "right")) - 1].file
        return all(batch.file != file for _, batch, _ in self._parts(name))

    def is_empty(self, name: str) -> bool:
        return not any(self._parts(name))

    def has_words(self, name: str) -> bool:
        """Whether the column holds words or bytes, and nothing like a number."""
        found: set[Any] = set()
        for _, batch, cells in self._parts(name):
            if not cells.is_text:
                return False
            distinct = set(cells.values.tolist()) - NO_VALUE
            if any(isinstance(text, str) and is_number(text) for text in distinct):
                return False
            if _as_numbers(filled(np.array(list(distinct), object)), batch.notation) is None:
                found |= distinct
        return bool(found)

    def has_only_numbers(self, name: str) -> bool:
        """Unlike `numbers`, it leaves text as it is written."""
        return all(not c.is_text or _as_numbers(c, batch.notation) is not None for _, batch, c in self._parts(name))

    def is_typed_text(self, name: str) -> bool:
        """Whether the file states that a column is text, and it has not been read as numbers yet."""
        return self.is_typed and any(cells.is_text for _, _, cells in self._parts(name))

    def time_unit(self, name: str) -> str | None:
        """NumPy's dtype for a column of dates or durations."""
        first = None
        for start, batch, _ in self._parts(name):
            unit = batch.times.get(name)
            if unit != (first := first or unit) and unit:
                raise FormatError(
                    f"{self.place(start, name)}: from here on are {unit} values, and the rows above have {first}. "
                    "Write all files with one unit of time."
                )
        return first

    def text(self, name: str) -> Cells:
        """The column as words, whatever it holds."""
        parts = [(start, cells if cells.is_text else _as_words(cells)) for start, _, cells in self._parts(name)]
        return self._joined({name: parts}, flat=False) if parts else words([""] * self.rows)

    def anything(self, name: str) -> Cells:
        """The column as numbers if it was read as numbers throughout, and else as words."""
        parts = [(start, cells) for start, _, cells in self._parts(name)]
        if any(cells.is_text for _, cells in parts) or len({cells.values.shape[1:] for _, cells in parts}) > 1:
            return self.text(name)
        try:
            return self._joined({name: parts}, flat=False)
        except FormatError:
            return self.text(name)

    def numbers(self, names: Sequence[str]) -> Cells:
        """One column in its own shape, or several side by side. A row has a gap if any of them has."""
        return self._joined({name: self._numeric_parts(name) for name in names}, flat=len(names) > 1)

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of one cell of a column of numbers."""
        return next((cells.values.shape[1:] for _, cells in self._numeric_parts(name)), ())

    def gaps(self, name: str) -> Array:
        gaps = np.ones(self.rows, bool)
        for start, _, cells in self._parts(name):
            gaps[start : start + len(cells.gaps)] = cells.gaps
        return gaps

    def _numeric_parts(self, name: str) -> list[tuple[int, Cells]]:
        parts: list[tuple[int, Cells]] = []
        for start, batch, cells in self._parts(name):
            numbers = _as_numbers(cells, batch.notation) if cells.is_text else cells
            if numbers is None:
                raise self._bad_cell(
                    name, start, cells, batch.notation, parts[0][1].values.shape[1:] if parts else None
                )
            batch.columns[name] = numbers
            if not numbers.gaps.all():
                parts.append((start, numbers))
        return parts

    def _bad_cell(
        self, name: str, start: int, cells: Cells, notation: Notation, first: tuple[int, ...] | None
    ) -> FormatError:
        """The first cell that is no number, or not of the shape `first`."""
        for row, text in enumerate(cells.values.tolist()):
            if text in NO_VALUE:
                continue
            place = self.place(start + row, name)
            alone = parsed([text], notation) if isinstance(text, str) else cells
            if alone.is_text:
                shown = text if len(text) < 60 else f"{text[:28]} \u2026 {text[-28:]}"
                return FormatError(f"{place}: {shown!r} is not a number or a vector. {advice(str(text))}")
            first = alone.values.shape[1:] if first is None else first
            if alone.values.shape[1:] != first:
                return _other_shape(place, alone.values.shape[1:], first)
        return FormatError(
            f"{self.place(start, name)}: from here on, numbers are written in more than one way. "
            f"Make them alike, or name the decimal mark with {with_option('decimal', ',')} or "
            f"{with_option('decimal', '.')}."
        )

    def _joined(self, columns: Mapping[str, list[tuple[int, Cells]]], *, flat: bool) -> Cells:
        shapes = {name: parts[0][1].values.shape[1:] if parts else () for name, parts in columns.items()}
        dtypes = {cells.values.dtype for parts in columns.values() for _, cells in parts}
        dtype = np.result_type(*dtypes) if dtypes else np.dtype(np.float64)
        if dtype.kind == "f" and len(columns) == 1 and not self.is_typed:
            # Only the batches with very long whole numbers were read as integers.
            dtype = max((one for one in dtypes if one.kind in "iu"), key=str, default=dtype)
            if any(cast_exactly(c.values, dtype) is None for parts in columns.values() for _, c in parts):
                dtype = np.result_type(*dtypes)
        shape = (sum(map(math.prod, shapes.values())),) if flat else next(iter(shapes.values()))
        values, gaps = self._scratch.zeros((self.rows, *shape), dtype), np.zeros(self.rows, bool)
        left = 0
        for name, parts in columns.items():
            width = math.prod(shapes[name])
            room = values.reshape(self.rows, -1)[:, left : left + width]
            for start, cells in parts:
                exact = cast_exactly(cells.values, dtype)
                if cells.values.shape[1:] != shapes[name]:
                    raise _other_shape(self.place(start, name), cells.values.shape[1:], shapes[name])
                if exact is None:
                    raise FormatError(
                        f"{self.place(start, name)}: from here on are whole numbers too large for {dtype}, which "
                        "the field's other values need. Leave the column out with map=."
                    )
                room[start : start + len(exact)] = exact.reshape(len(exact), -1)
            gaps |= self.gaps(name)
            left += width
        return Cells(values, gaps)


def _other_shape(place: str, shape: tuple[int, ...], before: tuple[int, ...]) -> FormatError:
    now, earlier = (f"a vector of shape {one}" if one else "one number" for one in (shape, before))
    hint = (
        f" If each is an episode, {with_option('rows', 'episodes')} reads that from parquet, JSON or CSV."
        if shape and before
        else ""
    )
    return FormatError(f"{place}: this is {now}, but the rows above have {earlier}. Give all rows one shape.{hint}")


def _as_numbers(cells: Cells, notation: Notation) -> Cells | None:
    texts = cells.values.tolist()
    if NO_VALUE.issuperset(texts):
        return filled(np.empty(0), np.ones(len(texts), bool))
    if not all(isinstance(text, str) for text in texts):
        return None
    numbers = parsed(texts, notation)
    return None if numbers.is_text else numbers


def _as_words(cells: Cells) -> Cells:
    texts = [str(value).removesuffix(".0") for value in cells.values.tolist()]
    return words(["" if gap else text for text, gap in zip(texts, cells.gaps, strict=True)])
