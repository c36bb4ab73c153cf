"""The export to LeRobot, as rlhub and plain Parquet read it. test_real_lerobot.py has lerobot's own view."""

import json
import shutil

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

import rlhub
from rlhub.errors import DataWarning, FormatError, StoreError, UsageError

from support.episodes import numbered_episodes, rich_episode
from support.files import files_in
from support.lerobot import TASKS, edit_info, edit_parquet, make_lerobot
from support.lerobot_exports import (
    CAMERA,
    CODINGS,
    VIDEO,
    drifting,
    filmed,
    jpeg_files,
    photographed,
    pictured,
    rearranged,
)
from support.stored import assert_same_data, column, load, notes
from support.streams import served
from support.video import decoded

pytestmark = pytest.mark.filterwarnings("ignore::rlhub.errors.DataWarning")
DATA = "data/chunk-000/file-000.parquet"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def small(tmp_path):
    return rlhub.from_episodes(numbered_episodes(3, 4), tmp_path / "small")


def export(dataset, out, **options):
    return " ".join(rlhub.export(dataset, out, format="lerobot", **options))


def meta(out, name="info"):
    return json.loads((out / f"meta/{name}.json").read_text())


def unlabelled(out, **options):
    """What is there for any reader of the format."""
    shutil.copytree(out, plain := out.with_name("plain"), ignore=shutil.ignore_patterns("rlhub-export*"))
    return load(plain, **options)


def packets(path):
    with av.open(str(path)) as file:
        return [bytes(packet) for packet in file.demux(video=0) if packet.size]


def test_data_from_lerobot_goes_back_as_it_came(tmp_path, out):
    root = make_lerobot(tmp_path / "robot", cameras={"top": 5})
    edit_info(root, lambda info: info["features"]["action"].update(names={"motors": ["pan", "lift"]}))
    dataset = load(root, images="video")
    assert export(dataset, out).startswith("LeRobot has no place for the description, spaces.")
    info = meta(out)
    assert (info["fps"], info["robot_type"], info["features"]["action"]["names"]) == (30, "so100", ["pan", "lift"])
    assert info["features"].keys() == meta(root)["features"].keys()
    assert pq.read_table(out / "meta/tasks.parquet").to_pandas().index.tolist() == TASKS
    assert packets(out / VIDEO) == packets(root / VIDEO)
    assert load(out, images="video").digest == dataset.digest
    assert_same_data(unlabelled(out), dataset)


@pytest.mark.parametrize(
    "coding", [name if "B-" in name else pytest.param(name, marks=pytest.mark.slow) for name in CODINGS]
)
def test_the_packets_of_any_episodes_are_copied(tmp_path, out, coding):
    dataset = rearranged(filmed(tmp_path / "robot", coding))
    assert "sees other values for info.timestamp, info.frame_index, info.index" in export(dataset, out)
    written = [packet for file in out.rglob("*.mp4") for packet in packets(file)]
    assert len(written) > len(dataset)
    assert set(written) <= set(packets(tmp_path / "robot" / VIDEO))
    for images in ("raw", "video"):
        assert_same_data(load(out, images=images), dataset)
    plain = unlabelled(out)
    np.testing.assert_array_equal(column(plain, *CAMERA), column(dataset, *CAMERA))
    assert column(plain, "info", "index").tolist() == list(range(len(dataset)))


@pytest.mark.parametrize("reason", ["they are resized", "only some of its episodes are video", "an episode skips"])
def test_video_that_cannot_be_copied_becomes_exact_images(tmp_path, out, reason):
    dataset = filmed(root := tmp_path / "robot", **({"image_size": 16} if "resized" in reason else {}))
    if "only some" in reason:
        dataset = rlhub.concat([dataset.select([2]), load(root).select([1])])
    elif "skips" in reason:
        edit_parquet(root / DATA, lambda rows: rows[:3] + rows[4:])
        table = root / "meta/episodes/chunk-000/file-000.parquet"
        edit_parquet(table, lambda rows: [rows[0] | {"length": 10}, *rows[1:]])
        dataset = load(root, images="video", max_episodes=1)
    assert f"observation.images.top became images, since {reason}" in export(dataset, out)
    assert_same_data(load(out), dataset)


def test_frames_of_every_layout_keep_their_values(tmp_path, out):
    dataset = pictured(tmp_path / "data")
    export(dataset, out)
    kinds = {name: (feature["dtype"], feature["shape"]) for name, feature in meta(out)["features"].items()}
    assert kinds["observation.first"] == kinds["observation.rgb"] == kinds["goal"] == ("image", [16, 20, 3])
    assert kinds["observation.grey"] == kinds["observation.depth"] == ("image", [16, 20, 1])
    assert kinds["observation.many"] == ("uint8", [5, 16, 16])
    assert load(out).digest == dataset.digest
    assert_same_data(load(out, images="compressed"), dataset)
    assert column(unlabelled(out), "info", "task").tolist() == ["go 3"] * 3 + ["go 2"] * 2
    keys = ["observation.grey", "info.goal"]
    assert_same_data(load(out, keys=keys), load(dataset.path, keys=keys))


def test_image_files_are_copied_unless_lerobot_would_turn_them(tmp_path, out):
    export(dataset := photographed(tmp_path / "robot"), out)
    files = [cell["bytes"] for cell in pq.read_table(out / DATA)["observation.image"].to_pylist()]
    is_copy = [ours == theirs for ours, theirs in zip(files, jpeg_files(drifting(4)), strict=True)]
    assert is_copy == [True, False, True, True]
    assert_same_data(load(out), dataset)


@pytest.mark.parametrize("codec", ["h264", *(pytest.param(name, marks=pytest.mark.slow) for name in ("av1", "hevc"))])
def test_a_lossy_codec_is_used_only_when_asked_for_and_is_told(tmp_path, out, codec):
    frames = np.moveaxis(drifting(9), -1, 1)
    episodes = [{"observations": rows, "rewards": np.ones(len(rows) - 1)} for rows in (frames[:5], frames[5:])]
    dataset = rlhub.from_episodes(episodes, tmp_path / "data")
    assert f"observation.image were encoded as {codec}, which changes" in export(dataset, out, codec=codec, fps=29.97)
    seen = np.moveaxis(decoded(next(out.rglob("*.mp4"))), -1, 1)
    assert np.abs(seen.astype(int) - frames).mean() < 10
    back = load(out, images="video")
    np.testing.assert_array_equal(column(back, "observation"), seen[[0, 1, 2, 3, 5, 6, 7]])
    np.testing.assert_array_equal(column(back, "next", "observation"), seen[[1, 2, 3, 4, 6, 7, 8]])
    assert back.fps == 29.97


def test_a_codec_that_cannot_apply_says_so(small, tmp_path, out):
    assert 'codec="h264" changed nothing' in export(small, out, codec="h264")
    odd = rlhub.from_episodes([{"observations": drifting(2, 17, 17), "rewards": [1.0]}], tmp_path / "odd")
    with pytest.raises(UsageError, match=r"cannot encode frames of 17 x 17.*Leave codec= out"):
        export(odd, tmp_path / "other", codec="h264")


def test_a_rate_and_a_task_are_told_where_absent_and_taken_where_given(small, tmp_path, out, cli):
    losses = export(small, out)
    assert "Pass fps=" in losses
    assert "Pass task=" in losses
    assert (load(out).fps, load(out).digest) == (None, small.digest)
    cli("export", small.path, out, "--format", "lerobot", "--fps", "12.5", "--task", "Swing up.", "--overwrite")
    back = load(out)
    assert (back.fps, back[0]["info", "task"]) == (12.5, "Swing up.")
    assert pq.read_table(out / DATA)["timestamp"].to_pylist()[:2] == [0, np.float32(0.08)]


def test_rewards_and_flags_have_lerobots_names(tmp_path, out):
    export(rlhub.from_episodes([rich_episode(0, 2), rich_episode(1, 1)], tmp_path / "data"), out)
    rows = pq.read_table(out / DATA).to_pydict()
    assert rows["next.done"] == [False, True, True]
    assert (rows["next.terminated"], rows["next.truncated"]) == ([False, True, False], [False, False, True])
    assert {"next.reward", "observation.arm.joints", "contact"} < rows.keys()
    episodes = pq.read_table(out / "meta/episodes/chunk-000/file-000.parquet").to_pydict()
    assert (episodes["seed"], episodes["tasks"]) == ([40, 41], [["stack 0 cubes"], ["stack 1 cubes"]])


def test_statistics_of_the_whole_and_of_each_episode(tmp_path, out):
    dataset = rlhub.from_episodes([rich_episode(n, length) for n, length in enumerate([5, 2, 5])], tmp_path / "data")
    dataset = dataset.with_column("grid", np.random.default_rng(0).normal(size=(12, 3, 2)))
    export(dataset, out)
    whole, episodes = meta(out, "stats"), pq.read_table(out / "meta/episodes/chunk-000/file-000.parquet")
    kinds = {"min": np.min, "max": np.max, "mean": np.mean, "std": np.std}
    kinds |= {"q01": lambda rows, axis: np.quantile(rows, 0.01, axis), "q50": np.median}
    for name, key in {"action": ["action"], "grid": ["grid"], "observation.camera": ["observation", "camera"]}.items():
        values = column(dataset, *key) / (255 if "camera" in name else 1)
        for kind, work_out in kinds.items():
            expected = work_out(values.reshape(-1, values.shape[-1]), 0)
            np.testing.assert_allclose(np.ravel(whole[name][kind]), expected, atol=1e-6)
            last = episodes[f"stats/{name}/{kind}"][2].as_py()
            expected = work_out(values[7:].reshape(-1, values.shape[-1]), 0)
            np.testing.assert_allclose(np.ravel(last), expected, atol=0.01 if "camera" in name else 1e-6)
    assert (np.shape(whole["observation.camera"]["std"]), whole["action"]["count"]) == ((3, 1, 1), [12])


def test_full_files_go_on_in_the_next_ones(tmp_path, out, monkeypatch):
    for name, value in {"files.DATA_MEGABYTES": 0, "videos.VIDEO_MEGABYTES": 0, "_MOST_STEPS_AT_ONCE": 4}.items():
        monkeypatch.setattr(f"rlhub.sharing.lerobot.{name}", value)
    dataset = filmed(tmp_path / "robot").select([3, 2, 1, 0])
    export(dataset, out)
    assert [len(list((out / name).rglob("file-*"))) for name in ("data", "videos", "meta")] == [3, 4, 3]
    assert_same_data(load(out), dataset)
    export(dataset, out, codec="hevc", overwrite=True)
    assert len(list(out.rglob("*.mp4"))) == 4
    assert np.abs(column(load(out), *CAMERA).astype(int) - column(dataset, *CAMERA)).mean() < 10


@pytest.mark.parametrize("make", [filmed, photographed])
def test_a_stream_is_exported_and_an_export_is_streamed(server, tmp_path, out, make):
    dataset = make(tmp_path / "robot").select([0, 0])
    export(load(served(server, tmp_path / "robot"), stream=True).select([0, 0]), out)
    assert_same_data(load(out), dataset)
    assert_same_data(load(served(server, out, "export"), stream=True), dataset)


def test_images_with_final_observations_cannot_be_streamed(server, tmp_path, out):
    export(pictured(tmp_path / "data"), out)
    with pytest.raises(UsageError, match=r"has final observations.*Leave stream=True out"):
        load(served(server, out), stream=True)


def test_an_export_on_the_hub_is_read_by_its_label(hub, small, out):
    export(small, out)
    hub.add_repository("lab/export", files_in(out))
    assert_same_data(load("lab/export"), small)


def test_a_changed_export_is_read_like_any_other(small, out):
    export(small, out)
    shutil.rmtree(out / "rlhub-export")
    with pytest.raises(FormatError, match=r"is missing.*delete rlhub-export\.json"):
        load(out)
    edit_parquet(out / "meta/tasks.parquet", lambda rows: [rows[0] | {"task": "Mine."}])
    with pytest.warns(DataWarning, match="no longer matches"):
        assert rlhub.load_dataset(out)[0]["info", "task"] == "Mine."
    assert "each final one is unknown" in notes(load(out))


def test_a_recording_is_never_overwritten(small, tmp_path):
    with pytest.raises(StoreError, match="is not a lerobot export"):
        export(small, make_lerobot(tmp_path / "robot"), overwrite=True)


@pytest.mark.parametrize(
    "options",
    [
        {"fps": 0},
        {"fps": "30"},
        {"fps": np.nan},
        {"task": 3},
        {"task": "\ud800"},
        {"codec": "vp9"},
        {"format": "zarr", "fps": 30},
    ],
)
def test_options_that_cannot_work(small, out, options):
    with pytest.raises(UsageError, match=list(options)[-1]):
        rlhub.export(small, out, **{"format": "lerobot"} | options)
    assert not out.exists()
