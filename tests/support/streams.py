"""Stores to stream, and comparing a stream with its local copy."""

import os
import threading

import numpy as np

import rlhub
from rlhub.streaming.transfers import transfers_of


def framed_episode(number, length):
    """Frames, a wide vector that training scales, and a narrow one."""
    rng = np.random.default_rng(number)
    return {
        "observations": {
            "camera": rng.integers(0, 256, (length + 1, 40, 40, 3), np.uint8),
            "points": rng.normal(number, 2, (length + 1, 600)).astype(np.float32),
            "joints": rng.normal(size=(length + 1, 3)),
        },
        "actions": rng.uniform(-1, 1, (length, 2)).astype(np.float32),
        "rewards": rng.random(length, np.float32),
        "infos": {"task": [f"task {number}"] * length, "packet": [rng.bytes(step % 3 * 900) for step in range(length)]},
    }


def served(server, folder, name="data"):
    server.add_folder(f"/{name}", folder)
    return f"{server.url}/{name}"


def assert_same_batch(found, expected):
    assert set(found.keys(True, True)) == set(expected.keys(True, True))
    for key in expected.keys(True, True):
        np.testing.assert_array_equal(found[key], expected[key], err_msg=str(key), strict=True)


def assert_same_batches(streamed, local, count=4, batch_size=8, **options):
    ours, theirs = (rlhub.ReplayBuffer(dataset, batch_size, seed=3, **options) for dataset in (streamed, local))
    for _ in range(count):
        assert_same_batch(ours.sample(), theirs.sample())


def asked(server, containing=""):
    """The ranges that were asked for, each with its start and its exclusive end."""
    headers = (seen.headers.get("Range", "") for seen in server.gets(containing))
    return [(int(a), int(b) + 1) for a, _, b in (text[6:].partition("-") for text in headers) if b]


def settle():
    """Wait until nothing is being fetched ahead."""
    transfers = transfers_of(os.getpid())
    while True:
        with transfers.lock:
            if not any(transfers.pending.values()):
                return
        threading.Event().wait(0.005)
