"""Sweeps, in this process and on Ray."""

import json

import numpy as np
import pytest

import rlhub
from rlhub.training.evaluation.scores import aggregate

from support.processes import ON_RAY, output_of
from support.training import SHORT


def test_scores():
    found = aggregate([[0, 1, 2, 3], [4, 5, 6, 1000]])
    assert (found["mean"], found["iqm"]) == (127.625, 3.5)
    assert aggregate([[1, 1], [5, 5]])["mean_interval"] == [3, 3]
    scores = np.random.default_rng(1).normal(size=100)
    assert np.ptp(aggregate([scores])["mean_interval"]) == pytest.approx(2 * 1.96 * scores.std() / 10, rel=0.05)


def test_a_sweep_resumes_and_survives_a_failure(cli, store, tmp_path):
    out = tmp_path / "sweep"
    words = ["sweep", store, "--algo", "bc,iql", "--out", out, "--jobs", 1, "--set", "beta=1", *SHORT]
    assert "IQM" in cli(*words, "--seeds", "0").stdout
    finished = (out / "pendulum/bc/seed-0/summary.json").stat().st_mtime_ns
    (out / "pendulum/bc/seed-2").write_text("a file, where a run should go")
    result = json.loads(cli(*words, "--seeds", "0-2", "--json", fails=True).stdout)
    assert (out / "pendulum/bc/seed-0/summary.json").stat().st_mtime_ns == finished
    assert [(row["algo"], row["runs"]) for row in result["scores"]] == [("bc", 2), ("iql", 3)]
    assert list(result["failures"]) == ["pendulum bc seed 2"]
    alone = rlhub.train(store, "iql", seed=1, beta=1, steps=6, batch_size=8, hidden_sizes=(8,), eval_episodes=1)
    assert result["scores"][1]["scores"][1] == pytest.approx(alone.evaluations["test"].mean)
    assert "Did you mean beta" in cli(*words, "--set", "bet=1", fails=True).stderr
    assert "began with" in cli(*words, "--set", "beta=2", fails=True).stderr


def test_a_sweep_on_ray(store, tmp_path):
    words = ["sweep", store, "--algo", "bc", "--seeds", "0,1", "--out", tmp_path / "sweep", "--json", *SHORT]
    assert json.loads(output_of("-c", ON_RAY, *words))["scores"][0]["runs"] == 2
