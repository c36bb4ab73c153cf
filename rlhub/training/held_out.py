"""The share of a run's episodes that it never trains on."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlhub.dataset.dataset import Dataset, concat
from rlhub.errors import UsageError


def _joined(parts: Sequence[Dataset]) -> Dataset:
    return parts[0] if len(parts) == 1 else concat(parts)


def split_off(parts: Sequence[Dataset], share: float) -> tuple[list[Dataset], Dataset]:
    """What is left of each part, and what is held out. That is the same for every run, so that results compare."""
    if min(part.num_episodes for part in parts) < 2:
        raise UsageError("validation holds out whole episodes, and a dataset has only one. Pass another dataset as it.")
    kept, held = zip(*(part.split([1 - share, share], seed=0) for part in parts), strict=True)
    return list(kept), _joined(held)


def held_out_share(datasets: Sequence[Dataset], inputs: Mapping[str, Any]) -> Dataset:
    """The episodes that a run with these `inputs` sets aside, as they are in its datasets."""
    return split_off(datasets if inputs["weights"] is not None else [_joined(datasets)], inputs["validation"])[1]
