"""A store's folder on a host gives what its local copy gives, and is fetched only as far as needed."""

import json
import pickle

import numpy as np
import pytest

import rlhub
from rlhub.errors import DataWarning, DownloadError, UsageError
from rlhub.samplers import BlockShuffle, Epochs, Goals, Offsets, Prioritized, Slices

from support.episodes import numbered_episodes
from support.files import files_in, hdf5_bytes
from support.lerobot import make_lerobot
from support.stored import assert_same_data
from support.streams import asked, assert_same_batch, assert_same_batches, served, settle

CAMERA = ["observation.camera"]


@pytest.mark.parametrize(
    "options",
    [
        {"n_step": 3, "frame_stack": 2, "random_shift": 2, "prefetch": 2},
        {"sampler": Epochs(over=Slices(5, pad=True)), "keys": ["observation", "next.observation", "info"]},
        {"sampler": Offsets({"observation": [-3, 0], "action": [0, 1]})},
        {"sampler": Goals(), "normalize": True},
        {"sampler": Prioritized()},
        {"sampler": BlockShuffle(block_size=8, blocks_at_once=2)},
    ],
    ids=str,
)
def test_batches_equal_the_local_copys(streamed, local, options):
    assert_same_batches(streamed, local, **options)


def test_views_mixes_copies_and_pickles(streamed, local, tmp_path):
    assert streamed.digest == local.digest
    assert_same_batches([streamed.select([4, 1]), local], [local.select([4, 1]), local], weights=[3, 1])
    assert_same_data(pickle.loads(pickle.dumps(streamed.select([2]))), local.select([2]))
    assert streamed.save(tmp_path / "copy").digest == local.digest
    with pytest.raises(UsageError, match="A stream has no path"):
        _ = streamed.path


@pytest.mark.parametrize("images", ["compressed", "video"])
@pytest.mark.slow
def test_encoded_frames(server, tmp_path, images):
    root = make_lerobot(tmp_path / "robot", (9, 40, 7), cameras={"top": 2})
    local = rlhub.load_dataset(root, images=images)
    streamed = rlhub.load_dataset(served(server, local.path), stream=True)
    assert asked(server, "top/bytes") == [(0, 4096)]
    assert_same_batches(streamed, local, frame_stack=2)
    assert_same_data(streamed, local)


def test_opening_fetches_tables_and_one_batch_little_more(server, streamed):
    whole = {seen.path.rpartition("/")[2] for seen in server.gets() if "Range" not in seen.headers}
    assert "joints.memmap" in whole
    assert not whole & {"camera.memmap", "points.memmap", "meta.json"}
    server.seen.clear()
    rlhub.ReplayBuffer(streamed, 4, keys=CAMERA).sample()
    settle()
    assert {seen.path for seen in server.seen} == {"/data/observations/observation/camera.memmap"}
    assert sum(stop - start for start, stop in asked(server)) <= 4 * 4 * 4096


def test_later_batches_are_fetched_ahead_in_merged_requests(server, streamed, local, monkeypatch):
    buffer, expected = (rlhub.ReplayBuffer(dataset, 8, keys=CAMERA, sampler=Epochs()) for dataset in (streamed, local))
    for _ in range(3):
        assert_same_batch(buffer.sample(), expected.sample())
        settle()
    assert len(asked(server, "camera")) < 30
    monkeypatch.setenv("RLHUB_OFFLINE", "1")
    for _ in range(16):
        assert_same_batch(buffer.sample(), expected.sample())


@pytest.mark.slow
def test_rows_that_the_cache_lost_are_fetched_ahead_again(streamed, local, cli, monkeypatch):
    buffer, expected = (rlhub.ReplayBuffer(dataset, 2, keys=CAMERA, sampler=Epochs()) for dataset in (streamed, local))
    for turn in range(6 + 2):
        if turn == 6:
            cli("cache", "prune")
        assert_same_batch(buffer.sample(), expected.sample())
        settle()
    monkeypatch.setenv("RLHUB_OFFLINE", "1")
    for _ in range(4):
        assert_same_batch(buffer.sample(), expected.sample())


def test_a_state_resumes_in_an_empty_cache_and_on_the_local_copy(address, streamed, local, monkeypatch, tmp_path):
    buffer = rlhub.ReplayBuffer(streamed, 32, sampler=Epochs())
    for _ in range(9):
        buffer.sample()
    state, expected = buffer.state_dict(), buffer.sample()
    monkeypatch.setenv("RLHUB_HOME", str(tmp_path / "elsewhere"))
    for dataset in (rlhub.load_dataset(address, stream=True), local):
        resumed = rlhub.ReplayBuffer(dataset, 32, sampler=Epochs())
        resumed.load_state_dict(state)
        assert_same_batch(resumed.sample(), expected)


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_that_start_while_frames_are_on_their_way(streamed, local, context, monkeypatch):
    monkeypatch.setenv("RLHUB_STREAM_CACHE", "300kB")
    buffer, expected = (rlhub.ReplayBuffer(dataset, 8, keys=CAMERA) for dataset in (streamed, local))
    buffer.sample(), buffer.sample()
    for batch in buffer.dataloader(num_workers=2, batches_per_epoch=12, multiprocessing_context=context):
        assert_same_batch(batch, expected.sample())


def test_options_make_views_of_the_same_tables(server, address, streamed, local):
    server.seen.clear()
    part = rlhub.load_dataset(address, stream=True, keys=CAMERA, max_episodes=2)
    assert (part.num_episodes, server.seen) == (2, [])
    assert_same_data(part, rlhub.load_dataset(local.path, keys=CAMERA, max_episodes=2))
    with pytest.raises(UsageError, match="image_size= cannot apply"):
        rlhub.load_dataset(address, stream=True, image_size=8)


def test_statistics_come_with_the_store(server, streamed, local, caplog):
    server.seen.clear()
    found = streamed.stats()
    assert not server.seen
    assert "camera" not in found["observation"]
    assert_same_batch(found["observation", "points"], local.stats()["observation", "points"])
    assert not caplog.text
    for episodes in ([1, 2], [5, 4, 3, 2, 1, 0]):
        parts = (dataset.select(episodes).stats(keys=["observation.points"]) for dataset in (streamed, local))
        assert_same_batch(*parts)
    assert "observation.points take all of its rows" in caplog.text


def test_training_scans_nothing_and_resumes(server, address, local, cli, tmp_path):
    settings = ["--algo", "bc", "--batch-size", 2, "--hidden-sizes", 8, "--encoder", "mlp", "--json"]
    first = json.loads(cli("train", address, "--stream", "--steps", 1, "--out", tmp_path / "run", *settings).stdout)
    settle()
    assert first["steps"] == 1
    assert sum(stop - start for start, stop in asked(server, "camera")) < 246 * 4800 / 2
    resumed = cli("train", address, "--stream", "--steps", 3, "--out", tmp_path / "run", "--resume", *settings)
    whole = cli("train", local.path, "--steps", 3, "--out", tmp_path / "local", *settings)
    assert json.loads(resumed.stdout)["weights_sha256"] == json.loads(whole.stdout)["weights_sha256"]
    described = json.loads((tmp_path / "run/run.json").read_text())
    assert described["sources"][0]["stream"] == f"{address}/"

    from rlhub.training.finetune import datasets_of

    assert [dataset.digest for dataset in datasets_of(described)] == [local.digest]


def test_the_commands(server, address, streamed, cli, cache):
    assert f"{address}/" in cli("info", address, "--stream").stdout
    streamed[:50]
    (listed,) = json.loads(cli("cache", "--json").stdout)
    assert (listed["id"], listed["steps"], listed["stream"]) == ("data", 240, True)
    assert listed["fetched_bytes"] > 50 * 4800
    assert " streamed" in cli("cache").stdout
    assert json.loads(cli("cache", "prune", "--json").stdout)["freed_bytes"] == listed["fetched_bytes"]
    streamed[:50]
    cli("cache", "remove", "data")
    assert list(files_in(cache / "streams")) == ["ledger"]
    assert len(streamed[:50]) == 50


def test_other_formats_are_refused_by_name(server, tmp_path):
    data = rlhub.from_episodes(numbered_episodes(3, 4), tmp_path / "plain")
    rlhub.export(data, tmp_path / "zarr")
    large = server.add("/large.hdf5", hdf5_bytes({"observations": np.zeros(1 << 20)}))
    for source, said in [
        ("hopper-medium-v2", "is in the format d4rl"),
        (served(server, tmp_path / "zarr") + "/", "is in the format zarr"),
        (large, "large.hdf5 has no rlhub.json"),
        (f"{server.url}/nothing/", "nothing/ has no rlhub.json"),
    ]:
        with pytest.raises(UsageError, match=f"{said}.*Leave stream=True out"):
            rlhub.load_dataset(source, stream=True)
    with pytest.warns(DataWarning, match="no effect"):
        assert rlhub.load_dataset(data.path, stream=True).digest == data.digest


@pytest.mark.parametrize(
    ("options", "variables", "said"),
    [
        ({"stream": "yes"}, {}, "stream"),
        ({"lock": "rlhub.lock"}, {}, "revision="),
        ({"images": "compressed"}, {}, "cannot apply"),
        ({}, {"RLHUB_STREAM_CACHE": "much"}, "such as 500MB"),
        ({}, {"RLHUB_STREAM_WAIT": "-1"}, "number of seconds"),
    ],
)
def test_bad_settings(options, variables, said, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=said):
        rlhub.load_dataset("lerobot/pusht", **{"stream": True} | options)


@pytest.mark.parametrize("name", ["steps/action.memmap", "observations/observation/camera.memmap"])
def test_a_file_that_does_not_fit_the_manifest(server, address, name):
    sound = server.files[f"/data/{name}"]
    server.files[f"/data/{name}"] = sound[:-8]
    with pytest.raises(DownloadError, match=f"{name}: it does not fit rlhub.json"):
        rlhub.load_dataset(address, stream=True)
    server.files[f"/data/{name}"] = sound
    assert len(rlhub.load_dataset(address, stream=True)) == 240


def test_a_mirror_that_is_a_folder(local, tmp_path, monkeypatch):
    monkeypatch.setenv("RLHUB_MIRROR", str(tmp_path / "mirror"))
    copy = local.save(tmp_path / "mirror/example.org/data")
    assert_same_batches(rlhub.load_dataset("https://example.org/data", stream=True), copy)
