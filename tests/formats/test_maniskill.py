import json

import h5py
import numpy as np
import pytest

import rlhub
from rlhub.errors import DamagedFileError, DataWarning, FormatError, UsageError

from support.damage import with_corrupt_member
from support.files import hdf5_bytes, written, zip_bytes
from support.stored import assert_same, notes

pytestmark = pytest.mark.filterwarnings("error::rlhub.errors.DataWarning")


def trajectory(seed, length=5, **changes):
    rng = np.random.default_rng(seed)
    return {
        "obs": {"agent": {"qpos": rng.random((length + 1, 9), np.float32)}},
        "actions": rng.random((length, 8), np.float32),
        "terminated": np.arange(length) >= length - 3,
        "truncated": np.zeros(length, bool),
        "env_states": {"actors": {"cube": rng.random((length + 1, 13), np.float32)}},
    } | changes


def recording(stem, trajectories):
    episodes = [{"episode_id": number, "episode_seed": 100 + number} for number in range(len(trajectories))]
    return {
        f"{stem}.h5": hdf5_bytes({f"traj_{number}": fields for number, fields in enumerate(trajectories)}),
        f"{stem}.json": json.dumps({"env_info": {"env_id": "PickCube-v1"}, "episodes": episodes}).encode(),
    }


def folder_of(path, files):
    for name, data in files.items():
        written(path / "demos" / name, data)
    return path / "demos"


def test_the_sample_equals_its_file(samples):
    folder = samples / "maniskill/pickcube"
    dataset = rlhub.load_dataset(folder)
    assert (dataset.num_episodes, len(dataset)) == (2, 100)
    assert dataset.episodes["return"].sum() == pytest.approx(2.180840, rel=1e-6)
    assert rlhub.load_dataset(folder / "trajectory.h5").digest == dataset.digest
    assert dataset.manifest["environment"]["max_episode_steps"] == 50
    assert json.loads(dataset.episodes["info", "reset_kwargs"][1]) == {"options": {"env_idx": [0]}}
    with h5py.File(folder / "trajectory.h5") as file:
        for number in range(2):
            group, episode = file[f"traj_{number}"], dataset.episode(number)
            assert_same(episode["observation"], group["obs"][:-1])
            assert_same(episode["next", "observation"], group["obs"][1:])
            assert_same(episode["action"], group["actions"])
            assert_same(episode["next", "reward"], group["rewards"])
            assert_same(episode["next", "terminated"], group["terminated"])
            assert_same(episode["next", "truncated"], group["truncated"])
            assert_same(episode["info", "env_states", "actors", "cube"], group["env_states/actors/cube"][:-1])


def test_groups_come_in_number_order_and_flags_end_none(tmp_path):
    dataset = rlhub.load_dataset(folder_of(tmp_path, recording("run", [trajectory(seed) for seed in range(11)])))
    assert dataset.episodes["info", "episode_seed"].tolist() == list(range(100, 111))
    assert_same(dataset.episode(10)["action"], trajectory(10)["actions"])
    assert dataset.episode(0)["next", "terminated"].sum() == 3


def test_a_file_without_its_json_loads_with_an_action_for_each_robot(tmp_path):
    actions = {"left": np.ones((5, 8), np.float32), "right": np.zeros((5, 8), np.float32)}
    dataset = rlhub.load_dataset(written(tmp_path / "a.h5", recording("a", [trajectory(0, actions=actions)])["a.h5"]))
    assert_same(dataset[:]["action", "left"], actions["left"])
    assert "No JSON file" in notes(dataset)


RECORDINGS = {
    "PickCube-v1/motionplanning/trajectory": 0,
    "PickCube-v1/rl/trajectory.none.pd_ee_delta_pos.physx_cuda": 1,
    "PickCube-v1/rl/trajectory.none.pd_ee_delta_pose.physx_cuda": 2,
    "PickCube-v1/teleop/trajectory": 3,
}


def several_recordings(**changes):
    files = [recording(stem, [trajectory(seed, **changes)]) for stem, seed in RECORDINGS.items()]
    return {name: data for pair in files for name, data in pair.items()}


@pytest.mark.parametrize("zipped", [True, False])
def test_split_chooses_one_recording(tmp_path, zipped):
    files = several_recordings()
    path = written(tmp_path / "demos.zip", zip_bytes(files)) if zipped else folder_of(tmp_path, files)
    for split, seed in ((None, 0), ("pd_ee_delta_pos", 1), ("teleop", 3)):
        assert_same(rlhub.load_dataset(path, split=split)[:]["action"], trajectory(seed)["actions"])
    with pytest.raises(UsageError, match=r"several recordings.*pd_ee_delta_pose"):
        rlhub.load_dataset(path, split="rl")
    with pytest.raises(UsageError, match="no recording that matches 'train'"):
        rlhub.load_dataset(path, split="train")


def test_a_hosted_zip_gives_states_for_observations(hub):
    archive = zip_bytes(several_recordings(obs={}))
    hub.add_repository("haosulab/ManiSkill_Demonstrations", {"demos/PickCube-v1.zip": archive})
    with pytest.warns(DataWarning, match="env_states stand in"):
        dataset = rlhub.load_dataset("PickCube-v1")
    assert_same(dataset[:]["next", "observation", "actors", "cube"], trajectory(0)["env_states"]["actors"]["cube"][1:])
    assert dataset.episodes["info", "episode_seed"].tolist() == [100]


def test_a_short_field_is_named(tmp_path):
    folder = folder_of(tmp_path, recording("run", [trajectory(0), trajectory(1, obs=trajectory(1, 2)["obs"])]))
    with pytest.raises(FormatError, match=r"traj_1: observation\.agent\.qpos has 3 rows"):
        rlhub.load_dataset(folder)


WHOLE = recording("trajectory", [trajectory(0)])


@pytest.mark.parametrize(
    ("archive", "complaint"),
    [
        (zip_bytes(WHOLE)[:-40], "cut short"),
        (with_corrupt_member(zip_bytes(WHOLE), "trajectory.h5"), "corrupt"),
        (zip_bytes(WHOLE | {"trajectory.h5": b"text"}), r"trajectory\.h5 is corrupt or not HDF5"),
        (zip_bytes(WHOLE | {"trajectory.json": b"{"}), "JSON file beside"),
    ],
    ids=["cut", "garbled", "hdf5", "json"],
)
def test_a_damaged_zip_is_refused(tmp_path, archive, complaint):
    with pytest.raises(DamagedFileError, match=complaint):
        rlhub.load_dataset(written(tmp_path / "demos.zip", archive))
