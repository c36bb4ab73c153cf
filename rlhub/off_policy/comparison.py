"""The order of several policies, and which of them the data can tell from the best."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlhub.core.trees import Array
from rlhub.off_policy.results import Estimate, OffPolicyResult, Ranking, resampled_gain
from rlhub.off_policy.verdict import PREFERRED


def margins(resampled: Sequence[Array], level: float) -> Array:
    """Half the width of the interval of the first estimate less each other one.

    Each array has an estimate, and then its value in the same resamples. The first was chosen for being highest, so
    the intervals hold for all pairs at once, as Tukey's do.
    """
    values = np.stack(resampled)
    errors = (values[:, 1:] - values[:, :1])[:, np.isfinite(values).all(0)[1:]]
    if errors.shape[1] < 2:
        return np.full(len(values) - 1, math.inf)
    largest, spreads = np.zeros(errors.shape[1]), []
    for place in range(len(errors) - 1):
        gaps = errors[place] - errors[place + 1 :]
        spreads.append(np.sqrt(np.square(gaps).mean(1)))
        # Policies that act alike differ by exactly nothing.
        largest = np.maximum(largest, (abs(gaps) / np.where(spreads[-1] > 0, spreads[-1], 1)[:, None]).max(0))
    return np.asarray(np.quantile(largest, level) * spreads[0])


def _rank(result: OffPolicyResult) -> tuple[bool, float]:
    names = [result.recommended] if result.recommended else [name for name in ("fqe", *PREFERRED) if name in result]
    value = next((result[name].value for name in names if math.isfinite(result[name].value)), -math.inf)
    return result.recommended is None, -value


def _stretch(result: OffPolicyResult, resampled: Array) -> float:
    """How much wider than its resamples the interval of a gain had to be made, for few or uneven weights."""
    assert result.gain is not None
    low, high = np.nanquantile(resampled[1:], [(1 - result.level) / 2, (1 + result.level) / 2])
    return max(1.0, (result.gain.high - result.gain.low) / float(high - low)) if high > low else 1.0


def ranked(results: Mapping[Any, OffPolicyResult]) -> Ranking:
    """The results must be of one log, with the same options."""
    ordered = dict(sorted(results.items(), key=lambda item: _rank(item[1])))
    gains = {name: own for name, result in ordered.items() if (own := resampled_gain(result)) is not None}
    if not gains:
        return Ranking(ordered, {}, None)
    (best, first), *others = gains.items()
    behind = [*(own for _, own in others), np.zeros_like(first)]  # The logging policy gains nothing over itself.
    stretch = max(_stretch(ordered[name], own) for name, own in gains.items())
    gaps, reaches = [first[0] - own[0] for own in behind], stretch * margins([first, *behind], ordered[best].level)
    *leads, over_log = (Estimate(*map(float, (gap, gap - r, gap + r))) for gap, r in zip(gaps, reaches, strict=True))
    alone = ordered[best].gain or over_log  # That interval can be lopsided, and this one must not claim more.
    over_log = Estimate(over_log.value, min(over_log.low, alone.low), max(over_log.high, alone.high))
    return Ranking(ordered, {name: lead for (name, _), lead in zip(others, leads, strict=True)}, over_log)
