"""The weights of a user's sampler, checked and made ready to draw by."""

from collections.abc import Sequence

import numpy as np

from rlhub.core.trees import Array, as_leaf
from rlhub.core.wording import counted
from rlhub.dataset.dataset import Dataset
from rlhub.dataset.sampleable import ValidIndices
from rlhub.errors import FormatError, UsageError
from rlhub.replay.sum_tree import Priorities
from rlhub.samplers import Sampler


def weight_trees(sampler: Sampler, dataset: Dataset, valid: ValidIndices, sizes: Sequence[int]) -> list[Priorities]:
    """A sum tree for each source, over its `sizes` valid steps."""
    method = f"{type(sampler).__name__}.weights"
    weigh = sampler.weight_function
    if not callable(weigh):
        raise UsageError(f"{method} must be a method, but an attribute of that name hides it. Rename the attribute.")
    weights = _checked(weigh(dataset), dataset, method)
    is_per_episode = len(weights) == dataset.num_episodes
    weights = weights.repeat(valid.counts) if is_per_episode else weights[valid.dataset_indices()]
    trees = []
    for number, part in enumerate(np.split(weights, np.cumsum(sizes)[:-1])):
        if not part.any():
            where = f" from dataset {number}" if len(sizes) > 1 else ""
            raise UsageError(
                f"{method} gave 0 to every step that can be drawn{where}. Give a positive weight to a step that "
                "has a known successor, or with Slices to one that starts a window."
            )
        trees.append(Priorities(len(part), part / part.max()))  # Scaled, so that their sum cannot overflow.
    return trees


def _checked(given: object, dataset: Dataset, method: str) -> Array:
    steps, episodes = counted(len(dataset), "step"), counted(dataset.num_episodes, "episode")
    wanted = f"Return a number for each of the {steps}, or of the {episodes}."
    try:
        weights = as_leaf(given, ("weights",))
    except FormatError as error:
        raise UsageError(f"{method} returned {given!r:.60}. {wanted}") from error
    if weights.dtype.kind not in "biuf":
        raise UsageError(f"{method} returned {given!r:.60}. {wanted}")
    if weights.shape[1:] not in ((), (1,)) or weights.shape[:1] not in ((len(dataset),), (dataset.num_episodes,)):
        raise UsageError(f"{method} returned the shape {weights.shape}. {wanted}")
    weights = weights.reshape(-1).astype(np.float64)
    if len(wrong := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        unit = "step" if len(weights) == len(dataset) else "episode"
        raise UsageError(
            f"{method} gave {weights[wrong[0]]} to {unit} {wrong[0]}. Weights must be finite and not negative: "
            "clip them, or use a softmax."
        )
    return weights
