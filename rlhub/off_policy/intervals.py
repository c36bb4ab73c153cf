"""Confidence intervals, from resamples of the episodes and from fits to halves of them."""

import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np

from rlhub.core.trees import Array
from rlhub.off_policy.results import Estimate

_LEAST_IN_A_TAIL = 10


@lru_cache(64)
def student_quantile(level: float, freedom: float) -> float:
    """The t within which Student's distribution has `level` of its mass, for 1 degree of freedom or more."""
    # With t = sqrt(freedom) * tan(angle), the density is a power of the angle's cosine.
    edges = np.linspace(0, min(math.pi / 2, 40 / math.sqrt(freedom)), 8193)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(level, mass / mass[-1], edges))


def from_resamples(values: Array, level: float, size: float) -> Estimate:
    """The percentile interval, from the estimate and then its value in each resample.

    Percentiles are too narrow for few episodes, so they are stretched as Student's interval stretches the normal one
    for a sample of this `size`.
    """
    value, resampled = float(values[0]), values[1:][np.isfinite(values[1:])]
    if not math.isfinite(value) or not len(resampled):
        return Estimate(value, math.nan, math.nan)
    # A tail with almost no resample in it is reached by stretching too.
    size, tail = max(size, 2), max((1 - level) / 2, min(_LEAST_IN_A_TAIL / len(resampled), 0.25))
    stretch = math.sqrt(size / (size - 1)) * student_quantile(level, size - 1) / NormalDist().inv_cdf(1 - tail)
    below, above = (stretch * (float(end) - value) for end in np.quantile(resampled, [tail, 1 - tail]))
    return Estimate(value, value + min(below, 0), value + max(above, 0))


def with_unseen(estimate: Estimate, returns: tuple[float, float], level: float, size: float) -> Estimate:
    """The interval, widened if need be for a kind of episode that a sample of this effective `size` can lack.

    No resample has one, so a policy that never failed in the log would have no width. `returns` are the log's extremes.
    """
    share = 1 - ((1 - level) / 2) ** (1 / size) if size else 1.0
    low, high = (estimate.value + share * (end - estimate.value) for end in returns)
    return Estimate(estimate.value, min(estimate.low, low), max(estimate.high, high))


def halves_of(episodes: int, refits: int, seed: int) -> Array:
    """Which episodes each refit learns from, as (refits, episodes). Rows 2k and 2k + 1 share them out at random."""
    rng = np.random.default_rng([seed, 1])
    firsts = np.stack([rng.permutation(episodes) % 2 == 0 for _ in range(refits // 2)])
    return np.stack([firsts, ~firsts], 1).reshape(refits, episodes)


def from_halves(value: float, refitted: Array, level: float, drift: float = 0.0) -> Estimate:
    """Student's interval from the refits' values, and the `drift` that they all still had.

    Two halves differ by twice the standard error of the whole.
    """
    errors = (refitted[::2] - refitted[1::2]) / 2
    margin = drift + student_quantile(level, len(errors)) * math.sqrt(np.square(errors).mean())
    return Estimate(value, value - margin, value + margin)
