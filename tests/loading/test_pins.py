"""Lock files."""

import json
import shutil

import pytest

import rlhub
from rlhub.errors import LockError

from support.episodes import numbered_episodes
from support.procgen import BIGFISH, serve
from support.stored import published


@pytest.fixture
def lock(cli, mirror, tmp_path):
    serve(mirror)
    cli("lock", "bigfish-1M_E", "--out", tmp_path / "rlhub.lock")
    return tmp_path / "rlhub.lock"


def test_a_lock_has_urls_revisions_digests_and_converters(lock):
    (entry,) = json.loads(lock.read_text())["datasets"]
    assert (entry["id"], entry["url"], entry["revision"]) == ("gendgrl:bigfish-1M_E", BIGFISH, "1")
    assert entry["converter"] == {"name": "gendgrl", "version": 1}
    assert entry["digest"] == rlhub.load_dataset("bigfish-1M_E").digest
    assert len(entry["files"][0]["sha256"]) == 64


def test_another_machine_gets_the_same_data_or_a_refusal(lock, mirror, cache, cli):
    digest = rlhub.load_dataset("bigfish-1M_E").digest
    shutil.rmtree(cache)
    serve(mirror, seed=9)
    with pytest.raises(LockError, match="SHA-256"):
        rlhub.load_dataset("bigfish-1M_E", lock=lock)
    assert not published(cache)
    changed = rlhub.load_dataset("bigfish-1M_E").digest
    assert "not the data in the lock" in cli("download", "--lock", lock, fails=True).stderr
    serve(mirror)
    assert rlhub.load_dataset("bigfish-1M_E", lock=lock).digest == digest
    assert rlhub.load_dataset("bigfish-1M_E").digest == changed != digest


def test_a_lock_holds_a_hub_branch_at_its_commit(hub, cli, tmp_path, cache):
    def publish(*lengths):
        dataset = rlhub.from_episodes(numbered_episodes(*lengths), tmp_path / "data", overwrite=True)
        rlhub.export(dataset, tmp_path / "out", overwrite=True)
        hub.add_repository("lab/data", tmp_path / "out")

    publish(2, 3)
    cli("lock", "hf://lab/data", "-o", tmp_path / "lock")
    publish(7)
    shutil.rmtree(cache)
    assert len(rlhub.load_dataset("hf://lab/data", lock=tmp_path / "lock")) == 5
    assert len(rlhub.load_dataset("hf://lab/data", refresh=True)) == 7


def test_entries_add_up_and_what_is_not_there_is_refused(lock, cli, cache):
    with pytest.raises(LockError, match="no entry for coinrun"):
        rlhub.load_dataset("coinrun-1M_E", lock=lock)
    with pytest.raises(LockError, match="with these options"):
        rlhub.load_dataset("bigfish-1M_E", max_episodes=1, lock=lock)
    cli("lock", "bigfish-1M_E", "--max-episodes", 1, "--out", lock)
    shutil.rmtree(cache)
    assert sorted(entry["steps"] for entry in json.loads(cli("download", "--lock", lock, "--json").stdout)) == [3, 12]


@pytest.mark.parametrize("text", ["", "[]", '{"lock_version": 1, "datasets": [{"id": 3}]}', '{"lock_version": 99}'])
def test_a_damaged_or_newer_lock_file_is_refused_and_kept(lock, cli, text):
    lock.write_text(text)
    with pytest.raises(LockError, match="Upgrade" if "99" in text else "cannot be read"):
        rlhub.load_dataset("bigfish-1M_E", lock=lock)
    cli("lock", "bigfish-1M_E", "--out", lock, fails=True)
    assert lock.read_text() == text
