"""Sampling frames that are not in the page cache.

Left alone, each row is a page fault that waits for the disk, and for megabytes around the row that the system
guesses will be wanted. Naming a batch's rows first lets the disk fetch just those, all at once.
"""

import mmap

import numpy as np

from rlhub.core.trees import Array
from rlhub.dataset.columns import Column
from rlhub.store.reader import StoredLeaf

try:
    import resource
except ImportError:
    CAN_ADVISE = False
else:
    CAN_ADVISE = hasattr(mmap, "MADV_WILLNEED")

_QUIET_TAKES = 4


class ReadingAhead(Column):
    """Advice costs about as much as copying a cached row, so it stops once the process reads nothing from disk."""

    def __init__(self, inner: Column) -> None:
        super().__init__(inner.leaves, inner.layout)
        self._inner, self._disk_reads, self._quiet_takes = inner, 0, 0
        self._mappings = [leaf.mapping if isinstance(leaf, StoredLeaf) else None for leaf in self.leaves]

    def take(self, rows: Array, episodes: Array) -> Array:
        if self._quiet_takes < _QUIET_TAKES:
            self._advise(rows, episodes)
        values = self._inner.take(rows, episodes)
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before, self._disk_reads = self._disk_reads, usage.ru_inblock + usage.ru_majflt
        self._quiet_takes = self._quiet_takes + 1 if self._disk_reads == before else 0
        return values

    def _advise(self, rows: Array, episodes: Array) -> None:
        parts = np.broadcast_to(0 if self.layout.parts is None else self.layout.parts.take(episodes), rows.shape)
        for part, row in zip(parts.ravel().tolist(), rows.ravel().tolist(), strict=True):
            if mapping := self._mappings[part]:
                into_page = row * self.row_bytes % mmap.PAGESIZE
                mapping.madvise(mmap.MADV_WILLNEED, row * self.row_bytes - into_page, into_page + self.row_bytes)
