"""Each loss term against NumPy, row by row, from the networks' raw weights."""

import math

import numpy as np
import pytest

from support.algorithms import Case


def number(tensor):
    return tensor.detach().double().numpy()


def mlp(network, *inputs, member=0, kept=None):
    network = getattr(network, "network", network)
    x = np.concatenate(inputs)
    for layer, (weight, bias) in enumerate(zip(network.weights, network.biases, strict=True)):
        x = x @ number(weight)[member] + number(bias)[member, 0]
        if layer + 1 < len(network.weights):
            x = np.maximum(x, 0)
            if len(network.norm_gains):
                gain, shift = (number(part[layer])[member, 0] for part in (network.norm_gains, network.norm_biases))
                x = (x - x.mean()) / np.sqrt(x.var() + 1e-5) * gain + shift
            if kept is not None:
                x, kept = x * kept[: len(x)], kept[len(x) :]
    return x


def twins(network, *inputs):
    return np.array([mlp(network, *inputs, member=member) for member in (0, 1)]).squeeze()


def log_sum_exp(values):
    return np.log(np.exp(values).sum(-1))


def normal_log_density(x, mean, deviation):
    return np.log(np.exp(-(((x - mean) / deviation) ** 2) / 2) / (deviation * math.sqrt(2 * math.pi))).sum()


@pytest.mark.parametrize("discrete", [False, True])
def test_bc(tmp_path, discrete):
    case = Case(tmp_path, "bc", discrete=discrete)
    outputs = [(mlp(case.algorithm.actor, s), a) for s, a, *_ in case.rows()]
    case.check(
        [
            {"actor_loss": log_sum_exp(out) - out[a] if discrete else np.mean((np.tanh(out) - a) ** 2)}
            for out, a in outputs
        ]
    )


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("discrete", [False, True])
def test_iql(tmp_path, discrete, dropout):
    case = Case(tmp_path, "iql", discrete=discrete, expectile=0.8, beta=2, max_weight=1.5, actor_dropout=dropout)
    iql, rows = case.algorithm, []
    for s, a, r, g, s2, _, noise in case.rows():
        q, target_q = (
            twins(critic, s)[:, a] if discrete else twins(critic, s, a) for critic in (iql.critic, iql.target_critic)
        )
        u = target_q.min() - mlp(iql.value, s)[0]
        out = mlp(iql.actor, s, kept=(noise["dropout"] >= dropout) / (1 - dropout) if dropout else None)
        log_prob = (
            out[a] - log_sum_exp(out)
            if discrete
            else normal_log_density(a, np.tanh(out), np.exp(number(iql.actor.log_std)))
        )
        rows.append(
            {
                "value_loss": abs(0.8 - (u < 0)) * u**2,
                "critic_loss": ((q - r - g * mlp(iql.value, s2)[0]) ** 2).sum(),
                "actor_loss": -min(np.exp(2 * u), 1.5) * log_prob,
            }
        )
    case.check(rows)
    for name in ("value", "critic", "actor"):
        assert case.moved_by(f"{name}_loss") == {name}


def squashed(actor, s, noise):
    mean, spread = np.split(mlp(actor, s), 2)
    deviation = np.exp(np.clip(number(actor.log_std_scale) * spread + number(actor.log_std_offset), -20, 2))
    raw = mean + deviation * noise
    return np.tanh(raw), normal_log_density(raw, mean, deviation) + 2 * np.log(np.cosh(raw)).sum()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"importance_sampling": False, "temperature": 2.0},
        {"lagrange_threshold": 0.8, "min_gap": 3.0},
        {"max_q_backup": True, "entropy_backup": True},
    ],
    ids=str,
)
def test_cql(tmp_path, settings):
    case = Case(tmp_path, "cql", proposals=3, **settings)
    cql, config, rows = case.algorithm, case.config, []
    alpha, multiplier = np.exp(number(cql.log_alpha)), np.exp(number(cql.log_multiplier))
    for s, a, r, g, s2, _, noise in case.rows():
        here, there = (
            [squashed(cql.actor, at, eps) for eps in noise[name]] for at, name in ((s, "here"), (s2, "next"))
        )
        next_q, next_log_prob = max((twins(cql.target_critic, s2, b).min(), log_prob) for b, log_prob in there[:-3])
        q, backup = twins(cql.critic, s, a), r + g * (next_q - config.entropy_backup * alpha * next_log_prob)
        proposals = [(2 * u - 1, math.log(1 / 4)) for u in noise["uniform"]] + here[1:] + there[-3:]
        scores = [twins(cql.critic, s, b) - config.importance_sampling * log_prob for b, log_prob in proposals]
        scores += [] if config.importance_sampling else [q]
        gaps = np.maximum(
            config.temperature * log_sum_exp(np.array(scores).T / config.temperature) - q, config.min_gap or -np.inf
        )
        row = {
            "critic_loss": ((q - backup) ** 2).sum(),
            "conservative_loss": 5 * gaps.sum(),
            "actor_loss": alpha * here[0][1] - twins(cql.critic, s, here[0][0]).min(),
            "alpha_loss": -np.log(alpha) * (here[0][1] - 2),
        }
        if config.lagrange_threshold:
            penalties = multiplier * 5 * (gaps - 0.8)
            row |= {"conservative_loss": penalties.sum(), "multiplier_loss": -penalties.mean()}
        rows.append(row)
    case.check(rows)
    owners = {
        "critic": "critic",
        "conservative": "critic",
        "actor": "actor",
        "alpha": "log_alpha",
        "multiplier": "log_multiplier",
    }
    for name in rows[0]:
        assert case.moved_by(name) == {owners[name.removesuffix("_loss")]}


def test_discrete_cql(tmp_path):
    case = Case(tmp_path, "cql", discrete=True, conservative_weight=4)
    cql, rows = case.algorithm, []
    for s, a, r, g, s2, *_ in case.rows():
        q = mlp(cql.actor, s)
        error = abs(q[a] - r - g * mlp(cql.target_actor, s2)[mlp(cql.actor, s2).argmax()])
        rows.append(
            {
                "critic_loss": error**2 / 2 if error < 1 else error - 0.5,
                "conservative_loss": 4 * (log_sum_exp(q) - q[a]),
            }
        )
    case.check(rows)


@pytest.mark.parametrize("algo", ["td3bc", "rebrac"])
def test_td3bc_and_rebrac(tmp_path, algo):
    is_rebrac = algo == "rebrac"
    case = Case(
        tmp_path, algo, target_noise=0.7, **({"actor_penalty": 0.3, "critic_penalty": 0.2} if is_rebrac else {})
    )
    nets, rows, policy_q = case.algorithm, [], []
    for s, a, r, g, s2, a2, noise in case.rows():
        b2 = np.clip(np.tanh(mlp(nets.target_actor, s2)) + np.clip(0.7 * noise["target"], -0.5, 0.5), -1, 1)
        backup = r + g * (twins(nets.target_critic, s2, b2).min() - is_rebrac * 0.2 * ((b2 - a2) ** 2).sum())
        b = np.tanh(mlp(nets.actor, s))
        cloning = 0.3 * ((b - a) ** 2).sum() if is_rebrac else ((b - a) ** 2).mean()
        rows.append({"critic_loss": ((twins(nets.critic, s, a) - backup) ** 2).sum(), "cloning_loss": cloning})
        policy_q.append(twins(nets.critic, s, b).min() if is_rebrac else twins(nets.critic, s, b)[0])
    case.check(rows, actor_loss=-(1 if is_rebrac else 2.5) * np.mean(policy_q) / np.abs(policy_q).mean())
    assert (case.moved_by("actor_loss"), case.moved_by("critic_loss")) == ({"actor"}, {"critic"})
