import numpy as np
import pytest

import rlhub
from rlhub.errors import DamagedFileError, DataWarning, FormatError, UsageError

from support.damage import with_corrupt_dataset
from support.files import hdf5_bytes, written
from support.server import fetched
from support.stored import assert_same

pytestmark = pytest.mark.filterwarnings("error::rlhub.errors.DataWarning")

CAMERA = "rgb:left_cam:16x16:2d"


def trial(seed, steps=4, *, fails=False, dtype=np.float64, **changes):
    rng, rows = np.random.default_rng(seed), steps + 1
    actions = rng.random((rows, 9)).astype(dtype)
    actions[-1] = np.nan
    frames = rng.integers(0, 256, (rows, 16, 16, 3), np.uint8)
    return {
        "time": np.arange(rows) / 8,
        "observations": rng.random((rows, 7)).astype(dtype),
        "actions": actions,
        "rewards": rng.random(rows).astype(dtype),
        "done": (np.arange(rows) == steps) & fails,
        "env_infos": {"solved": np.arange(rows) > 2, "proprio_dict": {}, "visual_dict": {CAMERA: frames}},
    } | changes


def trace(*trials):
    return hdf5_bytes({f"Trial{number}": fields for number, fields in enumerate(trials)}, compression="gzip")


@pytest.fixture
def load(tmp_path):
    return lambda data, **options: rlhub.load_dataset(written(tmp_path / "trace.h5", data), **options)


@pytest.mark.parametrize("dtype", [np.float64, np.float16])
def test_the_last_row_is_no_step_and_results_move_up(load, dtype):
    source = trial(0, fails=True, dtype=dtype)
    dataset = load(trace(source, trial(1, dtype=dtype)))
    steps = dataset.episode(0)
    assert_same(steps["observation"], source["observations"][:-1])
    assert_same(steps["next", "observation"], source["observations"][1:])
    assert_same(steps["action"], source["actions"][:-1])
    assert_same(steps["next", "reward"], source["rewards"][1:])
    assert_same(steps["info", "visual_dict", CAMERA], source["env_infos"]["visual_dict"][CAMERA][:-1])
    assert dataset[:]["next", "terminated"].ravel().nonzero().ravel().tolist() == [3]
    assert dataset[:]["next", "truncated"].ravel().nonzero().ravel().tolist() == [7]


def test_trials_stay_in_order_within_their_files(tmp_path):
    written(tmp_path / "set/seed10.h5", trace(trial(20)))
    written(tmp_path / "set/seed2.h5", trace(*(trial(seed) for seed in range(11))))
    dataset = rlhub.load_dataset(tmp_path / "set")
    assert dataset.episodes["info", "trial"].tolist() == [*range(11), 0]
    assert list(dataset.episodes["info", "file"]) == ["seed2.h5"] * 11 + ["seed10.h5"]
    assert_same(dataset.episode(10)["action"], trial(10)["actions"][:-1])


def test_a_trial_without_the_nan_row_keeps_every_action(load):
    source = trial(0, actions=np.ones((5, 9)))
    with pytest.warns(DataWarning, match="do not end in a row of NaN"):
        dataset = load(trace(source))
    assert_same(dataset[:]["next", "reward"], source["rewards"])
    assert not dataset[-1]["next", "valid"].item()


def test_map_makes_the_cameras_observations(load):
    steps = load(trace(trial(0)), map={"observation": "observations,visual_dict"})[:]
    assert_same(steps["next", "observation", "visual_dict", CAMERA], trial(0)["env_infos"]["visual_dict"][CAMERA][1:])
    with pytest.raises(FormatError, match="Did you mean visual_dict"):
        load(trace(trial(0)), map={"observation": "visual"})
    with pytest.raises(UsageError, match="only observation"):
        load(trace(trial(0)), map={"action": "time"})


def test_the_real_robot_has_sensors_and_controls_but_no_rewards(load):
    rows = np.arange(28.0).reshape(4, 7)
    data = {"time": np.arange(4.0), "ctrl_arm": rows, "ctrl_ee": rows[:, :1], "qp_arm": -rows, "qv_arm": 2 * rows}
    dataset = load(trace({"data": data, "derived": {"pose_ee": rows}, "config": {"solved": np.float16(1)}}))
    steps = dataset[:]
    assert_same(steps["action", "ctrl_arm"], rows)
    assert_same(steps["observation", "qp_arm"], -rows)
    assert_same(steps["info", "derived", "pose_ee"], rows)
    assert "reward" not in steps["next"]
    assert dataset.episodes["info", "solved"].tolist() == [1]


def test_a_short_field_is_named_or_skipped(load):
    data = trace(trial(0), trial(1, observations=np.zeros((4, 7))))
    with pytest.raises(FormatError, match=r"trace\.h5, Trial1: observation has 4 rows, but action has 5"):
        load(data)
    with pytest.warns(DataWarning, match="Skipped 1 bad"):
        assert len(load(data, skip_bad_episodes=True)) == 4


def test_corrupt_frames_are_named_and_keys_pass_them_by(load):
    data = with_corrupt_dataset(trace(trial(0)), f"Trial0/env_infos/visual_dict/{CAMERA}")
    with pytest.raises(DamagedFileError, match=r"Trial0: info\.visual_dict\.rgb:left_cam"):
        load(data)
    assert len(load(data, keys=["observation", "action"])) == 4


def test_an_id_fetches_the_files_under_its_prefix(hub):
    files = {f"DAPG(expert)/pen_v2d-v1/seed{seed}.h5": trace(trial(seed)) for seed in range(3)}
    hub.add_repository("jdvakil/RoboSet_Sim", files | {"DAPG(expert)/door_v2d-v1/other.h5": trace(trial(9))})
    assert rlhub.load_dataset("DAPG(expert)/pen_v2d-v1", max_episodes=1).num_episodes == 1
    assert fetched(hub) == ["seed0.h5"]
    assert rlhub.load_dataset("DAPG(expert)/pen_v2d-v1").num_episodes == 3
    assert fetched(hub) == ["seed0.h5", "seed1.h5", "seed2.h5"]
    assert len(rlhub.list_datasets("roboset:*")) == 20
