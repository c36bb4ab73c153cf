"""What both editions of the Atari DQN replay data share."""

import numpy as np

from rlhub.core.format import Conversion
from rlhub.core.trees import Array

STEP_LIMIT = 27_000


def atari_endings(flags: Array, conversion: Conversion) -> tuple[Array, Array]:
    """Terminations and truncations. Game over and the step limit set the same flag, so only the length tells."""
    conversion.note("The frame after each last action is unknown. Rewards are clipped, so returns are no game scores.")
    unset = np.zeros(len(flags), bool)
    if len(flags) != STEP_LIMIT:
        return flags, unset
    conversion.note(f"An episode of exactly {STEP_LIMIT} steps was taken to have timed out.")
    return unset, flags
