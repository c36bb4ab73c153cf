"""A view as the storage of a TorchRL replay buffer."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.data import ReplayBuffer
from torchrl.data.replay_buffers import ImmutableDatasetWriter, Storage

from rlhub.core.trees import Key, KeyLike, key_list
from rlhub.dataset.arguments import positions
from rlhub.dataset.gather import all_keys, transition_keys
from rlhub.dataset.sampleable import ValidIndices, steps_with_successor
from rlhub.dataset.tensors import floats_as_single, tensordict_of
from rlhub.dataset.view import View, match_keys
from rlhub.errors import ArgumentTypeError, UsageError, check_count


class DatasetStorage(Storage):  # type: ignore[misc]
    """The transitions that can be learnt from, read from the store's files when they are asked for."""

    def __init__(self, drawable: ValidIndices, keys: list[Key]) -> None:
        super().__init__(drawable.size)
        self._drawable, self._keys = drawable, keys

    def get(self, index: Any) -> TensorDict:
        if isinstance(index, tuple) and len(index) == 1:  # Slice samplers give one tensor for each axis.
            (index,) = index
        numbers = positions(index, len(self), "transition")
        flat = self._drawable.steps(numbers.reshape(-1)).read_all(self._keys)
        leaves = {key: floats_as_single(rows.reshape(numbers.shape + rows.shape[1:])) for key, rows in flat.items()}
        return tensordict_of(leaves, numbers.shape)

    def __len__(self) -> int:
        return self._drawable.size

    def contains(self, item: Any) -> Any:
        return (torch.as_tensor(item) >= 0) & (torch.as_tensor(item) < len(self))

    def state_dict(self) -> dict[str, Any]:
        return {"digest": self._drawable.view.digest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict != self.state_dict():
            raise UsageError("This state belongs to a buffer over other data. Load the dataset that it had.")

    def set(self, *_arguments: Any, **_options: Any) -> None:
        raise UsageError("A dataset never changes. For a buffer that grows, use rlhub.OnlineBuffer.")

    _empty = set


def _as_it_is(batch: TensorDict) -> TensorDict:
    return batch


def replay_buffer(view: View, keys: Iterable[KeyLike] | None, **options: Any) -> ReplayBuffer:
    wanted = [*transition_keys(view), ("episode",)] if keys is None else match_keys(key_list(keys), all_keys(view))
    bootstraps = any(key[:2] == ("next", "observation") for key in wanted)
    drawable = ValidIndices(view, steps_with_successor(view) if bootstraps else view.lengths)
    if not drawable.size:
        raise UsageError("The dataset has no transition to draw. Select at least one episode of two steps.")
    storage = DatasetStorage(drawable, wanted)
    if options["batch_size"] is not None:
        options["batch_size"] = check_count("batch_size", options["batch_size"])
    if own := options.keys() & {"storage", "writer"}:
        raise UsageError(f"to_torchrl makes the {min(own)} itself, since a dataset never changes. Leave it out.")
    try:
        return ReplayBuffer(storage=storage, writer=ImmutableDatasetWriter(), **{"collate_fn": _as_it_is, **options})
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"TorchRL's ReplayBuffer does not take these options: {error}") from error
