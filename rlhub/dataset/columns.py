"""A field of a view: arrays that are never copied, and where each episode starts in them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rlhub.core.trees import Array, Key
from rlhub.core.video.decoding import Wanted, decode
from rlhub.store.reader import Leaf, VideoLeaf


@dataclass(frozen=True, eq=False)
class Layout:
    """Step t of a view's episode e is row `first_rows[e] + t` of leaf `parts[e]`.

    Columns share layouts, by identity, so that a gather works out each set of rows once.
    """

    first_rows: Array
    parts: Array | None = None
    """None where there is only one leaf."""


class CodedLeaf(Leaf):
    """Rows that repeat: `array` has the number of each in a `table`. `texts` says what the table's rows stand for."""

    def __init__(self, codes: Array, table: Array, texts: Sequence[str]) -> None:
        super().__init__(codes)
        self.table, self.texts = table, texts

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.table.dtype

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.table.shape[1:]

    def take(self, rows: Array) -> Array:
        return self.table.take(self.array.take(rows), axis=0)


class _ChangedLeaf(Leaf):
    """Another leaf's rows, changed as they are read. Their dtype and shape stay."""

    def __init__(self, source: Leaf, change: Callable[[Array], Array]) -> None:
        self._source, self._change, self.remote = source, change, source.remote

    @cached_property
    def array(self) -> Array:  # type: ignore[override]
        """A copy in memory, for the fast paths that read a leaf's memory themselves."""
        return self._change(self._source.array)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._source.dtype

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self._source.row_shape

    def take(self, rows: Array) -> Array:
        return self._change(self._source.take(rows))

    def __reduce__(self) -> tuple[Any, ...]:
        return _ChangedLeaf, (self._source, self._change)


class Column:
    def __init__(self, leaves: tuple[Leaf, ...], layout: Layout) -> None:
        self.leaves, self.layout = leaves, layout
        self.dtype: np.dtype[Any] = np.result_type(*{leaf.dtype for leaf in leaves})
        self.row_shape = leaves[0].row_shape
        self.row_bytes = math.prod(self.row_shape) * self.dtype.itemsize
        self.decodes_video = type(self) is Column and any(isinstance(leaf, VideoLeaf) for leaf in leaves)
        """If so, rows are best asked for all at once. A subclass has its own way to read them."""

    @property
    def is_remote(self) -> bool:
        return any(leaf.remote for leaf in self.leaves)

    def take(self, rows: Array, episodes: Array) -> Array:
        """These rows, each from the leaf of its episode. `episodes` broadcasts against `rows`."""
        if self.layout.parts is None:
            return self.leaves[0].take(rows)
        parts = np.broadcast_to(self.layout.parts.take(episodes), rows.shape)
        values = np.empty(rows.shape + self.row_shape, self.dtype)
        videos = []
        for part, leaf in enumerate(self.leaves):
            here = parts == part
            if not isinstance(leaf, VideoLeaf) or here.all():
                values[here] = leaf.take(rows[here])
            elif here.any():  # Each part may have too few frames to keep the cores busy.
                places = map(values.reshape(-1, *self.row_shape).__getitem__, np.flatnonzero(here))
                videos.append(Wanted(leaf.track, leaf.packets(rows[here]), places))
        if videos:
            decode(videos)
        return values

    def parts_of(self, episodes: Array) -> Array:
        """The number of each episode's leaf."""
        return np.zeros_like(episodes) if self.layout.parts is None else self.layout.parts.take(episodes)

    def per_episode(self, episodes: Array) -> Array:
        """The values for these episodes, of a column that has one row for each episode."""
        return self.take(self.layout.first_rows.take(episodes), episodes)


Columns = dict[Key, Column]


def changed_column(column: Column, change: Callable[[Array], Array]) -> Column:
    """A column whose rows are changed as they are read, in the same dtype and shape."""
    return Column(tuple(_ChangedLeaf(leaf, change) for leaf in column.leaves), column.layout)


def coded(column: Column) -> tuple[Column, CodedLeaf] | None:
    """A column's codes and a leaf with their table, if all of its leaves share one."""
    first = column.leaves[0]
    if isinstance(first, CodedLeaf) and all(getattr(leaf, "table", None) is first.table for leaf in column.leaves):
        return Column(tuple(Leaf(leaf.array) for leaf in column.leaves), column.layout), first
    return None


def selected(columns: Columns, episodes: Array, skipped: Array | int = 0) -> Columns:
    """Some episodes of these columns, each without its first `skipped` rows."""
    layouts = {
        layout: Layout(layout.first_rows[episodes] + skipped, None if layout.parts is None else layout.parts[episodes])
        for layout in {column.layout for column in columns.values()}
    }
    return {key: Column(column.leaves, layouts[column.layout]) for key, column in columns.items()}


def joined(columns: Mapping[Key, Sequence[Column]]) -> Columns:
    """Each key's columns end to end."""
    layouts: dict[tuple[Layout, ...], Layout] = {}
    result = {}
    for key, pieces in columns.items():
        sources = tuple(piece.layout for piece in pieces)
        if sources not in layouts:
            parts, leaves_before = [], 0
            for piece in pieces:
                own = piece.layout.parts
                parts.append(leaves_before + (np.zeros(len(piece.layout.first_rows), np.int32) if own is None else own))
                leaves_before += len(piece.leaves)
            first_rows = np.concatenate([layout.first_rows for layout in sources])
            layouts[sources] = Layout(first_rows, np.concatenate(parts))
        result[key] = Column(tuple(leaf for piece in pieces for leaf in piece.leaves), layouts[sources])
    return result
