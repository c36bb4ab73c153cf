"""Telling terminals that mark a goal from those that end an episode."""

from typing import Any

import numpy as np

from rlhub.core.episode import TERMINATED, TRUNCATED, step_leaves
from rlhub.core.flat_rows import Rows, in_pieces
from rlhub.core.format import Conversion
from rlhub.core.wording import counted


def ends_of_goal_data(whole: Rows, conversion: Conversion) -> Any:
    """The timeouts, where terminals only mark steps at a goal, as in antmaze. Otherwise None.

    Such data has timeouts, and runs of terminals on exactly the rewarded rows.
    """
    if whole.terminations is None:
        return None
    signals = Rows(observations=whole.terminations, rewards=whole.rewards, truncations=whole.truncations)
    repeats, previous = 0, False
    marks_reward, has_timeouts = whole.rewards is not None, False
    for piece in in_pieces(signals, conversion):
        leaves = step_leaves(None, piece.rewards, piece.observations, piece.truncations)
        terminals = leaves[TERMINATED]
        repeats += int((terminals[1:] & terminals[:-1]).sum()) + bool(previous and terminals[0])
        previous = terminals[-1]
        marks_reward = marks_reward and bool((leaves["reward",] == terminals).all())
        has_timeouts = has_timeouts or bool(np.any(leaves.get(TRUNCATED, False)))
    if repeats and marks_reward and has_timeouts:
        conversion.note(
            "Terminals come in runs and equal the rewards, so they were taken to mark a goal. "
            "Only timeouts end episodes."
        )
        return whole.truncations
    if repeats:
        conversion.warn(
            f"In {counted(repeats, 'row')} a terminal flag directly follows another, which makes an episode of one "
            "step. If they are no boundaries, give the true ones with map= or from_arrays(episode_ends=...)."
        )
    return None
