"""Episodes that follow each other in the same files, as one block. One by one, short ones cost more than their data."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rlhub.core.episode import Block, Episode, Warn, extra_leaves, take, to_block
from rlhub.errors import FormatError

from .meta import Entry

_MOST_STEPS = 1 << 15


def runs_of(entries: list[Entry]) -> Iterator[list[Entry]]:
    """The entries, in runs that are small enough for a block."""
    start = steps = 0
    for stop, entry in enumerate(entries, 1):
        steps += entry.length
        if steps >= _MOST_STEPS or stop == len(entries):
            yield entries[start:stop]
            start, steps = stop, 0


def block_of(rows: Episode, entries: list[Entry], warn: Warn) -> Block:
    """`rows` has the steps of all these episodes, end to end."""
    facts = [extra_leaves(entry.metadata, warn) for entry in entries]
    if len({tuple((key, value.dtype, value.shape) for key, value in own.items()) for own in facts}) > 1:
        raise FormatError("the episodes' metadata are of different kinds")
    block, lengths = to_block(rows, warn), np.array([entry.length for entry in entries])
    return replace(
        block,
        lengths=lengths,
        finals=take(block.observations, np.cumsum(lengths) - 1),
        final_known=np.zeros(len(entries), bool),
        facts={key: np.stack([own[key] for own in facts]) for key in facts[0]},
    )
