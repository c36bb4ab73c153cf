"""Logs whose policies' values are known."""

import itertools

import numpy as np
import pytest

import rlhub
from benchmarks.sepsis.mdp import KnownMDP


@pytest.fixture
def mdp():
    """Four states and three actions. About one step in three ends the episode."""
    rng = np.random.default_rng(0)
    moves = rng.dirichlet([1, 1, 1, 1, 2], (4, 3))
    return KnownMDP(np.array([0.5, 0.3, 0.2, 0]), moves, rng.normal(size=(4, 3, 5)) + np.arange(3)[:, None])


@pytest.fixture
def log_of(tmp_path):
    """Makes a dataset of arrays. By default each row is an episode."""
    numbers = itertools.count()

    def made(observations, actions, rewards, **more):
        ends = {} if "lengths" in more else dict.fromkeys(["terminals", "episode_ends"], np.ones(len(actions), bool))
        path = tmp_path / f"log-{next(numbers)}"
        return rlhub.from_arrays(path, observations=observations, actions=actions, rewards=rewards, **ends, **more)

    return made
