"""The state of a cursor, from which a buffer or a data loader resumes."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rlhub.core.trees import as_leaf
from rlhub.errors import UsageError
from rlhub.replay.cursor import Cursor


def _identity(cursor: Cursor) -> dict[str, Any]:
    """The settings that a position is only meaningful with."""
    source, settings = cursor.source, cursor.source.settings
    return {
        "dataset": source.dataset.digest,
        # A user's sampler may hold a function or an object, whose address differs in the next process.
        "sampler": re.sub(r" at 0x[0-9a-fA-F]+", "", repr(settings.sampler)),
        "batch_size": int(settings.batch_size),
        "weights": settings.weights and [float(weight) for weight in settings.weights],
        "drawable": source.valid.size,
        "world_size": cursor.rank.ranks,
    }


def state_of(cursor: Cursor) -> dict[str, Any]:
    """Plain values, and with priorities one tensor."""
    source = cursor.source
    state = {**_identity(cursor), "seed": int(source.settings.seed), "position": cursor.position}
    if source.priorities:
        state["priorities"] = torch.from_numpy(np.concatenate([tree.weights for tree in source.priorities]))
    return state


def restore(cursor: Cursor, state: Mapping[str, Any]) -> None:
    """Give a cursor the seed, the priorities and the position of a state."""
    for name, own in _identity(cursor).items():
        if state.get(name) != own:
            raise UsageError(
                f"The state was saved with {name} {state.get(name)!r}, but this buffer has {own!r}. "
                "Build the buffer as it was built then."
            )
    cursor.source.reseed(state["seed"])
    first = 0
    for tree in cursor.source.priorities:
        tree.reset(as_leaf(state["priorities"], ("priorities",))[first : first + len(tree.weights)])
        first += len(tree.weights)
    cursor.seek(state["position"])
