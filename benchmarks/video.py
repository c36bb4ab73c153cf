"""Shuffled samples of video that lerobot recorded: `images="video"` beside LeRobotDataset and its Lance back end.

All three give the state, the action and uint8 frames. The peers run in their own interpreter, in turns with rlhub.
"""

import json
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import rlhub
from benchmarks import lerobot_peer
from benchmarks.harness import Result, race

STORAGES = {"LeRobotDataset": "", "Lance": "-lance"}
WORKERS = (0, 2)
BATCHES_A_TURN = 6


@dataclass(frozen=True)
class Case:
    recording: str
    name: str
    target: str
    batch_sizes: dict[int, int]
    """For each length of history."""


CASES = [
    Case("small-x10", "one 96 x 96 camera", "3 times LeRobotDataset", {1: 128, 8: 32}),
    Case("large-x10", "two 480 x 640 cameras", "ahead of both", {1: 8, 8: 4}),
]


def our_turn(buffer: rlhub.ReplayBuffer) -> int:
    """Returns the bytes of all frames, as the peers do."""
    batches = (buffer.sample() for _ in range(BATCHES_A_TURN))
    return sum(leaf.nbytes for batch in batches for leaf in batch.values(True, True) if leaf.dtype == torch.uint8)


def their_turn(peer: subprocess.Popen[str], frame_bytes: int, **settings: object) -> None:
    print(json.dumps(settings | {"batches": BATCHES_A_TURN}), file=peer.stdin, flush=True)
    if (answer := peer.stdout.readline().strip()) != str(frame_bytes):
        raise RuntimeError(f"lerobot gave {answer or 'no'} bytes of frames, and rlhub {frame_bytes}.")


def on_history(case: Case, history: int, dataset: rlhub.Dataset, peer: subprocess.Popen[str]) -> Result:
    size = case.batch_sizes[history]
    buffer = rlhub.ReplayBuffer(dataset, size, keys=["observation", "action"], frame_stack=history)
    theirs = partial(their_turn, peer, our_turn(buffer), history=history, batch_size=size)
    rivals = {"rlhub": partial(our_turn, buffer)}
    for storage, suffix in STORAGES.items():
        root = str(lerobot_peer.recording(case.recording + suffix))
        rivals |= {f"{storage}: {count} workers": partial(theirs, root=root, workers=count) for count in WORKERS}
    name = (
        f"{case.name}, {'single frames' if history == 1 else f'histories of {history}'}, a sample in batches of {size}"
    )
    counts = dict.fromkeys(rivals, size * BATCHES_A_TURN)
    return race(name, rivals, target=case.target, rounds=5, turn=0, counts=counts)


def run(_folder: Path) -> Iterator[Result]:
    with lerobot_peer.start("load", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        for case in CASES:
            dataset = rlhub.load_dataset(lerobot_peer.recording(case.recording), images="video")
            for history in case.batch_sizes:
                yield on_history(case, history, dataset, peer)
