"""Scores over seeds: mean, interquartile mean and stratified bootstrap intervals (Agarwal et al., arXiv:2108.13264)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlhub.core.trees import Array

_RESAMPLES = 10_000


def interquartile_mean(scores: Array) -> Array:
    """The mean of the middle half, along the last axis."""
    cut = scores.shape[-1] // 4
    middle: Array = np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(-1)
    return middle


def aggregate(groups: Sequence[Sequence[float]]) -> dict[str, Any]:
    """Over all runs, with 95% intervals from resampling the seeds within each group.

    The intervals are None if a group has one seed: resampling it would show a certainty that is not there.
    """
    rng = np.random.default_rng(0)
    scores = np.concatenate(groups)
    resampled = np.concatenate([rng.choice(group, (_RESAMPLES, len(group))) for group in groups], axis=1)
    has_spread = all(len(group) > 1 for group in groups)
    return {
        "runs": len(scores),
        "mean": float(scores.mean()),
        "mean_interval": np.percentile(resampled.mean(-1), [2.5, 97.5]).tolist() if has_spread else None,
        "iqm": float(interquartile_mean(scores)),
        "iqm_interval": np.percentile(interquartile_mean(resampled), [2.5, 97.5]).tolist() if has_spread else None,
    }
