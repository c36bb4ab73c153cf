"""Reading a column from front to back. Rows that lie side by side in a store are copied in one piece."""

from typing import Any

import numpy as np

from rlhub.core.threads import in_runs
from rlhub.core.trees import Array, aligned_bytes, starts_of
from rlhub.dataset.columns import Column
from rlhub.store.reader import Leaf, StoredLeaf

_SHORT_RUN_BYTES = 512
"""Where runs are shorter than this on average, one gather takes less time than a copy for each."""
_THREAD_BYTES = 1 << 20
"""The least that is worth handing to another thread."""


class Rows:
    """The first `counts[e]` rows of each episode e, laid end to end, in `dtype` if that is given."""

    def __init__(self, column: Column, counts: Array, dtype: Any = None) -> None:
        self.dtype: np.dtype[Any] = column.dtype if dtype is None else np.dtype(dtype)
        self.row_shape = column.row_shape
        self.row_bytes = column.row_bytes // column.dtype.itemsize * self.dtype.itemsize
        self._column, total = column, int(counts.sum())

        first_rows, parts = column.layout.first_rows, column.layout.parts
        parts = np.zeros(len(counts), np.int32) if parts is None else parts
        begins_run = np.ones(len(counts), bool)
        begins_run[1:] = (first_rows[1:] != first_rows[:-1] + counts[:-1]) | (parts[1:] != parts[:-1])
        self._episodes = np.flatnonzero(begins_run)
        """The first episode of each run."""
        self._edges = np.append(starts_of(counts)[self._episodes], total)
        self._shifts, self._parts = first_rows[self._episodes] - self._edges[:-1], parts[self._episodes]
        is_raw = all(type(leaf) in (Leaf, StoredLeaf) for leaf in column.leaves) and not self.dtype.hasobject
        self._copies_runs = is_raw and total * self.row_bytes >= _SHORT_RUN_BYTES * len(self._episodes)

    def read(self, start: int, stop: int) -> Array:
        """These rows, in an array of their own."""
        if not self._copies_runs:
            return self._gathered(start, stop).astype(self.dtype, copy=False)
        out = aligned_bytes((stop - start) * self.row_bytes).view(self.dtype).reshape(stop - start, *self.row_shape)
        self._copy(out, start)
        return out

    def read_into(self, out: Array, start: int) -> None:
        """On several threads, since one cannot keep up with a GPU."""
        if self._copies_runs:
            least = 1 + _THREAD_BYTES // max(self.row_bytes, 1)
            in_runs(lambda part: self._copy(out[part.start : part.stop], start + part.start), len(out), least=least)
        else:
            out[...] = self._gathered(start, start + len(out))

    def _runs(self, start: int, stop: int) -> tuple[slice, Array]:
        """The runs that hold these rows, and their edges, cut to fit."""
        first, end = np.searchsorted(self._edges, start, "right") - 1, np.searchsorted(self._edges, stop)
        return slice(first, end), self._edges[first : end + 1].clip(start, stop)

    def _copy(self, out: Array, start: int) -> None:
        runs, edges = self._runs(start, start + len(out))
        arrays, bounds = [leaf.array for leaf in self._column.leaves], edges.tolist()
        for part, shift, low, high in zip(
            self._parts[runs].tolist(), self._shifts[runs].tolist(), bounds[:-1], bounds[1:], strict=True
        ):
            out[low - start : high - start] = arrays[part][low + shift : high + shift]

    def _gathered(self, start: int, stop: int) -> Array:
        runs, edges = self._runs(start, stop)
        lengths = np.diff(edges)
        rows = np.arange(start, stop) + self._shifts[runs].repeat(lengths)
        return self._column.take(rows, self._episodes[runs].repeat(lengths))
