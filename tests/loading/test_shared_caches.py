"""A cache that other processes and other users share."""

import errno
import os
import signal
import time

import pytest

import rlhub
from rlhub.errors import StoreError

from support.processes import output_of, start_python
from support.procgen import ARCHIVE, BIGFISH, ID, LOAD, PART
from support.server import Fault
from support.stored import published

DOWNLOAD = ("-m", "rlhub", "download", ID)


def test_a_waiter_names_the_holder_and_takes_over_when_it_is_killed(host):
    host.misbehave(BIGFISH, Fault(stall_at=len(ARCHIVE) // 2))
    with start_python("-c", LOAD) as holder:
        assert host.stalled.wait(30)
        with start_python("-c", LOAD) as waiter:
            assert f"Waiting for process {holder.pid}" in waiter.stderr.readline()
            holder.kill()
            assert waiter.communicate(timeout=30)[0].strip() == rlhub.load_dataset(ID).digest


@pytest.mark.parametrize("acquire", ["raise NotImplementedError", "return nullcontext()"], ids=["none", "for everyone"])
def test_without_working_locks_the_cache_ends_with_one_valid_store(host, cache, clean, cli, acquire):
    program = (
        "import filelock; from contextlib import nullcontext\n"
        f"def acquire(*_, **__): {acquire}\n"
        f"filelock.FileLock.acquire = acquire\n{LOAD}"
    )
    processes = [start_python("-c", program) for _ in range(4)]
    results = [process.communicate() for process in processes]
    assert [out.strip() for out, _ in results] == [clean] * 4, results
    assert len(published(cache)) == 1
    cli("verify", ID)


def test_a_read_only_cache_serves_what_it_has_and_explains_the_rest(host, monkeypatch):
    digest = rlhub.load_dataset(ID).digest

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    for name in ("mkdir", "rename", "replace", "unlink", "open"):
        monkeypatch.setattr(os, name, refuse)
    assert rlhub.load_dataset(ID).digest == digest
    with pytest.raises(StoreError, match=r"Read-only.*RLHUB_HOME"):
        rlhub.load_dataset("cartpole-mixed")
    monkeypatch.undo()


@pytest.mark.skipif(os.name != "posix", reason="Windows removes no mapped file")
def test_a_reader_samples_on_while_its_store_is_removed(host, cache):
    dataset = rlhub.load_dataset(ID)
    expected, buffer = dataset[:], rlhub.ReplayBuffer(dataset, batch_size=16, prefetch=2)
    with start_python("-m", "rlhub", "cache", "remove", ID) as remover:
        while remover.poll() is None or published(cache):
            assert remover.returncode in (None, 0)
            buffer.sample()
    batch = buffer.sample()
    assert (batch["observation"] == expected[batch["index"]]["observation"]).all()


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_a_killed_download_leaves_nothing_that_loads(host, cache, clean, name):
    host.misbehave(BIGFISH, Fault(stall_at=PART))
    with start_python(*DOWNLOAD) as process:
        deadline = time.monotonic() + 60
        while not any(cache.rglob("*.memmap")) and time.monotonic() < deadline:
            time.sleep(0.02)
        process.send_signal(getattr(signal, name))
        assert process.wait(10) != 0
    assert not published(cache)
    assert rlhub.load_dataset(ID).digest == clean
    assert "Range" in host.seen[-1].headers
    assert not list((cache / "staging").iterdir())


def test_processes_on_one_cold_id_make_one_download(host, cache):
    processes = [start_python(*DOWNLOAD) for _ in range(8)]
    paths = {process.communicate()[0] for process in processes}
    assert [process.returncode for process in processes] == [0] * 8
    assert len(paths) == len(published(cache)) == len(host.seen) == 1


@pytest.mark.skipif(os.name != "posix", reason="uses the umask")
def test_a_shared_cache_is_group_writable(host, cache):
    output_of(*DOWNLOAD, umask=0o002)
    assert all(path.stat().st_mode & 0o020 for path in cache.rglob("*"))
