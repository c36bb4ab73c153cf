"""Too little disk, and too little memory."""

import shutil
import sys
import time

import numpy as np
import pytest

import rlhub
from rlhub.errors import DiskSpaceError

from support.processes import output_of, run_python, start_python
from support.procgen import ARCHIVE, BIGFISH, ID, LOAD, procgen_archive, procgen_episode
from support.stored import published

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")


@on_linux
@pytest.mark.parametrize("room", [0.3, 1.02], ids=["in the download", "in the store"])
def test_a_disk_that_fills_midway_publishes_nothing(mirror, cache, room):
    flat = {"observations": np.ones((41, 3, 64, 64), np.uint8)}
    archive = procgen_archive([procgen_episode(10), *[procgen_episode(40) | flat] * 4])
    mirror.add(BIGFISH, archive)
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({int(room * len(archive))},) * 2)\n"
    # Without -B, the limit would cut bytecode files short, and break those imports for later processes.
    assert DiskSpaceError.__name__ in run_python("-B", "-c", limit + LOAD).stderr
    assert not published(cache)
    assert len(rlhub.load_dataset(ID)) == 170


def test_the_disk_holds_at_most_the_archive_and_the_store(host, cache, tmp_path):
    (tmp_path / "system").mkdir()
    peak = 0
    with start_python("-c", LOAD, variables=dict.fromkeys(("TMPDIR", "TEMP"), str(tmp_path / "system"))) as process:
        while process.poll() is None:
            assert not any((tmp_path / "system").iterdir())
            # A store that is renamed during the walk would count twice.
            peak = max(
                peak, rlhub.store.cache.size_of(cache / "downloads") + rlhub.store.cache.size_of(cache / "staging")
            )
            time.sleep(0.002)
    assert 0 < peak <= 1.1 * (len(ARCHIVE) + rlhub.store.cache.size_of(rlhub.load_dataset(ID).path))


LARGER_THAN_MEMORY = """
import resource, sys, numpy as np, rlhub

def work(path, episodes):
    frames = np.random.default_rng(0).integers(0, 256, (101, 3, 64, 64), np.uint8)
    stream = ({"observations": frames, "actions": np.arange(100) % 5, "rewards": np.ones(100)} for _ in range(episodes))
    dataset = rlhub.from_episodes(stream, path)
    dataset.stats()
    rlhub.train(dataset, "bc", steps=2, batch_size=2, eval_episodes=0)
    return dataset._view.store.size

work(sys.argv[1] + "/warm-up", 2)
used = next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmData"))
resource.setrlimit(resource.RLIMIT_DATA, (used + (128 << 20),) * 2)
print(work(sys.argv[1] + "/large", 440) / (128 << 20))
"""


@on_linux
def test_data_four_times_a_memory_limit_converts_and_trains(tmp_path):
    times_the_limit = float(output_of("-c", LARGER_THAN_MEMORY, tmp_path))
    for path in tmp_path.rglob("*.memmap"):
        path.unlink()
    assert times_the_limit > 4


def test_too_little_space_is_found_before_any_request(host, monkeypatch):
    monkeypatch.delenv("RLHUB_SKIP_SPACE_CHECK")
    usage = shutil.disk_usage(".")._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _path: usage)
    with pytest.raises(DiskSpaceError, match=r"needs about 12\.3 GB.*1,000,000,000 bytes"):
        rlhub.load_dataset(ID)
    assert not host.seen
    assert len(rlhub.load_dataset(ID, max_steps=20)) == 20
