"""What `estimate` needs of a view on a device. If it fits, it stays there for the next call."""

from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from rlhub.core.episode import OBSERVATION, REWARD
from rlhub.core.trees import Array
from rlhub.dataset.view import View
from rlhub.values.rows import Rows
from rlhub.values.transfers import Piece, streamed, torch_dtype

_PIECE_BYTES = 1 << 20
"""Small batches are read and sent several at a time, up to this size."""
_STEP_BYTES = 64
"""About what a step takes while it is scanned: its signals, its values and its result."""


class Signals(NamedTuple):
    """All that an estimator needs besides the values."""

    reward: Tensor
    terminated: Tensor
    done: Tensor
    rows: Tensor
    """Each step's place among the known observations."""
    invalid: Tensor
    """The numbers of the steps that would bootstrap from an unknown observation."""
    invalid_on_host: Array


def free_bytes(device: torch.device) -> int:
    """What torch could allocate on a GPU. Any other device counts as having no room to spare."""
    if device.type != "cuda":
        return 0
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class Placed:
    """A view's known observations and its signals, for one device. It does not keep the view alive."""

    def __init__(self, view: View, device: torch.device) -> None:
        counts = view.lengths + view.final_known
        columns = {key: view.columns[key] for key in view.keys_under(OBSERVATION)}
        self._fields = {key: Rows(c, counts, np.float32 if c.dtype.kind == "f" else None) for key, c in columns.items()}
        self.signals: Signals | None = None
        self.device, self.room, self.count = device, free_bytes(device), int(counts.sum())
        self.row_bytes = max(1, sum(rows.row_bytes for rows in self._fields.values()))
        has_text = any(rows.dtype.hasobject for rows in self._fields.values())
        self.fits = not has_text and 4 * self.count * (self.row_bytes + _STEP_BYTES) <= self.room
        self._tables = {key: self._empty_table(rows) for key, rows in self._fields.items() if self.fits}
        self._held = 0
        """How many of the tables' rows are filled."""

        # Apple's GPUs have no float64, and a GPU may lack the room even for a few numbers a step.
        lacks_dtype = device.type == "mps" and view.columns[REWARD].dtype == np.float64
        self.scan_device = torch.device("cpu") if lacks_dtype or 0 < self.room < view.size * _STEP_BYTES else device

    def observations(self, start: int, batch_size: int) -> Generator[Piece, None, None]:
        """From `start` on, as whole batches but for the last. A piece is the caller's own, and may be changed."""
        size = batch_size * max(1, _PIECE_BYTES // (batch_size * self.row_bytes))
        parts = [range(first, min(first + size, self.count)) for first in range(start, self.count, size)]
        unread = [part for part in parts if part.stop > self._held]
        for part in parts[: len(parts) - len(unread)]:
            yield {key: table[part.start : part.stop].clone() for key, table in self._tables.items()}
        if not unread:
            return
        with closing(streamed(self._fields, unread, self.device)) as pieces:
            for part, piece in zip(unread, pieces, strict=True):
                if self.fits:
                    for key, table in self._tables.items():
                        table[part.start : part.stop] = piece[key]
                    self._held = part.stop
                yield piece

    @torch.inference_mode(False)  # Or a later call, outside that mode, could not go on filling it.
    def _empty_table(self, rows: Rows) -> Tensor:
        return torch.empty((self.count, *rows.row_shape), dtype=torch_dtype(rows), device=self.device)


_resident: dict[torch.device, WeakKeyDictionary[View, Placed]] = {}
"""At most one view for each device."""


def placed(view: View, device: torch.device) -> Placed:
    kept = _resident.setdefault(device, WeakKeyDictionary())
    if (data := kept.get(view)) is None:
        kept.clear()
        data = Placed(view, device)
        if data.fits:
            kept[view] = data
    return data
