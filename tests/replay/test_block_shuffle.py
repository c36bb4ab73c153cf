"""Shuffling blocks of steps."""

import numpy as np
import pytest

import rlhub
from rlhub.errors import UsageError
from rlhub.samplers import BlockShuffle, Slices

from support.episodes import numbered_episodes

SAMPLER = BlockShuffle(block_size=10, blocks_at_once=4)


@pytest.fixture
def data(tmp_path):
    return rlhub.from_episodes(numbered_episodes(100, 3, 100), tmp_path / "data")


def epoch(buffer):
    return np.concatenate([batch["index"] for batch in buffer])


def test_an_epoch_has_each_step_once_and_few_blocks_at_a_time(data):
    buffer = rlhub.ReplayBuffer(data, 16, sampler=SAMPLER)
    first, second = epoch(buffer), epoch(buffer)
    assert sorted(first) == sorted(second) == list(range(203))
    assert set(first[:40] // 10) != set(second[:40] // 10)
    # The last block is short, so those after it straddle two groups.
    assert all(4 <= len(set(first[start : start + 40] // 10)) <= 5 for start in range(0, 200, 40))
    assert (np.diff(first) == 1).mean() < 0.1


def test_ranks_get_blocks_of_their_own(data):
    shares = [epoch(rlhub.ReplayBuffer(data, 16, sampler=SAMPLER, rank=rank, world_size=3)) for rank in range(3)]
    assert sorted(np.concatenate(shares)) == list(range(203))
    assert sum(len(set(share // 10)) for share in shares) <= 21 + 2


def test_it_resumes_with_a_layout_and_a_block_larger_than_the_data(data):
    sampler = BlockShuffle(block_size=10**12, over=Slices(4))
    buffer, resumed = (rlhub.ReplayBuffer(data, 16, sampler=sampler) for _ in range(2))
    buffer.sample()
    resumed.load_state_dict(buffer.state_dict())
    np.testing.assert_array_equal(epoch(resumed), epoch(buffer))


@pytest.mark.parametrize("name", ["block_size", "blocks_at_once"])
def test_sizes_are_checked(name):
    with pytest.raises(UsageError, match=name):
        BlockShuffle(**{name: 0})
