"""Whole updates on the CPU, sampling included, beside TorchRL, d3rlpy and a JAX IQL with equal networks.

The floor is the time that rlhub's eager update spends inside matrix products and convolutions.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import rlhub
from benchmarks import data, own_updates, peer_updates
from benchmarks.harness import Result, Work, race, working
from benchmarks.peer_networks import HIDDEN, HIDDEN_AFTER_FRAMES

PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mkldnn_convolution", "convolution_backward")
JAX, EAGER = "JAX, jit and scan", "rlhub without a compiler"


def floor(update: Work, repeats: int) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(repeats):
            update()
    products = [event for event in profile.key_averages() if event.key.removeprefix("aten::") in PRODUCTS]
    return sum(event.self_cpu_time_total for event in products) / repeats / 1e6


def one_case(name: str, dataset: rlhub.Dataset, algo: str, count: int, target: str) -> Result:
    """Each peer's eager and compiled forms have a line of their own, and the faster one stands higher.

    rlhub and JAX take `count` updates a call, as their training loops do.
    """
    is_on_frames = data.has_discrete_actions(dataset)
    ours = partial(
        own_updates.updates, dataset, algo, "cpu", hidden_sizes=HIDDEN_AFTER_FRAMES if is_on_frames else HIDDEN
    )
    peers = {
        "TorchRL, eager": partial(peer_updates.torchrl, dataset, algo, "cpu"),
        "TorchRL, torch.compile": partial(peer_updates.torchrl, dataset, algo, "cpu", compile=True),
        "d3rlpy, eager (it compiles only on CUDA)": partial(peer_updates.d3rlpy, dataset, algo, "cpu", compile=True),
    }
    if algo == "iql":
        peers[JAX] = partial(peer_updates.jax, dataset, "cpu", count=count)
    rivals = {"rlhub": ours(compile=True, count=count), EAGER: ours(compile=False, count=count), **working(peers)}
    result = race(
        f"{name}, batch 256",
        rivals,
        target=target,
        rounds=7,
        turn=0.7,
        counts=dict.fromkeys(("rlhub", EAGER, JAX), count),
    )
    return replace(result, floor=floor(ours(compile=False), 2 if is_on_frames else 30))


def run(folder: Path) -> Iterator[Result]:
    vectors, frames = data.vectors(folder / "vectors", 100_000), data.frames(folder / "frames", 10_000)
    for name, dataset, algo, count, times in (
        ("IQL update", vectors, "iql", 50, 2.3),
        ("CQL update, 30 proposals", vectors, "cql", 1, 1.3),
        ("discrete CQL update, IMPALA on frames", frames, "cql", 1, 1.3),
    ):
        yield one_case(name, dataset, algo, count, f"{times} times the faster of TorchRL and d3rlpy")
