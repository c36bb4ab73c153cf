"""What a trained policy takes and gives."""

import gymnasium
import numpy as np
import pytest
import torch

import rlhub
from rlhub.errors import UsageError

from support.training import TINY


def test_actions_of_any_range_and_the_best_episodes(tmp_path):
    seen = np.linspace(-1, 1, 51)[:, None]
    good = {"observations": seen, "actions": seen[:50] * [50, 0] + [300, 7], "rewards": np.ones(50)}
    bad = good | {"actions": good["actions"][::-1], "rewards": np.zeros(50)}
    ds = rlhub.from_episodes([bad, good, bad, bad], tmp_path / "store")
    policy = rlhub.train(ds, "bc", steps=400, top_fraction=0.25, learning_rate=0.01, hidden_sizes=(32,)).policy
    np.testing.assert_allclose(policy(seen[5:45]), good["actions"][5:45], atol=3)


def test_mixed_observations_and_export(tmp_path):
    rng = np.random.default_rng(0)
    seen = {
        "camera": rng.integers(0, 256, (9, 40, 40, 3), np.uint8),
        "pair": (rng.normal(size=(9, 2)), np.arange(9) % 2),
        "word": ["a"] * 9,
    }
    actions = {"arm": rng.normal(size=(8, 2)), "grip": np.arange(8) % 2 == 0}
    ds = rlhub.from_episodes([{"observations": seen, "actions": actions, "rewards": np.ones(8)}], tmp_path / "store")
    rlhub.train(ds, "cql", steps=2, out=tmp_path / "run", encoder="nature", random_shift=2, **TINY)
    policy = rlhub.load_policy(tmp_path / "run")
    acted = policy(seen)
    assert (acted["arm"].shape, acted["grip"].dtype) == ((9, 2), bool)
    torch.export.save(policy.export(), tmp_path / "policy.pt2")
    pair = {"0": torch.tensor(seen["pair"][0]).float(), "1": torch.tensor(seen["pair"][1])}
    exported = torch.export.load(tmp_path / "policy.pt2").module()(
        {"camera": torch.tensor(seen["camera"]), "pair": pair}
    )
    # torch 2.9 loads every parameter as one that needs a gradient.
    np.testing.assert_allclose(exported["arm"].detach(), acted["arm"], atol=1e-6)
    with pytest.raises(UsageError, match=r"needs observation\.camera"):
        policy({"pair": seen["pair"]})


def test_a_frame_history_matches_the_buffers_stacks(pendulum):
    policy = rlhub.train(pendulum, "iql", steps=2, frame_stack=3, **TINY).policy
    epoch = rlhub.ReplayBuffer(pendulum.select([0]), 200, sampler=rlhub.samplers.Epochs(), frame_stack=3).sample()
    expected = policy(epoch["observation"][epoch["index"].argsort()[:5]])
    for _ in range(2):
        policy.reset()
        np.testing.assert_allclose([policy(row.numpy()) for row in pendulum[:5]["observation"]], expected, atol=1e-6)


def test_a_policy_keeps_a_tables_names_and_labels(tmp_path):
    rows = [f"{n // 10},{n % 10},{n % 3},{'heat' if n % 10 < 5 else 'wait'},1" for n in range(40)]
    (tmp_path / "log.csv").write_text("\n".join(["episode,temperature,wind,action,reward", *rows]))
    ds = rlhub.load_dataset(tmp_path / "log.csv", map={"observation": ["temperature", "wind"]})
    rlhub.train(ds, "bc", steps=150, learning_rate=0.03, out=tmp_path / "run", **TINY)
    policy = rlhub.load_policy(tmp_path / "run")
    assert policy.observation_names == ["temperature", "wind"]
    actions = policy({"wind": [0, 0], "temperature": [1, 8]})
    assert [policy.action_labels[action] for action in actions] == ["heat", "wait"]
    assert policy({"wind": [0, 0], "temperature": [1, 8]}, labels=True).tolist() == ["heat", "wait"]


def test_an_export_holds_only_what_acts(pendulum):
    policy = rlhub.train(pendulum, "iql", steps=1, **TINY).policy
    assert {name.split(".")[1] for name in policy.export().state_dict} == {"actor"}
    seen = torch.randn(3, 3)
    torch.testing.assert_close(torch.export.export(policy, (seen,)).module()(seen), policy(seen))


def test_names_with_dots_are_not_nesting(tmp_path):
    signal, noise = np.random.default_rng(0).uniform(-1, 1, (2, 500, 1))
    for number, seen in enumerate(({"a.b": signal, "a": {"b": noise}}, {"a.b": noise, "a": {"b": signal}})):
        ds = rlhub.from_arrays(tmp_path / str(number), observations=seen, actions=signal, episode_ends=[500])
        policy = rlhub.train(ds, "bc", steps=150, hidden_sizes=(16,), learning_rate=0.01).policy
        assert np.abs(policy(seen) - signal).mean() < 0.1


def test_a_category_that_the_data_never_had_is_refused(tmp_path):
    episode = {"observations": np.arange(5) % 3, "actions": np.zeros(4)}
    ds = rlhub.from_episodes([episode], tmp_path / "store", observation_space=gymnasium.spaces.Discrete(3))
    policy = rlhub.train(ds, "bc", steps=1, **TINY).policy
    for seen in (np.array([0, 3]), torch.tensor([-1]), [0.5]):
        with pytest.raises(UsageError, match="not among the data's 3 categories"):
            policy(seen)
