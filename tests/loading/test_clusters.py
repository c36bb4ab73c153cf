"""Mirrors, and many downloads at once."""

import json
import os
import shutil

import pytest

import rlhub
from rlhub.core.processes import WorkerError, locally

from support.processes import ON_RAY, run_python
from support.procgen import ARCHIVE, BIGFISH, ID, serve

GAMES = ("bigfish", "bossfight", "coinrun")


@pytest.mark.parametrize("options", [[], ["--max-episodes", "1"]])
def test_a_filled_mirror_serves_a_cluster_without_internet(cli, mirror, tmp_path, cache, monkeypatch, options):
    serve(mirror)
    digest = rlhub.load_dataset("bigfish-1M_E").digest
    cli("download", "bigfish-1M_E", "--mirror-to", tmp_path / "mirror", *options)
    shutil.rmtree(cache)
    monkeypatch.setenv("RLHUB_MIRROR", str(tmp_path / "mirror"))
    monkeypatch.setenv("RLHUB_OFFLINE", "1")
    assert rlhub.load_dataset("bigfish-1M_E").digest == digest


@pytest.mark.parametrize("how", ["jobs", "ray"])
def test_many_datasets_at_once_where_one_failure_stops_no_other(mirror, how):
    for game in GAMES:
        serve(mirror, game)
    command = ["-m", "rlhub"] if how == "jobs" else ["-c", ON_RAY]
    words = ["download", "[bc][io][gsi]*-1M_E", "maze-1M_E", "--jobs", "2", "--json"]
    result = run_python(*command, *words, timeout=60)
    assert result.returncode == 1
    steps = {entry["id"]: entry.get("steps") for entry in json.loads(result.stdout)}
    assert steps == {**{f"{game}-1M_E": 12 for game in GAMES}, "maze-1M_E": None}
    assert "1 of 4 datasets failed: maze-1M_E" in result.stderr
    mirror.files.clear()
    assert len(rlhub.load_dataset("coinrun-1M_E")) == 12


def die_at_two(number):
    return os._exit(1) if number == 2 else -number


def test_a_killed_worker_costs_only_its_own_item():
    results = dict(locally(die_at_two, [1, 2, 3, 4], 2))
    assert isinstance(results.pop(2), WorkerError)
    assert results == {1: -1, 3: -3, 4: -4}


def test_a_folder_mirror_works_offline(tmp_path, monkeypatch, clean):
    path = tmp_path / "mirror é" / BIGFISH.removeprefix("https://")
    path.parent.mkdir(parents=True)
    path.write_bytes(ARCHIVE)
    monkeypatch.setenv("RLHUB_MIRROR", str(tmp_path / "mirror é"))
    monkeypatch.setenv("RLHUB_OFFLINE", "1")
    assert rlhub.load_dataset(ID).digest == clean
    assert path.exists()
