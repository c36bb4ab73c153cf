"""Fixtures for writing stores."""

import pytest

import rlhub

from support.episodes import numbered_episode


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store é"


@pytest.fixture
def ds(tmp_path):
    endings = [("terminated", False), ("truncated", True), ("truncated", False), ("terminated", True)]
    episodes = [
        numbered_episode(n, n + 2, ending=ending, final_known=known) | {"facts": {"task": f"task {n}"}}
        for n, (ending, known) in enumerate(endings)
    ]
    return rlhub.from_episodes(episodes, tmp_path / "store")
