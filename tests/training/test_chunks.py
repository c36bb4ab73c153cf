"""Action chunks in bc, flow_bc and fql: their losses against NumPy, their queue, and their exported programs."""

from functools import partial

import numpy as np
import pytest
import torch

import rlhub
from rlhub.errors import UsageError

from support import arithmetic
from support.algorithms import SampledCase
from support.training import TINY, frames

mlp, twins = partial(arithmetic.mlp, gelu=True), partial(arithmetic.twins, gelu=True)
LENGTHS = pytest.mark.parametrize("length", [1, 3])


def chunk_at(episode, t, length):
    """The actions end to end, and for each number whether it lies within the episode."""
    steps, last = t + np.arange(length), len(episode["actions"]) - 1
    return episode["actions"][np.minimum(steps, last)].ravel(), np.repeat(steps <= last, 2)


def flow_error(flow, s, actions, inside, noise):
    z, t = noise["start"], noise["time"]
    return np.mean(inside * (mlp(flow, s, (1 - t) * z + t * actions, t) - (actions - z)) ** 2)


def integrated(flow, s, place, steps, scale=1, origin=0):
    for step in range(steps):
        place = place + mlp(flow, s, place, [step / steps]) / steps
    return np.clip(origin + scale * place, -1, 1)


def test_bc(tmp_path):
    case, rows = SampledCase(tmp_path, "bc", action_chunk=3), []
    for _, episode, t, _ in case.steps():
        actions, inside = chunk_at(episode, t, 3)
        chosen = np.tanh(arithmetic.mlp(case.algorithm.actor, episode["observations"][t]))
        rows.append({"actor_loss": np.mean(inside * (chosen - actions) ** 2)})
    case.check(rows)


@LENGTHS
@pytest.mark.parametrize("masks", [True, False])
def test_flow_bc(tmp_path, length, masks):
    settings = {"action_chunk": length, "noise_scale": 0.25, "relative_actions": False, "mask_padding": masks}
    case, rows = SampledCase(tmp_path, "flow_bc", **settings), []
    flow = case.algorithm.flow
    for _, episode, t, noise in case.steps("start", "time"):
        (actions, inside), s = chunk_at(episode, t, length), episode["observations"][t]
        rows.append({"flow_loss": flow_error(flow, s, 4 * actions, inside if masks else 1, noise)})
    case.check(rows)
    chosen = flow.integrate(flow.encode(torch.from_numpy(s)[None]), torch.from_numpy(noise["start"]).float()[None])
    np.testing.assert_allclose(chosen[0].detach(), integrated(flow, s, noise["start"], 10, 0.25), atol=1e-5)


@LENGTHS
def test_flow_bc_measures_chunks_from_a_linear_guess(tmp_path, length):
    case, rows = SampledCase(tmp_path, "flow_bc", action_chunk=length, noise_scale=0.25), []
    flow, (weight, bias) = case.algorithm.flow, (part.detach().numpy() for part in case.algorithm.guess.parameters())
    for _, episode, t, noise in case.steps("start", "time"):
        (actions, inside), s = chunk_at(episode, t, length), episode["observations"][t]
        moves = actions - np.tile(weight @ s + bias, length)
        rows.append({"flow_loss": flow_error(flow, s, 4 * moves, inside, noise), "guess_loss": np.mean(moves[:2] ** 2)})
    case.check(rows)
    assert (case.moved_by("flow_loss"), case.moved_by("guess_loss")) == ({"flow"}, {"guess"})


def test_a_flow_acts_from_its_guess(pendulum):
    settings = TINY | {"steps": 5, "action_chunk": 3, "normalize_observations": False, "learning_rate": 0.05}
    policy, s = rlhub.train(pendulum, "flow_bc", **settings).policy, np.array([0.6, -0.8, 2.0])
    weight, bias = (part.detach().numpy() for part in policy._algorithm.guess.parameters())
    origin = weight @ s + bias
    assert abs(origin) > 0.01
    chunk = 2 * integrated(policy._algorithm.flow, s, np.zeros(3), 10, 0.2, origin)
    assert [policy(s, deterministic=True)[0] for _ in range(3)] == pytest.approx(chunk, abs=1e-5)


@pytest.mark.parametrize("relative", [None, True])
def test_a_flow_on_frames_has_a_guess_only_on_request(tmp_path, relative):
    settings = TINY | {"steps": 2, "relative_actions": relative}
    policy = rlhub.train(frames(tmp_path / "a", discrete=False), "flow_bc", **settings).policy
    assert (policy._algorithm.guess is not None) == bool(relative)
    assert policy({"camera": np.zeros((5, 16, 16, 3), np.uint8), "arm": np.zeros((5, 2))}).shape == (5, 2)


@LENGTHS
@pytest.mark.parametrize("settings", [{}, {"critics_by": "min", "normalize_q": False}], ids=str)
def test_fql(tmp_path, length, settings):
    case = SampledCase(tmp_path, "fql", rows=40, action_chunk=length, alpha=3, gamma=0.9, flow_steps=4, **settings)
    model, rows, policy_q, endings = case.algorithm, [], [], set()
    for _, episode, t, noise in case.steps("next", "start", "time", "shared"):
        (actions, inside), s, critic_loss = chunk_at(episode, t, length), episode["observations"][t], 0
        endings.add("terminates" if inside.all() and episode["terminations"][t + length - 1] else bool(inside.all()))
        if inside.all():
            s2 = episode["observations"][t + length]
            next_q = twins(model.target_critic, s2, np.clip(mlp(model.one_step, s2, noise["next"]), -1, 1))
            backup = sum(0.9**i * episode["rewards"][t + i] for i in range(length))
            if not episode["terminations"][t + length - 1]:
                backup += 0.9**length * (next_q.min() if settings else next_q.mean())
            critic_loss = np.mean((twins(model.critic, s, actions) - backup) ** 2)
        chosen = mlp(model.one_step, s, noise["shared"])
        policy_q.append(twins(model.critic, s, np.clip(chosen, -1, 1)).mean())
        rows.append(
            {
                "critic_loss": critic_loss,
                "flow_loss": flow_error(model.flow, s, actions, inside, noise),
                "distillation_loss": 3 * np.mean((chosen - integrated(model.flow, s, noise["shared"], 4)) ** 2),
            }
        )
    assert endings == {True, "terminates", length == 1}
    case.check(rows, actor_loss=-np.mean(policy_q) / (1 if settings else np.abs(policy_q).mean() + 1e-6))
    for name, owner in {"critic": "critic", "flow": "flow", "distillation": "one_step", "actor": "one_step"}.items():
        assert case.moved_by(f"{name}_loss") == {owner}


@pytest.mark.parametrize("played", [1, 2, 4])
def test_a_chunk_is_played_in_order_and_each_row_has_its_own_queue(pendulum, played):
    settings = TINY | {"steps": 2, "action_chunk": 4, "play_actions": played, "normalize_observations": False}
    policy = rlhub.train(pendulum, "bc", **settings).policy
    seen, began = np.random.default_rng(0).normal(size=(9, 2, 3)), [0, 0]
    for t, observations in enumerate(seen):
        if t == 3:
            policy.reset(rows=[1])
            began[1] = t
        for row, action in enumerate(policy(observations)):
            place = (t - began[row]) % played
            chunk = 2 * np.tanh(arithmetic.mlp(policy._algorithm.actor, seen[t - place, row]))
            assert action[0] == pytest.approx(chunk[place], abs=1e-5)


@pytest.mark.slow
def test_a_flow_keeps_two_ways_apart_where_cloning_takes_their_mean(tmp_path):
    ways = [{"observations": np.zeros((3, 1)), "actions": np.full((2, 1), way)} for way in (-1.0, 1.0) * 4]
    dataset, seen = rlhub.from_episodes(ways, tmp_path / "store"), np.zeros((500, 1))
    settings = {"action_chunk": 2, "steps": 300, "hidden_sizes": (32, 32), "learning_rate": 1e-2}
    assert np.abs(rlhub.train(dataset, "bc", **settings).policy(seen)).max() < 0.3
    policy = rlhub.train(dataset, "flow_bc", **settings).policy
    first, second = policy(torch.from_numpy(seen)).numpy(), policy(seen)
    assert (np.abs(first) > 0.7).mean() > 0.85
    assert 0.35 < (first > 0).mean() < 0.65
    assert (first * second > 0).mean() > 0.9


@pytest.mark.parametrize(
    ("algo", "settings", "complaint"),
    [
        ("bc", {"action_chunk": 2, "play_actions": 3}, "more than action_chunk"),
        ("fql", {"action_chunk": 2, "n_step": 3}, "either n_step or action_chunk"),
    ],
)
def test_settings_that_contradict_a_chunk(pendulum, algo, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        rlhub.train(pendulum, algo, **settings)


def test_chunks_of_frames_with_a_history_and_none_of_discrete_actions(tmp_path):
    settings = TINY | {"steps": 1, "action_chunk": 3, "frame_stack": 2}
    policy = rlhub.train(frames(tmp_path / "a", discrete=False), "fql", **settings).policy
    assert policy({"camera": np.zeros((5, 16, 16, 3), np.uint8), "arm": np.zeros((5, 2))}).shape == (5, 2)
    with pytest.raises(UsageError, match="chunks need continuous actions"):
        rlhub.train(frames(tmp_path / "b"), "bc", **settings)


@pytest.mark.parametrize(
    "algo", ["bc", *(pytest.param(name, marks=pytest.mark.slow) for name in ("flow_bc", "fql", "dt", "hiql"))]
)
def test_an_exported_program_acts_as_the_policy_does(pendulum, tmp_path, monkeypatch, algo):
    own = {"dt": {"context": 3}, "hiql": {}}.get(algo, {"action_chunk": 3})
    policy = rlhub.train(pendulum, algo, steps=2, **TINY, **own).policy
    torch.export.save(policy.export(), tmp_path / "policy.pt2")
    program, state = torch.export.load(tmp_path / "policy.pt2").module(), policy.initial_state(5)
    monkeypatch.setattr("rlhub.training.acting.Noise", rlhub.training.noise.GeneratorNoise)
    for step, seen in enumerate(torch.randn(7, 5, 3)):
        options = {"dt": {"reward": seen[:, 0] * bool(step)}, "hiql": {"goal": -seen}}.get(algo, {})
        torch.manual_seed(step)
        action, state = program(seen, state, **options) if state else (program(seen, **options), state)
        torch.manual_seed(step)
        torch.testing.assert_close(action, policy(seen, **options))


def test_a_policy_that_remembers_is_not_traced_without_its_state(pendulum):
    policy = rlhub.train(pendulum, "bc", steps=1, action_chunk=2, **TINY).policy
    with pytest.raises(UsageError, match=r"policy\.export"):
        torch.export.export(policy, (torch.zeros(2, 3),))
