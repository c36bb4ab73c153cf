"""A sweep with no simulator ranks its runs on episodes that they never saw."""

import json

import numpy as np
import pytest

import rlhub
from rlhub.errors import UsageError
from rlhub.off_policy import saved

from support.decisions import QUICK, WEIGHTS_ALONE, contrary, decisions
from support.sweeps import stand_in_trainer

BOTH = {"transform": {"wrong": contrary, "right": None}}


@pytest.fixture
def log(tmp_path):
    return decisions(tmp_path / "log")


@pytest.fixture
def sweep(log, tmp_path):
    return lambda data=log, **options: rlhub.sweep(
        data, "bc", **{"seeds": [0], "out": tmp_path / "s", **QUICK} | options
    )


def text(result):
    return " ".join(str(result.table()).split())


def test_the_best_run_is_chosen_unasked_and_the_table_says_how(sweep, caplog):
    result = sweep(grid=BOTH)
    ranking = result.rankings["log"]
    assert list(ranking) == ["bc transform=right seed 0", "bc transform=wrong seed 0"]
    assert [own.estimate.value for own in ranking.values()] == pytest.approx([1, 0], abs=0.05)
    assert not any(own.trained_on_data for own in ranking.values())
    assert result.best().policy([[0], [1]]).tolist() == [0, 1]
    assert "30% of the episodes are held out" in caplog.text
    for part in ("ranked by off-policy evaluation, on 300 held-out", "The best is bc transform=right seed 0"):
        assert part in text(result)
        assert part in result.table()._repr_html_()


def test_training_sees_none_of_the_judging_episodes_whichever_it_prefers(sweep, tmp_path):
    numbers, drawn = np.arange(400.0), set()
    steps = {"observations": numbers, "actions": numbers % 2, "rewards": numbers}
    log = rlhub.from_arrays(tmp_path / "numbered", **steps, lengths=[1] * 400, discrete=True)

    def watch(batch):
        if len(batch["action"]) == 64:  # The batch for validation has 60 rows.
            drawn.update(batch["observation"].flatten().tolist())
        return batch

    result = sweep(log, top_fraction=0.5, transform=watch, ope={"propensity": 0.5, "estimators": "wis"})
    kept, held = (part.episodes["return"] for part in log.split([0.7, 0.3]))
    assert result.rankings["numbered"]["bc seed 0"].logged.value == pytest.approx(float(held.mean()))
    assert drawn == set(kept[140:].tolist())


def test_runs_that_act_alike_are_not_told_apart_and_only_new_ones_are_evaluated(sweep, monkeypatch, caplog):
    first = sweep(ope=WEIGHTS_ALONE).rankings["log"]["bc seed 0"]
    asked, ope = [], saved.ope
    monkeypatch.setattr(saved, "ope", lambda policies, *a, **k: asked.append(list(policies)) or ope(policies, *a, **k))
    result = sweep(seeds=[0, 1], ope=WEIGHTS_ALONE)
    assert result.rankings["log"]["bc seed 0"].as_json() == first.as_json()
    assert "but the data cannot tell it from bc seed 1" in text(result)
    assert (result.best().path.name, "cannot tell it from" in caplog.text) == ("seed-0", True)
    sweep(seeds=[0], ope=WEIGHTS_ALONE | {"level": 0.9})
    sweep(seeds=[0], ope=WEIGHTS_ALONE, steps=31)
    assert asked == [["bc seed 1"], ["bc seed 0"], ["bc seed 0"]]


def test_no_run_is_best_where_the_data_cannot_tell(sweep):
    result = sweep(validation=0.05, ope=WEIGHTS_ALONE)
    assert "cannot tell what any of these policies is worth" in text(result)
    with pytest.raises(UsageError, match=r"(?s)No run can be called the best.*Log\s+more\s+episodes"):
        result.best()


def test_an_evaluation_that_fails_costs_no_run(sweep, monkeypatch):
    monkeypatch.setattr(saved, "ope", lambda *_, **__: 1 / 0)
    result = sweep()
    assert (len(result.runs), result.rankings) == (1, {})
    assert "it failed. ZeroDivisionError" in text(result)


def test_a_folder_that_trained_on_everything_goes_on_so(sweep):
    with pytest.raises(UsageError, match="sweep with ope=True"):
        sweep(ope=False).best()
    result = sweep(seeds=[0, 1])
    assert (result.failures, result.rankings, [run.summary["best"] for run in result.runs]) == ({}, {}, [None, None])
    assert "they began with no episodes held out" in text(result)
    with pytest.raises(UsageError, match="Choose another folder"):
        sweep(ope=True)


def test_a_released_sweep_with_validation_keeps_its_scores_and_resumes(sweep):
    before = sweep(validation=0.3, ope=False)
    described = json.loads((path := before.runs[0].path / "run.json").read_text())
    path.write_text(json.dumps({name: value for name, value in described.items() if name != "held_out"}))
    result = sweep(validation=0.3)
    assert (list(result.table()), result.rankings) == (list(before.table()), {})
    assert "An earlier release trained it" in text(result)
    assert sweep(validation=0.3, steps=31).failures == {}
    assert json.loads(path.read_text())["held_out"] is None


def test_data_that_cannot_gain_from_it_is_trained_on_whole(sweep, pendulum, tmp_path, monkeypatch):
    jobs = stand_in_trainer(monkeypatch, lambda algo, seed: {"records": [{"step": 1}]})
    steps = np.zeros((101 * 700, 1), np.float32)
    long = rlhub.from_arrays(
        tmp_path / "long", observations=steps, actions=steps, rewards=steps[:, 0], lengths=[101] * 700
    )
    result = sweep({"few": decisions(tmp_path / "few", 600), "long": long, "simulated": pendulum})
    assert [job["options"] for job in jobs] == [{}] * 3
    assert all(part in text(result) for part in ("180 held-out episodes would be too few", "too long, at 101 steps"))
    assert "runs on simulated" not in text(result)
    with pytest.raises(UsageError, match="several datasets"):
        result.best()


@pytest.mark.parametrize(
    ("ope", "message"),
    [
        ({"propensity": "q"}, "no field of the dataset"),
        ({"propensity": np.ones(1000)}, "with_column"),
        ({"levle": 0.9}, "Did you mean level"),
        ({"level": 95}, "between 0 and 1"),
        ({"estimators": ["ips"]}, "Unknown estimator"),
        ("yes", "True, False, or the options"),
    ],
)
def test_mistaken_options_show_before_any_run(sweep, tmp_path, ope, message):
    with pytest.raises(UsageError, match=message):
        sweep(ope=ope)
    assert not (tmp_path / "s").exists()


def test_the_command_gives_the_ranking_as_json(cli, log, tmp_path):
    words = ["sweep", log.path, "--algo", "bc", "--seeds", 0, "--out", tmp_path / "s", "--steps", 30]
    words += ["--hidden-sizes", 8, "--batch-size", 64, "--set", "learning_rate=0.05", "--propensity", "p"]
    rlhub.sweep(log, "bc", seeds=[0], out=tmp_path / "s", ope=False, validation=0.3, **QUICK)
    ranking = json.loads(cli(*words, "--ope-set", "level=0.9", "--json").stdout)["rankings"]["log"]
    assert (ranking["best"], ranking["policies"][0]["level"], ranking["policies"][0]["episodes"]) == (
        "bc seed 0",
        0.9,
        300,
    )
    assert "belong to --ope" in cli(*words, "--no-ope", fails=True).stderr
