import json
from pathlib import Path

import pytest

import rlhub

from support.episodes import numbered_episodes
from support.procgen import BIGFISH, procgen_archive, procgen_episode
from support.server import Fault
from support.stored import published

ARCHIVE = procgen_archive([procgen_episode(4, seed) for seed in range(3)])


def test_list(cli):
    assert [row["id"] for row in json.loads(cli("list", "*-mixed", "--json").stdout)] == [
        "pendulum-mixed",
        "cartpole-mixed",
    ]
    assert len(cli("list", "gendgrl").stdout.splitlines()) == 129
    assert "withdrawn" in cli("list", "Pong/5").stdout
    assert "Did you mean" in cli("list", "bigfsh-1M_E", fails=True).stderr


def test_info_fetches_nothing(cli, mirror):
    text = cli("info", "hopper-medium-v2").stdout
    for fact in ("CC BY 4.0", "rail.eecs.berkeley.edu", "stand-in for hopper-medium-v2", "not in the cache", " MB"):
        assert fact in text
    assert json.loads(cli("info", "bigfish-1M_E", "--json").stdout)["disk_bytes"] > 12e9
    assert not mirror.seen


def test_info_says_how_built_in_data_was_made(cli):
    cli("download", "cartpole-mixed", "--max-episodes", 3)
    text = cli("info", "cartpole-mixed", "--max-episodes", 3).stdout
    assert "scripted" in text
    assert "unverified" in text


def test_text_from_data_cannot_drive_the_terminal(cli, tmp_path):
    rlhub.from_episodes([{"observations": {"\x1b[2J": [1.0]}}], tmp_path / "store")
    assert r"\x1b[2J" in cli("info", tmp_path / "store").stdout


def test_one_failed_download_does_not_stop_the_rest(cli, mirror):
    mirror.add(BIGFISH.replace("expert", "suboptimal"), ARCHIVE)
    result = cli("download", "bigfish-1M_?", "--json", fails=True)
    failed, done = json.loads(result.stdout)
    assert "HTTP 404" in failed["error"]
    assert (done["id"], len(rlhub.load_dataset(done["path"]))) == ("bigfish-1M_S", 12)
    assert "Traceback" not in result.stderr


def test_a_withdrawn_id_names_a_substitute_before_any_request(cli, mirror):
    assert "rlu_atari/Pong_run_5" in cli("download", "Pong/5", fails=True).stderr
    assert not mirror.seen


def test_convert_and_verify(cli, tmp_path, cache):
    (tmp_path / "bigfish.tar.xz").write_bytes(ARCHIVE)
    out = Path(cli("convert", tmp_path / "bigfish.tar.xz", tmp_path / "out", "--image-size", "16x32").stdout.strip())
    assert rlhub.load_dataset(out)[0]["observation"].shape == (3, 16, 32)
    assert not published(cache)
    assert "--overwrite" in cli("convert", "cartpole-mixed", out, fails=True).stderr
    assert json.loads(cli("verify", out, "--json").stdout)["ok"]
    (out / "steps/terminated.memmap").write_bytes(bytes(12))
    assert "steps/terminated.memmap" in cli("verify", out, fails=True).stderr
    assert "rlhub download" in cli("verify", "cartpole-mixed", fails=True).stderr


def test_a_part_of_a_store(cli, tmp_path):
    rlhub.from_episodes(numbered_episodes(2, 3, 4), tmp_path / "store")
    cli("convert", tmp_path / "store", tmp_path / "part", "--max-steps", 3, "--keys", "observation")
    part = rlhub.load_dataset(tmp_path / "part")
    assert (len(part), part.manifest["action_space"]) == (5, None)


def test_cache_list_prune_and_remove(cli, mirror, cache):
    mirror.add(BIGFISH, ARCHIVE)
    cli("download", "bigfish-1M_E")
    mirror.add(BIGFISH, procgen_archive([procgen_episode(2)]))
    cli("download", "bigfish-1M_E", "--refresh")
    mirror.misbehave(BIGFISH, Fault(drop_at=1000), *[Fault(status=500)] * 3)
    cli("download", "bigfish-1M_E", "--refresh", fails=True)
    reader = rlhub.load_dataset("bigfish-1M_E")

    listed = json.loads(cli("cache", "list", "--json").stdout)
    assert [(store["steps"], store["state"]) for store in listed] == [(2, "current"), (12, "superseded")]
    assert json.loads(cli("cache", "prune", "--json").stdout)["freed_bytes"] == listed[1]["bytes"] + 1000
    assert published(cache) == [reader.path / "rlhub.json"]
    assert "Did you mean bigfish-1M_E" in cli("cache", "remove", "bigfish-1M", fails=True).stderr
    cli("cache", "remove", "bigfish-1M_200_E")
    assert not published(cache)
    assert len(reader[:]) == 2


@pytest.mark.parametrize(
    "flags", [["--map", "action"], ["--image-size", "big"], ["--format", "d4r1"], ["--max-steps", "0"]]
)
def test_bad_flags_are_one_short_message(cli, flags):
    assert len(cli("download", "cartpole-mixed", *flags, fails=True).stderr.splitlines()) == 1
