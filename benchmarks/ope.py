"""The four importance estimators with 1,000 resamples of 1M steps, beside one pass over the data and SCOPE-RL."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import rlhub
from benchmarks import peer_estimators
from benchmarks.harness import Result, race, seconds, working
from benchmarks.peer_estimators import GAMMA, Log

STEPS, RESAMPLES = 1_000_000, 1000
ESTIMATORS = ("is", "wis", "pdis", "wpdis")
TARGET = "within 10 times of the floor, one pass; or 10 times SCOPE-RL"
TOLERANCE = 1e-8
"""SCOPE-RL adds 1e-10 to its denominators."""


def episode_lengths(steps: int) -> dict[str, np.ndarray]:
    ragged = np.random.default_rng(0).geometric(1 / 10, steps).clip(max=60)
    return {
        "episodes of 100 steps": np.full(steps // 100, 100),
        "episodes of 1 to 60 steps": ragged[ragged.cumsum() <= steps],
        "single decisions": np.ones(steps, int),
    }


def one_pass(log: Log) -> float:
    """PDIS alone in plain NumPy, from arrays in memory, with no check and no interval."""
    chances = log.policy(log.states).ravel().take(np.arange(len(log.actions)) * peer_estimators.ACTIONS + log.actions)
    terms = chances / log.propensities
    if (horizon := log.lengths.max()) == log.lengths.min():
        weights = terms.reshape(-1, horizon).cumprod(1) * GAMMA ** np.arange(horizon)
    else:
        sums, firsts = np.log(GAMMA * terms).cumsum(), log.lengths.cumsum() - log.lengths
        weights = np.exp(sums - np.append(0, sums)[firsts].repeat(log.lengths)) / GAMMA
    return float((weights.ravel() * log.rewards).sum() / len(log.lengths))


def _peer_intervals(log: Log) -> float:
    """Its seconds for one run, which can take a minute. Its inputs are made beforehand."""
    given = peer_estimators.inputs(log) | {"n_bootstrap_samples": RESAMPLES, "random_state": 0}
    return sum(seconds(peer_estimators.estimator(name).estimate_interval, **given) for name in ESTIMATORS)


def _check_against_peer(log: Log) -> None:
    ours, theirs = np.array(list(peer_estimators.both_estimates(log).values())).T
    np.testing.assert_allclose(ours, theirs, rtol=TOLERANCE)
    print(f"The six estimates differ from SCOPE-RL's by at most {abs(ours / theirs - 1).max():.0e} of their size.")


def on_log(name: str, log: Log, *, rounds: int = 7) -> Result:
    def ours() -> rlhub.OffPolicyResult:
        options = {"gamma": GAMMA, "propensity": "info.p", "estimators": ESTIMATORS, "resamples": RESAMPLES}
        return rlhub.ope(log.policy, log.dataset, device="cpu", **options)

    np.testing.assert_allclose(ours()["pdis"].value, one_pass(log), rtol=1e-6)
    rivals = {"rlhub": ours, "floor": lambda: one_pass(log)}
    result = race(f"IS, WIS, PDIS and WPDIS with intervals, {name}", rivals, target=TARGET, rounds=rounds)
    if not working({"SCOPE-RL": lambda: lambda: peer_estimators.estimator("is")}):
        return result
    _check_against_peer(log)
    return replace(result, peers={"SCOPE-RL": _peer_intervals(log)})


def run(folder: Path) -> Iterator[Result]:
    for number, (name, lengths) in enumerate(episode_lengths(STEPS).items()):
        yield on_log(f"1M steps in {name}", peer_estimators.make_log(folder / str(number), lengths))
