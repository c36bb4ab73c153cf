import numpy as np
import pytest
import torch

import rlhub
from rlhub.training.algorithms import ALGORITHMS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("room", [0, 10**9], ids=["prefetched", "resident"])
def test_batches_on_the_device_equal_the_hosts(tmp_path, monkeypatch, room):
    monkeypatch.setattr("rlhub.replay.placement.free_bytes", lambda _device: room)
    rng = np.random.default_rng(0)
    seen = {"frame": rng.integers(0, 256, (50, 3, 32, 32), np.uint8), "state": rng.normal(size=(50, 4))}
    ds = rlhub.from_episodes(
        [{"observations": seen, "actions": np.arange(49), "rewards": np.ones(49)}], tmp_path / "store"
    )
    options = {"n_step": 2, "frame_stack": 2, "random_shift": 2, "normalize": True}
    host, device = (rlhub.ReplayBuffer(ds, 16, device=place, **options) for place in (None, "cuda"))
    for _ in range(100):
        batch = device.sample()
        assert batch["observation", "frame"].is_cuda
        torch.testing.assert_close(batch.cpu().to_dict(), host.sample().to_dict())


def test_values_on_the_device_equal_the_hosts():
    given = dict(zip(("reward", "value", "next_value"), torch.randn(3, 4, 5000), strict=True))
    given["terminated"] = given["done"] = torch.rand(4, 5000) < 0.01
    found = rlhub.values.gae(**{name: tensor.cuda() for name, tensor in given.items()}, gamma=0.99, lmbda=0.95)
    torch.testing.assert_close(found.cpu(), rlhub.values.gae(**given, gamma=0.99, lmbda=0.95), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_cuda_graphs_give_the_plain_updates(algo, monkeypatch):
    ds, settings = (
        rlhub.load_dataset("pendulum-mixed", max_episodes=3),
        {"steps": 20, "device": "cuda", "eval_episodes": 1},
    )
    captured = rlhub.train(ds, algo, **settings)
    monkeypatch.setattr("rlhub.training.compile._GRAPH_WARM_UP", 1000)
    torch.testing.assert_close(captured.policy.state_dict(), rlhub.train(ds, algo, **settings).policy.state_dict())
