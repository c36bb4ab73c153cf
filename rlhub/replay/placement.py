"""Where a buffer's bulky columns are read from and into: recycled host memory, or a device's own."""

import warnings
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rlhub.core.episode import ACTION, OBSERVATION
from rlhub.core.trees import Array, Key, aligned_bytes
from rlhub.dataset.columns import CodedLeaf, Column
from rlhub.dataset.view import View
from rlhub.replay import readahead, tables
from rlhub.store.reader import WIDE_ROW_BYTES, BlobLeaf, Leaf

COMPILED_FROM_STEPS = 100_000
"""Smaller views stay in the processor's cache, and are not worth the half second that Numba takes to load."""
_NO_PARTS = np.empty(0, np.int32)


class _Recycler:
    """Fresh memory costs a page fault for every 4 kB, which takes longer than copying frames into it.

    So memory is used again, but only once the last array or tensor over it has been garbage-collected.
    """

    def __init__(self) -> None:
        self._free: deque[Array] = deque(maxlen=4)

    def lease(self, size: int) -> Array:
        if size < 1 << 17:  # The allocator keeps such blocks at hand by itself.
            return np.empty(size, np.uint8)
        try:
            memory = self._free.pop()
        except IndexError:  # Asking first would not do, since buffers that share a column each have a thread.
            memory = None
        if memory is None or not size <= len(memory) <= 2 * size:
            memory = aligned_bytes(size)
        # Every view of this array keeps it alive, because its own base is no array.
        lease = np.frombuffer(memory.data[:size], np.uint8)
        weakref.finalize(lease, self._free.append, memory).atexit = False
        return lease


class _WideColumn(Column):
    """Frames from one store, copied on all of torch's threads."""

    def __init__(self, column: Column) -> None:
        super().__init__(column.leaves, column.layout)
        self._recycler, array = _Recycler(), column.leaves[0].array
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch has no read-only tensors. This one is only read.
            self._bytes = torch.from_numpy(array.reshape(len(array), -1).view(np.uint8))

    def take(self, rows: Array, episodes: Array) -> Array:
        out = self._recycler.lease(rows.size * self.row_bytes)
        table = torch.from_numpy(out).view(rows.size, self.row_bytes)
        torch.index_select(self._bytes, 0, torch.from_numpy(rows.reshape(-1)), out=table)
        return out.view(self.dtype).reshape(rows.shape + self.row_shape)


class _CompiledColumn(Column):
    def __init__(self, column: Column) -> None:
        from rlhub.replay.kernels import copy_rows

        super().__init__(column.leaves, column.layout)
        self._copy_rows, self._recycler = copy_rows, _Recycler()
        self._leaves = np.array([(leaf.array.ctypes.data, len(leaf.array)) for leaf in self.leaves], np.int64)
        self.take(np.empty(0, np.int64), np.empty(0, np.int64))  # Compiles now, and not during the first batch.

    def take(self, rows: Array, episodes: Array) -> Array:
        out, parts = self._recycler.lease(rows.size * self.row_bytes), self.layout.parts
        parts = _NO_PARTS if parts is None else np.broadcast_to(parts.take(episodes), rows.shape).flatten()
        self._copy_rows(out, self.row_bytes, self._leaves, parts, rows.reshape(-1))
        return out.view(self.dtype).reshape(rows.shape + self.row_shape)


def on_host(view: View, keys: Iterable[Key]) -> View:
    """The view with a faster gather for these columns, where there is one."""
    columns = dict(view.columns)
    for key in keys:
        column = view.columns[key]
        if column.is_remote:
            continue
        arrays = [leaf.array for leaf in column.leaves if not isinstance(leaf, BlobLeaf | CodedLeaf)]
        is_plain = len(arrays) == len(column.leaves) and all(
            a.dtype == column.dtype and a.flags.c_contiguous for a in arrays
        )
        if not is_plain or column.dtype.hasobject or column.row_bytes <= 8:  # NumPy has its own fast path for these.
            continue
        if column.row_bytes >= WIDE_ROW_BYTES and len(arrays) == 1:
            columns[key] = _WideColumn(column)
        elif view.size >= COMPILED_FROM_STEPS or column.row_bytes >= WIDE_ROW_BYTES:
            columns[key] = _CompiledColumn(column)
        if column.row_bytes >= WIDE_ROW_BYTES and readahead.CAN_ADVISE:
            columns[key] = readahead.ReadingAhead(columns[key])
    return replace(view, columns=columns, store=None)


@dataclass(frozen=True)
class DeviceRows:
    """Rows still to be taken on the device, which happens on the consumer's thread and stream."""

    table: torch.Tensor
    rows: Array


class _DeviceLeaf(Leaf):
    def __init__(self, table: torch.Tensor, like: Leaf) -> None:
        super().__init__(like.take(np.empty(0, np.int64)))
        self._table = table

    def take(self, rows: Array) -> Any:
        return DeviceRows(self._table, rows)


def free_bytes(device: torch.device) -> int:
    """How much a device has room for. The CPU reads the memory map itself, so it counts as having none."""
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    if device.type == "mps":
        return int(torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    return 0


def on_device(view: View, keys: Iterable[Key], device: torch.device, dtype: torch.dtype | None) -> View | None:
    """The view with its observations and actions copied to the device, if they take half its room at most."""
    resident = [key for key in keys if key[:1] in (OBSERVATION, ACTION) and tables.can_index(view.columns[key])]
    needed = sum(tables.row_count(view, key) * view.columns[key].row_bytes for key in resident)
    if not 0 < 2 * needed <= free_bytes(device):
        return None
    layouts, columns = tables.layouts(view, resident), dict(view.columns)
    for key in resident:
        stored = tables.torch_dtype(view.columns[key])
        # Apple's GPUs have no float64.
        kept = dtype if device.type == "mps" and stored == torch.float64 and dtype else stored
        leaf = _DeviceLeaf(tables.copied(view, key, kept, device), view.columns[key].leaves[0])
        columns[key] = Column((leaf,), layouts[key])
    return replace(view, columns=columns, store=None)
