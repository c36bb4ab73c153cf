"""What can be shown without a GPU of updates that need no host."""

import contextlib
import math

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rlhub
from rlhub.algorithms import Noise
from rlhub.samplers import Prioritized
from rlhub.training.compile import gpu_options, has_compiler, trace
from rlhub.training.cuda_graphs import CudaGraphs
from rlhub.training.learner import restored
from rlhub.training.noise import Keys
from rlhub.training.precision import cuda_math

from support.training import AWAC, EVERY, TINY, assert_alike, config_of, frames, loop_of, losses, together, weights


@pytest.mark.parametrize("algo", EVERY)
def test_results_depend_neither_on_where_batches_are_gathered_nor_on_their_grouping(pendulum, algo):
    settings = (
        TINY
        | {"steps": 23, "log_every": 10, "frame_stack": 2}
        | ({"n_step": 3} if hasattr(config_of(algo), "n_step") else {})
    )
    on_host = rlhub.train(pendulum, algo, device_sampling=False, **settings)
    for count in (1, 4, 50):
        on_device = rlhub.train(pendulum, algo, device_sampling=True, updates_per_graph=count, **settings)
        assert (weights(on_device), losses(on_device)) == (weights(on_host), losses(on_host))


def test_frames_shifts_mixes_and_priorities_on_the_device(tmp_path):
    dataset = frames(tmp_path / "store")
    options = {"weights": [1, 3], "sampler": Prioritized(), "random_shift": 2, "frame_stack": 2, "steps": 3} | TINY
    runs = [rlhub.train([dataset, dataset], "iql", device_sampling=on, **options) for on in (False, True)]
    assert weights(runs[0]) == weights(runs[1])


def test_data_that_does_not_fit_stays_on_the_host(pendulum, monkeypatch):
    assert loop_of(pendulum, "iql").feed.gathers_on_device
    monkeypatch.setattr("rlhub.training.feed._MOST_BYTES_ON_A_CPU", 1000)
    assert not loop_of(pendulum, "iql").feed.gathers_on_device


def graph_of(dataset, algo, seeds, monkeypatch, **settings):
    """The whole update, from the gather to the targets, as the compiler gets it."""
    monkeypatch.setattr("rlhub.training.updater.has_compiler", lambda: True)
    updater = loop_of(dataset, algo, seeds=seeds, compile=True, **settings).updater
    updater.load(0, 2)
    return trace(lambda: updater.whole_update(True), (), updater.state)


def launches(graph):
    """The operations that need a kernel, which views do not."""
    operations = (node.target for node in graph.graph.nodes if isinstance(node.target, torch._ops.OpOverload))
    return [str(op) for op in operations if not op.is_view]


@pytest.mark.parametrize("algo", [*EVERY, pytest.param("frames", marks=pytest.mark.slow)])
def test_an_update_is_one_graph_with_no_host_read_whatever_the_seeds(pendulum, tmp_path, monkeypatch, algo):
    dataset, algo = (frames(tmp_path / "store"), "cql") if algo == "frames" else (pendulum, algo)
    settings = {"max_grad_norm": 1, "ema_decay": 0.9, "warmup_steps": 5, "weight_decay": 0.1, "frame_stack": 2}
    one, two, many = (graph_of(dataset, algo, seeds, monkeypatch, **settings) for seeds in (1, 2, 32))
    assert launches(two) == launches(many)
    products = [[name for name in launches(graph) if "mm" in name or "convolution" in name] for graph in (one, many)]
    assert len(products[0]) >= len(products[1]) > 0
    for graph in (one, many):  # Nothing on the meta device can be read.
        for name in {node.target for node in graph.graph.nodes if node.op == "get_attr"}:
            tensor = getattr(graph, name)
            delattr(graph, name)
            setattr(graph, name, tensor.detach().to("meta"))
        for node in (node for node in graph.graph.nodes if "device" in node.kwargs):
            node.kwargs = {**node.kwargs, "device": "meta"}
        graph.recompile()
        graph()


@pytest.mark.slow
def test_only_long_sums_are_split_on_a_gpu(pendulum, tmp_path, monkeypatch):
    cases = ((pendulum, "iql", 256), (pendulum, "iql", 5000), (frames(tmp_path / "store"), "cql", 2))
    options = [gpu_options(graph_of(*case, 2, monkeypatch, batch_size=size)) for *case, size in cases]
    assert [own.get("split_reductions") for own in options] == [False, True, None]
    assert options[0].keys() <= set(torch._inductor.list_options())


@pytest.mark.parametrize(
    ("algo", "seeds", "batch_size"), [("td3bc", 1, 16), ("rebrac", 2, 16), ("cql", 2, 128), (AWAC, 2, 16)]
)
@pytest.mark.slow
def test_the_traced_update_is_the_eager_one(pendulum, monkeypatch, caplog, algo, seeds, batch_size):
    monkeypatch.setattr("rlhub.training.compile.BACKEND", "aot_eager")
    settings = TINY | {"steps": 7, "log_every": 4, "batch_size": batch_size}
    eager, traced = (together(pendulum, algo, range(seeds), compile=on, **settings) for on in (False, True))
    assert "eagerly" not in caplog.text
    for seed in range(seeds):
        assert_alike(traced[seed], eager[seed])
        assert losses(traced[seed]) == [pytest.approx(record, rel=1e-4, abs=1e-5) for record in losses(eager[seed])]


@pytest.mark.skipif(not has_compiler(), reason="needs a C++ compiler")
@pytest.mark.slow
def test_compiled_training_is_the_eager_one_and_is_cached_between_runs(pendulum, caplog):
    settings = TINY | {"steps": 20, "actor_dropout": 0.2}
    assert_alike(*(rlhub.train(pendulum, "iql", compile=on, **settings) for on in (False, True)))
    torch.compiler.reset()
    counters.clear()
    rlhub.train(pendulum, "iql", compile=True, **settings | {"steps": 7, "seed": 5, "learning_rate": 0.01})
    assert (counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"]) == (1, 0)
    assert "eagerly" not in caplog.text


def test_a_failure_to_compile_costs_only_speed(pendulum, monkeypatch, caplog):
    def refusing(graph, inputs):
        if any("tanh_backward" in str(node.target) for node in graph.graph.nodes):
            raise RuntimeError("no such kernel")
        return graph

    monkeypatch.setattr("rlhub.training.compile.BACKEND", refusing)
    assert_alike(*(rlhub.train(pendulum, "td3bc", steps=6, compile=on, **TINY) for on in (False, True)))
    assert "Compiling failed, so updates run eagerly: no such kernel" in caplog.text


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph: it replays the same operations on the same memory, and runs none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default
        self.calls.append((function, args, kwargs or {}, result := function(*args, **kwargs or {})))
        return result

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, result in self.calls:
            again = function(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@pytest.mark.parametrize("on_device", [True, False])
def test_replaying_captured_updates_gives_the_plain_ones(pendulum, monkeypatch, on_device):
    settings = {"steps": 40, "log_every": 13, "updates_per_graph": 5, "device_sampling": on_device}
    plain, captured = (loop_of(pendulum, "td3bc", seeds=2, **settings) for _ in range(2))
    graphs = []

    @contextlib.contextmanager
    def capture(graph, **_):
        graphs.append(graph)
        with restored(captured.updater.state), graph:
            yield

    stream = type("Stream", (), {"wait_stream": lambda *_: None})()
    stand_ins = {"Stream": lambda _: stream, "current_stream": lambda _: stream, "stream": contextlib.nullcontext}
    for name, value in (stand_ins | {"graph_pool_handle": list, "CUDAGraph": Recording, "graph": capture}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    captured.updater._graphs = CudaGraphs(captured.updater.update, captured.updater.state, torch.device("cpu"))
    for loop in (plain, captured):
        loop.run(lambda run: None)
    torch.testing.assert_close(captured.learner.tensors, plain.learner.tensors, rtol=0, atol=0)
    assert losses(captured.runs[1]) == losses(plain.runs[1])
    assert len(graphs) == (4 if on_device else 2)  # Five updates and one, each from an odd and an even step.


@pytest.mark.slow
def test_convolutions_in_bfloat16(tmp_path, monkeypatch):
    dataset = frames(tmp_path / "store")
    for setting, seeds, expected in ((None, 1, torch.float32), (True, 1, torch.bfloat16), (True, 2, torch.bfloat16)):
        nodes = graph_of(dataset, "cql", seeds, monkeypatch, bfloat16=setting).graph.nodes
        assert {n.meta["val"].dtype for n in nodes if n.target is torch.ops.aten.convolution.default} == {expected}
    full, half = (rlhub.train(dataset, "cql", steps=3, bfloat16=on, **TINY) for on in (False, True))
    assert half.metrics[0]["loss"] == pytest.approx(full.metrics[0]["loss"], rel=0.05)
    assert weights(half) != weights(full)
    assert {tensor.dtype for tensor in half.policy.state_dict().values()} == {torch.float32}


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_is_set_for_updates_only(tf32):
    def flags():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark

    before = flags(), torch.get_float32_matmul_precision()
    with cuda_math(tf32=tf32):
        assert flags() == (tf32, tf32, True)
    assert (flags(), torch.get_float32_matmul_precision()) == before


def test_noise_is_standard_and_independent():
    keys = torch.from_numpy(Keys(0).read(0, 200))
    drawn = torch.stack([torch.stack([noise.normal((5000,)) for _ in range(2)]) for noise in map(Noise, keys)]).double()
    bound = 4 / math.sqrt(drawn.numel() / 2)
    expected = torch.special.ndtri((torch.arange(drawn.numel()) + 0.5).double() / drawn.numel())
    assert (drawn.flatten().sort().values - expected)[1000:-1000].abs().max() < 0.03
    for values in (drawn, (drawn.square() - 1) / math.sqrt(2)):
        for axis, lag in ((0, 1), (1, 1), (2, 1), (2, 2), (2, 6), (2, 256)):  # Updates, calls and places.
            assert abs((values * values.roll(lag, axis)).mean()) < bound
    assert drawn.mean(-1).std() == pytest.approx(5000**-0.5, rel=0.15)
    chosen = Noise(keys[0]).categorical(torch.tensor([0, 0.2, 0, 0.6, 0]).expand(20_000, -1))
    assert (chosen.bincount(minlength=5) / 20_000).tolist() == pytest.approx([0, 0.25, 0, 0.75, 0], abs=0.01)
