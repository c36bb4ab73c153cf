"""The importance estimators and their resamples, against exact fractions and against a plain loop."""

import math

import numpy as np
import pytest
import torch

from rlhub.off_policy.importance import Resamples, Weights
from rlhub.off_policy.intervals import from_halves, from_resamples, halves_of, student_quantile

CPU = torch.device("cpu")


def batched(resamples, gamma, log_ratios, rewards, q, v):
    log_ratios, rewards, q, v = (torch.tensor(values, dtype=torch.float64) for values in (log_ratios, rewards, q, v))
    log_weights, direct = resamples.log_weights(log_ratios), resamples.mean(v[resamples.first])
    plain, robust = resamples.per_decision(log_weights, [rewards, resamples.surprises(rewards, q, v, gamma)])
    whole = resamples.per_episode(log_weights, resamples.returns(rewards))
    return torch.stack([*whole, *plain, direct + robust[0], direct + robust[1]], 1).numpy()


def by_the_formulas(episodes, gamma):
    """IS, WIS, PDIS, WPDIS, DR and WDR, on episodes that are padded to one length."""
    longest = max(episode.shape[1] for episode in episodes)
    log_ratios, r, q, v = np.stack([np.pad(own, ((0, 0), (0, longest - own.shape[1]))) for own in episodes], 1)
    logs, discounts = log_ratios.cumsum(1), gamma ** np.arange(longest)
    with np.errstate(invalid="ignore"):
        w, shares = np.exp(logs), len(r) * np.exp(logs - np.logaddexp.reduce(logs))
    found = [(own[:, -1] * (r @ discounts)).mean() for own in (w, shares)]
    both = w, np.nan_to_num(shares)
    found += [((own * r) @ discounts).mean() for own in both]
    before = [np.hstack([np.ones((len(r), 1)), own[:, :-1]]) for own in both]
    return found + [
        ((now * (r - q) + earlier * v) @ discounts).mean() for now, earlier in zip(both, before, strict=True)
    ]


def test_the_worked_example():
    resamples, log_ratios = Resamples(np.array([2, 1]), 0.5, 5, 0, CPU), np.log([2, 0.5, 0.5])
    found = batched(resamples, 0.5, log_ratios, [1, 2, 4], [2, 1, 3], [3, 2, 2])
    np.testing.assert_allclose(found[0], [2, 8 / 3, 5 / 2, 34 / 15, 3, 91 / 30], rtol=1e-14)
    weights = Weights.of(resamples.log_weights(torch.tensor(log_ratios))[resamples.last])
    assert (weights.effective_size, weights.largest_share, weights.mean) == pytest.approx((9 / 5, 2 / 3, 3 / 4))


LENGTHS = {
    "one step": [1] * 700,
    "equal": [130] * 5,
    "ragged": [1, 400, 3, 128, 129, 256, 2, 257],
    "ragged groups": [*range(1, 8)] * 60 + [300, 140],
}


@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
@pytest.mark.parametrize("ratios", ["mild", "zeros", "vanishing"])
@pytest.mark.parametrize("gamma", [0.0, 0.99, 1.0])
def test_each_resample_is_the_estimate_on_its_episodes(lengths, ratios, gamma):
    rng, lengths = np.random.default_rng(0), np.array(lengths)
    steps = rng.normal(size=(4, lengths.sum())) * [[0.1], [1], [1], [1]]
    if ratios == "zeros":
        steps[0, rng.random(lengths.sum()) < 0.01] = -np.inf
    if ratios == "vanishing":  # No float holds these weights.
        steps[0] -= 20
    resamples = Resamples(lengths, gamma, 3, 1, CPU)
    episodes = np.split(steps, lengths.cumsum()[:-1], axis=1)
    found = batched(resamples, gamma, *steps)
    for row, counts in zip(found, resamples._counts[:, resamples._group].long().tolist(), strict=True):
        drawn = [episode for episode, count in zip(episodes, counts, strict=True) for _ in range(count)]
        np.testing.assert_allclose(row, by_the_formulas(drawn, gamma), rtol=1e-7, atol=1e-12)


def test_groups_give_the_spread_of_episodes_even_if_those_are_sorted():
    values = torch.linspace(0, 1, 50_000, dtype=torch.float64)
    means = Resamples(np.ones(50_000, int), 1, 1000, 0, CPU).mean(values)
    assert float(means[1:].std()) == pytest.approx(math.sqrt(1 / 12 / 50_000), rel=0.15)


@pytest.mark.parametrize(
    ("level", "freedom", "t"), [(0.95, 1, 12.706), (0.95, 5, 2.571), (0.99, 30, 2.75), (0.9, 1e6, 1.645)]
)
def test_students_table(level, freedom, t):
    assert student_quantile(level, freedom) == pytest.approx(t, abs=1e-3)


def test_both_kinds_of_interval_cover_the_mean_of_a_small_sample():
    rng, hits = np.random.default_rng(0), []
    for seed in range(400):
        sample, halves = rng.normal(size=40), halves_of(40, 10, seed)
        resampled = np.append(sample[:6].mean(), rng.choice(sample[:6], (300, 6)).mean(1))
        found = from_resamples(resampled, 0.9, 6), from_halves(sample.mean(), halves @ sample / 20, 0.9)
        hits.append([own.low <= 0 <= own.high for own in found])
    np.testing.assert_allclose(np.mean(hits, 0), 0.9, atol=0.04)


def test_a_few_heavy_episodes_leave_the_spread_little_known():
    assert Weights.of(torch.zeros(500)).spread_size == pytest.approx(500)
    uneven = Weights.of(torch.tensor([100.0] * 2 + [1.0] * 5000).log())
    assert uneven.effective_size == pytest.approx(5200**2 / 25_000)
    assert uneven.spread_size < 8


def test_a_level_beyond_the_resamples_is_still_reached():
    values = np.append(0, np.random.default_rng(0).normal(size=1000))
    assert from_resamples(values, 1 - 1e-6, 1e6).high == pytest.approx(4.892, rel=0.1)
