"""`rlhub eval --ope`, and the results that it keeps with the runs."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import rlhub
from rlhub.off_policy.saved import saved_in

from support.decisions import QUICK, contrary, decisions

CHEAP = ("--ope", "--propensity", "p", "--set", "estimators=wis,wpdis")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    log = decisions(folder / "log")
    rlhub.train(log, "bc", out=folder / "runs" / "right", validation=0.3, **QUICK)
    rlhub.train(log, "bc", out=folder / "runs" / "wrong", validation=0.3, transform=contrary, **QUICK)
    rlhub.train(log, "bc", out=folder / "whole", **QUICK)
    return folder


@pytest.fixture(autouse=True)
def beside_a_copy(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))


def said(result):
    return " ".join(result.stdout.split())


def test_a_run_is_judged_on_what_it_held_out_as_python_would(cli):
    held = rlhub.load_dataset("log").split([0.7, 0.3])[1]
    expected = rlhub.ope("runs/right", held, propensity="p")
    assert (expected.trained_on_data, expected.estimate.value) == (False, pytest.approx(1, abs=0.05))
    for data in ([], ["log"]):
        found = json.loads(cli("eval", "runs/right", *data, "--ope", "--propensity", "p", "--json").stdout)
        assert found == expected.as_json() | {"dataset": held.digest}
    assert "on the 300 episodes that the run held out. The policy's value is" in said(cli("eval", "runs/right", *CHEAP))


def test_several_runs_or_their_folder_give_a_ranking(cli):
    for runs in (["runs/wrong", "runs/right"], ["runs"], ["runs", "runs/right", "log"]):
        found = json.loads(cli("eval", *runs, *CHEAP, "--json").stdout)
        assert ([own["name"] for own in found["policies"]], found["tied"]) == (["runs/right", "runs/wrong"], [])
        assert found["policies"][1]["lead"]["low"] < 1 < found["policies"][1]["lead"]["high"]
    assert "The best is runs/right" in said(cli("eval", "runs", *CHEAP))


def test_training_data_is_named_as_such(cli):
    assert "was trained on episodes that judge it" in said(cli("eval", "whole", *CHEAP))
    assert "differ in their data" in cli("eval", "whole", "runs", *CHEAP, fails=True).stderr
    found = json.loads(cli("eval", "whole", "runs", "log", *CHEAP, "--json").stdout)
    assert {(own["trained_on_data"], own["episodes"]) for own in found["policies"]} == {(True, 1000)}


def test_a_table_is_read_by_its_options_and_a_refusal_is_a_result(cli):
    seen = np.arange(40) % 2
    pd.DataFrame({"x": seen, "did": np.arange(40) // 2 % 2, "won": seen * 1.0}).to_csv("new.csv", index=False)
    table = ["new.csv", "--bandit", "--map", "observation=x", "--map", "action=did", "--map", "reward=won"]
    shown = said(cli("eval", "runs/right", *table, "--ope", "--propensity", "0.5", "--set", "estimators=wis"))
    assert "all 40 episodes of the dataset. It holds only if training saw none. The data cannot tell" in shown


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("runs/right --ope --fqe", "Give one of them"),
        ("runs/right --propensity p", "--propensity belongs to --ope"),
        ("runs/right runs/wrong log --fqe", "Only --ope takes several runs"),
        ("log runs/right --ope", "log holds no run"),
        ("runs/right --ope --bandit", "--bandit cannot apply, since no DATASET is named"),
        ("runs/right --bandit", "roll-outs need no dataset"),
        ("runs/right --ope --propensity q", "no field of the dataset"),
        ("runs/right --ope --set level=95", "between 0 and 1"),
        ("runs/right --ope --set resamples=many", "resamples"),
    ],
)
def test_mistakes_are_named(cli, words, message):
    assert message in cli("eval", *words.split(), fails=True).stderr


def test_a_kept_result_is_whole_and_lasts_only_as_long_as_the_weights(cli, tmp_path, caplog):
    run = tmp_path / "copy" / "runs" / "right"
    printed = json.loads(cli("eval", run, *CHEAP, "--json").stdout)
    (kept,) = saved_in(run).values()
    assert kept.result.as_json() | {"dataset": kept.conditions["dataset"]["digest"]} == printed
    (run / "ope" / "cut.json").write_text('{"weights"')
    assert len(saved_in(run)) == 1
    assert "cut.json cannot be read" in caplog.text
    rlhub.train("log", "bc", out=run, resume=True, steps=31)
    assert saved_in(run) == {}
