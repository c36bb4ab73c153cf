"""Made-up episodes."""

import numpy as np


def numbered_episode(number, length, *, ending="truncated", final_known=True):
    """An episode whose observation is (episode, step), so that every value says where it came from."""
    steps = np.arange(length + final_known)
    last = np.arange(length) == length - 1
    return {
        "observations": np.stack([np.full(len(steps), number), steps], axis=1).astype(np.float32),
        "actions": (100 * number + steps[:length, None]).astype(np.float32),
        "rewards": (1 + number + steps[:length] / 8).astype(np.float32),
        "terminations": last & (ending == "terminated"),
        "truncations": last & (ending == "truncated"),
    }


def numbered_episodes(*lengths, **options):
    return [numbered_episode(number, length, **options) for number, length in enumerate(lengths)]


def rich_episode(number, length):
    """Nested observations with frames and text, infos and facts: what an export can lose."""
    rng, last = np.random.default_rng(number), np.arange(length) == length - 1
    return {
        "observations": {
            "camera": rng.integers(0, 256, (length + 1, 16, 16, 3), np.uint8),
            "arm": {"joints": rng.normal(size=(length + 1, 3))},
        },
        "actions": rng.uniform(-1, 1, (length, 2)).astype(np.float32),
        "rewards": rng.random(length, np.float32),
        "terminations": last & (number % 2 == 0),
        "truncations": last & (number % 2 == 1),
        "infos": {"task": [f"stack {number} cubes"] * length, "contact": rng.random(length) < 0.5},
        "facts": {"seed": 40 + number},
    }
