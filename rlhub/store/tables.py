"""The three tables that a store and its exchange form both have."""

import numpy as np

from rlhub.core.episode import REWARD, TERMINATED, TRUNCATED, Block
from rlhub.core.trees import Leaves, starts_of

TABLES = ("observations", "steps", "episodes")
EXCHANGE_VERSION = 1


def row_counts(steps: int, episodes: int) -> dict[str, int]:
    return dict(zip(TABLES, (steps + episodes, steps, episodes), strict=True))


def table_rows(block: Block, steps_before: int) -> Leaves:
    """A block's leaves, keyed by their table first. The final observations are not yet among the others."""
    starts = starts_of(block.lengths)
    unflagged = np.zeros(block.lengths.sum(), bool)
    steps = {TERMINATED: unflagged, TRUNCATED: unflagged} | block.steps
    episodes: Leaves = {
        ("start",): steps_before + starts,
        ("length",): block.lengths.astype(np.int64),
        ("final_known",): block.final_known,
    }
    if REWARD in steps:
        episodes["return",] = np.add.reduceat(steps[REWARD].astype(np.float64), starts)
    tables = zip(TABLES, (block.observations, steps, episodes | block.facts), strict=True)
    return {(table, *key): values for table, leaves in tables for key, values in leaves.items()}
