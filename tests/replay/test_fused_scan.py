"""The Triton scan without a GPU: its results under the interpreter, and its machine code for an H100."""

import importlib.util
import itertools
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rlhub.values import estimators

from support.processes import output_of
from support.scans import CHECKS, assert_same, by_loops, random_steps, scans
from support.skipping import skip_unless_forbidden

TESTS = Path(__file__).parents[1]

# Small tiles and few spans, so that a few dozen steps cross many of each.
INTERPRETED = """
from rlhub.values import estimators, triton_scan
from support.scans import CHECKS

triton_scan.TILE, triton_scan.MOST_SPANS = 8, 4
estimators._triton_scan = lambda device: triton_scan
for check in CHECKS:
    check("cpu", triton_scan.TILE)
    print(check.__name__)
"""


@pytest.fixture(autouse=True)
def needs_triton():
    if importlib.util.find_spec("triton") is None:
        skip_unless_forbidden("Triton is not installed")


@pytest.mark.slow
def test_the_interpreted_kernels_equal_the_other_paths():
    path = os.pathsep.join([str(TESTS.parent), str(TESTS)])
    passed = output_of("-c", INTERPRETED, variables={"TRITON_INTERPRET": "1", "PYTHONPATH": path}, timeout=600)
    assert passed.split() == [check.__name__ for check in CHECKS]


def test_runs_of_steps_compose_in_any_grouping(monkeypatch):
    """The interpreter scans step by step, but a GPU joins runs as a tree."""
    from rlhub.values import triton_kernels

    monkeypatch.setattr(triton_kernels, "tl", torch)
    monkeypatch.setattr(triton_kernels, "_weighted", triton_kernels._weighted.fn)
    reward, _, _, _, done = inputs = random_steps((64,), "cpu", ends=0.2)
    reward[20], reward[60] = torch.nan, torch.inf

    def joined(start, stop):
        if stop - start == 1:
            return reward[start], reward.new_tensor(0.9), done[start].int()
        middle = (start + stop) // 2
        return triton_kernels._compose.fn(*joined(middle, stop), *joined(start, middle))

    assert_same(torch.stack([joined(step, 64)[0] for step in range(64)]), by_loops(inputs)[2])


@pytest.fixture
def launches(monkeypatch, tmp_path):
    """Triton compiles for an H100 as it would beside one, and each launch is noted instead of made."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from rlhub.values import triton_kernels, triton_scan

    noted = []

    def launcher(source, _metadata):
        def launch(programs, _y, _z, _stream, code, *rest):
            arguments = dict(zip(source.fn.arg_names, rest[-len(source.fn.arg_names) :], strict=True))
            noted.append(SimpleNamespace(programs=programs, code=code, source=source, arguments=arguments))

        return launch

    stand_in = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda _device: {"max_shared_mem": 232_448},
            load_binary=lambda name, code, *_: (name, code, 0, 0, 1024),
        ),
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(driver, "_active", stand_in)
    monkeypatch.setattr(triton_scan, "_compiled", {})
    monkeypatch.setattr(estimators, "_triton_scan", lambda _device: triton_scan)
    for kernel in (triton_kernels.scan_spans, triton_kernels.join_spans):
        monkeypatch.setattr(kernel, "device_caches", type(kernel.device_caches)(kernel.create_binder))
    return noted


def test_every_variant_compiles_for_an_h100(launches):
    for dtype, steps in itertools.product((torch.float32, torch.float64), (512, 3000)):
        reward, *rest = random_steps((2, steps), "cpu", dtype=dtype)
        reward = reward.clone().requires_grad_()
        torch.autograd.grad(sum(scans(reward, *rest)).sum(), reward)
    # For each dtype: three estimators and the gradient, with and without summaries, and the join in each direction.
    assert len({launch.code for launch in launches}) == 2 * (4 * 2 + 2)
    for launch in launches:
        assert launch.code.startswith(b"\x7fELF")
        kinds = launch.source.signature
        assert {kinds[name] for name in ("gamma", "lmbda", "log2_decay") if name in kinds} == {"fp64"}
        assert {kinds[name] for name in ("size", "steps", "span") if name in kinds} == {"i64"}


def test_a_remembered_kernel_is_the_one_that_triton_would_choose(launches):
    from rlhub.values import triton_scan

    reward, _, _, _, done = random_steps((5000,), "cpu", dtype=torch.float32)
    calls = [(0, 0, 4096), (1, 0, 4096), (0, 1, 4096), (0, 0, 4097), (16, 16, 2048), (0, 0, 1), (0, 0, 7), (0, 0, 16)]

    def codes(*, remember):
        launches.clear()
        for first_reward, first_done, size in calls * 2:
            if not remember:
                triton_scan._compiled.clear()
            triton_scan.return_to_go(reward[first_reward:][:size], done[first_done:][:size], 0.5)
        return [(launch.code, launch.programs, launch.arguments["span"]) for launch in launches]

    assert codes(remember=True) == codes(remember=False)


def test_any_size_takes_two_launches_with_64_bit_offsets(launches):
    from rlhub.values import triton_scan

    for shape, count in (((32, 512), 1), ((1_000_000,), 2), ((3 * 2**31 + 16,), 2)):
        launches.clear()
        reward, done = torch.empty(shape, device="meta"), torch.empty(shape, dtype=torch.bool, device="meta")
        triton_scan.gae(reward, reward, reward, done, done, 1.0, 1.0)
        programs, span = launches[0].programs, launches[0].arguments["span"]
        assert len(launches) == count
        assert programs <= triton_scan.MOST_SPANS
        assert (programs - 1) * span < reward.numel() <= programs * span
    scan = next(iter(triton_scan._compiled.values()))
    assert set(re.findall(r"tt\.addptr .*, tensor<\d+x(i\d+)>", scan.asm["ttir"])) == {"i64"}


def test_the_torch_scan_takes_over_where_triton_is_missing_or_fails(monkeypatch):
    from rlhub.values import triton_scan

    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    choose, cuda, zeros = estimators._triton_scan.__wrapped__, torch.device("cuda", 0), torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *shape, device, **options: zeros(*shape, **options))
    monkeypatch.setattr(triton_scan, "return_to_go", lambda *_: None)
    assert choose(cuda) is triton_scan
    assert choose(torch.device("meta")) is None
    monkeypatch.setattr(triton_scan, "return_to_go", fail)
    with pytest.warns(UserWarning, match="Failed to find C compiler.*slower path"):
        assert choose(cuda) is None
    monkeypatch.setitem(sys.modules, "triton", None)
    assert choose(cuda) is None
