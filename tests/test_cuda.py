"""The trainer on a GPU. The tests of buffers and of values there are in the files beside this one."""

import os

import numpy as np
import pytest
import torch

import rlhub
from rlhub.algorithms import BC, Noise
from rlhub.samplers import Prioritized

from support.training import (
    ALGORITHMS,
    AWAC,
    TINY,
    assert_alike,
    frames,
    interrupting_at,
    loop_of,
    together,
    torchrun,
    warned,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

EVERY = pytest.mark.parametrize("algo", [*ALGORITHMS, AWAC], ids=lambda algo: algo.rpartition(":")[2])
EXACT = TINY | {"steps": 23, "log_every": 12, "updates_per_graph": 5, "tf32": False, "bfloat16": False}


@pytest.fixture
def pendulum():
    return rlhub.load_dataset("pendulum-mixed", max_episodes=3)


def on_the_host(run):
    run.policy.cpu()
    return run


@pytest.mark.parametrize("room", [0, 10**9], ids=["prefetched", "resident"])
def test_batches_on_the_device_equal_the_hosts(tmp_path, monkeypatch, room):
    monkeypatch.setattr("rlhub.replay.placement.free_bytes", lambda _device: room)
    options = {"n_step": 2, "frame_stack": 2, "random_shift": 2, "normalize": True}
    dataset = frames(tmp_path / "store")
    host, device = (rlhub.ReplayBuffer(dataset, 16, device=place, **options) for place in (None, "cuda"))
    for _ in range(100):
        batch = device.sample()
        assert batch["observation", "camera"].is_cuda
        torch.testing.assert_close(batch.cpu().to_dict(), host.sample().to_dict())


def test_noise_is_the_hosts_also_when_compiled():
    def drawn(key):
        noise = Noise(key)
        return noise.uniform((300, 7)), noise.normal((5000,))

    key = torch.tensor([2**32 - 1, 2**31 + 5])
    for function in (drawn, torch.compile(drawn, fullgraph=True)):
        torch.testing.assert_close([part.cpu() for part in function(key.cuda())], drawn(key), atol=1e-4, rtol=1e-4)


@EVERY
def test_graphs_give_the_plain_updates_and_the_cpus(pendulum, caplog, algo):
    captured = rlhub.train(pendulum, algo, device="cuda", **EXACT)
    for settings in ({"cuda_graphs": False}, {"updates_per_graph": 1}, {"device_sampling": False}):
        assert_alike(captured, rlhub.train(pendulum, algo, device="cuda", **EXACT | settings))
    assert_alike(on_the_host(captured), rlhub.train(pendulum, algo, device="cpu", **EXACT), 1e-3)
    assert not warned(caplog)


@EVERY
def test_compiled_stacked_seeds_match_a_lone_eager_one(pendulum, caplog, algo):
    stacked = together(pendulum, algo, range(3), options={"device": "cuda"}, compile=True, **EXACT)
    assert_alike(stacked[2], rlhub.train(pendulum, algo, seed=2, device="cuda", cuda_graphs=False, **EXACT), 1e-3)
    assert not warned(caplog)


@pytest.mark.parametrize("seeds", [1, 4])
def test_updates_never_wait_for_the_device(pendulum, seeds):
    updater = loop_of(pendulum, "iql", seeds=seeds, device="cuda:0", compile=True).updater
    updater.run(0, 50)
    torch.cuda.set_sync_debug_mode("error")
    try:
        updater.run(50, 50)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert list(map(len, updater._graphs._graphs)) == [50]
    assert updater.learner.state_dict(0)["step"] == 100


@pytest.mark.parametrize(("seeds", "room"), [(1, 0), (2, 10**9)], ids=["prefetched", "resident"])
def test_frames_in_bfloat16(tmp_path, monkeypatch, caplog, seeds, room):
    monkeypatch.setattr("rlhub.replay.placement.free_bytes", lambda _device: room)
    dataset, settings = frames(tmp_path / "store"), TINY | {"steps": 4, "random_shift": 2}
    half = together(dataset, "cql", range(seeds), options={"device": "cuda"}, compile=True, **settings)[0]
    full = rlhub.train(dataset, "cql", device="cpu", **settings)
    assert half.metrics[0]["loss"] == pytest.approx(full.metrics[0]["loss"], rel=0.05)
    assert not warned(caplog)


def test_priorities_validation_evaluation_resuming_and_fine_tuning(pendulum, tmp_path):
    options = {"device": "cuda", "sampler": Prioritized(), "validation": 0.3}
    settings = EXACT | {"eval_episodes": 2, "eval_every": 10}
    straight = rlhub.train(pendulum, "td3bc", **options, **settings)
    with pytest.raises(KeyboardInterrupt):
        rlhub.train(pendulum, "td3bc", out=tmp_path / "run", callback=interrupting_at(12), **options, **settings)
    assert_alike(rlhub.train(pendulum, "td3bc", out=tmp_path / "run", resume=True, **options), straight)
    tuned = [rlhub.finetune(straight, device="cuda", **EXACT | {"cuda_graphs": on}) for on in (True, False)]
    assert_alike(*tuned)
    seen = np.ones((2, 3))
    np.testing.assert_allclose(rlhub.load_policy(tmp_path / "run")(seen), straight.policy(seen), atol=1e-4)


def test_a_loss_that_cannot_be_captured_still_trains(pendulum, caplog):
    class Copying(BC):
        def losses(self, batch):
            loss, metrics = super().losses(batch)
            return loss * torch.ones(1).to(loss.device)[0], metrics

    assert_alike(*(rlhub.train(pendulum, algo, device="cuda", **EXACT) for algo in (Copying, "bc")))
    assert "cannot be captured" in warned(caplog)


@pytest.mark.skipif(torch.cuda.device_count() < 2 or os.name != "posix", reason="needs two GPUs")
def test_graphs_on_two_ranks(pendulum, tmp_path):
    for name, captured in (("graphs", True), ("plain", False)):
        flags = [f"--set={setting}" for setting in (f"cuda_graphs={captured}", "tf32=false", "updates_per_graph=5")]
        torchrun("-m", "rlhub", "train", pendulum.path, "--out", tmp_path / name, "--steps", 23, *flags)
    graphs, plain = (rlhub.load_policy(tmp_path / name).state_dict() for name in ("graphs", "plain"))
    torch.testing.assert_close(graphs, plain, atol=1e-5, rtol=1e-5)


def test_off_policy_estimates_equal_the_hosts(tmp_path):
    """The table and the weights are float64 on both. Networks round differently."""
    rng = np.random.default_rng(0)
    step, actions = np.arange(3000) % 3, rng.integers(2, size=3000)
    rows = {"actions": actions, "rewards": actions, "terminals": step == 2}
    ds = rlhub.from_arrays(tmp_path / "log", observations=step, **rows)
    for settings, tolerance in (({}, 1e-9), ({"hidden_sizes": (16,)}, 0.1)):
        found = [rlhub.ope(np.ones_like, ds, device=device, **settings) for device in ("cpu", "cuda")]
        values = [[estimate.value for estimate in own.values()] for own in found]
        assert values[1] == pytest.approx(values[0], rel=tolerance)
