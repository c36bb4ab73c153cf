"""The results of many logs, beside the true values, as tables. A result is `OffPolicyResult.as_json()`."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from benchmarks.sepsis.policies import FAR

Results = Mapping[str, dict]
"""One log's, by the policy's name."""


def _numbers(estimates: Sequence[dict]) -> np.ndarray:
    """The values, the lows and the highs. An undefined one is NaN."""
    return np.array([[own[end] for end in ("value", "low", "high")] for own in estimates], float).reshape(-1, 3).T


def _accuracy(estimates: Sequence[dict], truths: Sequence[float]) -> list[str]:
    """Coverage, mean width, and root mean squared error."""
    if not estimates:
        return ["", "", ""]
    value, low, high = _numbers(estimates)
    covered, error = (low <= truths) & (truths <= high), np.sqrt(np.square(value - truths).mean())
    return [f"{covered.mean():.1%}", f"{(high - low).mean():.3f}", f"{error:.3f}"]


def rank_correlation(values: Sequence[float], truths: Sequence[float]) -> float:
    """Spearman's, of numbers without ties."""
    return float(np.corrcoef(np.argsort(np.argsort([values, truths])))[0, 1])


def by_estimator(logs: Sequence[Results], truths: Mapping[str, float]) -> Iterator[list[str]]:
    """Over the policies near the clinicians', whether or not an estimate was recommended."""
    near = [name for name in truths if name not in FAR]
    true_values = [truths[name] for name in near]
    for estimator in logs[0][near[0]]["estimates"]:
        found = [[log[name]["estimates"][estimator] for name in near] for log in logs]
        correlation = np.mean([rank_correlation(_numbers(own)[0], true_values) for own in found])
        pooled = [estimate for own in found for estimate in own]
        yield [f"`{estimator}`", *_accuracy(pooled, true_values * len(logs)), f"{correlation:.2f}"]


def by_policy(logs: Sequence[Results], truths: Mapping[str, float], usual: float) -> Iterator[list[str]]:
    """The recommended estimates alone, and their gains over the `usual` value."""
    for label, names in ({name: [name] for name in truths} | {"all": list(truths)}).items():
        every = [(log[name], truths[name]) for log in logs for name in names]
        told = [(result, truth) for result, truth in every if result["recommended"]]
        values = [truth for _, truth in told]
        estimates, gains = ([own[kind][own["recommended"]] for own, _ in told] for kind in ("estimates", "gains"))
        size = np.median([result["effective_size"] for result, _ in every])
        yield [
            label,
            *([f"{truths[label]:.4f}", f"{size:,.0f}"] if label in truths else ["", ""]),
            f"{len(told):,} of {len(every):,}",
            *_accuracy(estimates, values),
            _accuracy(gains, [value - usual for value in values])[0],
        ]
