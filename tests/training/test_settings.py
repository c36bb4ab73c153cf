"""Settings and presets."""

import json
import re

import numpy as np
import pytest

import rlhub
from rlhub.errors import SimulatorError, UsageError
from rlhub.training.config import names_of

from support.training import EVERY, TINY, TINY_FLAGS, config_of, interrupting_at, losses, weights

CHANGES = {
    "batch_size": 8, "hidden_sizes": (9,), "learning_rate": 0.1, "normalize_observations": False, "frame_stack": 2,
    "gamma": 0.5, "n_step": 3, "reward_scale": -3, "reward_shift": 20, "return_range": 1, "target_rate": 0.5,
    "target_every": 3, "expectile": 0.1, "beta": 0.1, "max_weight": 0.5, "actor_dropout": 0.5,
    "actor_rate_decays": False, "critic_hidden_sizes": (3,), "actor_learning_rate": 0.1, "conservative_weight": 0,
    "proposals": 2, "importance_sampling": False, "temperature": 9, "min_gap": 99, "lagrange_threshold": 1,
    "max_q_backup": True, "entropy_backup": True, "target_noise": 0, "target_noise_clip": 0, "actor_delay": 1,
    "alpha": 0, "actor_penalty": 9, "critic_penalty": 9, "top_fraction": 0.3, "calibrated": True,
    "weight_decay": 1, "max_grad_norm": 1e-6, "warmup_steps": 3, "action_chunk": 3, "flow_steps": 2,
    "rate_decays": False, "normalize_q": False, "critics_by": "min", "random_actor_goals": 0.5, "actor_loss": "awr",
    "value_goals": (0, 1, 0), "waypoint_steps": 2, "code_size": 3, "low_beta": 0, "high_beta": 0, "context": 3,
    "heads": 2, "dropout": 0, "return_scale": 1, "step_embeddings": 5, "noise_scale": 1, "relative_actions": False,
    "mask_padding": False,
}  # fmt: skip


@pytest.mark.parametrize(
    ("algo", "options", "error", "complaint"),
    [
        ("iql", {"expectil": 0.9}, UsageError, "Did you mean expectile"),
        ("iql", {"expectile": 9}, UsageError, "expectile must be from 0 to 1"),
        ("iql", {"hidden_sizes": "wide"}, UsageError, "hidden_sizes"),
        ("iql", {"steps": 5, "epochs": 5}, UsageError, "one of them"),
        ("iql", {"env": "CartPole-v1"}, UsageError, r"does not fit.*\(4,\).*\(3,\)"),
        ("iql", {"env": "Pendulm-v1"}, SimulatorError, "Pendulum"),
        ("iql", {"patience": 2, "eval_episodes": 0}, UsageError, "no simulator"),
        ("ilq", {}, UsageError, "Unknown algorithm"),
    ],
)
def test_mistakes_fail_before_the_first_update(pendulum, tmp_path, algo, options, error, complaint):
    with pytest.raises(error, match=complaint):
        rlhub.train(pendulum, algo, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("algo", EVERY[:-1])
def test_every_setting_changes_the_weights(pendulum, algo):
    base = TINY | {"steps": 4, "top_fraction": 0.9} if algo == "bc" else TINY | {"steps": 4}
    base |= {"reward_shift": 10} if algo == "cql" else {}  # Cal-QL's bound must lie above the first values.
    usual = weights(rlhub.train(pendulum, algo, **base))
    assert usual == weights(rlhub.train(pendulum, algo, **base)) != weights(rlhub.train(pendulum, algo, **base, seed=1))
    for_frames = {"encoder", "pixel_scale", "random_shift", "crop"}
    for_acting = {
        "sample_actions",
        "exploration_noise",
        "ema_decay",
        "play_actions",
        "eval_temperature",
        "target_return",
    }
    idle = {"bc": {"gamma"}, "gcbc": {"gamma"}, "flow_bc": {"gamma", "flow_steps"}, "gciql": {"beta"}}.get(algo, set())
    for name in set(names_of(config_of(algo))) - for_frames - for_acting - idle - {"info_inputs", "impute"}:
        assert weights(rlhub.train(pendulum, algo, **base | {name: CHANGES[name]})) != usual, name


def test_the_antmaze_preset_shifts_training_rewards_only(cli, pendulum, tmp_path):
    flags = ["--steps", 3, "--hidden-sizes", 8, "--eval-episodes", 1, "--json", "--out"]
    result = cli("train", pendulum.path, "--preset", "antmaze-umaze-v2", *flags, tmp_path / "run")
    assert "1 * r -1" in result.stderr
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["reward_shift"] == -1
    by_hand = pendulum.relabel(lambda batch: (batch["next", "reward"] - 1).float())
    same = rlhub.train(
        by_hand, steps=3, hidden_sizes=(8,), expectile=0.9, beta=10, normalize_observations=False, eval_episodes=1
    )
    summary = json.loads(result.stdout)
    assert (summary["weights_sha256"], summary["evaluations"]["test"]["mean"]) == (
        weights(same),
        same.evaluations["test"].mean,
    )


def test_only_changed_settings_are_printed_and_the_help_has_types(cli, store, tmp_path):
    printed = cli("train", store, "--out", tmp_path / "run", "--steps", 1, "--set", "beta=3", *TINY_FLAGS).stderr
    assert "1 update on" in printed
    assert "defaults: batch_size=16 hidden_sizes=(8,) steps=1 eval_episodes=0\n" in printed
    assert re.search(r"--steps INTEGER.*--action-scale FLOAT", cli("train", "--help").stdout, re.DOTALL)


@pytest.mark.parametrize("algo", EVERY)
def test_every_algorithm_resumes_exactly_and_loads_again(pendulum, tmp_path, algo):
    settings, out = TINY | {"steps": 6, "log_every": 1, "warmup_steps": 2}, tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        rlhub.train(pendulum, algo, out=out, callback=interrupting_at(3), **settings)
    whole, resumed = rlhub.train(pendulum, algo, **settings), rlhub.train(pendulum, algo, out=out, resume=True)
    assert (weights(resumed), losses(resumed)) == (weights(whole), losses(whole))
    seen = pendulum[:4]["observation"].numpy()
    goal = {"goal": seen[::-1]} if hasattr(config_of(algo), "eval_temperature") else {}
    assert (rlhub.load_policy(out, algo=algo)(seen, **goal) == whole.policy(seen, **goal)).all()


def test_the_command_picks_an_algorithm_that_suits_the_data(cli, pendulum, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def picked(path, *flags):
        result = cli("train", path, "--steps", 1, *TINY_FLAGS, "--json", *flags)
        return json.loads(result.stdout)["algorithm"], result.stderr

    def without_rewards(name, actions):
        return rlhub.from_episodes([{"observations": np.eye(4), "actions": actions}], tmp_path / name).path

    assert picked(without_rewards("choices", [0, 1, 1]))[0] == "bc"
    name, said = picked(without_rewards("moves", [[0.5], [0.1], [0.2]]))
    assert name == "flow_bc"
    assert "Training flow_bc, since the data has no rewards" in said
    robot = ("--preset", "lerobot/pusht")
    assert picked(pendulum.path, *robot, "--out", "robot")[0] == "flow_bc"
    assert picked(pendulum.path, *robot, "--set", "expectile=0.8")[0] == "iql"
    assert picked(pendulum.path, *robot, "--resume")[0] == "iql"
    assert picked(pendulum.path, "--out", "robot", "--resume")[0] == "flow_bc"
    assert picked(pendulum.path)[0] == "iql"
