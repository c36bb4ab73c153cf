"""Held-out losses, the best checkpoint, and stopping without a simulator."""

import json

import numpy as np
import pytest

import rlhub
from rlhub.errors import StoreError, UsageError

from support.training import SHORT, TINY, assert_alike, interrupting_at, losses, weights

OVERFITTING = {"steps": 3000, "validate_every": 10, "hidden_sizes": (64,), "learning_rate": 0.01, "batch_size": 32}


def noisy(path, seed, episodes=6, width=8):
    rng = np.random.default_rng(seed)
    seen = rng.normal(size=(episodes, 11, width))
    actions = np.clip(0.5 * seen[:, :10, :1] + 0.3 * rng.normal(size=(episodes, 10, 1)), -1, 1)
    actions[:, :2, 0] = -1, 1
    return rlhub.from_episodes(
        [{"observations": s, "actions": a, "rewards": a[:, 0]} for s, a in zip(seen, actions, strict=True)], path
    )


def error_of(policy, dataset):
    return float((policy(dataset[:]["observation"].numpy()) - dataset[:]["action"].numpy()).__pow__(2).mean())


def test_patience_stops_an_overfitting_run_which_acts_with_its_best_weights(tmp_path):
    data, held = noisy(tmp_path / "a", 0), noisy(tmp_path / "b", 1, 9)
    run = rlhub.train(data, "bc", validation=held, patience=5, out=tmp_path / "run", **OVERFITTING)
    curve = {record["step"]: record["validation/actor_loss"] for record in run.metrics if "validation/loss" in record}
    best = min(curve, key=curve.get)
    assert run.summary["best"] == {"metric": "validation/loss", "value": curve[best], "step": best}
    assert (run.summary["steps"], run.summary["stopped_early"], run.summary["policy"]) == (best + 50, True, "best")
    for policy in (run.policy, rlhub.load_policy(run.path), rlhub.load_policy(run.path, checkpoint="best")):
        assert error_of(policy, held) == pytest.approx(curve[best], rel=1e-3)
    assert error_of(rlhub.load_policy(run.path, checkpoint="last"), held) == pytest.approx(curve[best + 50], rel=1e-3)
    assert_alike(rlhub.train(data, "bc", validation=held, patience=5, **OVERFITTING), run, 0)

    with pytest.raises(KeyboardInterrupt):
        rlhub.train(
            data,
            "bc",
            validation=held,
            patience=5,
            out=tmp_path / "cut",
            callback=interrupting_at(best + 20),
            **OVERFITTING,
        )
    with pytest.raises(UsageError, match="began with validation="):
        rlhub.train(data, "bc", out=tmp_path / "cut", resume=True)
    for _ in range(2):
        resumed = rlhub.train(data, "bc", validation=held, out=tmp_path / "cut", resume=True)
        assert (weights(resumed), losses(resumed)) == (weights(run), losses(run))
        assert_alike(resumed, run, 0)


def test_held_out_episodes_reach_neither_the_updates_nor_the_scaling(pendulum, tmp_path):
    kept, held = pendulum.split([0.6, 0.4], seed=0)
    run = rlhub.train(pendulum, "iql", validation=0.4, steps=6, return_range=10, out=tmp_path / "run", **TINY)
    same = rlhub.train(kept, "iql", validation=held, steps=6, return_range=10, **TINY)
    assert weights(run) == weights(same) == weights(rlhub.train(kept, "iql", steps=6, return_range=10, **TINY))
    assert losses(run) == losses(same)
    assert {"validation/critic_loss", "validation/value_loss"} < run.metrics[-1].keys()
    assert run.summary["policy"] == "last"  # A TD error does not rank policies.
    assert weights(rlhub.train(pendulum, "iql", out=run.path, resume=True)) == weights(run)


def test_the_best_checkpoint_by_return_or_by_another_metric(cli, cartpole, tmp_path):
    settings = TINY | {"steps": 12, "eval_every": 2, "eval_episodes": 2, "learning_rate": 0.05}
    run = rlhub.train(cartpole, "iql", out=tmp_path / "run", validation=0.3, **settings)
    returns = [record["test/return"] for record in run.metrics if "test/return" in record]
    assert run.summary["best"]["value"] == max(returns) > returns[-1]
    words = ["eval", run.path, "--checkpoint", "best", "--episodes", 2, "--seed", 1_000_000, "--json"]
    assert json.loads(cli(*words).stdout)["evaluations"]["test"]["mean"] == max(returns)
    steered = rlhub.train(cartpole, "iql", validation=0.3, monitor="validation/actor_loss", **settings)
    assert steered.summary["best"]["value"] == min(
        record.get("validation/actor_loss", 9e9) for record in steered.metrics
    )

    rlhub.train(cartpole, "bc", steps=1, out=run.path, overwrite=True, **TINY)
    with pytest.raises(StoreError, match="no best checkpoint"):
        rlhub.load_policy(run.path, checkpoint="best")


def test_from_the_command_line_and_in_a_sweep(cli, store, tmp_path):
    flags = ["--algo", "bc", "--validation", 0.5, *SHORT, "--eval-episodes", 0]
    assert "validation/loss" in cli("train", store, store, "--weights", "1,2", "--out", tmp_path / "run", *flags).stdout
    assert (
        "validation" in cli("sweep", store, "--seeds", "0,1", "--together", "--out", tmp_path / "sweep", *flags).stdout
    )


def test_mistakes(tmp_path):
    data = noisy(tmp_path / "a", 0)
    for complaint, options in {
        "between 0 and 1": {"validation": 10},
        r"validation data are float64 \(3,\)": {"validation": noisy(tmp_path / "b", 0, width=3)},
        "Did you mean validation/actor_loss": {"validation": 0.5, "monitor": "validation/actorloss"},
        "monitor needs evaluations": {"monitor": "validation/loss"},
    }.items():
        with pytest.raises(UsageError, match=complaint):
            rlhub.train(data, "bc", **options)
    with pytest.raises(UsageError, match="has only one"):
        rlhub.train(data.select([0]), "bc", validation=0.5, steps=1)
