"""Reading a video's rows in order, a few at a time, without going back to the key frame for each."""

import math
import weakref

import numpy as np

from rlhub.core.trees import Array
from rlhub.core.video.decoding import Wanted, decode
from rlhub.core.video.packets import Track
from rlhub.errors import RlhubError

_WINDOW_BYTES, _MOST_WINDOWS = 64 << 20, 4
_WINDOWS: dict[int, tuple[int, Array]] = {}
"""The first row and the frames that each of the latest scans has decoded ahead. None is ever changed."""


class Scan:
    """Notices that each read goes on from the last, and then decodes ahead, twice as far each time.

    It takes no lock. Threads that race may decode too much or too little ahead, but never get other frames.
    """

    def __init__(self) -> None:
        self._last = (0, -math.inf)
        weakref.finalize(self, _WINDOWS.pop, id(self), None)

    def frames(self, rows: Array, packets: Array, track: Track) -> Array | None:
        """The frames of these rows, or None if they are no part of a scan. `packets` has each row's packet."""
        if not rows.size:
            return None
        low, high = int(rows.min()), int(rows.max())
        (last_low, last_high), self._last = self._last, (low, high)
        dtype, shape = track.layout
        first, window = _WINDOWS.pop(id(self), (0, np.empty((0, *shape), dtype)))
        if not first <= low <= high < first + len(window):
            most, span = _WINDOW_BYTES // (math.prod(shape) * dtype.itemsize), high + 1 - low
            # A scan of steps passes over each episode's final row.
            if not (last_low <= low <= last_high + 2 and high > last_high and span <= min(2 * rows.size, most // 2)):
                return None
            known = window[low - first :] if low >= first else window[:0]
            wanted = packets[low : low + min(2 * max(span, len(window)), most)].astype(np.int64)
            first, window = low, np.empty((len(wanted), *shape), dtype)
            window[: len(known)] = known
            try:
                decode([Wanted(track, wanted[len(known) :], window[len(known) :])])
            except RlhubError:  # It may be in a frame that nobody asks for.
                return None
        _WINDOWS[id(self)] = first, window
        for oldest in list(_WINDOWS)[:-_MOST_WINDOWS]:
            _WINDOWS.pop(oldest, None)
        return window.take(rows - first, axis=0)
