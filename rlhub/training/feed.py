"""Where updates get their batches: what the host draws for several of them, and the gather inside each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rlhub.core.wording import format_bytes
from rlhub.errors import UsageError
from rlhub.replay import placement
from rlhub.replay.buffer import ReplayBuffer, with_seed
from rlhub.replay.device_gather import DeviceGather, draws
from rlhub.training.config import Schedule
from rlhub.training.distributed import DistributedContext
from rlhub.training.objective import Tensors, leaves_of

# On the CPU the copy is only a little faster than the memory map, so it is not worth much memory.
_MOST_BYTES_ON_A_CPU = 256 << 20
_PRIORITIES = "priorities"


def _fits(size: int | None, wanted: bool | None, device: torch.device) -> bool:
    room = placement.free_bytes(device) // 2 if device.type == "cuda" else _MOST_BYTES_ON_A_CPU
    if wanted is None:
        return size is not None and size <= room and device.type in ("cpu", "cuda")
    if wanted and device.type == "cuda" and size is not None and size > 2 * room:
        raise UsageError(
            f"The data takes {format_bytes(size)}, which {device} does not have. Set device_sampling=False."
        )
    return wanted


class AnyFeed(Protocol):
    """What an updater needs of a feed."""

    capacity: int
    gathers_on_device: bool
    is_prioritised: bool

    def example(self) -> Tensors: ...

    def available(self, step: int) -> int: ...

    def draw(self, step: int, count: int) -> Tensors: ...

    def gather(self, drawn: Tensors) -> Tensors: ...

    def state(self, seed: int) -> tuple[dict[str, Tensor], dict[str, Any]]: ...

    def load_state(self, seed: int, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None: ...


class Feed:
    """One buffer for each seed, over one copy of the data.

    `draw` gives tensors of shape (updates, seeds, rows, ...). If the data is on the device they are only indices, and
    `gather` reads the batch. Otherwise they are whole batches, which come through pinned memory.
    """

    def __init__(
        self,
        make_buffer: Callable[..., ReplayBuffer],
        seeds: Sequence[int],
        schedule: Schedule,
        context: DistributedContext,
    ) -> None:
        self._context, device = context, context.device
        first = make_buffer(only_draws=True)
        self.gathers_on_device = _fits(DeviceGather.size(first), schedule.device_sampling, device)
        self._gather = DeviceGather(first, device) if self.gathers_on_device else None
        if not self.gathers_on_device:
            first = make_buffer(device=device)
        self._first, self._buffers = first, [with_seed(first, seed) for seed in seeds]
        self.size = len(first)
        """How many rows can be drawn."""
        self.is_prioritised = _PRIORITIES in first.state_dict()
        # A prioritised batch depends on the update before it, and whole batches are too large to send in bulk.
        self.capacity = schedule.updates_per_graph if self.gathers_on_device and not self.is_prioritised else 1
        """The most updates that one `draw` serves."""

    def example(self) -> Tensors:
        """A batch that takes no seed's turn."""
        return {key: values.to(self._context.device) for key, values in leaves_of(self._first.sample()).items()}

    def available(self, step: int) -> int:
        """How many updates can be drawn for at once, from this one on."""
        return self.capacity

    def draw(self, step: int, count: int) -> Tensors:
        if self._gather is None:
            batches = [leaves_of(buffer.sample()) for buffer in self._buffers]
            return {key: torch.stack([batch[key] for batch in batches])[None] for key in batches[0]}
        drawn = [draws(buffer, count) for buffer in self._buffers]
        return {(name,): torch.from_numpy(np.stack([own[name] for own in drawn], 1)) for name in drawn[0]}

    def gather(self, drawn: Tensors) -> Tensors:
        """Batches of shape (seeds, rows, ...) for one update, or for several that are end to end on the first axis."""
        if self._gather is None:
            return drawn
        leaves = self._gather({name: values.flatten(0, 1) for (name,), values in drawn.items()})
        return {key: values.unflatten(0, drawn["numbers",].shape[:2]) for key, values in leaves.items()}

    def update_priorities(self, index: Tensor, priority: Tensor) -> None:
        # A loss that is not finite is reported by its name, and not by the buffer.
        for buffer, steps, values in zip(self._buffers, index.cpu(), priority.nan_to_num().cpu(), strict=True):
            buffer.update_priority(steps, values)

    def state(self, seed: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Tensors for the checkpoint, and the buffer's position. All ranks must ask, as each has its own priorities."""
        state = self._buffers[seed].state_dict()
        if not self.is_prioritised:
            return {}, state
        return {_PRIORITIES: torch.stack(self._context.gather(state.pop(_PRIORITIES)))}, state

    def load_state(self, seed: int, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        priorities = {_PRIORITIES: tensors[_PRIORITIES][self._context.rank]} if self.is_prioritised else {}
        self._buffers[seed].load_state_dict({**state, **priorities})
