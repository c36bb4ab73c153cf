"""Small datasets to train on."""

import pytest

import rlhub


@pytest.fixture
def pendulum():
    return rlhub.load_dataset("pendulum-mixed", max_episodes=5)


@pytest.fixture
def cartpole():
    return rlhub.load_dataset("cartpole-mixed", max_episodes=5)


@pytest.fixture
def store(tmp_path):
    return rlhub.load_dataset("pendulum-mixed", max_episodes=2).save(tmp_path / "pendulum").path
