"""A gather that asks for rows well before it copies them. NumPy's waits for memory on each one."""

import numpy as np

from rlhub.core.numba_kernels import copy_bytes, kernel, prefetch
from rlhub.core.trees import Array

_ROWS_AHEAD = 32


@kernel
def copy_rows(out: Array, width: int, leaves: Array, parts: Array, rows: Array) -> None:
    """Copy rows of `width` bytes into `out`.

    `leaves` has each leaf's address and row count, and `parts` each row's leaf, or nothing if there is one.
    """
    to, count = np.int64(out.ctypes.data), len(rows)
    addresses = np.empty(count + _ROWS_AHEAD, np.int64)
    for n in range(count):
        part = parts[n] if len(parts) else 0
        if not 0 <= rows[n] < leaves[part, 1]:
            raise IndexError("a row lies outside its column")
        addresses[n] = leaves[part, 0] + rows[n] * width
    addresses[count:] = to
    for n in range(count):
        for offset in range(0, min(width, 256), 64):
            prefetch(addresses[n + _ROWS_AHEAD] + offset)
        prefetch(addresses[n + _ROWS_AHEAD] + width - 1)
        if 16 <= width <= 256:  # Copies of a fixed size need no call.
            for offset in range(0, width - 16, 16):
                copy_bytes(to + offset, addresses[n] + offset, 16)
            copy_bytes(to + width - 16, addresses[n] + width - 16, 16)
        else:
            copy_bytes(to, addresses[n], width)
        to += width
