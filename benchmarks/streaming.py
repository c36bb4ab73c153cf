"""`stream=True` from a loopback server that adds 30 ms to each request, beside the same data on the local disk.

Every stream starts with an empty cache, and no step is drawn twice. The server shares the machine's cores.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import rlhub
from benchmarks.harness import Result
from benchmarks.lerobot_peer import recording
from benchmarks.slow_host import counts_of, slow_host
from rlhub.samplers import BlockShuffle, Epochs
from rlhub.store.cache import size_of

KEYS = ["observation", "action"]


@dataclass(frozen=True)
class Case:
    name: str
    folder: Path
    batch_size: int
    batches: int
    blocks: BlockShuffle


def timed(dataset: rlhub.Dataset, case: Case, sampler: Epochs) -> tuple[float, Any]:
    """Seconds for each batch after the first, and the last batch."""
    batches = iter(rlhub.ReplayBuffer(dataset, case.batch_size, keys=KEYS, sampler=sampler))
    batch, start = next(batches), time.perf_counter()
    for _ in range(case.batches):
        batch = next(batches)
    return (time.perf_counter() - start) / case.batches, batch


def first_batch(case: Case, host: str, folder: Path) -> Iterator[Result]:
    before, start = counts_of(host), time.perf_counter()
    dataset = rlhub.load_dataset(f"{host}/{folder.name}", stream=True)
    rlhub.ReplayBuffer(dataset, case.batch_size, keys=KEYS, sampler=Epochs()).sample()
    taken, sent = time.perf_counter() - start, counts_of(host) - before
    sizes = {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    tables = sum(size for path, size in sizes.items() if path.suffix != ".mp4" and path.name != "bytes.memmap")
    total, name = sum(sizes.values()), f"{case.name}, as a {folder.name}, until the first batch"
    share, floor = 100 * sent["bytes"] / total, 100 * tables / total
    yield Result(
        f"{name}: bytes, of {total / 1e6:.0f} MB", "%", share, floor=floor, target="5%. The tables are the floor"
    )
    yield Result(f"{name}: time", "s", taken)


def rate(case: Case, host: str, local: rlhub.Dataset, how: str, sampler: Epochs, target: str) -> Iterator[Result]:
    at_home, expected = timed(local, case, sampler)
    dataset, before = rlhub.load_dataset(f"{host}/repository", stream=True), counts_of(host)
    streamed, found = timed(dataset, case, sampler)
    requests = (counts_of(host) - before)["requests"] / (case.batches + 1)
    assert (found == expected).all()
    name = f"{case.name}, {how}, a batch of {case.batch_size}"
    yield Result(name, "s", streamed, {"the local copy": at_home}, target=target)
    yield Result(f"{name}: requests", "requests", requests)


def empty_cache(scratch: Path, limit: int | str = "") -> AbstractContextManager[object]:
    home = tempfile.mkdtemp(dir=scratch)
    return mock.patch.dict(os.environ, RLHUB_HOME=home, RLHUB_MIRROR="", RLHUB_STREAM_CACHE=str(limit))


def on_case(case: Case, scratch: Path) -> Iterator[Result]:
    local, served = rlhub.load_dataset(case.folder, images="video"), Path(tempfile.mkdtemp(dir=scratch))
    timed(local, replace(case, batches=2), Epochs())  # Loads the decoders.
    with slow_host(served) as host:
        for name, folder in (("repository", case.folder), ("store", local.path)):
            (served / name).symlink_to(folder.resolve())
            with empty_cache(scratch):
                yield from first_batch(case, host, served / name)
        with empty_cache(scratch):
            yield from rate(case, host, local, "shuffled", Epochs(), "the local copy takes 0.70 times as long, or more")
        for how, sampler in (("shuffled", Epochs()), ("in blocks", case.blocks)):
            with empty_cache(scratch, size_of(case.folder) // 4):
                yield from rate(case, host, local, f"{how}, with a cache for a quarter", sampler, "")


def run(folder: Path) -> Iterator[Result]:
    for case in [
        Case("one 96 x 96 camera", recording("small-x10"), 256, 100, BlockShuffle(blocks_at_once=16)),
        Case("two 480 x 640 cameras", recording("large-x10"), 32, 60, BlockShuffle(block_size=64, blocks_at_once=8)),
    ]:
        yield from on_case(case, folder)
