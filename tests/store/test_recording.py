import copy
import inspect

import gymnasium
import numpy as np
import pytest

import rlhub
from rlhub.errors import DataWarning, StoreError, UsageError

from support.processes import run_python
from support.stored import assert_same_data, column, lengths

# Gymnasium 1.0 has no choice of mode, and resets on the next step.
MODES = {mode.name: {"autoreset_mode": mode} for mode in getattr(gymnasium.vector, "AutoresetMode", ())}


def play(env, episodes, first_seed=0):
    """Plays at random, and returns each episode's observations."""
    seen = []
    for seed in range(first_seed, first_seed + episodes):
        env.action_space.seed(seed)
        seen.append([env.reset(seed=seed)[0]])
        done = False
        while not done:
            observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            seen[-1].append(observation)
            done = terminated or truncated
    return seen


def test_a_recording_has_what_was_played_and_replays_from_its_seeds(tmp_path):
    with rlhub.record(gymnasium.make("CartPole-v1", max_episode_steps=15), tmp_path / "data") as env:
        seen = play(env, 6, first_seed=3)
    dataset = rlhub.load_dataset(tmp_path / "data")
    np.testing.assert_array_equal(column(dataset, "observation"), np.concatenate([rows[:-1] for rows in seen]))
    np.testing.assert_array_equal(column(dataset, "next", "observation"), np.concatenate([rows[1:] for rows in seen]))
    assert dataset.episodes["info", "seed"].tolist() == list(range(3, 9))
    assert dataset.manifest["action_space"] == {"type": "Discrete", "n": 2, "start": 0}
    env = dataset.make_env()
    for number in range(6):
        env.reset(seed=3 + number)
        for step in dataset.episode(number):
            observation, _, terminated, truncated, _ = env.step(int(step["action"]))
            assert observation.tolist() == step["next", "observation"].tolist()
            assert (terminated, truncated) == (step["next", "terminated"].item(), step["next", "truncated"].item())


class Counter(gymnasium.Env):
    """Shows (episode, step) in one array that it reuses. Episode n has 2 + n % 3 steps."""

    observation_space = gymnasium.spaces.Dict(count=gymnasium.spaces.Box(0, np.inf, (2,)))
    action_space = gymnasium.spaces.Discrete(100)

    def __init__(self, first=0):
        self.count = np.array([first - 1, 0], np.float32)

    def reset(self, *, seed=None, options=None):
        self.count[:] = self.count[0] + 1, 0
        return {"count": self.count}, {"step": 0}

    def step(self, action):
        self.count[1] += 1
        episode, step = map(int, self.count)
        done = step == 2 + episode % 3
        return (
            {"count": self.count},
            float(action),
            done and episode % 2 == 0,
            done and episode % 2 == 1,
            {"step": step},
        )


@pytest.mark.skipif(not MODES, reason="the same-step mode needs Gymnasium 1.1")
def test_a_final_observation_that_the_reset_overwrote_is_unknown(tmp_path):
    vector = gymnasium.vector.SyncVectorEnv([Counter], **MODES["SAME_STEP"])
    with rlhub.record(vector, tmp_path / "data") as env:
        env.reset()
        env.step([0])
        with pytest.warns(DataWarning, match="reuses its array"):
            env.step([0])
    assert rlhub.load_dataset(tmp_path / "data").episodes["final_known"].tolist() == [False]


@pytest.mark.parametrize("mode", MODES or ["NEXT_STEP"])
def test_vector_environments_give_true_final_observations_in_every_mode(tmp_path, mode):
    seen = copy.deepcopy if mode == "SAME_STEP" else lambda observation: observation
    members = [lambda n=n: gymnasium.wrappers.TransformObservation(Counter(n), seen, None) for n in (0, 100, 200)]
    env = rlhub.record(gymnasium.vector.SyncVectorEnv(members, **MODES.get(mode, {})), tmp_path / "data")
    observations, _ = env.reset(seed=7)
    for _ in range(20):
        observations, _, terminated, truncated, _ = env.step(observations["count"][:, 1].astype(int) + 10)
        if mode == "DISABLED" and (terminated | truncated).any():
            observations, _ = env.reset(options={"reset_mask": terminated | truncated})
    env.close()
    dataset = rlhub.load_dataset(tmp_path / "data")
    steps = dataset[:]
    episode, step = steps["observation", "count"].numpy().T
    np.testing.assert_array_equal(steps["next", "observation", "count"], np.stack([episode, step + 1], axis=1))
    assert steps["step"].tolist() == step.tolist() == steps["info", "step"].tolist()
    assert steps["action"].tolist() == (step + 10).tolist() == steps["next", "reward"][:, 0].tolist()
    assert steps["next", "terminated"][:, 0].tolist() == ((step == 1 + episode % 3) & (episode % 2 == 0)).tolist()
    assert dataset.num_episodes == len(set(episode)) >= 15
    firsts = dict(zip(episode[step == 0], dataset.episodes["info", "seed"].tolist(), strict=True))
    assert [firsts[number] for number in (0, 100, 200, 1)] == [7, 8, 9, -1]


KILLED_IN_THE_FOURTH = """
import os, sys, gymnasium, rlhub
env = rlhub.record(gymnasium.make("CartPole-v1"), sys.argv[1])
play(env, 3)
env.reset(seed=3)
env.step(0)
os._exit(9)
"""


def test_finished_episodes_survive_a_kill_and_recording_goes_on(tmp_path):
    path = tmp_path / "data"
    assert run_python("-c", inspect.getsource(play) + KILLED_IN_THE_FOURTH, path).returncode == 9
    assert rlhub.load_dataset(path).num_episodes == 3
    with rlhub.record(gymnasium.make("CartPole-v1"), path, resume=True) as env:
        play(env, 2, first_seed=3)
    with rlhub.record(gymnasium.make("CartPole-v1"), tmp_path / "unbroken") as env:
        play(env, 5)
    assert rlhub.load_dataset(path).digest == rlhub.load_dataset(tmp_path / "unbroken").digest


def test_an_unfinished_episode_is_kept_as_truncated(tmp_path):
    with rlhub.record(Counter(2), tmp_path / "data") as env:
        env.reset()
        env.step(1)
    dataset = rlhub.load_dataset(tmp_path / "data")
    assert lengths(dataset) == [1]
    assert dataset[0]["next", "truncated"].item()


def test_earlier_episodes_are_never_lost_or_mixed_by_accident(tmp_path):
    path = tmp_path / "data"
    with rlhub.record(gymnasium.make("CartPole-v1"), path) as env:
        play(env, 2)
        with pytest.raises(StoreError, match="Another recorder"):
            rlhub.record(gymnasium.make("CartPole-v1"), path, resume=True)
    digest = rlhub.load_dataset(path).digest
    with pytest.raises(StoreError, match="resume=True"):
        rlhub.record(gymnasium.make("CartPole-v1"), path)
    with pytest.raises(rlhub.RlhubError, match="another path"):
        rlhub.record(gymnasium.make("Pendulum-v1"), path, resume=True)
    with pytest.raises(UsageError, match="takes an environment"):
        rlhub.record("CartPole-v1", path)
    assert rlhub.load_dataset(path).digest == digest


def test_the_command_resumes_to_what_an_unbroken_one_gives(cli, tmp_path):
    cli("record", "CartPole-v1", tmp_path / "a", "--episodes", 2, "--seed", 5)
    cli("record", "CartPole-v1", tmp_path / "a", "--episodes", 5, "--seed", 5, "--resume")
    cli("record", "CartPole-v1", "--out", tmp_path / "b", "--episodes", 5, "--seed", 5)
    assert_same_data(rlhub.load_dataset(tmp_path / "a"), rlhub.load_dataset(tmp_path / "b"))
    assert rlhub.load_dataset(tmp_path / "a").num_episodes == 5
    assert "Check the id" in cli("record", "Nothing-v0", tmp_path / "c", fails=True).stderr
    assert not (tmp_path / "c").exists()


def test_the_command_plays_a_trained_run(cli, tmp_path):
    cli("record", "Pendulum-v1", tmp_path / "random", "--steps", 300)
    run = rlhub.train(rlhub.load_dataset(tmp_path / "random"), "bc", steps=5, out=tmp_path / "run", eval_episodes=0)
    cli("record", "Pendulum-v1", tmp_path / "played", "--episodes", 2, "--policy", run.path)
    returns = rlhub.load_dataset(tmp_path / "played").episodes["return"]
    np.testing.assert_allclose(returns, rlhub.evaluate(run, episodes=2).returns, rtol=1e-3)
    assert "does not fit" in cli("record", "CartPole-v1", tmp_path / "no", "--policy", run.path, fails=True).stderr


def test_the_command_plays_procgen(cli, tmp_path, procgen):
    cli("record", "BigfishEasy-v0", tmp_path / "data", "--episodes", 2)
    dataset = rlhub.load_dataset(tmp_path / "data")
    assert dataset[0]["observation"].shape == (3, 64, 64)
    assert dataset.make_env().action_space.n == 15
