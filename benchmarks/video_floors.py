"""`images="video"` beside the least that its work takes, and on ten times the data. lerobot recorded the video."""

import hashlib
import json
import os
import shutil
import statistics
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import rlhub
from benchmarks import lerobot_peer
from benchmarks.bare_decoding import BareDecoding
from benchmarks.harness import Result, race, seconds
from benchmarks.lerobot_peer import recording
from benchmarks.processes import PRIVATE_BYTES, in_fresh_process, peak_megabytes
from benchmarks.video import CASES, Case
from rlhub.core.source import file_chunks, list_files
from rlhub.core.threads import cores
from rlhub.store.cache import size_of

ROUNDS = 5
KEYS = ["observation", "action"]

CONVERT = "rlhub.load_dataset(sys.argv[1], images='video', refresh=True)"
SAMPLE = f"""{PRIVATE_BYTES}
import sys, rlhub
buffer = rlhub.ReplayBuffer(rlhub.load_dataset(sys.argv[1]), int(sys.argv[2]), keys={KEYS})
for _ in range(20):
    buffer.sample()
print(private_bytes() / 1e6)
"""


def copy_and_hash(source: Path, out: Path) -> None:
    """Each file is flushed to the disk, as a store's are."""
    out.mkdir()
    for number, name in enumerate(list_files(source)):
        digest = hashlib.sha256()
        with (out / str(number)).open("wb", buffering=0) as file:
            for chunk in file_chunks(source / name):
                digest.update(chunk)
                file.write(chunk)
            os.fsync(file.fileno())


def converting(case: Case, cache: Path) -> Iterator[Result]:
    source = recording(case.recording)
    rivals = (lambda: copy_and_hash(source, cache), lambda: rlhub.load_dataset(source, images="video"))
    times: list[list[float]] = [[], []]
    for _ in range(1 + ROUNDS):  # The first round imports, and reads the source into the page cache.
        for own, work in zip(times, rivals, strict=True):
            shutil.rmtree(cache, ignore_errors=True)
            os.sync()
            own.append(seconds(work))
    floor, ours = (statistics.median(own[1:]) for own in times)
    name = f"{case.name}, converting {size_of(source) / 1e6:.0f} MB"
    yield Result(name, "s", ours, floor=floor, target="2 times copying and hashing")
    yield Result(f"{name}: size", "times the source", size_of(cache) / size_of(source), target="1.1")


def with_torchcodec(peer: subprocess.Popen[str], **settings: object) -> None:
    print(json.dumps(settings), file=peer.stdin, flush=True)
    if not peer.stdout.readline():
        raise RuntimeError("torchcodec gave no frames.")


def sampling(case: Case, peer: subprocess.Popen[str]) -> Iterator[Result]:
    sources = recording(case.recording), recording(case.recording.removesuffix("-x10"))
    whole, tenth = (rlhub.load_dataset(source, images="video") for source in sources)
    for history, size in case.batch_sizes.items():
        name = f"{case.name}, a batch of {size} {'single frames' if history == 1 else f'histories of {history}'}"
        rivals = {
            label: rlhub.ReplayBuffer(dataset, size, keys=KEYS, frame_stack=history).sample
            for label, dataset in (("rlhub", whole), ("a tenth of the data", tenth))
        }
        floor = BareDecoding(sources[1], size, history, cores())
        yield race(name, rivals | {"floor": floor}, target="1.3 times bare decoding, and a tenth's time", turn=0.25)

        theirs = partial(with_torchcodec, peer, root=str(sources[1]), batch_size=size, history=history)
        decoders = {"rlhub": BareDecoding(sources[1], size, history, 1), "torchcodec": theirs}
        yield race(f"{name}: bare decoding on one thread, where rlhub stands for PyAV", decoders, rounds=5)

    while_sampling = [in_fresh_process(SAMPLE, dataset.path, case.batch_sizes[1]) for dataset in (whole, tenth)]
    while_converting = [peak_megabytes(CONVERT, source) for source in sources]
    for work, (more, less) in (("after sampling", while_sampling), ("at most while converting", while_converting)):
        yield Result(
            f"{case.name}, private memory {work}", "MB", more, {"a tenth of the data": less}, target="the same"
        )


def run(folder: Path) -> Iterator[Result]:
    for case in CASES:
        yield from converting(case, folder / "cache")
    with lerobot_peer.start("decoders", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        for case in CASES:
            yield from sampling(case, peer)
