"""The steps that may be drawn, numbered from 0, so that a sampler only has to choose a number."""

import numpy as np

from rlhub.core.trees import Array, starts_of
from rlhub.dataset.gather import Steps
from rlhub.dataset.view import View, index_dtype

_RUN = 1 << 16


def steps_with_successor(view: View, *, needs_next_action: bool = False) -> Array:
    """How many of each episode's steps can be learnt from: a last step needs a known successor, or none."""
    ends = Steps(view, np.arange(len(view.lengths)), view.lengths - 1)
    has_successor = view.final_known & (not needs_next_action)
    counts: Array = view.lengths - ~(has_successor | ends.terminated)
    return counts


class Drawable:
    """The first `counts[e]` steps of each episode e, in four bytes a step.

    A step's entry holds its episode and its two flags, so that one cache miss gives all three.
    """

    def __init__(self, view: View, counts: Array) -> None:
        self.view, self.counts = view, counts
        self.size = int(counts.sum())
        self.firsts = starts_of(counts)
        self._entries = np.repeat(np.arange(len(counts), dtype=index_dtype(4 * len(counts))) << 2, counts)
        for first in range(0, self.size, _RUN):
            entries = self._entries[first : first + _RUN]
            steps = self._plain_steps(np.arange(first, first + len(entries)), entries)
            entries |= steps.terminated.view(np.uint8) | steps.truncated.view(np.uint8) << 1

    def _plain_steps(self, numbers: Array, entries: Array) -> Steps:
        episode = (entries >> 2).astype(np.intp)
        return Steps(self.view, episode, numbers - self.firsts.take(episode))

    def steps(self, numbers: Array) -> Steps:
        entries = self._entries.take(numbers)
        steps, flags = self._plain_steps(numbers, entries), entries.astype(np.uint8)
        vars(steps).update(terminated=(flags & 1).view(bool), truncated=(flags & 2) != 0)
        return steps

    def __reduce__(self) -> tuple[type["Drawable"], tuple[View, Array]]:
        return Drawable, (self.view, self.counts)
