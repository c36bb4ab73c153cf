"""The ring of online transitions, alone and mixed with a dataset."""

import numpy as np
import pytest
import torch

import rlhub
from rlhub.errors import UsageError

from support.buffers import saved_and_loaded, take
from support.episodes import numbered_episodes


def transitions(first, count):
    seen = torch.arange(first, first + count).double()[:, None].expand(-1, 2)
    following = {"observation": seen + 1, "reward": seen[:, 0], "terminated": torch.zeros(count)}
    return {"observation": seen, "action": seen[:, :1], "next": following}


def test_the_online_ring_keeps_the_latest():
    buffer = rlhub.OnlineBuffer(10, batch_size=500)
    with pytest.raises(UsageError, match="empty"):
        buffer.sample()
    for first, count, held in ((0, 4, range(4)), (4, 9, range(3, 13)), (13, 25, range(28, 38))):
        buffer.extend(transitions(first, count))
        batch = buffer.sample()
        assert (len(buffer), batch["action"].unique().tolist()) == (len(held), list(held))
        assert (batch["next", "reward"] == batch["action"]).all()


def test_online_and_offline_mix_and_resume(tmp_path):
    ds = rlhub.from_episodes(numbered_episodes(10, 31), tmp_path / "store")
    buffer, resumed = (rlhub.OnlineBuffer(50, 40, offline=ds, offline_share=0.25) for _ in range(2))
    assert buffer.sample()["online"].tolist() == [False] * 40
    buffer.extend(transitions(1000, 5))
    batch = buffer.sample()
    offline, online = batch[~batch["online"]], batch[batch["online"]]
    assert (len(offline), len(online)) == (10, 30)
    assert (offline["action"] == ds[offline["index"]]["action"]).all()
    assert (online["action"][:, 0] - 1000 == online["index"] - len(ds)).all()
    resumed.load_state_dict(saved_and_loaded(buffer.state_dict()))
    assert (take(resumed, 3) == take(buffer, 3)).all()
    buffer.extend(ds[:7])
    assert len(buffer) == 12
    with pytest.raises(UsageError, match="lack action"):
        buffer.extend(ds[:7].exclude("action"))
    with pytest.raises(UsageError, match=r"action has rows of float32 \(2,\)"):
        buffer.extend(transitions(0, 2) | {"action": torch.zeros(2, 2)})
    assert len(buffer) == 12


def test_text_survives_the_online_ring(tmp_path):
    ds = rlhub.from_episodes([{"observations": list("abcde"), "rewards": np.ones(4)}], tmp_path / "store")
    buffer = rlhub.OnlineBuffer(8, 6, offline=ds)
    buffer.extend(ds[:])
    batch = buffer.sample()
    assert list(batch["observation"]) == ["abcd"[index % 4] for index in batch["index"]]
