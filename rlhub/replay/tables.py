"""Copying a view's columns to a device, each as one table in the view's own order."""

import math
from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch

from rlhub.core.episode import SEEN
from rlhub.core.trees import Key
from rlhub.dataset.columns import Column, Layout, coded
from rlhub.dataset.gather import Steps, scan
from rlhub.dataset.view import View

_BYTES_AT_ONCE = 16 << 20


def can_index(column: Column) -> bool:
    """torch cannot index text, nor unsigned integers wider than a byte. A stream is never fetched whole for it."""
    return (column.dtype.kind in "bif" or column.dtype == np.uint8) and not column.is_remote


def torch_dtype(column: Column) -> torch.dtype:
    return torch.from_numpy(np.empty(0, column.dtype)).dtype


def row_count(view: View, key: Key) -> int:
    """A table has a row a step. Observations have one more after each episode."""
    return view.size + len(view.lengths) * (key[:1] in SEEN)


def table_bytes(view: View, key: Key, dtype: torch.dtype) -> int:
    """What a column takes in a `DeviceView`, where a coded one stays coded."""
    if found := coded(view.columns[key]):
        return row_count(view, key) * found[0].row_bytes + found[1].table.size * dtype.itemsize
    return row_count(view, key) * math.prod(view.columns[key].row_shape) * dtype.itemsize


def layouts(view: View, keys: Iterable[Key]) -> dict[Key, Layout]:
    """Where the episodes start in each key's table. The view may be on the host or on a device."""
    steps, observations = Layout(view.starts), Layout(view.starts + view.xp.arange(len(view.lengths)))
    return {key: observations if key[:1] in SEEN else steps for key in keys}


def copied(view: View, key: Key, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A column's table, which passes through the host's memory a few megabytes at a time."""
    table = torch.empty((row_count(view, key), *view.columns[key].row_shape), dtype=dtype, device=device)
    first_rows = layouts(view, [key])[key].first_rows
    for steps in chain(scan(view, [key]), _final_rows(view, key) if key[:1] in SEEN else ()):
        rows = torch.from_numpy(first_rows.take(steps.episode) + steps.step).to(device)
        table[rows] = torch.from_numpy(steps.column(key)).to(dtype).to(device)
    return table


def _final_rows(view: View, key: Key) -> Iterable[Steps]:
    runs = math.ceil(len(view.lengths) * view.columns[key].row_bytes / _BYTES_AT_ONCE)
    return (Steps(view, part, view.lengths[part]) for part in np.array_split(np.arange(len(view.lengths)), runs or 1))
