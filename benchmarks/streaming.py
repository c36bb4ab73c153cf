"""`stream=True` from a loopback server that adds 30 ms to each request, beside the same data on the local disk.

Every stream starts with an empty cache, and no step is drawn twice. The server shares the machine's cores.
"""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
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
RATE_TARGET = "70% of the local rate, which is a figure of 0.70 for it"


@dataclass(frozen=True)
class Case:
    name: str
    folder: Path
    batch_size: int
    batches: int
    blocks: BlockShuffle


def timed(dataset: rlhub.Dataset, case: Case, **options: Any) -> tuple[float, Any]:
    """Seconds for each batch after the first, and the last batch."""
    batches = iter(rlhub.ReplayBuffer(dataset, case.batch_size, keys=KEYS, **options))
    batch, start = next(batches), time.perf_counter()
    for batch in islice(batches, case.batches):  # noqa: B007
        pass
    return (time.perf_counter() - start) / case.batches, batch


def first_batch(case: Case, host: str, address: str) -> Iterator[Result]:
    before, start = counts_of(host), time.perf_counter()
    dataset = rlhub.load_dataset(address, stream=True)
    rlhub.ReplayBuffer(dataset, case.batch_size, keys=KEYS, sampler=Epochs()).sample()
    taken, sent = time.perf_counter() - start, counts_of(host) - before
    total, name = size_of(case.folder), f"{case.name}, until the first batch"
    tables = sum(path.stat().st_size for path in case.folder.rglob("*") if is_table(path))
    share, floor = (100 * part / total for part in (sent["bytes"], tables))
    yield Result(
        f"{name}: bytes, of {total / 1e6:.0f} MB", "%", share, floor=floor, target="5%; the floor is the tables"
    )
    yield Result(f"{name}: time", "s", taken)


def is_table(path: Path) -> bool:
    return path.is_file() and path.suffix != ".mp4" and path.name != "bytes.memmap"


def rate(case: Case, host: str, address: str, local: rlhub.Dataset, how: str, **options: Any) -> Iterator[Result]:
    at_home, expected = timed(local, case, **options)
    dataset, before = rlhub.load_dataset(address, stream=True), counts_of(host)
    streamed, found = timed(dataset, case, **options)
    requests = (counts_of(host) - before)["requests"] / (case.batches + 1)
    assert (found == expected).all()
    name = f"{case.name}, {how}, a batch of {case.batch_size}"
    yield Result(name, "s", streamed, {"the local copy": at_home}, target=RATE_TARGET)
    yield Result(f"{name}: requests", "requests", requests)


def on_case(case: Case, local: rlhub.Dataset, scratch: Path) -> Iterator[Result]:
    homes = (str(scratch / f"{case.name}-{number}") for number in count())
    small_cache = {"RLHUB_STREAM_CACHE": str(size_of(case.folder) // 4)}
    timed(local, Case(**vars(case) | {"batches": 2}))  # Loads the decoders.
    with slow_host(case.folder.parent) as host:
        address = f"{host}/{case.folder.name}"
        with mock.patch.dict(os.environ, RLHUB_HOME=next(homes), RLHUB_MIRROR=""):
            yield from first_batch(case, host, address)
        for how, settings, sampler in [
            ("shuffled", {}, Epochs()),
            ("shuffled, with a cache of a quarter", small_cache, Epochs()),
            ("in blocks, with a cache of a quarter", small_cache, case.blocks),
        ]:
            with mock.patch.dict(os.environ, RLHUB_HOME=next(homes), RLHUB_MIRROR="", **settings):
                yield from rate(case, host, address, local, how, sampler=sampler)


def run(folder: Path) -> Iterator[Result]:
    for case in [
        Case("one 96 x 96 camera", recording("small-x10"), 256, 100, BlockShuffle(blocks_at_once=16)),
        Case("two 480 x 640 cameras", recording("large-x10"), 32, 60, BlockShuffle(block_size=64, blocks_at_once=8)),
    ]:
        yield from on_case(case, rlhub.load_dataset(case.folder, images="video"), folder)
