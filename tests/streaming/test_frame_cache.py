"""The cache of fetched frames: its limit, and what damage, kills and other processes can do to it."""

import errno
import os
import signal

import numpy as np
import pytest

import rlhub
from rlhub.streaming import folders
from rlhub.streaming.pages import Pages

from support.processes import output_of, start_python
from support.streams import asked, assert_same_batch, assert_same_batches, settle


def used(cache):
    return sum(map(folders.fetched_bytes, cache.glob("streams/*/frames")))


@pytest.mark.parametrize("limit", [0, 200_000])
def test_it_stays_within_its_limit(streamed, local, cache, monkeypatch, limit):
    monkeypatch.setenv("RLHUB_STREAM_CACHE", str(limit))
    buffer, expected = (rlhub.ReplayBuffer(dataset, 4) for dataset in (streamed, local))
    most = 0
    for _ in range(15):
        assert_same_batch(buffer.sample(), expected.sample())
        settle()
        most = max(most, used(cache))
    assert limit / 4 <= most <= limit


def test_the_least_recently_used_goes_first(tmp_path, monkeypatch):
    monkeypatch.setenv("RLHUB_STREAM_CACHE", "400kB")
    page, streams = bytes(range(256)) * 16 * 20, [Pages(tmp_path / f"{n}/frames/a") for n in range(5)]
    for age, pages in zip((3, 1, 4, 5), streams, strict=False):
        pages.write(0, page)
        os.utime(f"{pages.stem}-0.pages", (age, age))
    streams[4].write(0, page)
    assert [pages.read([(0, 20)]) == [page] for pages in streams] == [False, False, True, True, True]


def test_runs_across_segments(tmp_path):
    pages, data = Pages(tmp_path / "stream/frames/a"), np.random.default_rng(0).bytes(6 * 4096)
    pages.write(2045, data)
    assert pages.read([(2046, 2050), (2044, 2046), (2047, 2052)]) == [data[4096 : 5 * 4096], None, None]
    assert pages.has(np.array([2044, 2045, 2050, 2051, 9000])).tolist() == [False, True, True, False, False]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:20_000], lambda data: data[:8192] + data[:8191:-1], lambda data: b"\1" * 100]
)
def test_damaged_pages_are_fetched_again(server, streamed, local, cache, damage):
    streamed[:40]
    for path in cache.glob("streams/*/frames/*"):
        path.write_bytes(damage(path.read_bytes()))
    assert_same_batch(streamed[:40], local[:40])
    server.seen.clear()
    assert_same_batch(streamed[:40], local[:40])
    assert not asked(server)


def test_a_full_disk_only_slows_it(streamed, local, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    assert_same_batches(streamed, local, keys=["observation.camera"])
    assert caplog.text.count("cannot be kept") == 1


READER = """
import sys, numpy as np, rlhub
from rlhub.dataset.dataset import view_behind
from rlhub.dataset.gather import Steps
ours, theirs = (view_behind(rlhub.load_dataset(a, stream=a[0] == "h")) for a in sys.argv[1:3])
rng = np.random.default_rng(int(sys.argv[3]))
for turn in range(int(sys.argv[3])):
    index = rng.integers(ours.size, size=8)
    assert np.array_equal(*(Steps.at(view, index).column(("observation", "camera")) for view in (ours, theirs)))
    if turn == 5:
        print("reading", flush=True)
"""


@pytest.mark.slow
def test_processes_share_it_under_eviction_and_kills(address, local, cache, monkeypatch):
    monkeypatch.setenv("RLHUB_STREAM_CACHE", "500kB")
    readers = [start_python("-c", READER, address, local.path, turns) for turns in (10**6, 60, 61)]
    assert readers[0].stdout.readline() == "reading\n"
    readers[0].kill()
    for reader in readers:
        reader.errors = reader.communicate()[1]
    assert [(reader.returncode, reader.errors) for reader in readers] == [(-signal.SIGKILL, ""), (0, ""), (0, "")]
    output_of("-c", READER, address, local.path, 10)
    assert 0 < used(cache) <= 550_000


@pytest.mark.slow
def test_a_process_ends_while_its_prefetching_waits_for_the_host(server, address, streamed, monkeypatch):
    code = """
import sys, threading, rlhub, rlhub.fetch.http
from concurrent.futures import ThreadPoolExecutor
rlhub.fetch.http.PAUSES = ()
from rlhub.dataset.dataset import view_behind
from rlhub.dataset.gather import Steps
import numpy as np
view = view_behind(rlhub.load_dataset(sys.argv[1], stream=True))
waiting = ThreadPoolExecutor(1).submit(Steps.at(view, np.arange(3)).column, ("observation", "camera"))
threading.Event().wait(0.5)
print(waiting.done())
"""
    monkeypatch.setenv("RLHUB_STREAM_WAIT", "3600")
    server.shutdown(), server.server_close()
    assert output_of("-c", code, address, timeout=60) == "False\n"
