import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from makers import BIGFISH, BIGFISH_OLDER, procgen_archive, procgen_episode, published
from servers import Fault, path_of

import rlhub
from rlhub import registry
from rlhub.errors import DataWarning, DiskSpaceError, DownloadError, OfflineError, StoreError
from rlhub.spec import Origin

ID = "bigfish-1M_E"
ARCHIVE = procgen_archive([procgen_episode(10, seed) for seed in range(10)])
OTHER = procgen_archive([procgen_episode(10, seed) for seed in range(20, 30)])
PART = len(ARCHIVE) * 2 // 5
DOWN = [Fault(status=503)] * 4


@pytest.fixture
def clean(tmp_path):
    """The digest of an undisturbed conversion."""
    (tmp_path / "bigfish.tar.xz").write_bytes(ARCHIVE)
    ds = rlhub.load_dataset(tmp_path / "bigfish.tar.xz")
    shutil.rmtree(tmp_path / "cache")
    return ds.digest


@pytest.fixture
def host(mirror):
    mirror.add(BIGFISH, ARCHIVE)
    return mirror


@pytest.fixture
def change_entry(monkeypatch):
    spec = registry.find_spec(ID)
    return lambda **changes: monkeypatch.setattr(registry, "listed_spec", lambda _name: replace(spec, **changes))


def download(**options):
    return subprocess.Popen(
        [sys.executable, "-m", "rlhub", "download", ID], stdout=subprocess.PIPE, text=True, **options
    )


def test_a_download_is_recorded_and_leaves_only_the_store(host, cache, clean):
    ds = rlhub.load_dataset(ID)
    (file,) = ds.manifest["provenance"]["source"]["files"]
    assert file == {"url": BIGFISH, "size": len(ARCHIVE), "sha256": hashlib.sha256(ARCHIVE).hexdigest()}
    assert ds.digest == clean
    assert not list((cache / "downloads").iterdir())
    assert not list((cache / "staging").iterdir())
    assert rlhub.load_dataset(ID).path == ds.path
    assert len(host.seen) == 1


@pytest.mark.parametrize(
    "faults",
    [
        [Fault(status=500), Fault(status=429, headers={"Retry-After": "0"})],
        [Fault(drop_at=PART), Fault(ignore_range=True)],
        [Fault(drop_at=PART, without=["ETag"])],
        [Fault(drop_at=PART, without=["Content-Length"]), Fault()],
        [Fault(stall_at=PART)],
        [Fault(headers={"Content-Length": len(ARCHIVE) + 9})],
        [Fault(gzipped=True)],
        [Fault(without=["Content-Length", "ETag"])],
        [Fault(drop_at=end) for end in range(100_000, 1_000_000, 100_000)],
    ],
    ids=["busy", "range ignored", "no version", "no length", "stall", "too long", "encoded", "bare", "many drops"],
)
def test_a_bad_connection_gives_the_same_store(host, clean, monkeypatch, faults):
    monkeypatch.setenv("RLHUB_TIMEOUT", "1")
    host.misbehave(BIGFISH, *faults)
    assert rlhub.load_dataset(ID).digest == clean


def test_a_redirect_is_followed(host, clean):
    host.misbehave(BIGFISH, Fault(status=302, headers={"Location": host.add("/elsewhere", ARCHIVE)}))
    assert rlhub.load_dataset(ID).digest == clean


def test_retries_wait_longer_each_time_and_as_long_as_asked(host, monkeypatch):
    waits = []
    monkeypatch.setattr("rlhub.fetch.http.PAUSES", (0.5, 1, 2))
    monkeypatch.setattr("rlhub.fetch.http.time.sleep", waits.append)
    host.misbehave(BIGFISH, Fault(status=500), Fault(status=429, headers={"Retry-After": "7"}), Fault(status=502))
    rlhub.load_dataset(ID)
    assert waits == [0.5, 7, 2]


def test_a_rerun_asks_only_for_the_rest(host, cache, clean):
    host.misbehave(BIGFISH, Fault(drop_at=PART), *DOWN[:3])
    with pytest.raises(DownloadError):
        rlhub.load_dataset(ID)
    assert not published(cache)
    assert rlhub.load_dataset(ID).digest == clean
    assert host.seen[-1].headers["Range"] == f"bytes={PART}-"


@pytest.mark.parametrize("problem", ["changed", "partial is corrupt"])
def test_a_partial_download_that_is_no_good_restarts(host, cache, clean, problem):
    host.add(BIGFISH, OTHER if problem == "changed" else ARCHIVE)
    host.misbehave(BIGFISH, Fault(drop_at=PART), *DOWN[:3])
    with pytest.raises(DownloadError):
        rlhub.load_dataset(ID)
    if problem != "changed":
        (partial,) = cache.rglob("*.part")
        partial.write_bytes(ARCHIVE[:1000] + bytes(PART - 1000))
    host.add(BIGFISH, ARCHIVE)
    assert rlhub.load_dataset(ID).digest == clean


@pytest.mark.parametrize(
    ("data", "faults"),
    [
        (OTHER, [Fault(status=403)]),
        (OTHER, [Fault(drop_at=PART), *DOWN]),
        (OTHER, [Fault(stall_at=0)] * 4),
        (OTHER, [Fault(headers={"Content-Length": PART})]),
        (OTHER, [Fault(status=302, headers={"Location": path_of(BIGFISH)})] * 200),
        (OTHER[:PART], []),
        (b"<html>", []),
    ],
    ids=["forbidden", "breaks midway", "stalls", "says it is shorter", "redirects for ever", "cut", "page"],
)
def test_the_second_host_takes_over_from_the_start(mirror, clean, monkeypatch, data, faults):
    monkeypatch.setenv("RLHUB_TIMEOUT", "0.5" if faults and faults[0].stall_at == 0 else "20")
    mirror.add(BIGFISH, data)
    mirror.misbehave(BIGFISH, *faults)
    mirror.add(BIGFISH_OLDER, ARCHIVE)
    assert rlhub.load_dataset(ID).digest == clean


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"\n<!DOCTYPE html><html>Sign in", "an HTML page"), (b"", "empty"), (ARCHIVE[:PART], "cut short")],
    ids=["page", "empty", "cut"],
)
def test_when_all_hosts_fail_each_is_listed(mirror, cache, data, reason):
    mirror.add(BIGFISH, data)
    with pytest.raises(DownloadError, match=f"(?s)level_200/expert.*{reason}.*1M/expert.*HTTP 404.*local copy"):
        rlhub.load_dataset(ID)
    assert not published(cache)
    mirror.add(BIGFISH, ARCHIVE)
    assert len(rlhub.load_dataset(ID)) == 100


def test_an_empty_listing_is_an_error(hub, cli, cache):
    hub.add_repository("lab/nothing", {})
    assert "empty or missing" in cli("download", "hf://lab/nothing", fails=True).stderr
    assert not published(cache)


def test_a_pinned_digest_is_enforced(host, cache, change_entry):
    change_entry(origins=(Origin(BIGFISH, sha256=hashlib.sha256(OTHER).hexdigest()),))
    with pytest.raises(DownloadError, match="SHA-256"):
        rlhub.load_dataset(ID)
    assert not published(cache)
    host.add(BIGFISH, OTHER)
    assert len(rlhub.load_dataset(ID)) == 100


def test_a_sample_stops_the_transfer_and_never_stands_in_for_the_whole(mirror, cache):
    large = procgen_archive([procgen_episode(30, seed) for seed in range(40)])
    mirror.add(BIGFISH, large)
    sample = rlhub.load_dataset(ID, max_steps=50)
    assert (len(sample), sample.manifest["provenance"]["verified"]) == (60, False)
    (partial,) = cache.rglob("*.part")
    assert partial.stat().st_size < len(large) / 4
    whole = rlhub.load_dataset(ID)
    assert (len(whole), whole.manifest["provenance"]["verified"]) == (1200, True)
    assert "Range" in mirror.seen[-1].headers
    assert (whole[:60] == sample[:]).all()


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


def test_a_folder_mirror_works_offline(tmp_path, monkeypatch, clean):
    path = tmp_path / "mirror é" / BIGFISH.removeprefix("https://")
    path.parent.mkdir(parents=True)
    path.write_bytes(ARCHIVE)
    monkeypatch.setenv("RLHUB_MIRROR", str(tmp_path / "mirror é"))
    monkeypatch.setenv("RLHUB_OFFLINE", "1")
    assert rlhub.load_dataset(ID).digest == clean
    assert path.exists()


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


def test_too_little_space_is_found_before_any_request(host, monkeypatch):
    monkeypatch.delenv("RLHUB_SKIP_SPACE_CHECK")
    usage = shutil.disk_usage(".")._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _path: usage)
    with pytest.raises(DiskSpaceError, match=r"needs about 12\.3 GB.*1,000,000,000 bytes"):
        rlhub.load_dataset(ID)
    assert not host.seen
    assert len(rlhub.load_dataset(ID, max_steps=20)) == 20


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


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_a_killed_download_leaves_nothing_that_loads(host, cache, clean, name):
    host.misbehave(BIGFISH, Fault(stall_at=PART))
    with download() as process:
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
    processes = [download(stderr=subprocess.DEVNULL) for _ in range(8)]
    paths = {process.communicate()[0] for process in processes}
    assert [process.returncode for process in processes] == [0] * 8
    assert len(paths) == len(published(cache)) == len(host.seen) == 1


def test_without_working_locks_the_cache_still_ends_valid(host, cache, clean):
    program = (
        "import filelock, rlhub\n"
        "def refuse(*_, **__): raise NotImplementedError\n"
        "filelock.FileLock.acquire = refuse\n"
        f"print(rlhub.load_dataset({ID!r}).digest)"
    )
    processes = [subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert [process.communicate()[0].strip() for process in processes] == [clean] * 4
    assert len(published(cache)) == 1


def test_a_warm_load_writes_nothing(host, cache):
    rlhub.load_dataset(ID)
    shutil.rmtree(cache / "locks")
    before = {path: path.stat().st_mtime_ns for path in [cache, *cache.rglob("*")]}
    assert len(rlhub.load_dataset(ID)[:3]) == 3
    assert {path: path.stat().st_mtime_ns for path in [cache, *cache.rglob("*")]} == before


@pytest.mark.skipif(os.name != "posix", reason="uses the umask")
def test_a_shared_cache_is_group_writable(host, cache):
    with download(umask=0o002) as process:
        assert process.wait() == 0
    assert all(path.stat().st_mode & 0o020 for path in cache.rglob("*"))
