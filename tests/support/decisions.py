"""A log of single decisions in which the best policy is known, and is learnt in a few updates."""

import numpy as np

import rlhub

QUICK = {"steps": 30, "hidden_sizes": (8,), "learning_rate": 0.05, "batch_size": 64}
WEIGHTS_ALONE = {"propensity": "p", "estimators": ["wpdis"]}


def decisions(path, count=1000, seed=0):
    """The action that equals the observation earns 1. The log takes it with probability 0.6, so cloning finds it."""
    rng = np.random.default_rng(seed)
    seen, is_right = rng.integers(2, size=count), rng.random(count) < 0.6
    return rlhub.from_arrays(
        path,
        observations=seen[:, None],
        actions=np.where(is_right, seen, 1 - seen),
        rewards=is_right + rng.normal(0, 0.1, count),
        terminals=np.ones(count, bool),
        episode_ends=np.arange(count) + 1,
        infos={"p": np.where(is_right, 0.6, 0.4)},
    )


def contrary(batch):
    """A transform under which cloning learns the wrong action, which earns 0."""
    batch["action"] = 1 - batch["action"]
    return batch
