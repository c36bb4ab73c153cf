import h5py
import numpy as np
import pytest
from tensordict import TensorDict

import rlhub
from rlhub.errors import DataWarning, FormatError

from support.files import hdf5_bytes, written

COLUMNS = ["observations", "actions", "rewards", "terminated"]


def write(path, **fields):
    return written(path, hdf5_bytes(fields))


def test_the_real_cartpole(samples):
    path = samples / "d3rlpy/cartpole-v1.1.0/cartpole_v1.1.0.h5"
    ds = rlhub.load_dataset(path)
    steps = ds[:]
    assert (ds.num_episodes, len(ds), ds.episodes["return"].sum()) == (1582, 99866, 99866)
    assert (steps["next", "terminated"].sum(), steps["next", "truncated"].sum()) == (2896, 134)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(steps["observation"].numpy(), file["observations"], strict=True)
        np.testing.assert_array_equal(steps["action"].numpy(), file["actions"][:].astype(np.int64), strict=True)
        assert np.array_equal(steps["next", "last"][:, 0], file["episode_terminals"][:] == 1)
    assert TensorDict.load_memmap(ds.path)["episodes"].batch_size == (1582,)


def test_layout_2_1_with_tuples_and_more_than_ten_episodes(tmp_path):
    fields = {"columns": COLUMNS, "num_episodes": 12, "version": "2.1"}
    for n in range(12):
        rows = n + 1
        fields |= {f"observations_{n}_0": np.full((rows, 2), n, "f4"), f"observations_{n}_1": np.arange(rows)}
        fields |= {f"actions_{n}": np.ones((rows, 1), "i4"), f"rewards_{n}": np.ones((rows, 1), "f4")}
        fields[f"terminated_{n}"] = n % 2 == 0
    ds = rlhub.load_dataset(write(tmp_path / "dump.h5", **fields))
    assert ds.episodes["return"].tolist() == list(range(1, 13))
    assert ds.manifest["observation_space"]["type"] == "Tuple"
    even, odd = ds.episode(10), ds.episode(11)
    assert (even["observation", "0"] == 10).all()
    assert odd["observation", "1"].tolist() == list(range(12))
    assert odd["action"].shape == (12,)
    assert even["next", "terminated"][:, 0].tolist() == [False] * 10 + [True]
    assert odd[-1]["next", "truncated"]
    assert not ds.episodes["final_known"].any()


def test_layout_2_0_stacks_its_episodes(tmp_path):
    fields = {
        "observations": np.arange(6.0).reshape(2, 3, 1),
        "actions": np.zeros((2, 3, 2)),
        "rewards": np.ones((2, 3, 1)),
    }
    ds = rlhub.load_dataset(
        write(tmp_path / "a.h5", **fields, terminated=[True, False], columns=COLUMNS, total_size=2, version="2.0")
    )
    assert ds.episode(1)["observation"][:, 0].tolist() == [3, 4, 5]
    assert np.flatnonzero(ds[:]["next", "terminated"]).tolist() == [2]


@pytest.mark.parametrize("name", COLUMNS)
def test_stacked_fields_must_agree_on_the_number_of_episodes(tmp_path, name):
    fields = dict.fromkeys(COLUMNS[:3], np.ones((2, 3, 1))) | {"terminated": [True, False]}
    fields[name] = fields[name][:1]
    with pytest.raises(FormatError, match=r"and rewards differ in their numbers of episodes: \d and \d"):
        rlhub.load_dataset(write(tmp_path / "a.h5", **fields, columns=COLUMNS, total_size=2, version="2.0"))


def test_episodes_beyond_the_declared_number_are_mentioned(tmp_path):
    fields = {f"{name}_{n}": np.ones((3, 1)) for name in COLUMNS[:3] for n in range(2)}
    fields |= {"terminated_0": True, "terminated_1": True, "columns": COLUMNS, "version": "2.1"}
    with pytest.warns(DataWarning, match="num_episodes is 1, but the file holds more"):
        assert rlhub.load_dataset(write(tmp_path / "a.h5", **fields, num_episodes=1)).num_episodes == 1


FLAT = {
    "observations": np.arange(7.0)[:, None],
    "actions": np.arange(7, dtype="i4"),
    "rewards": 10 * np.arange(7.0),
    "terminals": [0, 0, 1, 0, 0, 0, 0],
    "episode_terminals": [0, 0, 1, 0, 1, 0, 0],
    "discrete_action": True,
}


def test_layout_1_0_keeps_the_rows_after_the_last_flag(tmp_path):
    ds = rlhub.load_dataset(write(tmp_path / "a.h5", **FLAT, version="1.0"))
    assert ds.episodes["return"].tolist() == [30, 70, 110]


def test_before_1_1_rewards_are_one_row_late(tmp_path):
    with pytest.warns(DataWarning, match="before 1.1"):
        steps = rlhub.load_dataset(write(tmp_path / "a.h5", **FLAT))[:]
    assert steps["action"].tolist() == [0, 1, 3, 5]
    assert steps["next", "reward"][:, 0].tolist() == [10, 20, 40, 60]
    assert steps["next", "observation"][:, 0].tolist() == [1, 2, 4, 6]
    assert steps["next", "terminated"][:, 0].tolist() == [False, True, False, False]


def test_a_missing_episode_and_a_newer_layout(tmp_path):
    with pytest.raises(FormatError, match="episode 0: /observations_0 is missing"):
        rlhub.load_dataset(write(tmp_path / "a.h5", columns=COLUMNS, num_episodes=1, version="2.1"))
    with pytest.raises(FormatError, match="Upgrade"):
        rlhub.load_dataset(write(tmp_path / "b.h5", columns=COLUMNS, num_episodes=1, version="3.0"))
