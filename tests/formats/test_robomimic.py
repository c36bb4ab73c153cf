import json

import h5py
import numpy as np
import pytest

import rlhub
from rlhub.errors import DamagedFileError, DataWarning, FormatError, UsageError

from support.damage import with_corrupt_dataset
from support.files import hdf5_bytes, written
from support.server import fetched
from support.stored import assert_same, notes

pytestmark = pytest.mark.filterwarnings("error::rlhub.errors.DataWarning")


def demo(seed, length=6, *, without=(), **changes):
    rng = np.random.default_rng(seed)
    seen = {"pos": rng.random((length + 1, 3)), "cam": rng.integers(0, 256, (length + 1, 16, 16, 3), np.uint8)}
    success = np.arange(length) >= length - 2
    fields = {
        "@num_samples": length,
        "actions": rng.random((length, 7)),
        "rewards": success.astype(float),
        "dones": success.astype(int),
        "states": rng.random((length, 5)),
        "obs": {name: rows[:-1].copy() for name, rows in seen.items()},
        "next_obs": {name: rows[1:].copy() for name, rows in seen.items()},
    }
    return {name: value for name, value in fields.items() if name not in without} | changes


def file_of(demos, attributes=None, masks=None, **storage):
    data = {f"demo_{number}": fields for number, fields in enumerate(demos)} | (attributes or {})
    lists = {"mask": {name: np.array(names, "S") for name, names in masks.items()}} if masks else {}
    return hdf5_bytes({"data": data, **lists}, **storage)


@pytest.fixture
def load(tmp_path):
    return lambda data, **options: rlhub.load_dataset(written(tmp_path / "demos.hdf5", data), **options)


@pytest.mark.parametrize(
    ("folder", "episodes", "steps", "rewarded"),
    [("lift-ph-low-dim", 2, 117, 10), ("lift-mh-image", 1, 48, 6), ("isaaclab-mimic-stack", 10, 2328, None)],
)
def test_samples_equal_their_files(samples, folder, episodes, steps, rewarded):
    (path,) = (samples / "robomimic" / folder).iterdir()
    dataset = rlhub.load_dataset(path.parent)
    assert (dataset.num_episodes, len(dataset)) == (episodes, steps)
    assert rlhub.load_dataset(path).digest == dataset.digest
    with h5py.File(path) as file:
        for number in range(episodes):
            group, episode = file[f"data/demo_{number}"], dataset.episode(number)
            assert_same(episode["action"], group["actions"])
            for name in group["obs"]:
                assert_same(episode["observation", name], group["obs"][name])
            for name in group.get("next_obs", ()):
                assert_same(episode["next", "observation", name], group["next_obs"][name])
            if rewarded:
                assert_same(episode["next", "reward"], group["rewards"])
                assert_same(episode["next", "terminated"], group["dones"][()] == 1)
                assert_same(episode["info", "states"], group["states"])
    assert dataset.episodes["final_known"].tolist() == [bool(rewarded)] * episodes
    assert dataset[:]["next", "terminated"].sum() == (rewarded or 0)
    assert (dataset.episodes["return"].sum() if "return" in dataset.episodes else None) == rewarded


def test_isaac_lab_keeps_its_first_state_and_success_as_facts(samples):
    path = samples / "robomimic/isaaclab-mimic-stack/generated_dataset_small.hdf5"
    dataset, key = rlhub.load_dataset(path), ("articulation", "robot", "joint_position")
    with h5py.File(path) as file:
        first = file["data/demo_3/initial_state/" + "/".join(key)][0]
    assert_same(dataset.episodes["info", "initial_state", *key][3], first)
    assert dataset.episodes["info", "success"].all()
    assert dataset.manifest["environment"]["library"] == "Isaac Lab"


def test_a_mask_that_names_absent_demos_gives_those_that_are_there(samples):
    folder = samples / "robomimic/lift-ph-low-dim"
    with pytest.warns(DataWarning, match="train names 179 demos"):
        assert len(rlhub.load_dataset(folder, split="train")) == 58
    with pytest.raises(FormatError, match="20_percent names no demo"):
        rlhub.load_dataset(folder, split="20_percent")


def test_demos_come_in_number_order_and_dones_end_none(load):
    dataset = load(file_of([demo(number, 12) for number in range(12)]))
    assert list(dataset.episodes["info", "demo"]) == [f"demo_{number}" for number in range(12)]
    assert dataset.episodes["length"].tolist() == [12] * 12
    assert_same(dataset.episode(10)["action"], demo(10, 12)["actions"])


def test_masks_are_overlapping_tags_and_splits(load):
    masks = {"train": ["demo_2", "demo_0"], "valid": ["demo_1"], "better": ["demo_0", "demo_1"]}
    data = file_of([demo(number) for number in range(3)], masks=masks)
    tags = load(data).episodes["info", "mask"]
    assert (tags["train"].tolist(), tags["better"].tolist()) == ([True, False, True], [True, True, False])
    assert list(load(data, split="train").episodes["info", "demo"]) == ["demo_0", "demo_2"]
    assert_same(load(data, split="validation")[:]["action"], demo(1)["actions"])
    with pytest.raises(UsageError, match="Did you mean better"):
        load(data, split="beter")
    with pytest.raises(UsageError, match="has no masks"):
        load(file_of([demo(0)]), split="train")


def test_a_demo_is_cut_where_next_obs_is_not_the_following_row(load):
    demos = [demo(number, clock=np.arange(7)) for number in range(3)]
    demos[1]["next_obs"]["pos"][2] += 1
    with pytest.warns(DataWarning, match="At 1 row the next observation"):
        dataset = load(file_of(demos))
    assert dataset.episodes["length"].tolist() == [6, 3, 3, 6]
    assert dataset.episodes["info", "source_episode"].tolist() == [0, 1, 1, 2]
    assert dataset[8]["next", "truncated"].item()
    assert_same(dataset[:]["next", "observation", "pos"], np.concatenate([d["next_obs"]["pos"] for d in demos]))
    assert np.fromfile(dataset.path / "episodes/final_info/clock.memmap", np.int64).tolist() == [6, 3, 6, 6]


def test_states_stand_in_where_there_are_no_observations(load):
    with pytest.warns(DataWarning, match="states stand in"):
        dataset = load(file_of([demo(0, without=("obs", "next_obs"))]))
    assert_same(dataset[:]["observation"], demo(0)["states"])
    assert not dataset[-1]["next", "valid"].item()


def test_mimicgen_has_no_rewards_and_one_source_for_each_subtask(load):
    extras = {"src_demo_inds": np.arange(6), "datagen_info": {"eef_pose": np.ones((6, 4, 4))}}
    dataset = load(file_of([demo(0, without=("next_obs", "rewards", "dones"), **extras)]))
    assert "reward" not in dataset[:]["next"]
    assert dataset.episodes["info", "src_demo_inds"].tolist() == [list(range(6))]
    assert dataset[:]["info", "datagen_info", "eef_pose"].shape == (6, 4, 4)


def libero_demo(seed):
    last = (np.arange(6) == 5).astype(np.uint8)
    return demo(seed, without=("next_obs",), rewards=last, dones=last, robot_states=np.arange(6.0))


def libero_file(seed, instruction="open the drawer"):
    return file_of([libero_demo(seed)], {"@problem_info": json.dumps({"language_instruction": instruction})})


def test_libero_pairs_each_observation_with_the_next_action(load):
    dataset, source = load(libero_file(0)), libero_demo(0)
    steps = dataset[:]
    assert_same(steps["observation", "cam"], source["obs"]["cam"][:-1])
    assert_same(steps["next", "observation", "cam"], source["obs"]["cam"][1:])
    assert_same(steps["action"], source["actions"][1:])
    assert_same(steps["info", "states"], source["states"][1:])
    assert_same(steps["info", "robot_states"], source["robot_states"][:-1])
    assert steps["next", "reward"].ravel().tolist() == [0, 0, 0, 0, 1]
    assert list(dataset.episodes["info", "language_instruction"]) == ["open the drawer"]
    assert "upside down" in notes(dataset)


def test_libero_can_keep_the_stored_pairs(load):
    steps = load(libero_file(0), format_options={"pairing": "stored"})[:]
    assert_same(steps["observation", "pos"], libero_demo(0)["obs"]["pos"])
    assert_same(steps["action"], libero_demo(0)["actions"])
    with pytest.raises(UsageError, match="causal, stored"):
        load(libero_file(0), format_options={"pairing": "late"})


def test_a_folder_joins_files_but_never_renderings_of_one_recording(tmp_path):
    written(tmp_path / "set/a.hdf5", file_of([demo(0)]))
    written(tmp_path / "set/b.hdf5", file_of([demo(1)]))
    assert list(rlhub.load_dataset(tmp_path / "set").episodes["info", "file"]) == ["a.hdf5", "b.hdf5"]
    written(tmp_path / "set/dense.hdf5", file_of([demo(0, rewards=np.ones(6))]))
    with pytest.raises(FormatError, match=r"a\.hdf5 and set/dense\.hdf5 hold the same demos"):
        rlhub.load_dataset(tmp_path / "set")


def test_keys_spare_reading_the_other_fields(load):
    data = with_corrupt_dataset(file_of([demo(0)], compression="gzip"), "data/demo_0/next_obs/cam")
    assert list(load(data, keys=["observation.pos", "action"])[:]["observation"].keys()) == ["pos"]
    with pytest.raises(DamagedFileError, match=r"demos\.hdf5, demo_0: next_obs\.cam is corrupt"):
        load(data)
    with pytest.raises(UsageError, match=r"Did you mean observation\.pos"):
        load(file_of([demo(0)]), keys=["observation.poss"])


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (demo(1, rewards=np.zeros(4)), "reward has 4 rows"),
        (demo(1, without=("actions",)), "actions is missing"),
        (demo(1, next_obs=demo(1, 5)["next_obs"]), r"next_observation\.cam has 5 rows"),
        (demo(1, dones=np.full(6, 2)), "should hold only 0 and 1"),
    ],
)
def test_a_bad_demo_is_named_or_skipped(load, bad, complaint):
    data = file_of([demo(0), bad, demo(2)])
    with pytest.raises(FormatError, match=rf"demos\.hdf5, demo_1: .*{complaint}"):
        load(data)
    with pytest.warns(DataWarning, match="Skipped 1 bad"):
        assert list(load(data, skip_bad_episodes=True).episodes["info", "demo"]) == ["demo_0", "demo_2"]


def test_a_cut_file_is_damaged(load):
    with pytest.raises(DamagedFileError, match=r"demos\.hdf5 is cut short"):
        load(file_of([demo(0)])[:-500])


def test_an_id_downloads_and_takes_its_environment_from_the_file(hub):
    settings = {"@env_args": json.dumps({"env_name": "PickPlaceCan", "type": 1, "env_kwargs": {"robots": ["Panda"]}})}
    hub.add_repository("robomimic/robomimic_datasets", {"v1.5/can/ph/low_dim_v15.hdf5": file_of([demo(0)], settings)})
    environment = rlhub.load_dataset("can/ph/low_dim_v15").manifest["environment"]
    assert (environment["kwargs"], environment["max_episode_steps"]) == ({"robots": ["Panda"]}, 400)


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("can_real/ph", "http://downloads.cs.stanford.edu/downloads/rt_benchmark/can_real/ph/demo.hdf5"),
        ("core/stack_d0", "https://huggingface.co/datasets/amandlek/mimicgen_datasets/resolve/main/core/stack_d0.hdf5"),
    ],
)
def test_ids_download_from_a_mirror(mirror, name, url):
    mirror.add(url, file_of([demo(0)]))
    assert_same(rlhub.load_dataset(name)[:]["action"], demo(0)["actions"])


def test_a_libero_suite_fetches_only_the_files_that_it_needs(hub):
    tasks = sorted(spec.id for spec in rlhub.list_datasets("libero_goal/*"))
    files = {f"{task}_demo.hdf5": libero_file(seed, task) for seed, task in enumerate(tasks)}
    hub.add_repository("yifengzhu-hf/LIBERO-datasets", files)
    assert rlhub.load_dataset("libero_goal", max_episodes=2).num_episodes == 2
    assert len(fetched(hub)) == 2
    assert list(rlhub.load_dataset("libero_goal").episodes["info", "language_instruction"]) == tasks
    assert len(rlhub.load_dataset(tasks[3])) == 5


def test_every_file_has_an_id():
    counts = [len(rlhub.list_datasets(f"{family}:*")) for family in ("robomimic", "mimicgen", "libero", "maniskill")]
    assert counts == [51, 62, 135, 16]


def test_demos_that_fall_short_of_the_total_are_mentioned(load):
    assert len(load(file_of([demo(0), demo(1)], {"@total": 12}, {"train": ["demo_1"]}), split="train")) == 6
    with pytest.warns(DataWarning, match="declares 18 steps, but its demos have 12"):
        assert len(load(file_of([demo(0), demo(1)], {"@total": 18}))) == 12
