"""The view that an algorithm trains on: rewards as its settings ask, or only the best episodes."""

import math

import numpy as np

from rlhub.dataset.dataset import Dataset
from rlhub.episode import REWARD
from rlhub.errors import UsageError
from rlhub.progress import logger
from rlhub.training.algorithms.bc import BCConfig
from rlhub.training.config import Config, ValueConfig
from rlhub.values.over_dataset import episode_returns_to_go


def check_rewards(dataset: Dataset, purpose: str) -> None:
    if REWARD not in dataset._view.columns:
        raise UsageError(
            f"{purpose} needs rewards, and the dataset has none. Add some with relabel(), or train plain bc."
        )


def rescaled(dataset: Dataset, scale: float, shift: float) -> Dataset:
    if (scale, shift) == (1, 0):
        return dataset
    return dataset.relabel(
        lambda batch: (batch["next", "reward"].double() * scale + shift).float(), keys=["next.reward"]
    )


def training_view(dataset: Dataset, algo: str, config: Config) -> Dataset:
    if isinstance(config, BCConfig) and config.top_fraction < 1:
        check_rewards(dataset, "top_fraction")
        returns = episode_returns_to_go(dataset._view, config.gamma, np.float64)[dataset._view.starts]
        count = max(1, math.floor(config.top_fraction * len(returns) + 1e-9))
        logger.info("Cloning the best %d of %d episodes.", count, len(returns))
        return dataset.select(np.sort(np.argsort(-returns, kind="stable")[:count]))
    if not isinstance(config, ValueConfig):
        return dataset
    check_rewards(dataset, algo)
    scale = config.reward_scale
    if config.return_range is not None:
        spread = float(np.ptp(dataset.episodes["return"].numpy()))
        if not spread > 0:
            raise UsageError("return_range needs episodes whose returns differ. Set return_range=None.")
        scale *= config.return_range / spread
    if (scale, config.reward_shift) != (1, 0):
        logger.info("Training on the reward %.6g * r %+g. Evaluation uses raw rewards.", scale, config.reward_shift)
    return rescaled(dataset, scale, config.reward_shift)
