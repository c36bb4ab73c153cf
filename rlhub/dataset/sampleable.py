"""The steps that may be drawn, numbered from 0, so that a sampler only has to choose a number."""

import numpy as np

from rlhub.core.trees import Array, starts_of
from rlhub.dataset.gather import Steps
from rlhub.dataset.view import View, index_dtype

_STEPS_AT_ONCE = 1 << 16


def steps_with_successor(view: View, *, needs_next_action: bool = False) -> Array:
    """How many of each episode's steps can be learnt from: a last step needs a known successor, or none."""
    ends = Steps(view, np.arange(len(view.lengths)), view.lengths - 1)
    has_successor = view.final_known & (not needs_next_action)
    return np.where(has_successor | ends.terminated, view.lengths, view.lengths - 1)


class ValidIndices:
    """The steps that may be drawn: the first `counts[e]` of each episode e, held in four bytes a step.

    A step's entry holds its episode and its two flags, so that one cache miss gives all three.
    """

    def __init__(self, view: View, counts: Array) -> None:
        self.view, self.counts = view, counts
        self.size = int(counts.sum())
        self.firsts = starts_of(counts)
        self._entries = np.repeat(np.arange(len(counts), dtype=index_dtype(4 * len(counts))) << 2, counts)
        for first in range(0, self.size, _STEPS_AT_ONCE):
            entries = self._entries[first : first + _STEPS_AT_ONCE]
            steps = self._plain_steps(np.arange(first, first + len(entries)), entries)
            entries |= steps.terminated.view(np.uint8) | steps.truncated.view(np.uint8) << 1

    def _plain_steps(self, numbers: Array, entries: Array) -> Steps:
        episode = (entries >> 2).astype(np.intp)
        return Steps(self.view, episode, numbers - self.firsts.take(episode))

    def dataset_indices(self) -> Array:
        """The index in the view of each valid step."""
        index: Array = np.arange(self.size) + (self.view.starts - self.firsts).repeat(self.counts)
        return index

    def steps(self, numbers: Array) -> Steps:
        """The valid steps with these numbers."""
        entries = self._entries.take(numbers)
        steps, flags = self._plain_steps(numbers, entries), entries.astype(np.uint8)
        vars(steps).update(terminated=(flags & 1).view(bool), truncated=(flags & 2) != 0)
        return steps

    def __reduce__(self) -> tuple[type["ValidIndices"], tuple[View, Array]]:
        return ValidIndices, (self.view, self.counts)
