"""Batches: each sampler beside the peers that have it."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data import RandomSampler, ReplayBuffer, SamplerWithoutReplacement, SliceSampler, TensorDictReplayBuffer

import rlhub
from benchmarks import data, peer_buffers
from benchmarks.harness import Result, Work, race
from rlhub import samplers

BATCH, WINDOWS, WINDOW = 256, 8, 32


def torchrl(storages: dict[str, Any], sampler: Callable[[], Any]) -> dict[str, Work]:
    """Both storages under both buffer classes. The harness keeps the best of each storage."""
    return {
        f"TorchRL {place}: {kind.__name__}": kind(storage=storage, sampler=sampler(), batch_size=BATCH).sample
        for place, storage in storages.items()
        for kind in (ReplayBuffer, TensorDictReplayBuffer)
    }


def floor(dataset: rlhub.Dataset, *, window: int = 1) -> Work:
    """Only the copies of observations and next observations, into reused memory, by ready-made indices."""
    shape, dtype = dataset[0]["observation"].shape, dataset[0]["observation"].numpy().dtype
    mapped = np.memmap(dataset.path / "observations/observation.memmap", dtype, "r").reshape(-1, shape.numel())
    source, out = torch.from_numpy(mapped), torch.from_numpy(np.empty((2 * BATCH, shape.numel()), dtype))
    starts = np.random.default_rng(0).integers(0, len(dataset) - window, (4096, BATCH // window, 1, 1))
    indices = itertools.cycle(torch.from_numpy((starts + np.arange(window)[:, None] + (0, 1)).reshape(4096, -1)))
    return lambda: torch.index_select(source, 0, next(indices), out=out)


def windows(name: str, dataset: rlhub.Dataset, storages: dict[str, Any], more: dict[str, Work]) -> Result:
    rivals = {
        "rlhub": rlhub.ReplayBuffer(dataset, WINDOWS, sampler=samplers.Slices(WINDOW)).sample,
        **torchrl(storages, lambda: SliceSampler(slice_len=WINDOW, end_key=("next", "done"), cache_values=True)),
        **more,
        "floor": floor(dataset, window=WINDOW),
    }
    return race(f"8 windows of 32, {name}", rivals, target="10 times TorchRL with its cache on")


def on_vectors(folder: Path) -> Iterator[Result]:
    dataset = data.vectors(folder / "vectors", 1_000_000)
    storages = peer_buffers.torchrl_storages(dataset, folder / "torchrl-vectors")
    cpprb, d3rlpy = peer_buffers.cpprb_buffer(dataset), peer_buffers.d3rlpy_buffer(dataset)
    minari = peer_buffers.minari_dataset(dataset, folder / "minari")
    for name, ours, theirs in (
        ("uniform", None, RandomSampler),
        ("epochs", samplers.Epochs(), SamplerWithoutReplacement),
    ):
        rivals = {
            "rlhub": rlhub.ReplayBuffer(dataset, BATCH, sampler=ours).sample,
            **torchrl(storages, theirs),
            "cpprb (uniform)": lambda: cpprb.sample(BATCH),
            "d3rlpy (uniform)": lambda: d3rlpy.sample_transition_batch(BATCH),
            "floor": floor(dataset),
        }
        yield race(f"{name}, 256 of 1M vector steps", rivals, target="7 times TorchRL, and ahead of cpprb")
    others: dict[str, Work] = {
        "d3rlpy": lambda: d3rlpy.sample_trajectory_batch(WINDOWS, WINDOW),
        "Minari (whole episodes only)": lambda: minari.sample_episodes(WINDOWS),
    }
    yield windows("1M vector steps", dataset, storages, others)

    ours_prioritized = rlhub.ReplayBuffer(dataset, BATCH, sampler=samplers.Prioritized())
    theirs_prioritized = peer_buffers.cpprb_buffer(dataset, prioritized=True)
    priorities = np.random.default_rng(0).random(BATCH)
    rivals = {
        "rlhub": lambda: ours_prioritized.update_priority(ours_prioritized.sample()["index"], priorities),
        "cpprb": lambda: theirs_prioritized.update_priorities(theirs_prioritized.sample(BATCH)["indexes"], priorities),
    }
    yield race("prioritised sample and update, 256 of 1M", rivals, target="2 times cpprb")


def on_frames(folder: Path) -> Iterator[Result]:
    dataset = data.frames(folder / "frames", 100_000)
    storages = peer_buffers.torchrl_storages(dataset, folder / "torchrl-frames")
    cpprb, d3rlpy = peer_buffers.cpprb_buffer(dataset), peer_buffers.d3rlpy_buffer(dataset)
    rivals = {
        "rlhub": rlhub.ReplayBuffer(dataset, BATCH).sample,
        **torchrl(storages, RandomSampler),
        "cpprb": lambda: cpprb.sample(BATCH),
        "d3rlpy": lambda: d3rlpy.sample_transition_batch(BATCH),
        "floor": floor(dataset),
    }
    yield race("uniform, 256 of 100k frames with next", rivals, target="7 times TorchRL")
    yield windows("100k frames", dataset, storages, {"d3rlpy": lambda: d3rlpy.sample_trajectory_batch(WINDOWS, WINDOW)})


def run(folder: Path) -> Iterator[Result]:
    yield from on_vectors(folder)
    yield from on_frames(folder)
