"""Policies that learn from tables: categories, missing values, and actions with labels."""

import json
import warnings

import gymnasium
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import rlhub
from rlhub.errors import DataWarning, UsageError

from support.advice import heard
from support.envs import played
from support.training import EVERY, TINY, assert_alike, together, warned, weights

BEST = {"east": "low", "north": "high", "south": "none at all"}
FEATURES = ("site", "age", "smokes")
QUICK = TINY | {"steps": 2}
LEARNING = {"steps": 150, "batch_size": 64, "hidden_sizes": (32,), "learning_rate": 1e-2, "eval_episodes": 0}


def visits(rows=90, seed=0):
    """The dose is always the one that suits the site."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"site": rng.choice(list(BEST), rows), "age": rng.integers(20, 80, rows)})
    return frame.assign(smokes=rng.random(rows) < 0.3, dose=frame["site"].map(BEST), cured=rng.random(rows))


def load(source, features=FEATURES, **format_options):
    columns = {"observation": list(features), "action": "dose", "reward": "cured"}
    return rlhub.load_dataset(source, map=columns, bandit=True, format_options=format_options or None)


def seen_by(policy, observations):
    """The numbers that the networks get."""
    leaves = policy._read(observations, None, None, None)[0].leaves
    return policy._scalers.observation(leaves)


@pytest.fixture(autouse=True)
def in_silence():
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as settings:
        settings.setenv("RLHUB_HOME", str(folder / "cache"))
        rlhub.train(load(visits()), "bc", out=folder / "run", **LEARNING)
    return folder / "run"


@pytest.fixture
def policy(trained):
    return rlhub.load_policy(trained)


def test_a_table_is_read_by_name_and_by_label(policy):
    new = visits(12, seed=1)[["cured", "smokes", "dose", "age", "site"]]
    backwards = list(BEST)[::-1]
    forms = [
        new,
        new.astype({"site": pd.CategoricalDtype(backwards), "age": "Float64", "smokes": "boolean"}),
        new.set_index("site"),
        new.to_dict("list"),
        new.to_dict("records"),
        pl.from_pandas(new).cast({"site": pl.Enum(backwards)}),
        pl.from_pandas(new).lazy(),
        pa.table(new.astype({"site": "category"})),
        load(new)[:]["observation"],
    ]
    for form in forms:
        assert policy(form, labels=True).tolist() == new["dose"].tolist()
    for row in (new.iloc[3], new.iloc[3].to_dict(), next(new[3:].itertuples())):
        assert policy(row, labels=True) == new["dose"][3]
    assert policy(new[3:4], labels=True).tolist() == [new["dose"][3]]
    chances = pd.DataFrame(policy.probabilities(new, labels=True))
    assert chances.idxmax(axis=1).tolist() == new["dose"].tolist()


def test_an_unknown_category_is_none_of_the_known_ones(policy):
    new = visits(2).assign(site=["north", "west"])
    with pytest.warns(DataWarning, match="site has 'west'"):
        assert seen_by(policy, new)["site"].tolist() == [[0, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: {**frame, "site": "north"}, "as many rows of observation.site"),
        (lambda frame: frame.drop(columns="site"), "Add site"),
        (lambda frame: frame.assign(site=["north", None]), "site lacks a value.*impute"),
        (lambda frame: frame.assign(age=pd.array([30, None], "Int64")), "age has NaN.*impute"),
        (lambda frame: frame.assign(age=["old", "young"]), "age must hold numbers"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(policy, change, message):
    with pytest.raises(UsageError, match=message):
        policy(change(visits(2)))


def test_numbers_that_name_categories_are_matched_by_their_value(tmp_path):
    frame = visits().assign(site=lambda own: own["site"].map({"east": "007", "north": "0", "south": "16777217"}))
    frame.to_csv(tmp_path / "log.csv", index=False)
    policy = rlhub.train(load(tmp_path / "log.csv", ["site"], categories="site"), "bc", **LEARNING).policy
    for form in (frame, pd.read_csv(tmp_path / "log.csv"), frame.astype({"site": float})):
        assert policy(form, labels=True).tolist() == frame["dose"].tolist()


def test_an_action_that_is_a_number_is_given_by_its_value_or_as_the_policy_answers():
    frame = visits().assign(dose=lambda own: own["site"].map({"east": 1, "north": 2, "south": 5}))
    policy = rlhub.train(load(frame, categories="dose"), "iql", **QUICK).policy
    values, new = policy.q(frame[:2], labels=True), frame[:2].assign(dose=[1, 2])
    for actions in (new["dose"], ["1", "2"], np.array([1.0, 2.0]), np.array([0, 1])):
        np.testing.assert_allclose(policy.q(new, actions), [values["1"][0], values["2"][1]], rtol=1e-5)


def test_a_policy_of_numbers_finds_them_among_a_dataset_with_categories():
    frame = visits(5)
    policy = rlhub.train(load(frame, ["smokes", "age"]), "bc", **QUICK).policy
    np.testing.assert_allclose(policy.probabilities(load(frame)[:]["observation"]), policy.probabilities(frame), 1e-5)


def test_a_slash_in_the_name_of_a_lone_category_is_no_nesting():
    frame = visits(9).rename(columns={"site": "site/ward"})
    policy = rlhub.train(load(frame, ["site/ward"]), "bc", **QUICK).policy
    assert seen_by(policy, frame)["ward"].tolist() == pd.get_dummies(frame["site/ward"]).to_numpy().tolist()


def test_an_action_of_several_columns_has_words_for_each():
    frame = visits(9).assign(hours=np.linspace(0, 1, 9))
    dataset = rlhub.load_dataset(
        frame, map={"observation": "age", "action": "dose,hours", "reward": "cured"}, bandit=True
    )
    with pytest.warns(DataWarning, match="action.dose is one of several columns"):
        policy = rlhub.train(dataset, "bc", **QUICK).policy
    numbers, words = policy(frame), policy(frame, labels=True)
    assert words["dose"].tolist() == [sorted(BEST.values())[place] for place in numbers["dose"]]
    np.testing.assert_array_equal(words["hours"], numbers["hours"])


@pytest.mark.slow
def test_an_export_takes_codes_and_has_their_table(tmp_path):
    frame = visits().assign(age=lambda own: own["age"].where(own["age"] > 30))
    policy = rlhub.train(load(frame, missing="keep"), "bc", impute=True, **LEARNING).policy
    torch.export.save(policy.export(), tmp_path / "policy.pt2")
    program = torch.export.load(tmp_path / "policy.pt2")
    given = policy.encode_observations(frame)
    codes = program.graph_module.meta["custom"]["categories"]["site"]
    assert given["site"].tolist() == frame["site"].map(codes).tolist()
    assert [policy.action_labels[n] for n in program.module()(given)] == frame["dose"].tolist()


def test_other_data_is_matched_by_label(trained, policy, tmp_path):
    """The second table lacks the first label of the sites and of the doses, so its own numbers would be others."""
    frame = visits(seed=1).query("site == 'south'")
    other = load(frame, FEATURES[::-1])
    again = rlhub.train(other, "bc", init_from=trained, validation=other, steps=1, validate_every=1, batch_size=8)
    assert (again.policy.categories, again.policy.action_labels) == (policy.categories, policy.action_labels)
    assert again.metrics[-1]["validation/loss"] < 0.05
    mixed = rlhub.train([other, load(visits().query("site != 'south'"))], "bc", weights=[1, 1], **LEARNING)
    assert mixed.policy(visits(), labels=True).tolist() == visits()["dose"].tolist()
    with pytest.warns(DataWarning, match="'west' in the dataset"):
        rlhub.train(load(frame.assign(site="west")), "bc", init_from=trained, steps=1)


@pytest.mark.parametrize(("method", "fill"), [("mean", 40), ("median", 30)])
def test_missing_values_are_filled_in_from_the_training_data_alone(method, fill, tmp_path):
    frame = visits(4).assign(age=[20, 30, 70, None], weight=[1, 2, 3, 4])
    features = ("weight", "age")
    training, held_out = (load(own, features, missing="keep") for own in (frame, frame.assign(age=1000)))
    with pytest.raises(UsageError, match=r'observation \(age\) holds non-finite.*impute="mean"'):
        rlhub.train(training, "bc", **QUICK)
    rlhub.train(training, "bc", impute=method, validation=held_out, out=tmp_path / "run", **QUICK)
    new = pd.DataFrame({"age": [None, fill, fill], "weight": [2.5, 2.5, None]})
    seen = seen_by(rlhub.load_policy(tmp_path / "run"), new)
    assert seen[:, 2].tolist() == [1, 0, 0]
    torch.testing.assert_close(seen[:, :2], seen[1, :2].expand(3, 2))


def test_a_share_that_is_held_out_has_no_say_in_the_encoding(tmp_path):
    frame = visits(10).assign(age=2.0 ** np.arange(10), site=[*"abcdefghij"])
    with pytest.warns(DataWarning, match="in the validation data"):
        rlhub.train(load(frame), "bc", impute=True, validation=0.3, out=tmp_path / "run", **QUICK)
    age, site, _ = json.loads((tmp_path / "run" / "run.json").read_text())["task"]["observations"]
    assert len(site["labels"]) == 7
    assert age["fill"] == pytest.approx([frame.set_index("site")["age"][site["labels"]].mean()])


def test_a_policy_learns_from_what_is_missing():
    frame = visits().assign(age=lambda own: own["age"].where(own["smokes"]), ward=[None, "a"] * 45)
    frame["dose"] = frame["age"].isna().astype(str) + frame["ward"].isna().astype(str)
    policy = rlhub.train(load(frame, ["age", "ward"], missing="keep"), "bc", impute=True, **LEARNING).policy
    for form in (frame, pl.from_pandas(frame), pa.table(frame), frame.convert_dtypes(), frame.to_dict("records")):
        assert policy(form, labels=True).tolist() == frame["dose"].tolist()


def test_a_warm_start_keeps_what_was_filled_in(tmp_path, caplog):
    frame = visits(3).assign(age=[20, 40, None])
    rlhub.train(load(frame, missing="keep"), "bc", impute=True, out=tmp_path / "run", **QUICK)
    other = load(frame.assign(age=[22, 24, None], smokes=[None, True, False]), missing="keep")
    seen = seen_by(rlhub.train(other, "bc", init_from=tmp_path / "run", steps=1).policy, frame[2:])
    assert seen["age"].tolist() == [[0, 1]]
    assert "smokes lacks values" in warned(caplog)


def test_a_feature_that_the_networks_cannot_use_is_named():
    frame = visits(150).assign(note=[f"case {n}" for n in range(150)], scan=b"\0")
    dataset = load(frame, ["site", "note", "scan"])
    run, said = heard(rlhub.train, dataset, "bc", **QUICK)
    assert "observation.note, since it has 150 different texts" in said
    assert "observation.scan, since it holds bytes" in said
    assert list(run.policy.categories) == ["site"]
    assert "observation.note" not in heard(rlhub.train, dataset, "bc", info_inputs=("note",), **QUICK)[1]


def test_the_rarest_of_very_many_categories_are_not_told_apart(monkeypatch):
    monkeypatch.setattr("rlhub.training.features._MOST_LABELS", 2)
    with pytest.warns(DataWarning, match="has 3 categories"):
        policy = rlhub.train(load(visits(5).assign(site=[*"ccabb"])), "bc", **QUICK).policy
    assert policy.categories == {"site": {"b": 0, "c": 1}}


def test_dates_are_read_in_the_unit_of_the_data():
    frame = visits(3).assign(day=np.array(["2024-01-01", "2024-01-02", "2024-01-03"], "datetime64[us]"))
    policy = rlhub.train(load(frame, ["day"]), "bc", **QUICK).policy
    for form in (frame.astype({"day": "datetime64[ns]"}), pl.from_pandas(frame).cast({"day": pl.Date})):
        assert seen_by(policy, form).sign().tolist() == [[-1], [0], [1]]


def stays():
    """Episodes of five steps, with continuous actions, a category and gaps."""
    frame = visits(40).assign(episode=np.arange(40) // 5, dose=np.linspace(-1, 1, 40))
    frame["age"] = frame["age"].where(frame["age"] > 30)
    columns = {"observation": list(FEATURES), "action": "dose", "reward": "cured"}
    return frame, rlhub.load_dataset(frame, map=columns, format_options={"missing": "keep"})


@pytest.mark.slow
@pytest.mark.parametrize("algo", EVERY)
def test_every_algorithm_takes_categories_and_gaps(algo):
    frame, dataset = stays()
    policy = rlhub.train(dataset, algo, impute=True, **QUICK).policy
    goal = {"goal": frame.iloc[0]} if algo in ("gcbc", "gciql", "hiql") else {}
    assert np.isfinite(policy(frame, **goal)).all()


def test_a_run_resumes_and_stacks_with_its_encoding(tmp_path):
    _, dataset = stays()
    settings = TINY | {"impute": "median", "frame_stack": 2}
    whole = rlhub.train(dataset, "td3bc", steps=4, **settings)
    rlhub.train(dataset, "td3bc", steps=2, out=tmp_path / "run", **settings)
    assert weights(rlhub.train(dataset, "td3bc", steps=4, out=tmp_path / "run", resume=True, **settings)) == weights(
        whole
    )
    assert_alike(together(dataset, "td3bc", [0, 1], steps=4, **settings)[0], whole)


class Lights(gymnasium.Env):
    """It pays for going at a green light, and for stopping at a red one."""

    observation_space = gymnasium.spaces.Dict({"light": gymnasium.spaces.Text(5)})
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._is_green = self.np_random.random() < 0.5
        return {"light": "green" if self._is_green else "red"}, {}

    def step(self, action):
        return {"light": "off"}, float(action == self._is_green), True, False, {}


@pytest.mark.slow
def test_a_simulator_may_give_categories(tmp_path):
    dataset = played(Lights(), tmp_path / "log", 20, lambda seen, _: int(seen["light"] == "green"))
    run = rlhub.train(dataset, "iql", out=tmp_path / "run", **LEARNING)
    assert rlhub.evaluate(run.policy, Lights, episodes=8).mean == 1
    tuned = rlhub.finetune(tmp_path / "run", steps=5, env=Lights, eval_episodes=0)
    assert tuned.policy({"light": ["red", "green"]}).tolist() == [0, 1]


def trial(rows, seed, *, ages=False):
    """Doses at random, of which the one that suits the site cures. `ages` makes the observations too many to list."""
    rng, frame = np.random.default_rng(seed + 100), visits(rows, seed)
    frame["dose"] = rng.choice(list(BEST.values()), rows)
    frame["age"] = frame["age"].where(frame["smokes"]) if ages else 50
    return frame.assign(cured=1.0 * (frame["dose"] == frame["site"].map(BEST)))


def test_logs_with_other_numbers_for_their_labels_judge_a_policy(policy):
    """The log lacks the first site, and has a dose that comes before the policy's."""
    frame = trial(300, seed=1).query("site != 'east'")
    frame = pd.concat([frame, frame[:20].assign(dose="a first", cured=0.0)])
    assert rlhub.fqe(policy, load(frame, FEATURES[::-1])) == pytest.approx(1)


def test_logs_of_one_category_judge_a_policy_that_knows_more(policy):
    assert rlhub.fqe(policy, load(trial(200, seed=1).query("site == 'south'"))) == pytest.approx(1)


def test_a_constant_category_is_left_out_unless_nothing_else_is_there():
    frame = visits(4).assign(site="north", ward="a")
    with pytest.warns(DataWarning, match="site, since it is always 'north'"):
        assert not rlhub.train(load(frame), "bc", **QUICK).policy.categories
    assert list(rlhub.train(load(frame, ["site", "ward"]), "bc", **QUICK).policy.categories) == ["site", "ward"]


@pytest.mark.slow
def test_networks_judge_a_policy_on_logs_with_gaps():
    taught = visits().assign(age=lambda own: own["age"].where(own["smokes"]))
    policy = rlhub.train(load(taught, missing="keep"), "bc", impute=True, **LEARNING).policy
    found = rlhub.ope(policy, load(trial(900, seed=1, ages=True), missing="keep"), hidden_sizes=(32,), steps=300)
    assert [found[name].value for name in ("wis", "wdr", "fqe")] == pytest.approx([1] * 3, abs=0.1)


def test_a_function_names_actions_that_are_numbers_by_their_value():
    frame = trial(200, seed=0).assign(dose=lambda own: 1 + own["cured"].astype(int))
    dataset = load(frame, ["site"], categories="dose")
    assert [rlhub.fqe(lambda seen, dose=dose: np.full(len(seen), dose), dataset) for dose in (1.0, "2")] == [0, 1]
    with pytest.raises(UsageError, match="integers could be those, or their places"):
        rlhub.fqe(lambda seen: np.full(len(seen), 1), dataset)


def test_large_numbers_are_named_where_only_a_default_leaves_them_unscaled(caplog):
    def is_told(features, algo="cql", **settings):
        caplog.clear()
        rlhub.train(load(visits(), features), algo, **QUICK, **settings)
        return "observation.age reaches 79, and" in caplog.text

    assert is_told(FEATURES)
    assert not is_told(("site", "smokes"))
    assert not is_told(FEATURES, "iql")
    assert not any(is_told(FEATURES, normalize_observations=choice) for choice in (True, False))
