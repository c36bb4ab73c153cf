"""How `estimate` reads, batches and places a dataset. Its arithmetic is tested in test_values.py."""

import contextlib
import gc
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rlhub
from benchmarks import values as benchmark
from rlhub import values
from rlhub.values import placement, transfers
from rlhub.values.batches import batch_size_for
from rlhub.values.rows import Rows

from support.episodes import numbered_episodes
from support.estimates import METHODS, assert_estimate, mixed_endings, worth

CPU = torch.device("cpu")


@pytest.fixture
def ds(tmp_path):
    return mixed_endings(tmp_path / "store", episodes=24)


@pytest.fixture(params=[0, 10**7], ids=["streamed", "resident"])
def room(request, monkeypatch):
    """Also makes the pieces small, so that there are many."""
    monkeypatch.setattr(placement, "free_bytes", lambda _device: request.param)
    monkeypatch.setattr(placement, "_PIECE_BYTES", 1000)
    return request.param


def noting(sizes):
    def value_fn(observations):
        sizes.append(len(observations))
        return worth(observations)

    return value_fn


def readers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("rlhub-read")]


@pytest.mark.parametrize("longest", [3, 300], ids=["gathered", "copied"])
def test_any_view_gives_what_its_transitions_give(tmp_path, room, longest):
    ds = mixed_endings(tmp_path / "a", longest=longest)
    other = rlhub.from_episodes(numbered_episodes(longest, 2, longest), tmp_path / "b")
    relabelled = ds.relabel(lambda steps: steps["action"][:, 0].double() / 100)
    for view in (ds, other, ds.select([7, 2, 3, 3, 0]), rlhub.concat([other, ds, other]), relabelled):
        for method, batch_size in zip(METHODS, (7, 1000, 64, 1, 13), strict=True):
            assert_estimate(view, method=method, batch_size=batch_size, device="cpu")


def test_a_whole_store_is_copied_and_not_gathered(ds, monkeypatch):
    monkeypatch.setattr(Rows, "_gathered", lambda *_: pytest.fail("rows were gathered"))
    assert_estimate(ds)


def test_nested_observations_with_text_and_compressed_frames(tmp_path, room):
    frames = np.arange(40, dtype=np.uint8)[:, None, None, None] * np.ones((16, 16, 3), np.uint8)
    np.savez(
        tmp_path / "a.npz",
        observations=frames,
        actions=np.arange(40),
        rewards=np.ones(40),
        terminals=np.arange(40) == 39,
    )
    compressed = rlhub.load_dataset(tmp_path / "a.npz", images="compressed")
    found = values.estimate(compressed, lambda seen: seen[:, 0, 0, 0], "td0", gamma=1, batch_size=7)
    assert found.values.tolist() == [*range(2, 41), 1]

    seen = {"arm": {"angle": np.arange(5.0)}, "task": ["a" * n for n in range(1, 6)]}
    nested = rlhub.from_episodes([{"observations": seen, "actions": [0] * 4, "rewards": np.zeros(4)}], tmp_path / "b")

    def value_fn(batch):
        assert (batch.device, batch["arm", "angle"].dtype) == (CPU, torch.float32)
        return batch["arm", "angle"].numpy().astype(np.float64) + [10 * len(task) for task in batch["task"]]

    found = values.estimate(nested, value_fn, "td0", gamma=1, batch_size=2, device="cpu")
    assert (found.values.tolist(), found.values.dtype) == ([21, 32, 43, 54], torch.float64)


def test_the_batch_size_follows_the_rows_and_the_room_unless_it_is_given(ds, monkeypatch):
    vector, frame, large, h100 = 68, 3 * 64 * 64, 3 * 512 * 512, 78 << 30
    assert [batch_size_for(row, 0) for row in (vector, frame, large, 1 << 30)] == [1024, 1024, 32, 1]
    assert [batch_size_for(row, h100) for row in (vector, frame, large)] == [61_440, 2048, 32]
    assert batch_size_for(vector, 1 << 30) == 8192
    monkeypatch.setattr(placement, "free_bytes", lambda _device: h100)
    chosen, given = [], []
    values.estimate(ds, noting(chosen))
    values.estimate(ds, noting(given), batch_size=1024)
    assert chosen == [sum(given)]
    assert set(given[:-1]) == {1024}


def test_running_out_of_memory_halves_a_chosen_size_only(ds, room):
    sizes = []

    def value_fn(observations):
        found = worth(observations)
        observations.zero_()
        if len(observations) > (300 if len(sizes) < 2 else 100):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        sizes.append(len(observations))
        return found

    assert_estimate(ds, value_fn)
    assert sizes[:3] == [256, 256, 64]
    assert sum(sizes) == len(ds) + ds.num_episodes // 2
    with pytest.raises(torch.OutOfMemoryError, match="Lower batch_size"):
        values.estimate(ds, value_fn, batch_size=1024)
    with pytest.raises(RuntimeError, match=r"batch of 1\. Free"):
        values.estimate(ds, lambda _: torch.empty(1 << 60, dtype=torch.uint8))


def test_data_that_fits_is_read_once_and_leaves_with_its_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "free_bytes", lambda _device: 10**7)
    ds, other = mixed_endings(tmp_path / "a"), mixed_endings(tmp_path / "b", episodes=3)
    with torch.inference_mode():
        first = values.estimate(ds, lambda observations: observations.zero_()[:, 0])
        first.values.zero_(), first.valid.zero_()
    with monkeypatch.context() as patch:
        patch.setattr(Rows, "read", lambda *_: pytest.fail("the store was read again"))
        assert_estimate(ds, batch_size=50)
    assert_estimate(other)
    assert list(placement._resident[CPU]) == [other._view]
    del other
    gc.collect()
    assert not placement._resident[CPU]


def test_memory_for_frames_does_not_grow_with_the_dataset(tmp_path):
    frames = np.zeros((2001, 3, 64, 64), np.uint8)
    ds = rlhub.from_episodes(
        [{"observations": frames, "actions": [0] * 2000, "rewards": np.ones(2000)}], tmp_path / "a"
    )
    values.estimate(ds, lambda seen: seen[:, 0, 0, 0])  # Loads the compiled loop.
    tracemalloc.start()
    values.estimate(ds, lambda seen: seen[:, 0, 0, 0], batch_size=32)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < frames.nbytes / 6


@pytest.mark.parametrize("method", METHODS)
def test_only_the_result_is_read_from_the_device(ds, room, method, monkeypatch):
    """Nothing on the meta device can be read, so any other wait for it would be an error."""
    fetched = []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: fetched.append(tensor) or tensor)
    for _ in range(2):
        values.estimate(ds, torch.nn.Linear(2, 1, device="meta"), method, batch_size=500, device="meta")
    assert [(tensor.is_meta, len(tensor)) for tensor in fetched] == [(True, len(ds))] * 2


def test_a_failing_network_leaves_no_reader_behind(ds, room):
    before, during = readers(), []

    def value_fn(_observations):
        during.extend(readers())
        raise RuntimeError("The shapes differ.")

    with pytest.raises(RuntimeError, match="shapes differ"):
        values.estimate(ds, value_fn, batch_size=10, device="meta")
    assert len(during) == len(before) + 1
    assert readers() == before


def test_only_the_reader_waits_for_cuda_and_few_pieces_are_under_way(ds, monkeypatch):
    """With stand-ins for the streams, whose work is done only once someone waits for it."""
    waiters, under_way, calls, empty = [], [], [], torch.empty

    def pinned(*shape, pin_memory=False, **options):
        if pin_memory:
            under_way.append(len(under_way) + 1 - len(waiters))
        return empty(*shape, **options)

    event = SimpleNamespace(synchronize=lambda: waiters.append(threading.current_thread()))
    stream = SimpleNamespace(wait_stream=lambda _: calls.append("wait"), record_event=lambda: event)
    monkeypatch.setattr(torch, "empty", pinned)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _device: stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: calls.append("keep"))
    monkeypatch.setattr(transfers, "_copy_stream", lambda _device: None)
    monkeypatch.setattr(placement, "streamed", transfers._through_pinned_memory)
    monkeypatch.setattr(placement, "_PIECE_BYTES", 0)
    monkeypatch.setattr("rlhub.values.rows._THREAD_BYTES", 64)
    assert_estimate(ds, lambda observations: calls.append("network") or worth(observations), batch_size=100)
    assert calls == ["wait", "keep", "network"] * len(under_way)
    assert max(under_way) <= 5 < len(waiters)
    assert threading.current_thread() not in waiters


def test_the_gpu_benchmark_runs_on_the_cpu(tmp_path):
    results = list(benchmark.on_gpu(tmp_path, "cpu", gae_steps=(300, 600), estimate_steps=2000, rounds=1, turn=0))
    assert [list(result.peers) for result in results] == [["TorchRL vectorised"], [], [], [], []]
    assert all(result.rlhub > 0 and result.floor > 0 and result.target for result in results)
