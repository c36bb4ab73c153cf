"""A shuffle that gives the order of `Generator.shuffle`, and prefetches the memory of each swap.

NumPy's own waits for memory on every swap. In process time it took 24 ns an item against 8 here for a million items,
and 72 ns against 13 for ten million. Sampling a small transition takes about 140 ns, so an epoch would feel it.
"""

import numpy as np

from rlhub.core.numba_kernels import kernel, prefetch
from rlhub.core.trees import Array

_SWAPS_AHEAD = 32
_WORDS_AT_ONCE = 1 << 14


@kernel
def _swap_down(order: Array, last: int, randoms: Array) -> int:
    """Fisher-Yates from `last` downwards, as far as these numbers reach. Returns where to go on."""
    places, count, mask = np.zeros(len(randoms) + _SWAPS_AHEAD, np.int64), 0, 2**32 - 1
    for random in randoms:
        if count == last:
            break
        while mask >> 1 >= last - count:
            mask >>= 1
        places[count] = random & mask
        count += places[count] <= last - count  # A number that is too large is drawn again.
    for n in range(count):
        prefetch(np.int64(order.ctypes.data) + order.itemsize * places[n + _SWAPS_AHEAD])
        order[last - n], order[places[n]] = order[places[n]], order[last - n]
    return last - count


def shuffle(order: Array, bits: np.random.PCG64) -> None:
    """For fewer than 2 ** 32 items."""
    last = len(order) - 1
    while last > 0:
        last = _swap_down(order, last, bits.random_raw(_WORDS_AT_ONCE).astype("<u8", copy=False).view("<u4"))
