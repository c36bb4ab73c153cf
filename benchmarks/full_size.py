"""A real 1M-step Procgen archive from end to end, a cold page cache, and whether costs grow with the data.

It needs Linux, 15 GB of disk and, the first time, ten minutes to record the archive.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import rlhub
from benchmarks import data
from benchmarks.harness import Result, seconds
from benchmarks.processes import in_fresh_process, peak_megabytes
from rlhub.store.reader import verify_store

STAGES = {
    "convert": "rlhub.load_dataset(sys.argv[1])",
    "verify": "from rlhub.store.reader import verify_store; verify_store(rlhub.load_dataset(sys.argv[1]).path)",
    "sample 10,000 batches": "for _ in zip(range(10_000), rlhub.ReplayBuffer(rlhub.load_dataset(sys.argv[1]))): pass",
    "report": "rlhub.report(rlhub.load_dataset(sys.argv[1]), sys.argv[2])",
}

COLD = """
import os, pathlib, sys, time, rlhub
from rlhub.replay import readahead
readahead.CAN_ADVISE = sys.argv[2] == "True"
for file in pathlib.Path(sys.argv[1]).rglob("*.memmap"):
    os.posix_fadvise(os.open(file, os.O_RDONLY), 0, 0, os.POSIX_FADV_DONTNEED)
buffer = rlhub.ReplayBuffer(rlhub.load_dataset(sys.argv[1]))
start = time.perf_counter()
for _ in range(int(sys.argv[3])):
    buffer.sample()
print((time.perf_counter() - start) / int(sys.argv[3]))
"""


def procgen(folder: Path) -> Iterator[Result]:
    archive, page = data.procgen_archive(1_000_000, preset=0), folder / "report.html"
    for name, program in STAGES.items():
        start = time.perf_counter()
        peak = peak_megabytes(program, archive, page)
        target = "under 10 s" if name == "report" else ""
        yield Result(f"1M bigfish steps: {name}, imports included", "s", time.perf_counter() - start, target=target)
        yield Result("its peak private memory", "MB", peak, target="under 1,000")
    yield Result("the report's size", "MB", page.stat().st_size / 1e6, target="under 10")
    path = rlhub.load_dataset(archive).path
    for batches in (10, 1000):
        advised, plain = (in_fresh_process(COLD, path, advise, batches) for advise in (True, False))
        yield Result(
            f"256 frames from a cold page cache, mean of the first {batches}", "s", advised, {"no advice": plain}
        )
    shutil.rmtree(path)


def costs(path: Path, steps: int, length: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    arrays = {
        "observations": rng.standard_normal((steps, 17), np.float32),
        "actions": rng.uniform(-1, 1, (steps, 6)).astype(np.float32),
        "rewards": rng.random(steps, np.float32),
        "terminals": np.arange(steps) % length == length - 1,
        "timeouts": np.zeros(steps, bool),
    }

    def one_epoch() -> None:
        for _ in rlhub.ReplayBuffer(rlhub.load_dataset(path), sampler=rlhub.samplers.Epochs()):
            pass

    stages: dict[str, Callable[[], object]] = {
        "write": lambda: rlhub.from_arrays(path, **arrays, overwrite=True),
        "verify": lambda: verify_store(path),
        "one epoch": one_epoch,
        "report": lambda: rlhub.report(rlhub.load_dataset(path), path.with_suffix(".html")),
    }
    times: dict[str, list[float]] = {name: [] for name in stages}
    for _ in range(3):
        shutil.rmtree(path, ignore_errors=True)
        os.sync()
        for name, work in stages.items():
            times[name].append(seconds(work))
    return {name: float(np.median(rounds)) for name, rounds in times.items()}


def growth(folder: Path) -> Iterator[Result]:
    for name, steps, length in (("10M vector steps", 10_000_000, 1000), ("1M one-step episodes", 1_000_000, 1)):
        tenth, whole = (costs(folder / "store", count, length) for count in (steps // 10, steps))
        for stage in whole:
            yield Result(
                f"{name}: {stage}", "s", whole[stage], {"a tenth": tenth[stage]}, target="at most 12 times a tenth"
            )


def run(folder: Path) -> Iterator[Result]:
    yield from procgen(folder)
    yield from growth(folder)
