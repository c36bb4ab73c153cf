import io

import h5py
import numpy as np
import pytest

import rlhub
from rlhub.errors import DamagedFileError, DataWarning, FormatError

from support.damage import with_corrupt_dataset
from support.files import hdf5_bytes, written
from support.server import fetched
from support.stored import assert_same

pytestmark = pytest.mark.filterwarnings("error::rlhub.errors.DataWarning")


def shard(seed, lengths=(4, 4), side=16, **changes):
    rng = np.random.default_rng(seed)
    step_type = np.concatenate([[0, *[1] * (length - 1), 2] for length in lengths])
    rows, acted = len(step_type), (step_type > 0).astype(np.float32)
    return {
        "observation": rng.integers(0, 256, (rows, 3, side, side), np.uint8),
        "action": rng.random((rows, 6), np.float32) * acted[:, None],
        "reward": rng.random(rows, np.float32) * acted,
        "discount": np.ones(rows, np.float32),
        "step_type": step_type,
    } | changes


@pytest.mark.parametrize(("chunk_rows", "flags"), [(None, np.int64), (1, np.float64), (3, np.int64), (11, np.int64)])
def test_each_action_goes_with_the_frame_before_it(tmp_path, chunk_rows, flags):
    source = shard(0, (4, 1, 2, 9, 3))
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        for name, rows in (source | {"step_type": source["step_type"].astype(flags)}).items():
            file.create_dataset(name, data=rows, chunks=chunk_rows and (chunk_rows, *rows.shape[1:]))
    dataset = rlhub.load_dataset(written(tmp_path / "0.hdf5", buffer.getvalue()))
    steps, arrivals = dataset[:], np.flatnonzero(source["step_type"])
    assert dataset.episodes["length"].tolist() == [4, 1, 2, 9, 3]
    assert_same(steps["observation"], source["observation"][arrivals - 1])
    assert_same(steps["next", "observation"], source["observation"][arrivals])
    assert_same(steps["action"], source["action"][arrivals])
    assert_same(steps["next", "reward"], source["reward"][arrivals])
    assert_same(steps["next", "truncated"], source["step_type"][arrivals] == 2)
    assert not steps["next", "terminated"].any()


def test_shards_come_in_number_order(tmp_path):
    for number in (10, 2):
        written(tmp_path / f"84px/{number}_mixed.hdf5", hdf5_bytes(shard(number)))
    files = rlhub.load_dataset(tmp_path / "84px").episodes["info", "file"]
    assert list(files) == ["2_mixed.hdf5"] * 2 + ["10_mixed.hdf5"] * 2


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"reward": np.zeros(9)}, "reward has 9 rows, but step_type has 10"),
        ({"step_type": np.full(10, 3)}, "step_type should hold only"),
        ({"step_type": np.array([0, 1, 1, 1, 2, 1, 1, 1, 1, 2])}, "episode 1: step_type should be 0"),
    ],
)
def test_an_inconsistent_shard_is_named(tmp_path, changes, complaint):
    with pytest.raises(FormatError, match=rf"0\.hdf5.*{complaint}"):
        rlhub.load_dataset(written(tmp_path / "0.hdf5", hdf5_bytes(shard(0, **changes))))


def test_a_damaged_shard_is_never_passed_over_in_silence(tmp_path):
    written(tmp_path / "set/0.hdf5", hdf5_bytes(shard(0)))
    garbled = with_corrupt_dataset(hdf5_bytes(shard(1), compression="gzip"), "observation")
    written(tmp_path / "set/1.hdf5", garbled)
    with pytest.raises(DamagedFileError, match=r"1\.hdf5, episode 0: observation is corrupt"):
        rlhub.load_dataset(tmp_path / "set")
    with pytest.warns(DataWarning, match="bad episode"):
        assert rlhub.load_dataset(tmp_path / "set", skip_bad_episodes=True).num_episodes < 4
    written(tmp_path / "set/1.hdf5", garbled[:-100])
    with pytest.raises(DamagedFileError, match=r"1\.hdf5 is cut short"):
        rlhub.load_dataset(tmp_path / "set")


def test_an_id_fetches_only_the_shards_that_it_needs(mirror):
    name = "main/walker_walk/expert/84px"
    folder = f"https://huggingface.co/datasets/conglu/vd4rl/resolve/main/vd4rl/{name}"
    for number in range(4):
        mirror.add(f"{folder}/{number}_walker_walk_expert.hdf5", hdf5_bytes(shard(number, side=84)))
    assert rlhub.load_dataset(name, max_episodes=3).num_episodes == 3
    assert fetched(mirror) == ["0_walker_walk_expert.hdf5", "1_walker_walk_expert.hdf5"]
    dataset = rlhub.load_dataset(name, keys=["observation", "action"])
    assert_same(dataset.episode(7)["action"], shard(3, side=84)["action"][6:])
    assert len(rlhub.list_datasets("vd4rl:*")) == 40
