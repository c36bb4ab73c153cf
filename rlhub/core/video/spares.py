"""Memory for a batch's frames, from batches that are gone. The system's fresh pages cost a tenth of the decoding."""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from rlhub.core.trees import Array, aligned_bytes

_LEAST_BYTES, _MOST_BYTES = 4 << 20, 64 << 20
_SPARES: deque[Array] = deque(maxlen=4)


def spare_bytes(size: int) -> Array:
    """The caller's own, for as long as any view or tensor of it lives. It takes no lock, and so suits forks."""
    if not _LEAST_BYTES <= size <= _MOST_BYTES:
        return aligned_bytes(size)
    memory = _taken(size)
    lent = np.frombuffer(memory.data, np.uint8)  # Views of a plain slice would refer to `memory`, and not to the slice.
    weakref.finalize(lent, _SPARES.append, memory)
    return lent


def _taken(size: int) -> Array:
    with suppress(IndexError):  # Another thread took the last.
        for _ in range(len(_SPARES)):
            if len(memory := _SPARES.popleft()) == size:
                return memory
            _SPARES.append(memory)
    return aligned_bytes(size)
