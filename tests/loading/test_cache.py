"""When the cache is used, and when it is filled again."""

import os
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest

import rlhub
from rlhub.errors import DataWarning, DownloadError, OfflineError, StoreError
from rlhub.loading import registry

from support.procgen import ARCHIVE, BIGFISH, ID, OTHER, PART


def test_a_sample_of_a_cached_dataset_needs_no_request(host, monkeypatch):
    whole = rlhub.load_dataset(ID)
    monkeypatch.setenv("RLHUB_OFFLINE", "1")
    assert (rlhub.load_dataset(ID, max_episodes=2)[:] == whole[:20]).all()
    assert len(host.seen) == 1


def test_offline_makes_no_request(host, monkeypatch):
    monkeypatch.setenv("RLHUB_OFFLINE", "1")
    with pytest.raises(OfflineError, match="not in the cache"):
        rlhub.load_dataset(ID)
    assert not host.seen


def test_a_url_resolves_once_and_keeps_its_secrets(server, clean):
    url = server.add("/data", ARCHIVE) + "?signature=secret"
    ds = rlhub.load_dataset(url)
    assert ds.digest == clean
    assert "secret" not in (ds.path / "rlhub.json").read_text() + str(ds.path)
    server.add("/data", OTHER)
    assert rlhub.load_dataset(url).digest == clean
    fresh = rlhub.load_dataset(url, refresh=True)
    assert clean != fresh.digest == rlhub.load_dataset(url).digest


def test_a_failed_refresh_leaves_the_old_copy(host, clean):
    rlhub.load_dataset(ID)
    host.add(BIGFISH, OTHER[:PART])
    with pytest.raises(DownloadError):
        rlhub.load_dataset(ID, refresh=True)
    assert rlhub.load_dataset(ID).digest == clean


def test_refresh_mends_a_damaged_store(host, clean):
    (rlhub.load_dataset(ID).path / "steps/reward.memmap").write_bytes(b"")
    with pytest.raises(StoreError, match=r"reward\.memmap.*refresh"):
        rlhub.load_dataset(ID)
    assert rlhub.load_dataset(ID, refresh=True).digest == clean


def test_a_new_revision_has_a_new_store_and_the_old_one_can_be_pinned(host, clean, change_entry):
    rlhub.load_dataset(ID)
    change_entry(revision="2")
    host.add(BIGFISH, OTHER)
    assert rlhub.load_dataset(ID).digest != clean
    assert rlhub.load_dataset(ID, revision="1").digest == clean
    with pytest.raises(DownloadError, match="revision 0 is not in the cache"):
        rlhub.load_dataset(ID, revision="0")


def test_a_newer_converter_rebuilds_unless_it_cannot(host, monkeypatch):
    old = rlhub.load_dataset(ID)
    newer = dict(registry.formats()) | {"gendgrl": replace(registry.find_format("gendgrl"), version=99)}
    monkeypatch.setattr(registry, "formats", lambda: newer)
    with monkeypatch.context() as offline, pytest.warns(DataWarning, match="older converter"):  # noqa: PT031
        offline.setenv("RLHUB_OFFLINE", "1")
        assert rlhub.load_dataset(ID).path == old.path
    assert rlhub.load_dataset(ID).manifest["provenance"]["converter"]["version"] == 99
    assert len(rlhub.load_dataset(old.path)) == 100


def test_a_warm_load_writes_nothing(host, cache):
    rlhub.load_dataset(ID)
    shutil.rmtree(cache / "locks")
    before = {path: path.stat().st_mtime_ns for path in [cache, *cache.rglob("*")]}
    assert len(rlhub.load_dataset(ID)[:3]) == 3
    assert {path: path.stat().st_mtime_ns for path in [cache, *cache.rglob("*")]} == before


def test_an_edited_local_file_is_converted_again(tmp_path):
    path = tmp_path / "data"
    for reward in (1.0, 2.0):
        with h5py.File(path, "w") as file:
            file.update(observations=np.zeros(2), actions=np.zeros(2), rewards=[reward, 0], terminals=[0, 1])
        os.utime(path, (reward, reward))
        assert rlhub.load_dataset(path).episodes["return"].tolist() == [reward]
    assert "action" not in rlhub.load_dataset(path, keys=["observation"])[0]
    assert "action" in rlhub.load_dataset(path)[0]


def test_the_cache_key_changes_only_with_what_is_stored(cli, host, monkeypatch, tmp_path):
    cli("lock", ID, "--out", lock := tmp_path / "rlhub.lock")

    def key(*words):
        return cli("cache", "key", *words).stdout

    before = key(), key("bigfish-1M_E", "maze-1M_E"), key("--lock", lock)
    monkeypatch.setenv("RLHUB_HOME", str(tmp_path / "elsewhere"))
    assert before == (key(), key("maze-1M_E", "gendgrl:bigfish-1M_E"), key("--lock", lock))
    assert len({*before, key("maze-1M_E"), key("maze-1M_E", "--max-steps", 5)}) == 5
    formats = dict(rlhub.loading.registry.formats())
    formats["gendgrl"] = replace(formats["gendgrl"], version=99)
    monkeypatch.setattr("rlhub.loading.registry.formats", lambda: formats)
    assert key("bigfish-1M_E", "maze-1M_E") != before[1]
