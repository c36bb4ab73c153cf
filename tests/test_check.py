import json
import tracemalloc

import gymnasium
import numpy as np
import pytest

import rlhub
from rlhub.errors import UsageError

from support.stored import column, lengths, load, notes


def clean_arrays(episodes=12, length=50):
    """Smooth walks away from the origin, which time out."""
    rng, rows = np.random.default_rng(0), episodes * length
    drift = rng.normal(0.1, 0.02, (episodes, length + 1, 4)).cumsum(axis=1).astype(np.float32)
    return {
        "observations": drift[:, :-1].reshape(rows, 4).copy(),
        "actions": rng.uniform(-1, 1, (rows, 2)).astype(np.float32),
        "rewards": rng.random(rows, np.float32),
        "terminals": np.zeros(rows, bool),
        "timeouts": np.arange(rows) % length == length - 1,
    }


@pytest.fixture
def arrays():
    return clean_arrays()


@pytest.fixture
def stored(tmp_path):
    def store(arrays, name="data", **options):
        space = gymnasium.spaces.Box(-1, 1, (2,))
        return rlhub.from_arrays(tmp_path / name, **arrays, action_space=space, **options)

    return store


def only(dataset, kind, **options):
    (finding,) = rlhub.check(dataset, **options)
    assert finding.kind == kind
    if finding.can_repair:
        assert rlhub.check(finding.repair(), **options) == []
    return finding


def test_clean_data_is_quiet(arrays, stored, cli, tmp_path):
    assert cli("check", stored(arrays).path, "--strict").stdout == "OK: no findings in 600 steps.\n"
    for name in ("CartPole-v1", "Pendulum-v1", "Acrobot-v1"):
        cli("record", name, tmp_path / name, "--episodes", 12)
        assert rlhub.check(rlhub.load_dataset(tmp_path / name)) == []


@pytest.mark.parametrize(("field", "left"), [("observations", 597), ("actions", 598), ("rewards", 598)])
def test_values_that_are_not_finite(arrays, stored, field, left):
    arrays[field][70], arrays[field][100] = np.nan, -np.inf
    dataset = stored(arrays)
    finding = only(dataset, "non-finite")
    assert (finding.rows.tolist(), finding.episodes.tolist(), finding.severity) == ([70, 100], [1, 2], "error")
    repaired = finding.repair()
    assert len(repaired) == left
    steps = repaired[:]
    moves = (steps["next", "observation"] - steps["observation"])[steps["next", "valid"][:, 0]]
    assert ((moves > 0) & (moves < 0.2)).all()


def test_a_final_observation_is_checked_too(tmp_path):
    episode = {"observations": np.array([[0.5], [1.5], [np.nan]]), "actions": np.ones(2), "rewards": np.ones(2)}
    assert only(rlhub.from_episodes([episode], tmp_path / "data"), "non-finite").rows.tolist() == [1]


def test_actions_outside_their_space(arrays, stored):
    arrays["actions"][5], arrays["actions"][6] = (1.5, 0.25), (1, -1)
    finding = only(stored(arrays), "action-outside-space")
    assert finding.rows.tolist() == [5]
    assert finding.repair()[5]["action"].tolist() == [1, 0.25]


def test_constant_columns(arrays, stored):
    arrays["observations"][:, 2] = 7
    finding = only(stored(arrays), "constant-column")
    assert "observation never changes in dimension 2" in finding.message
    with pytest.raises(UsageError, match="no repair"):
        finding.repair()


@pytest.mark.filterwarnings("ignore::rlhub.errors.DataWarning")
def test_time_limits_stored_as_terminals(arrays, stored, tmp_path):
    arrays["terminals"] = arrays.pop("timeouts")
    arrays["terminals"][20] = True
    arrays["observations"][21:50] -= arrays["observations"][20]
    finding = only(stored(arrays), "time-limit-as-terminal")
    assert finding.rows.tolist() == list(range(99, 600, 50))
    saved = finding.repair().save(tmp_path / "saved")
    assert np.flatnonzero(column(saved, "next", "terminated")).tolist() == [20, 49]
    assert column(saved, "next", "truncated").sum() == 11


def test_the_real_time_limits_of_a_sample_and_none_in_others(samples):
    finding = only(load(samples / "expert-npz/imitation-pendulum"), "time-limit-as-terminal")
    assert len(finding.rows) == 56
    for name in ("d3rlpy/cartpole-v1.1.0", "minari/door-human-v2", "d4rl-hdf5/hopper-medium-v2", "csv/coach-acrobot"):
        assert rlhub.check(load(samples / name)) == [], name


def test_an_unflagged_reset_is_reported_and_a_named_repair_is_recorded(arrays, stored, cli, tmp_path):
    arrays["timeouts"][149] = False
    dataset = stored(arrays)
    assert only(dataset, "unflagged-reset").rows.tolist() == [149]
    assert "rows 149 (episodes 2)" in cli("check", dataset.path, "--strict", fails=True).stdout
    cli("check", dataset.path, "--repair", "unflagged-reset", "--out", tmp_path / "mended")
    mended = rlhub.load_dataset(tmp_path / "mended")
    assert lengths(mended) == [50] * 12
    assert not mended[149]["next", "valid"].item()
    assert "Repaired unflagged-reset" in notes(mended)


def test_duplicates_and_episodes_in_two_splits(arrays, stored, cli):
    dataset = stored(arrays)
    assert only(dataset.select([0, 1, 2, 1, 3, 0]), "duplicate-episode").episodes.tolist() == [3, 5]
    train, test = dataset.select(slice(0, 8)), dataset.select(slice(7, 12))
    assert only(train, "shared-episode", against=test).episodes.tolist() == [7]
    assert "shared-episode" in cli("check", dataset.path, "--against", dataset.path, fails=True).stdout


def test_episodes_that_differ_in_one_pixel_are_no_duplicates(tmp_path):
    frames = np.random.default_rng(0).integers(1, 255, (4, 32, 32, 3), np.uint8)
    other = frames.copy()
    other[2, 5, 5, 0] += 1
    episodes = [{"observations": rows, "actions": np.arange(3)} for rows in (frames, other, frames)]
    assert only(rlhub.from_episodes(episodes, tmp_path / "data"), "duplicate-episode").episodes.tolist() == [2]


def test_zero_filled_rows(arrays, stored):
    arrays["observations"][590:], arrays["observations"][50] = 0, 0
    finding = rlhub.check(stored(arrays))[0]
    assert (finding.kind, finding.rows.tolist()) == ("zero-rows", list(range(590, 600)))
    assert rlhub.check(finding.repair()) == []


def test_the_command_exits_with_errors_and_repairs_them_all(arrays, stored, cli, tmp_path):
    arrays["rewards"][3], arrays["actions"][9], arrays["observations"][200] = np.nan, 4, np.inf
    path = stored(arrays).path
    result = json.loads(cli("check", path, "--json", fails=True).stdout)
    assert sorted(finding["rows"] for finding in result["findings"]) == [[3], [9], [200]]
    assert "OK" in cli("check", path, "--repair", "all", "--out", tmp_path / "mended").stdout
    assert "go together" in cli("check", path, "--repair", "all", fails=True).stderr


def test_memory_does_not_grow_with_the_data(stored):
    dataset = stored(clean_arrays(episodes=4, length=1000))
    peaks = []
    for copies in (40, 400):
        view = rlhub.concat([dataset] * 4).select(np.arange(copies * 4) % 16)
        tracemalloc.start()
        rlhub.check(view)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]
