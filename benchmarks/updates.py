"""Whole updates, sampling included, beside TorchRL and d3rlpy with equal networks.

The floor is the time that rlhub's eager update spends inside matrix products and convolutions.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

import rlhub
from benchmarks import data, peer_updates
from benchmarks.harness import Result, Work, race
from rlhub.training.algorithms import algorithm_class
from rlhub.training.compile import Updater
from rlhub.training.io_spec import has_discrete_actions, task_of
from rlhub.training.learner import Learner

PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mkldnn_convolution", "cudnn_convolution", "convolution_backward")


def ours(dataset: rlhub.Dataset, algo: str, device: str, *, compile: bool) -> Work:
    is_discrete = has_discrete_actions(dataset)
    kind = algorithm_class(algo, is_discrete=is_discrete)
    config = kind.Config(hidden_sizes=(256,) if is_discrete else (256, 256))
    learner = Learner(kind(task_of(dataset, config), config), config, ranks=1, device=torch.device(device))
    learner.steps = 1_000_000
    updater, steps = Updater(learner, seed=0, compile=compile), itertools.count()
    buffer = rlhub.ReplayBuffer(dataset, config.batch_size, keys=learner.batch_keys(), device=device)
    return lambda: updater(buffer.sample(), next(steps))


def floor(update: Work, repeats: int) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(repeats):
            update()
    products = [event for event in profile.key_averages() if event.key.removeprefix("aten::") in PRODUCTS]
    return sum(event.self_cpu_time_total for event in products) / repeats / 1e6


def in_bursts(update: Work, size: int) -> Work:
    """For a GPU: several updates and then one wait, so that launches overlap as they do in training."""

    def burst() -> None:
        for _ in range(size):
            update()
        torch.cuda.synchronize()

    return burst


def run(folder: Path, device: str = "cpu") -> Iterator[Result]:
    vectors, frames = data.vectors(folder / "vectors", 100_000), data.frames(folder / "frames", 10_000)
    cases = (
        ("IQL update", vectors, "iql", 2.3),
        ("CQL update, 30 proposals", vectors, "cql", 1.3),
        ("discrete CQL update, IMPALA on frames", frames, "cql", 1.3),
    )
    for name, dataset, algo, times in cases:
        eager = ours(dataset, algo, device, compile=False)
        rivals = {
            "rlhub": ours(dataset, algo, device, compile=True),
            "rlhub without a compiler": eager,
            "TorchRL": peer_updates.torchrl(dataset, algo, device),
            "d3rlpy": peer_updates.d3rlpy(dataset, algo, device),
        }
        target = f"{times} times the faster peer"
        if device == "cpu":
            result = race(f"{name}, batch 256", rivals, target=target, rounds=7, turn=0.7)
            yield replace(result, floor=floor(eager, 2 if dataset is frames else 30))
        else:
            bursts = {label: in_bursts(update, 50) for label, update in rivals.items()}
            yield race(f"50 times: {name}, batch 256, on {device}", bursts, rounds=5)
