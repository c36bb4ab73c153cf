import ast
import io
import json
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rlhub
from benchmarks.writers.images import image_files
from rlhub.errors import DamagedFileError, DataWarning, DownloadError, FormatError, UnknownDatasetError, UsageError
from rlhub.loading import registry

from support.files import write_parquet, written
from support.lerobot import TASKS, edit_info, edit_parquet, footage, make_lerobot, states
from support.stored import notes
from support.video import FPS, decoded, frame_numbers, numbered_frames, write_video

LENGTHS = (5, 3, 4, 6, 3)
CAMERAS = {"top": 3, "wrist": 2}
FIRST_TABLE = "meta/episodes/chunk-000/file-000.parquet"
FIRST_ROWS = "data/chunk-000/file-000.parquet"
V2_VIDEO = "videos/chunk-000/observation.images.top/episode_000000.mp4"
PUSHT = "https://huggingface.co/datasets/lerobot/pusht/resolve/main/"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "robot"


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    return make_lerobot(tmp_path_factory.mktemp("filmed"), cameras=CAMERAS)


def suggested_keys(error):
    return ast.literal_eval(re.search(r"keys=(\[.*\])", str(error.value))[1])


def assert_whole(dataset):
    steps = dataset[:]
    assert steps["observation", "state"].tolist() == states(LENGTHS)
    for position, camera in enumerate(CAMERAS):
        assert frame_numbers(steps["observation", "images", camera]) == footage(LENGTHS, position)


def assert_equals_tables(dataset, folder):
    table = pa.concat_tables(map(pq.read_table, sorted(folder.glob("data/*/*.parquet"))))
    steps = dataset.to_numpy()
    for name, values in (("observation.state", steps["observations"]["state"]), ("action", steps["actions"])):
        assert values.tolist() == np.reshape(table[name].to_pylist(), values.shape).tolist()
    assert not dataset.episodes["final_known"].any()


@pytest.mark.parametrize(
    ("name", "lengths", "dtype", "task"),
    [("v3.0-rebot-arm", [871], "float32", "pick and place"), ("v3.0-tiny-video", [3, 3], "float64", "pick cube")],
)
def test_v3_samples(samples, name, lengths, dtype, task):
    dataset = rlhub.load_dataset(samples / "lerobot" / name)
    assert dataset.episodes["length"].tolist() == lengths
    assert dataset.manifest["action_space"]["dtype"] == dtype
    assert dataset[0]["info", "task"] == task
    assert "reward" not in dataset[0]["next"]
    assert_equals_tables(dataset, samples / "lerobot" / name)


def test_sample_frames_follow_the_decoded_shape(samples):
    folder = samples / "lerobot/v3.0-tiny-video"
    expected = np.concatenate([decoded(path) for path in sorted(folder.rglob("*.mp4"))])
    np.testing.assert_array_equal(rlhub.load_dataset(folder)[:]["observation", "images", "cam"], expected)


def test_sample_without_videos(samples):
    folder = samples / "lerobot/v2.1-screwdriver-no-videos"
    with pytest.raises(FormatError, match=r"images\.screwdriver.*images\.side.*images\.top") as error:
        rlhub.load_dataset(folder)
    dataset = rlhub.load_dataset(folder, keys=suggested_keys(error))
    assert dataset.episodes["length"].tolist() == [244, 244, 244, 244, 241]
    assert_equals_tables(dataset, folder)


def test_sample_with_one_camera_absent_and_late_timestamps(samples):
    folder = samples / "lerobot/v2.0-gr00t-picknplace"
    with pytest.raises(FormatError, match=r"lacks: observation\.images\.egoview") as error:
        rlhub.load_dataset(folder)
    first = rlhub.load_dataset(folder, keys=suggested_keys(error), max_episodes=1)
    expected = decoded(folder / "videos/chunk-000/observation.images.ego_view/episode_000000.mp4")
    assert np.array_equal(first.to_numpy()["observations"]["images"]["ego_view"], expected)
    assert "paired in order" in notes(first)

    with pytest.warns(DataWarning, match="looks like a time limit"):
        dataset = rlhub.load_dataset(folder, keys=["observation.state", "action"])
    assert dataset.episodes["length"].tolist() == [416, 470, 470, 412, 328]
    assert dataset.episodes["return"].sum() == dataset[:]["next", "terminated"].sum() == 5
    assert_equals_tables(dataset, folder)


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_each_version_with_cameras_that_roll_over_on_their_own(root, version):
    dataset = rlhub.load_dataset(make_lerobot(root, version=version, cameras=CAMERAS))
    assert_whole(dataset)
    episode = dataset.episode(1)
    assert episode["action"].tolist() == [[100, 0], [101, -1], [102, -2]]
    assert [step["info", "task"] for step in episode] == [TASKS[0], TASKS[0], TASKS[1]]
    assert episode["next", "truncated"].ravel().tolist() == [False, False, True]
    assert episode["next", "valid"].ravel().tolist() == [True, True, False]
    assert dataset.episodes["info", "episode_index"].tolist() == [0, 1, 2, 3, 4]


def test_a_dataset_in_a_subfolder_and_two_of_them(root):
    make_lerobot(root / "a")
    assert len(rlhub.load_dataset(root)) == sum(LENGTHS)
    make_lerobot(root / "b")
    with pytest.raises(FormatError, match=r"2 LeRobot datasets \(a, b\)"):
        rlhub.load_dataset(root)


@pytest.mark.parametrize("per_file", [1, 2])
@pytest.mark.parametrize("always_the_first", [False, True])
def test_wrong_data_files_and_offsets_in_the_episode_table(root, per_file, always_the_first):
    def misplaced(row):
        chunk, file = divmod(0 if always_the_first else max(0, row["episode_index"] - 1) // per_file, 2)
        return row | {"data/chunk_index": chunk, "data/file_index": file, "dataset_from_index": 7}

    for path in make_lerobot(root, per_file=per_file).glob("meta/episodes/*/*"):
        edit_parquet(path, lambda rows: list(map(misplaced, rows)))
    dataset = rlhub.load_dataset(root)
    assert dataset[:]["observation", "state"].tolist() == states(LENGTHS)
    assert "wrong data file" in notes(dataset)


def test_shuffled_rows_are_put_in_order(root):
    edit_parquet(make_lerobot(root, per_file=9) / FIRST_ROWS, lambda rows: rows[::-2] + rows[1::2])
    assert rlhub.load_dataset(root)[:]["observation", "state"].tolist() == states(LENGTHS)


def test_clips_start_where_the_table_says_despite_drift_and_spare_frames(root):
    make_lerobot(root, (3, 4), cameras={"top": 2})
    write_video(next(root.rglob("*.mp4")), numbered_frames([0, 1, 2, 98, 99, 100, 101, 102, 103]))
    start, end = (f"videos/observation.images.top/{side}_timestamp" for side in ("from", "to"))
    spans = [{start: 0.0, end: 5 / FPS}, {start: 5 / FPS + 0.004, end: 9 / FPS + 0.004}]
    edit_parquet(root / FIRST_TABLE, lambda rows: [row | span for row, span in zip(rows, spans, strict=True)])
    assert frame_numbers(rlhub.load_dataset(root)[:]["observation", "images", "top"]) == footage((3, 4))


def test_a_short_clip_never_borrows_the_next_episodes_frames(root):
    make_lerobot(root, (3, 4), cameras={"top": 2})
    end = "videos/observation.images.top/to_timestamp"
    edit_parquet(root / FIRST_TABLE, lambda rows: [rows[0] | {end: 2 / FPS}, rows[1]])
    with pytest.raises(FormatError, match=r"episode 0: observation\.images\.top: .*file-000\.mp4 has 2 frames"):
        rlhub.load_dataset(root)


def test_rows_that_were_thinned_take_frames_by_timestamp(root):
    columns = {"timestamp": lambda _, steps: (2 * steps + 1) / FPS, "frame_index": lambda _, steps: 2 * steps + 1}
    make_lerobot(root, (3,), version="v2.1", cameras={"top": 1}, columns=columns)
    write_video(root / V2_VIDEO, numbered_frames(range(8)))
    with pytest.warns(DataWarning, match="frame_index has gaps"):
        assert frame_numbers(rlhub.load_dataset(root)[:]["observation", "images", "top"]) == [1, 3, 5]


def test_missing_frames_may_end_episodes(root):
    make_lerobot(root, (5,), columns={"frame_index": lambda _, steps: steps + (steps > 2)})
    with pytest.warns(DataWarning, match='"gaps": "cut".*"gaps": "join"'):
        whole = rlhub.load_dataset(root)
    cut = rlhub.load_dataset(root, format_options={"gaps": "cut"})
    assert cut[:]["next", "valid"].flatten().tolist() == [True, True, False, True, False]
    assert cut[:]["action"].tolist() == whole[:]["action"].tolist()


def test_depth_video_keeps_its_codes(root):
    make_lerobot(root, (3,), version="v2.1", cameras={"top": 1})
    codes = np.random.default_rng(0).integers(0, 4096, (3, 64, 72), np.uint16)
    lossless = {"x265-params": "lossless=1:log-level=0"}
    write_video(root / V2_VIDEO, codes, codec="libx265", options=lossless, pixels=("gray12le", "gray12le"))
    edit_info(root, lambda info: info["features"]["observation.images.top"].update(info={"video.depth_max": 5.0}))
    dataset = rlhub.load_dataset(root)
    np.testing.assert_array_equal(dataset.to_numpy()["observations"]["images"]["top"], codes[..., None], strict=True)
    assert "depth_max=5.0" in notes(dataset)


@pytest.mark.parametrize("images", ["raw", "compressed"])
def test_image_features_as_bytes_or_paths(root, images):
    def files(episode, steps):
        rows = []
        for step, file in enumerate(image_files(numbered_frames(100 * episode + steps))):
            (root / f"{episode}-{step}.png").write_bytes(file if step % 2 else b"")
            rows.append({"bytes": None if step % 2 else file, "path": f"{episode}-{step}.png"})
        return rows

    root.mkdir()
    dataset = rlhub.load_dataset(make_lerobot(root, columns={"observation.image": files}), images=images)
    np.testing.assert_array_equal(dataset[:]["observation", "image"], numbered_frames(footage(LENGTHS)))


def test_videos_resized_and_compressed(filmed):
    assert_whole(rlhub.load_dataset(filmed, images="compressed"))
    assert rlhub.load_dataset(filmed, image_size=16)[0]["observation", "images", "top"].shape == (16, 16, 3)


def last_two(_, steps):
    return steps >= len(steps) - 2


def test_done_is_no_boundary_and_its_meaning_can_be_chosen(root):
    columns = {"next.done": last_two, "next.success": last_two, "next.reward": lambda _, steps: steps / 4}
    with pytest.warns(DataWarning, match='"done": "terminated"} or .*"done": "truncated"'):
        dataset = rlhub.load_dataset(make_lerobot(root, columns=columns))
    assert dataset.episodes["length"].tolist() == list(LENGTHS)
    episode = dataset.episode(1)
    assert episode["next", "reward"].ravel().tolist() == [0, 0.25, 0.5]
    assert episode["next", "terminated"].ravel().tolist() == [False, True, True]
    assert episode["info", "next", "success"].tolist() == [False, True, True]
    assert "does not say why" in notes(dataset)
    assert not rlhub.load_dataset(root, format_options={"done": "truncated"})[:]["next", "terminated"].any()
    with pytest.raises(UsageError, match="terminated, truncated"):
        rlhub.load_dataset(root, format_options={"done": "yes"})


@pytest.mark.parametrize(("flag", "in_episode"), [("next.truncated", 0), ("is_terminal", 1)])
def test_flags_that_give_the_reason(root, flag, in_episode):
    columns = {"next.done": lambda _, steps: steps == 2, flag: lambda n, steps: (steps == 2) & (n == in_episode)}
    ends = rlhub.load_dataset(make_lerobot(root, (3, 3), columns=columns))[[2, 5]]["next"]
    assert ends["terminated"].ravel().tolist() == [False, True]
    assert ends["truncated"].ravel().tolist() == [True, False]


def test_nested_names_ranks_text_and_extras(root):
    columns = {
        "observation.state.gripper": lambda _, steps: steps / 2,
        "observation.grid": lambda _, steps: [[[step, 1], [2, 3], [4, 5]] for step in steps],
        "action.joints": lambda _, steps: steps / 4,
        "reward": lambda _, steps: steps / 8,
        "language_instruction": lambda _, steps: [f"step {step}" for step in steps],
        "language_events": lambda _, steps: [[{"role": "user"}] * step for step in steps],
        "undeclared": lambda _, steps: steps + 7,
    }
    edit_info(make_lerobot(root, columns=columns), lambda info: info["features"].pop("undeclared"))
    with pytest.warns(DataWarning, match=r"Skipped info\.language_events"):
        step = rlhub.load_dataset(root)[1]
    assert step["observation", "state.gripper"].tolist() == [0.5]
    assert step["observation", "grid"].tolist() == [[1, 1], [2, 3], [4, 5]]
    assert (step["action"].tolist(), step["info", "action", "joints"]) == ([1, -1], 0.25)
    assert (step["next", "reward"], step["info", "undeclared"]) == (0.125, 8)
    assert step["info", "language_instruction"] == "step 1"


def test_names_without_the_usual_prefixes(root):
    def pairs(_, steps):
        return [[step / 2, 0] for step in steps]

    columns = {"observation.state": None, "action": None, "state": pairs, "actions": pairs}
    with pytest.warns(DataWarning, match="keys="):
        dataset = rlhub.load_dataset(make_lerobot(root, columns=columns))
    assert dataset[1]["observation", "state"].tolist() == dataset[1]["action"].tolist() == [0.5, 0]
    assert "taken as one: state" in notes(dataset)


def test_split_and_mistyped_keys(filmed):
    assert rlhub.load_dataset(filmed, split="test").episodes["info", "episode_index"].tolist() == [2, 3, 4]
    with pytest.raises(UsageError, match="train, test"):
        rlhub.load_dataset(filmed, split="valid")
    with pytest.raises(UsageError, match=r"Did you mean observation\.images\.top"):
        rlhub.load_dataset(filmed, keys=["observation.image.top"])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda rows: rows[:-1], "2 rows have this episode_index, but its length is given as 3"),
        (lambda rows: [*rows[:-1], rows[-1] | {"action": [1.0]}], "action has lists of 1 to 2 values"),
        (lambda rows: [*rows[:-1], rows[-1] | {"action": None}], "action has gaps"),
        (lambda rows: [*rows[:-1], rows[-1] | {"task_index": 9}], "task_index is 9"),
        (lambda rows: [*rows[:-1], rows[-2]], "frame_index has a value twice"),
    ],
)
def test_a_bad_episode_is_named_or_skipped(root, change, complaint):
    edit_parquet(make_lerobot(root) / FIRST_ROWS, change)
    with pytest.raises(FormatError, match=rf"file-000\.parquet, episode 1: {complaint}"):
        rlhub.load_dataset(root)
    with pytest.warns(DataWarning, match="Skipped 1 bad"):
        dataset = rlhub.load_dataset(root, skip_bad_episodes=True)
    assert dataset.episodes["info", "episode_index"].tolist() == [0, 2, 3, 4]


@pytest.mark.parametrize(
    "name", [FIRST_ROWS, FIRST_TABLE, "meta/info.json", "videos/observation.images.top/chunk-000/file-001.mp4"]
)
def test_a_cut_file_is_named(root, filmed, name):
    path = shutil.copytree(filmed, root) / name
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(DamagedFileError, match=name):
        rlhub.load_dataset(root)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("meta/episodes/chunk-001/file-000.parquet", "total_episodes is 5, but 4 are listed"),
        ("videos/observation.images.top/chunk-000/file-001.mp4", r"episode 3: observation\.images\.top: .* is missing"),
    ],
)
def test_a_lost_file_is_noticed(root, filmed, name, complaint):
    (shutil.copytree(filmed, root) / name).unlink()
    with pytest.raises(FormatError, match=complaint):
        rlhub.load_dataset(root)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"data_path": "../other/{file_index}.parquet"}, "outside its own folder"),
        ({"data_path": "{file_index.__class__}"}, "may use only chunk_index, file_index"),
        ({"data_path": "{file_index:999999999d}"}, "may use only"),
        ({"storage_format": "zarr"}, "storage_format zarr.*from_episodes"),
        ({"codebase_version": "v1.6"}, "codebase_version v1.6"),
    ],
)
def test_metadata_that_is_refused(root, change, complaint):
    edit_info(make_lerobot(root), lambda info: info.update(change))
    with pytest.raises(FormatError, match=complaint):
        rlhub.load_dataset(root)


@pytest.mark.parametrize("name", ["lerobot/pusht", "someone/arm", "lerobot:someone/arm", "hf://someone/arm"])
def test_from_the_hub(hub, filmed, name):
    commit = hub.add_repository(name.removeprefix("hf://").removeprefix("lerobot:"), filmed)
    dataset = rlhub.load_dataset(name)
    assert_whole(dataset)
    assert dataset.manifest["provenance"]["source"]["commit"] == commit


@pytest.mark.parametrize("name", ["lerobot/pusht", "hf://lerobot/pusht"])
def test_from_a_mirror_that_cannot_list(mirror, filmed, name):
    mirror.add_folder(PUSHT, filmed)
    mirror.add(f"{PUSHT}README.md", b"---\nlicense: cc-by-4.0\ntags:\n- LeRobot\n---\nlicense: none")
    dataset = rlhub.load_dataset(name)
    assert_whole(dataset)
    assert dataset.manifest["licence"].startswith("cc-by-4.0")


def test_only_the_needed_files_are_fetched(hub, filmed):
    hub.add_repository("lerobot/pusht", filmed)
    rlhub.load_dataset("lerobot/pusht", keys=["observation.images.wrist", "action"], max_episodes=2)
    fetched = {seen.path.split("/", 6)[6] for seen in hub.gets("/resolve/")}
    assert {name for name in fetched if not name.startswith("meta/")} == {
        FIRST_ROWS,
        "videos/observation.images.wrist/chunk-000/file-000.mp4",
    }


def test_absent_videos_on_a_mirror_and_an_absent_repository(mirror, filmed):
    mirror.add_folder(PUSHT, filmed)
    mirror.files = {path: data for path, data in mirror.files.items() if "wrist" not in path}
    with pytest.raises(FormatError, match=r"lacks: observation\.images\.wrist") as error:
        rlhub.load_dataset("lerobot/pusht")
    assert len(rlhub.load_dataset("lerobot/pusht", keys=suggested_keys(error))) == sum(LENGTHS)
    with pytest.raises(DownloadError, match=r"(?s)Did you mean lerobot/pusht.*info\.json: HTTP 404"):
        rlhub.load_dataset("lerobot/push")


def test_a_tag_gives_the_older_layout(hub, root):
    hub.add_repository("lerobot/pusht", make_lerobot(root / "new", (3, 3)))
    hub.add_repository("lerobot/pusht", make_lerobot(root / "old", (4,), version="v2.1"), revision="v2.1")
    assert len(rlhub.load_dataset("lerobot/pusht")) == 6
    assert len(rlhub.load_dataset("lerobot/pusht", revision="v2.1")) == 4


def test_ids():
    assert len(rlhub.list_datasets("lerobot:*")) == 96
    assert registry.find_spec("lerobot/droid_1.0.1").family == "lerobot"
    assert registry.find_spec("someone/arm-v2").family == "minari"
    assert registry.find_spec("lerobot:someone/arm-v2").family == "lerobot"
    with pytest.raises(UnknownDatasetError):
        registry.find_spec("logs/run.csv")


def test_another_folder_with_an_info_file_is_not_taken(root):
    (root / "meta").mkdir(parents=True)
    (root / "meta/info.json").write_text(json.dumps({"name": "other"}))
    with pytest.raises(FormatError, match="no format"):
        rlhub.load_dataset(root)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (["pan", "lift"], ["pan", "lift"]),
        ([["pan", "lift"]], ["pan", "lift"]),
        ({"motors": ["pan", "lift"]}, ["pan", "lift"]),
        ({"lift": 1, "pan": 0}, ["pan", "lift"]),
        ({"1": "lift", "0": "pan"}, ["pan", "lift"]),
        ({"left": ["pan"], "right": ["pan"]}, ["left.pan", "right.pan"]),
        (["pad", "pad"], ["pad[0]", "pad[1]"]),
        ({"pan": 0, "lift": 5}, None),
        (["pan", "lift", "roll"], None),
        (["state"], None),
        (None, None),
    ],
)
def test_joint_names_and_the_frame_rate(root, given, kept):
    def name(info):
        for feature in ("observation.state", "action"):
            info["features"][feature]["names"] = given

    edit_info(make_lerobot(root, (3,)), name)
    dataset = rlhub.load_dataset(root)
    assert dataset.manifest["observation_space"]["subspaces"]["state"].get("names") == kept
    assert dataset.manifest["action_space"].get("names") == kept
    assert dataset.fps == FPS


def test_a_named_integer_action_stays_discrete(root):
    make_lerobot(root, (3,), columns={"action": lambda _, steps: steps})
    edit_info(root, lambda info: info["features"]["action"].update(names=["button"]))
    assert rlhub.load_dataset(root).manifest["action_space"]["type"] == "Discrete"


@pytest.mark.parametrize(("episode", "start", "others"), [(1, 0, [2, 3, 4]), (1, 4, [2, 3, 4]), (2, 6, [0, 3, 4])])
def test_episodes_that_claim_the_same_frames(root, filmed, episode, start, others):
    camera = "videos/observation.images.top"
    span = {f"{camera}/from_timestamp": start / FPS, f"{camera}/to_timestamp": (start + LENGTHS[episode]) / FPS}
    for path in shutil.copytree(filmed, root).glob("meta/episodes/*/*"):
        edit_parquet(path, lambda rows: [row | (span if row["episode_index"] == episode else {}) for row in rows])
    with pytest.raises(FormatError, match=f"top/chunk-000/file-000.mp4 that episode {episode} claims too"):
        rlhub.load_dataset(root)
    with pytest.warns(DataWarning, match="Skipped 2 bad"):
        assert rlhub.load_dataset(root, skip_bad_episodes=True).episodes["info", "episode_index"].tolist() == others
    assert len(rlhub.load_dataset(root, keys=["observation.images.wrist", "action"])) == sum(LENGTHS)
    shared = rlhub.load_dataset(root, format_options={"shared_frames": True}).episode(episode)
    assert frame_numbers(shared["observation", "images", "top"]) == footage(LENGTHS)[start:][: LENGTHS[episode]]


def test_episodes_that_name_the_same_image_files(root):
    written(root / "0.png", image_files(numbered_frames([0]))[0])
    make_lerobot(root, (2, 2), columns={"observation.image": lambda _, steps: [{"path": "0.png"}] * len(steps)})
    with pytest.raises(FormatError, match=r"episode 1: it claims frames of 0\.png that episode 0"):
        rlhub.load_dataset(root)


@pytest.mark.parametrize(("dtype", "images"), [("<u2", "raw"), (">u2", "compressed"), ("<f4", "compressed")])
def test_depth_images_keep_their_values(root, dtype, images):
    depths = (np.random.default_rng(0).random((3, 20, 24)) * 65_000).astype(dtype)
    files = [io.BytesIO() for _ in depths]
    for depth, file in zip(depths, files, strict=True):
        Image.fromarray(depth).save(file, "TIFF")
    make_lerobot(root, (3,), columns={"observation.depth": lambda *_: [{"bytes": file.getvalue()} for file in files]})
    found = rlhub.load_dataset(root, images=images)[:]["observation", "depth"].numpy()
    np.testing.assert_array_equal(found, depths.astype(dtype[1:]), strict=True)


def write_score(root, name, indices, **columns):
    places = [dict(zip(("episode_index", "frame_index"), states((3, 2))[n], strict=True), index=n) for n in indices]
    rows = [place | {key: values[n] for key, values in columns.items()} for n, place in enumerate(places)]
    return write_parquet(root / f"scores/{name}.parquet", rows)


def test_scores_join_their_frames(root):
    edit_info(make_lerobot(root, (3, 2)), lambda info: info.update(total_frames=5))
    write_score(root, "whole", [4, 3, 2, 1, 0], stage=[9, 8, 7, 6, 5])
    write_score(root, "some", [0, 2], **{"model.progress": [0.25, None], "stage": [1, 2], "why": ["a", "b"]})
    written(root / "scores/.next.parquet.parts/episode-000000.parquet", b"unfinished")
    dataset = rlhub.load_dataset(root)
    scores = dataset[:]["info", "scores"]
    np.testing.assert_array_equal(scores["whole", "stage"].numpy(), np.arange(5, 10), strict=True)
    np.testing.assert_array_equal(scores["some", "model.progress"], [0.25, *[np.nan] * 4])
    np.testing.assert_array_equal(scores["some", "stage"], [1, np.nan, 2, np.nan, np.nan])
    assert [dataset[n]["info", "scores", "some", "why"] for n in range(5)] == ["a", "", "b", "", ""]
    one = rlhub.load_dataset(root, keys=["observation", "info.scores.some.stage"])
    assert list(one[0]["info"].keys(True, True)) == [("scores", "some", "stage")]


@pytest.mark.parametrize("change", [{"index": 9}, {"frame_index": 2}])
def test_a_stale_score_is_left_out(root, change):
    path = write_score(make_lerobot(root, (3, 2)), "old", [0, 4], value=[0.5, 0.5])
    edit_parquet(path, lambda rows: [rows[0], rows[1] | change])
    with pytest.warns(DataWarning, match="info.scores.old: its rows do not match the frames of episode 1"):
        assert "scores" not in rlhub.load_dataset(root)[0]["info"]
