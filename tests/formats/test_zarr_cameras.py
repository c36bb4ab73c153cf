"""The videos beside a replay buffer, laid out as Diffusion Policy's recorder does it."""

import shutil

import numpy as np
import pytest
import zarr

import rlhub
from rlhub.errors import DataWarning, FormatError, UsageError

from support.advice import advised, heard
from support.stored import assert_same_data
from support.video import frame_numbers, numbered_frames, write_video

LENGTHS = (12, 3)
BOTH = {"cameras": "1,3"}


def film(root, episode, camera, count):
    write_video(
        root / f"videos/{episode}/{camera}.mp4", numbered_frames(1000 * camera + 100 * episode + np.arange(count))
    )


@pytest.fixture
def root(tmp_path):
    """Steps at 10 Hz, and cameras at 30 Hz that ran a little longer."""
    root = tmp_path / "all/real"
    store = zarr.open_group(root / "replay_buffer.zarr", mode="w", zarr_format=2)
    times = np.concatenate([1.67e9 + 77.7 * n + 0.1 * np.arange(length) for n, length in enumerate(LENGTHS)])
    for name, values in {"timestamp": times, "robot_joint": np.ones((15, 6)), "action": np.ones((15, 2))}.items():
        store.create_array(f"data/{name}", data=values)
    store.create_array("meta/episode_ends", data=np.cumsum(LENGTHS))
    for episode, length in enumerate(LENGTHS):
        for camera in (1, 3):
            film(root, episode, camera, 3 * length + 2)
    return root


def test_each_step_has_the_frame_of_its_time_from_a_folder_or_a_zip(root):
    raw = rlhub.load_dataset(root, format_options=BOTH)
    expected = [3000 + 100 * episode + 3 * step for episode, length in enumerate(LENGTHS) for step in range(length)]
    assert frame_numbers(raw[:]["observation", "camera_3"]) == expected
    archive = shutil.make_archive(root.parent, "zip", root.parent)
    video = rlhub.load_dataset(archive, format_options=BOTH, images="video")
    assert sum(leaf["encoding"] == "video" for leaf in video.manifest["leaves"]) == 2
    assert_same_data(video, raw)
    first = rlhub.load_dataset(archive, format_options={"cameras": [3]}, max_episodes=1)
    assert set(first[0]["observation"].keys()) == {"robot_joint", "camera_3"}
    assert not list(first.path.glob("tmp*"))


def test_asking_for_video_without_cameras_says_how_to_get_them(root):
    states, said = heard(rlhub.load_dataset, root, images="video")
    assert (list(states[0]["observation"].keys()), advised(said)) == (["robot_joint"], [{"format_options": BOTH}])


def test_a_video_that_ends_early_is_padded_only_a_little(root):
    film(root, 0, 1, 29)
    with pytest.warns(DataWarning, match="camera_1 end up to 10 steps before"):
        frames = rlhub.load_dataset(root, format_options=BOTH)[:12]["observation", "camera_1"]
    assert frame_numbers(frames)[-3:] == [1027, 1028, 1028]
    film(root, 0, 1, 3)
    with pytest.raises(FormatError, match=r"videos/0/1\.mp4 ends 11 steps before"):
        rlhub.load_dataset(root, format_options=BOTH)


def test_cameras_that_are_not_there_are_named(root):
    with pytest.raises(UsageError, match="camera '2'"):
        rlhub.load_dataset(root, format_options={"cameras": 2})
    with pytest.raises(UsageError, match="Load the folder that holds both"):
        rlhub.load_dataset(root / "replay_buffer.zarr", format_options=BOTH)
    (root / "videos/0/3.mp4").unlink()
    with pytest.raises(FormatError, match=r"episode 0: .*videos/0/3\.mp4 is missing"):
        rlhub.load_dataset(root, format_options=BOTH)
