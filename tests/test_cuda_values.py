import importlib.util

import pytest
import torch

from rlhub import values
from rlhub.values import estimators, placement

from support.estimates import METHODS, assert_estimate, mixed_endings, worth
from support.scans import CHECKS, assert_same, by_loops, random_steps, scans
from support.skipping import skip_unless_forbidden

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def fused():
    if importlib.util.find_spec("triton") is None:
        skip_unless_forbidden("Triton is not installed")
    module = estimators._triton_scan(torch.device("cuda", torch.cuda.current_device()))
    assert module is not None
    return module


@pytest.fixture(params=[0, 10**9], ids=["streamed", "resident"])
def room(request, monkeypatch):
    monkeypatch.setattr(placement, "free_bytes", lambda _device: request.param)
    monkeypatch.setattr(placement, "_PIECE_BYTES", 1000)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_the_fused_scan_equals_the_other_paths(fused, check):
    check("cuda", fused.TILE)


@pytest.mark.parametrize("ends", [0, 1e-6, 0.01])
def test_spans_of_many_tiles(fused, ends):
    inputs = random_steps((3, 2_000_003), "cuda", ends=ends)
    assert_same(scans(*inputs, 1.0, 1.0), by_loops(inputs, 1.0, 1.0), 1e-7)


def test_more_steps_than_32_bits_count(fused):
    size = 2**31 + 4096
    if torch.cuda.mem_get_info()[0] < 10 * size:
        pytest.skip("needs 22 GB of GPU memory")
    reward, done = torch.zeros(size, device="cuda"), torch.zeros(size, dtype=torch.bool, device="cuda")
    reward[-1], reward[2**31], done[5] = 1, 2, True
    found = values.return_to_go(reward=reward, done=done, gamma=1)
    assert [found[step].item() for step in (5, 6, 2**31, 2**31 + 1)] == [0, 3, 3, 1]


def test_the_scan_follows_the_current_stream_into_a_graph(fused):
    inputs, graph = random_steps((5000,), "cuda"), torch.cuda.CUDAGraph()
    scans(*inputs)
    with torch.cuda.graph(graph):
        found = scans(*inputs)
    inputs[0] += 1
    graph.replay()
    assert_same(found, by_loops(inputs))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(fused, tmp_path, room):
    inputs = random_steps((5000,), "cuda:1")
    assert_same(scans(*inputs), by_loops(inputs))
    assert_estimate(mixed_endings(tmp_path / "store"), device="cuda:1")
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("method", METHODS)
def test_estimates_on_the_device_equal_the_hosts(tmp_path, room, method):
    def slow(observations):
        torch.cuda._sleep(10**6)  # Lets the copies run ahead, so that reusing their memory too early would show.
        return worth(observations)

    ds = mixed_endings(tmp_path / "store", episodes=40)
    for options in ({"batch_size": 100}, {}):
        assert_estimate(ds, slow, method, device="cuda", **options)


def test_the_host_does_not_wait_between_batches(tmp_path, room):
    ds, idle = mixed_endings(tmp_path / "store"), []
    values.estimate(ds.select(list(range(12))), worth, batch_size=125, device="cuda")  # Fills torch's memory caches.

    def value_fn(observations):
        idle.append(torch.cuda.current_stream().query())
        torch.cuda._sleep(2 * 10**8)
        return worth(observations)

    values.estimate(ds, value_fn, batch_size=125, device="cuda")
    assert idle[1:] == [False] * (len(idle) - 1)


def test_running_out_of_memory_halves_the_batch(tmp_path, room):
    def greedy(observations):
        torch.empty(1 << 45 if len(observations) > 200 else 0, dtype=torch.uint8, device="cuda")
        return worth(observations)

    assert_estimate(mixed_endings(tmp_path / "store"), greedy, device="cuda")
