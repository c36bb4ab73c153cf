"""`OnlineBuffer`: recent transitions in a ring, mixed with a dataset, for fine-tuning online."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor

from rlhub.core.trees import Key, KeyLike, Leaves, as_leaf, cast_exactly, dotted, flatten
from rlhub.dataset.dataset import Dataset
from rlhub.dataset.tensors import checked_device, floats_as_single, tensordict_of
from rlhub.errors import FormatError, UsageError, check_count, check_fraction
from rlhub.replay.buffer import ReplayBuffer
from rlhub.replay.index_sampler import Stream

_REWARD, _TERMINATED, _TRUNCATED, _DONE = (("next", name) for name in ("reward", "terminated", "truncated", "done"))


def _plain(tree: Any) -> Any:
    if is_non_tensor(tree):
        return np.array(tree.tolist(), dtype=object)
    return {name: _plain(child) for name, child in tree.items()} if isinstance(tree, Mapping) else tree


def _leaves(transitions: Any) -> Leaves:
    """Transitions as arrays with one batch axis, floats as float32, and rewards and flags as columns."""
    if is_tensor_collection(transitions):
        transitions = transitions.reshape(-1)
    try:
        leaves = {key: as_leaf(value, key) for key, value in flatten(_plain(transitions), ()).items()}
    except FormatError as error:
        raise UsageError(f"extend cannot take these transitions: {error}.") from error
    leaves = {key: values for key, values in leaves.items() if key not in (("index",), ("online",))}
    if len(rows := {values.shape[:1] for values in leaves.values()}) != 1 or () in rows or () in leaves:
        raise UsageError("extend takes a TensorDict or a dict in which every key has one row for each transition.")
    for key, dtype in ((_REWARD, np.float32), (_TERMINATED, bool), (_TRUNCATED, bool), (_DONE, bool)):
        if key in leaves:
            leaves[key] = leaves[key].astype(dtype).reshape(len(leaves[key]), -1)
    if _TERMINATED in leaves:
        leaves.setdefault(_TRUNCATED, leaves.get(_DONE, leaves[_TERMINATED]) & ~leaves[_TERMINATED])
        leaves.setdefault(_DONE, leaves[_TERMINATED] | leaves[_TRUNCATED])
    return {key: floats_as_single(rows) for key, rows in leaves.items()}


class OnlineBuffer:
    """The latest `capacity` transitions, drawn uniformly, with `offline_share` of each batch from `offline`.

    `online` is true on the rows from the ring, and their `index` counts on from the dataset's end. Until the
    first `extend`, batches are all offline.

    Args:
        capacity: How many online transitions it holds at most.
        batch_size: How many rows a batch has.
        offline: A dataset to mix in. It decides the keys and their shapes; without one, the first `extend` does.
        offline_share: The share of each batch's rows that come from `offline`.
        keys: The keys to read from `offline`, as for `ReplayBuffer`.
        device: Where batches arrive. The ring stays on the host.
        seed: What decides the order of batches.

    Example:
        >>> import rlhub
        >>> ds = rlhub.load_dataset("pendulum-mixed")
        >>> buffer = rlhub.OnlineBuffer(1000, 32, offline=ds, offline_share=0.75)
        >>> buffer.extend(ds[:10])
        >>> int(buffer.sample()["online"].sum())
        8
    """

    def __init__(
        self,
        capacity: int,
        batch_size: int = 256,
        *,
        offline: Dataset | None = None,
        offline_share: float = 0.5,
        keys: Iterable[KeyLike] | None = None,
        device: str | torch.device | None = None,
        seed: int = 0,
    ) -> None:
        self._capacity, self._batch_size = check_count("capacity", capacity), check_count("batch_size", batch_size)
        self._device, self._seed = checked_device(device), check_count("seed", seed, least=0)
        self._ring: Leaves = {}
        self._written = self._position = self._offline_rows = 0
        self._offline: ReplayBuffer | None = None
        if offline is None and keys is not None:
            raise UsageError("keys chooses among the offline dataset's. Without one, extend decides the keys.")
        if offline is not None:
            self._offline_rows = round(batch_size * check_fraction("offline_share", offline_share))
            self._offline = ReplayBuffer(offline, self._offline_rows or batch_size, keys=keys, device=device, seed=seed)
            example = self._offline.sample()
            self._allocate({key: rows for key, rows in _leaves(example).items() if example.get(key, None) is not None})

    def _allocate(self, like: Leaves) -> None:
        self._ring = {key: np.zeros((self._capacity, *rows.shape[1:]), rows.dtype) for key, rows in like.items()}

    def __len__(self) -> int:
        """How many online transitions it holds."""
        return min(self._written, self._capacity)

    def extend(self, transitions: Any) -> None:
        """Add transitions in a batch's layout, in the place of the oldest. Keys that batches lack are dropped.

        Args:
            transitions: A TensorDict, or a nested dict of arrays of shape (N, ...). `next.truncated` and `next.done`
                follow from `next.terminated` if they are missing.

        Example:
            >>> import rlhub
            >>> buffer = rlhub.OnlineBuffer(2)
            >>> buffer.extend({"action": [0, 1, 1], "next": {"reward": [0.0, 0.5, 1.0]}})
            >>> len(buffer)
            2
        """
        given = _leaves(transitions)
        if not self._ring:
            self._allocate(given)
        fitted = {key: self._fitted(key, given) for key in self._ring}
        count = len(next(iter(fitted.values())))
        slots = (self._written + np.arange(count))[-self._capacity :] % self._capacity
        for key, rows in fitted.items():
            self._ring[key][slots] = rows[-self._capacity :]
        self._written += count

    def _fitted(self, key: Key, given: Leaves) -> Any:
        ring = self._ring[key]
        if key not in given:
            raise UsageError(f"The transitions lack {dotted(key)}. They need: {', '.join(map(dotted, self._ring))}.")
        rows = cast_exactly(given[key], ring.dtype) if given[key].shape[1:] == ring.shape[1:] else None
        if rows is None:
            raise UsageError(
                f"{dotted(key)} has rows of {given[key].dtype} {given[key].shape[1:]}, but the buffer holds "
                f"{ring.dtype} {ring.shape[1:]}. Pass a batch of transitions in the same form."
            )
        return rows

    def sample(self) -> TensorDict:
        """Draw the next batch.

        Returns:
            A TensorDict of size (batch_size,), with the offline rows first. It is the caller's own.

        Example:
            >>> import rlhub
            >>> buffer = rlhub.OnlineBuffer(100, 4)
            >>> buffer.extend({"action": [3], "next": {"reward": [0.5]}})
            >>> buffer.sample()["action"]
            tensor([3, 3, 3, 3])
        """
        if not len(self) and self._offline is None:
            raise UsageError("The buffer is empty. Call extend first, or give it an offline dataset.")
        offline_rows = self._offline_rows if len(self) else self._batch_size
        online_rows = self._batch_size - offline_rows
        parts: list[TensorDict] = []
        while self._offline is not None and sum(map(len, parts)) < offline_rows:
            parts.append(self._offline.sample())
        if online_rows:
            uniform = Stream(self._seed).read(self._position * self._batch_size, online_rows)
            slots = (uniform * len(self)).astype(np.int64)
            leaves = {key: ring[slots] for key, ring in self._ring.items()}
            leaves["index",] = slots + (0 if self._offline is None else len(self._offline.dataset))
            recent = tensordict_of(leaves, (online_rows,))
            parts.append(recent.to(self._device) if self._device else recent)
        self._position += 1
        batch = TensorDict.cat(parts)[: self._batch_size]
        return batch.set("online", torch.arange(self._batch_size, device=self._device) >= offline_rows)

    def __iter__(self) -> Iterator[TensorDict]:
        while True:
            yield self.sample()

    def state_dict(self) -> dict[str, Any]:
        """Give the ring's content and the position, as tensors and plain values.

        Example:
            >>> import rlhub
            >>> rlhub.OnlineBuffer(100).state_dict()["capacity"]
            100
        """
        held = {key: ring[: len(self)] for key, ring in self._ring.items()}
        return {
            "capacity": self._capacity,
            "seed": self._seed,
            "written": self._written,
            "position": self._position,
            "ring": {key: rows.tolist() if rows.dtype.hasobject else torch.tensor(rows) for key, rows in held.items()},
            "offline": None if self._offline is None else self._offline.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, with its transitions and its seed.

        Args:
            state: The `state_dict()` of a buffer with the same capacity and offline dataset.

        Example:
            >>> import rlhub
            >>> saved, resumed = rlhub.OnlineBuffer(100), rlhub.OnlineBuffer(100)
            >>> saved.extend({"action": [0, 1]})
            >>> resumed.load_state_dict(saved.state_dict())
            >>> len(resumed)
            2
        """
        if state["capacity"] != self._capacity or (state["offline"] is None) != (self._offline is None):
            raise UsageError("The state is of a buffer with another capacity or dataset. Build it as it was then.")
        if self._offline is not None:
            self._offline.load_state_dict(state["offline"])
        if state["written"]:
            held = {key: as_leaf(rows, key) for key, rows in state["ring"].items()}
            self._allocate(held)
            for key, rows in held.items():
                self._ring[key][: len(rows)] = rows
        self._seed, self._written, self._position = state["seed"], state["written"], state["position"]
