"""Data is matched by name wherever two datasets, or a policy and data, meet."""

import pickle
import warnings
from dataclasses import replace

import gymnasium
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import rlhub
from rlhub.errors import DataWarning, UsageError
from rlhub.samplers import Epochs

from support.training import TINY

ANGLE, SPEED = np.linspace(-1, 1, 40), np.linspace(100, 300, 40)[np.arange(40) * 7 % 40]
COLUMNS = {"obs_angle": ANGLE, "obs_speed": SPEED}
SWAPPED = dict(reversed(COLUMNS.items()))
QUICK = TINY | {"steps": 3}


@pytest.fixture
def table(tmp_path):
    def load(columns=COLUMNS, action=ANGLE / 2):
        path = tmp_path / f"{len(list(tmp_path.glob('*.csv')))}.csv"
        actions = action if isinstance(action, dict) else {"action": action}
        pd.DataFrame({"episode": np.arange(40) // 10, **columns, **actions, "reward": ANGLE}).to_csv(path, index=False)
        return rlhub.load_dataset(path)

    return load


def words_of(ds, actions):
    return [ds.manifest["action_space"]["labels"][number] for number in actions.tolist()]


def test_columns_in_another_order_are_joined_by_name(table, tmp_path, monkeypatch):
    first = table(action={"action_left": ANGLE, "action_right": SPEED})
    second = table(SWAPPED, action={"action_right": SPEED, "action_left": ANGLE})
    both, expected = rlhub.concat([first, second]), rlhub.concat([first, first])[:]
    for ds in (both, pickle.loads(pickle.dumps(both)), both.save(tmp_path / "saved")):
        assert (ds[:].select("observation", "action", "next") == expected.select("observation", "action", "next")).all()
        assert ds.manifest["observation_space"]["names"] == ["obs_angle", "obs_speed"]
    assert both.digest != rlhub.concat([first, first]).digest
    monkeypatch.setattr("rlhub.replay.placement.COMPILED_FROM_STEPS", 1)
    batch = rlhub.ReplayBuffer([first, second], weights=[1, 3], dtype=None).sample()
    assert (batch["observation"] == expected["observation"][batch["index"]]).all()


def test_each_action_word_keeps_one_number(table):
    words = [["buy", "sell"] * 20, ["hold", "buy"] * 20, ["sell", "wait", "ask", "hold"] * 10]
    parts = [table(action=own) for own in words]
    for ds in (rlhub.concat(parts), rlhub.concat([rlhub.concat(parts[:2]), parts[2]])):
        assert words_of(ds, ds[:]["action"]) == [word for own in words for word in own]
        assert ds.manifest["action_space"]["labels"] == ["buy", "sell", "hold", "ask", "wait"]
        assert ds.action_space == gymnasium.spaces.Discrete(5)
    batch = rlhub.ReplayBuffer(parts, weights=[1, 1, 1]).sample()
    assert (batch["action"] == ds[batch["index"]]["action"]).all()


def test_names_that_clash_are_refused_and_the_remedy_works(table, tmp_path):
    other, numbered = table({"obs_angle": ANGLE, "obs_height": SPEED}), table(action=np.arange(40) % 2)
    with pytest.raises(
        UsageError, match="obs_angle, obs_height in dataset 1, and of obs_angle, obs_speed in the first"
    ):
        rlhub.concat([table(), other])
    with pytest.warns(DataWarning, match="matched by position with obs_angle, obs_speed"):
        joined = rlhub.concat([rlhub.from_arrays(tmp_path / "plain", **other.to_numpy()), table(), table(SWAPPED)])
    assert joined[:]["observation"][:, 1].min() == 100
    assert joined.manifest["observation_space"]["names"] == ["obs_angle", "obs_speed"]
    with pytest.raises(UsageError, match="words no, yes in the first, and a bare number in dataset 1"):
        rlhub.ReplayBuffer([table(action=["yes", "no"] * 20), numbered])


def test_names_that_only_count_say_nothing(table):
    parts = [table({"obs_0": ANGLE, "obs_1": SPEED}), table({"state_1": ANGLE, "state_2": SPEED})]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert rlhub.concat(parts)[:]["observation"][:, 1].min() == 100


def test_multi_discrete_spaces_are_covered_or_refused(tmp_path):
    def made(name, **spaces):
        episode = {"observations": np.ones((3, 2), np.int64), "actions": np.ones((2, 2), np.int64)}
        return rlhub.from_episodes([episode], tmp_path / name, **spaces)

    small, large = gymnasium.spaces.MultiDiscrete([2, 5]), gymnasium.spaces.MultiDiscrete([3, 2], start=[1, 0])
    joined = rlhub.concat([made("a", observation_space=small), made("b", observation_space=large)])
    assert joined.observation_space == gymnasium.spaces.MultiDiscrete([4, 5])
    with pytest.raises(UsageError, match=r"MultiDiscrete\(\[2, 5\]\) and MultiDiscrete\(\[3, 2\], start"):
        rlhub.concat([made("c", action_space=small), made("d", action_space=large)])


def test_joining_in_a_loop_nests_nothing(table):
    ds = part = table()
    for _ in range(20):
        ds = rlhub.concat([ds, part])
    assert ds.manifest["provenance"] == {"concatenation_of": [part.manifest["provenance"]] * 21}


def test_the_frame_rate_travels_and_two_rates_get_a_warning(table, tmp_path):
    def at(fps):
        view = table()._view
        return rlhub.Dataset(replace(view, about=view.about | {"fps": fps}, store=None)).save(tmp_path / str(fps))

    slow, fast = at(10), at(30)
    assert rlhub.concat([slow, slow.select([1])]).save(tmp_path / "saved").fps == 10
    rlhub.train(slow, "bc", out=tmp_path / "run", **QUICK)
    assert rlhub.load_policy(tmp_path / "run").fps == 10
    with pytest.warns(DataWarning, match="30 steps a second in dataset 1, and 10 in the first"):
        assert rlhub.concat([slow, fast]).fps is None
    with pytest.warns(DataWarning, match="30 steps a second in the dataset, and 10 in the run"):
        rlhub.train(fast, "bc", init_from=tmp_path / "run", **QUICK)


def test_another_datasets_statistics_are_taken_by_name(table):
    own, borrowed = (rlhub.ReplayBuffer(table(), sampler=Epochs(), normalize=how) for how in (True, table(SWAPPED)))
    torch.testing.assert_close(borrowed.sample()["observation"], own.sample()["observation"])


def test_validation_warm_starts_and_fqe_read_by_name(table):
    words = np.where(ANGLE > 0, "down", "up")
    data = rlhub.concat([table(action=["up"] * 40), table(action=words)])
    same, swapped = data.select(range(4, 8)), table(SWAPPED, action=words)
    assert (same[:]["action"] != swapped[:]["action"]).all()
    start = rlhub.train(data, "bc", **QUICK)

    def results(ds):
        records = []
        rlhub.train(data, "bc", validation=ds, callback=records.append, **QUICK)
        losses = [record["validation/loss"] for record in records if "validation/loss" in record]
        warm = rlhub.train(ds, "bc", init_from=start, **QUICK).policy.probabilities(COLUMNS)
        return [losses[-1], *warm[:, 0], rlhub.fqe(start, ds, steps=3, hidden_sizes=(8,))]

    np.testing.assert_allclose(results(swapped), results(same), rtol=1e-5)
    with pytest.raises(UsageError, match="validation data include left, and those of the training data are only"):
        rlhub.train(data, "bc", validation=table(action=["left"] * 40), **QUICK)
    with pytest.raises(UsageError, match="can choose down, which the dataset never does"):
        rlhub.fqe(start, table(action=["up"] * 40))


def test_a_policy_reads_every_kind_of_table_by_name(table):
    policy = rlhub.train(table(), "bc", **QUICK).policy
    expected, wider = policy(np.stack([ANGLE, SPEED], 1)), {"note": ["a"] * 40, **SWAPPED}
    frame = pd.DataFrame(wider)
    tensors = {name: torch.tensor(values) for name, values in SWAPPED.items()}
    for given in (frame, pl.DataFrame(wider), pa.table(wider), wider, frame.to_records(), frame.to_dict("records")):
        np.testing.assert_allclose(policy(given), expected, rtol=1e-6)
    torch.testing.assert_close(policy(tensors), torch.from_numpy(expected))
    for row in (frame.iloc[3], frame.to_records()[3], list(frame.itertuples())[3]):
        np.testing.assert_allclose(policy(row), expected[3], rtol=1e-5)
    np.testing.assert_allclose(policy(pd.DataFrame(np.stack([ANGLE, SPEED], 1))), expected, rtol=1e-6)
    for wrong in (frame.rename(columns={"obs_angle": "angle"}), frame[["obs_speed", "obs_angle", "obs_angle"]]):
        with pytest.raises(UsageError, match="finds no single obs_angle"):
            policy(wrong)


def test_a_policy_reads_columns_of_lists_and_actions_by_name(table, tmp_path):
    frame = pd.DataFrame({"episode": 0, "obs_speed": SPEED, "obs_xy": [[a, -a] for a in ANGLE], "reward": 1.0})
    frame.assign(action_x=ANGLE, action_y=SPEED).to_parquet(tmp_path / "log.parquet")
    ds = rlhub.load_dataset(tmp_path / "log.parquet")
    policy, rows = rlhub.train(ds, "iql", **QUICK).policy, ds[:].numpy()
    found = policy.q(frame.iloc[:, ::-1], pd.DataFrame({"action_y": SPEED, "action_x": ANGLE}))
    np.testing.assert_allclose(found, policy.q(rows["observation"], rows["action"]), rtol=1e-6)

    policy = rlhub.train(table(action=["up", "down"] * 20), "iql", **QUICK).policy
    np.testing.assert_array_equal(policy.q(COLUMNS, ["up"] * 40), policy.q(COLUMNS)[:, 1])
    with pytest.raises(UsageError, match="one of down, up in the data, and never 'left'"):
        policy.q(COLUMNS, ["left"] * 40)


@pytest.mark.parametrize("form", [np.asarray, torch.as_tensor])
def test_a_tensor_gets_the_checks_of_an_array(tmp_path, form):
    seen = {"grid": np.arange(30.0).reshape(5, 2, 3), "camera": np.full((5, 16, 16, 3), 99, np.uint8)}
    ds = rlhub.from_episodes([{"observations": seen, "actions": np.arange(4) % 2}], tmp_path / "store")
    policy = rlhub.train(ds, "bc", **QUICK).policy
    for name, wrong, complaint in (
        ("grid", seen["grid"].swapaxes(1, 2), r"shape \(2, 3\) each, not \(5, 3, 2\)"),
        ("grid", seen["grid"].reshape(5, 6), r"shape \(2, 3\) each"),
        ("grid", seen["grid"][:4], "as many rows of observation.grid"),
        ("grid", seen["grid"] * np.nan, "NaN or infinity"),
        ("grid", seen["grid"] * 1j, "numbers for observation.grid"),
        ("camera", seen["camera"].transpose(0, 3, 1, 2), r"shape \(16, 16, 3\) each"),
        ("camera", seen["camera"] / 255, "from 0 to 255"),
    ):
        with pytest.raises(UsageError, match=complaint):
            policy({key: form(values) for key, values in (seen | {name: wrong}).items()})


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_tables_from_memory_are_matched_by_name(tmp_path, frame):
    expected = np.stack([ANGLE, SPEED], 1)
    first, second = (
        rlhub.from_arrays(tmp_path / str(n), observations=frame(columns), actions=frame(columns))
        for n, columns in enumerate([COLUMNS, SWAPPED])
    )
    episodes = [{"observations": frame(columns), "actions": frame(columns)} for columns in (COLUMNS, SWAPPED)]
    for joined in (rlhub.concat([first, second]), rlhub.from_episodes(episodes, tmp_path / "episodes")):
        for field in ("observation", "action"):
            np.testing.assert_array_equal(joined[:][field], np.tile(expected, (2, 1)))
    following = frame({f"next_{name}": np.roll(values, -1) for name, values in SWAPPED.items()})
    chained = rlhub.from_arrays(tmp_path / "next", observations=frame(COLUMNS), next_observations=following)
    np.testing.assert_array_equal(chained[:]["next", "observation"], np.roll(expected, -1, 0))
    policy = rlhub.train(first, "bc", **QUICK).policy
    np.testing.assert_array_equal(policy(frame(SWAPPED)), policy(expected))


def test_tables_within_a_field_keep_their_names_and_their_space(tmp_path):
    box, seen = gymnasium.spaces.Box(-500, 500, (2,), np.float64), pd.DataFrame(COLUMNS)
    given = {"observations": (ANGLE, seen), "actions": seen, "action_space": box}
    manifest = rlhub.from_arrays(tmp_path / "a", **given).manifest
    assert manifest["observation_space"]["subspaces"][1]["names"] == manifest["action_space"]["names"] == list(COLUMNS)
    assert manifest["action_space"]["high"] == 500
    others = [{"observations": seen}, {"observations": seen.rename(columns={"obs_angle": "obs_height"})}]
    with pytest.raises(rlhub.errors.FormatError, match="obs_height, obs_speed in one episode"):
        rlhub.from_episodes(others, tmp_path / "b")
