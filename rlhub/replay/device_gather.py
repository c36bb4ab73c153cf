"""A buffer's batches in two parts: the random draws on the host, and the gather as tensor arithmetic on a device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rlhub.core.episode import INFO, NEXT, REWARD, TERMINATED, TRUNCATED
from rlhub.core.trees import Array, Key, covers, dotted
from rlhub.dataset.gather import Steps
from rlhub.errors import UsageError
from rlhub.replay import tables
from rlhub.replay.batch_source import BatchSource, read_drawn
from rlhub.replay.batch_spec import source_of
from rlhub.replay.buffer import ReplayBuffer, cursor_behind
from rlhub.replay.device_view import DeviceView

# Four int64 numbers say where an episode starts and how long it is, and one flag whether its end is known.
_EPISODE_BYTES = 33


class DrawingBuffer(ReplayBuffer):
    """A buffer whose batches a `DeviceGather` reads. It can sample too, but does not load Numba to do it fast."""

    _only_draws = True


def draws(buffer: ReplayBuffer, count: int) -> dict[str, Array]:
    """The random part of the buffer's next `count` batches. The buffer moves on as if it had sampled them.

    Each array has the shape (count, batch_size, ...). `numbers` (int64) says which of the valid steps each row
    takes. Where the buffer needs them, there are also the uniform numbers for its `goals` (float64), the `shifts`
    of its frames (int64) and the importance `weights` (float64).
    """
    return cursor_behind(buffer).draw(count)


class DeviceGather:
    """Turns `draws` into batches on a device, which holds a copy of all that they need.

    A call has fixed shapes and never involves the host, so it can be traced, compiled and captured in a CUDA graph.
    It serves all buffers that differ from the given one only in their seed or rank.
    """

    @staticmethod
    def size(buffer: ReplayBuffer) -> int | None:
        """The bytes that the tables would take, or None if the buffer's keys cannot be gathered on a device."""
        source = cursor_behind(buffer).source
        if _host_only_keys(source):
            return None
        view = source.view
        columns = sum(tables.table_bytes(view, key, dtype) for key, dtype in _table_dtypes(source).items())
        return columns + _EPISODE_BYTES * len(view.lengths) + torch.int64.itemsize * len(buffer)

    def __init__(self, buffer: ReplayBuffer, device: torch.device) -> None:
        source = cursor_behind(buffer).source
        if refused := _host_only_keys(source):
            raise UsageError(
                f"{', '.join(map(dotted, refused))} cannot be gathered on a device, which takes no next.info, text, "
                "complex numbers, unsigned integers wider than a byte or streamed fields. Leave them out of keys, or "
                "call sample()."
            )
        if device.type == "mps":
            raise UsageError("The gather needs float64, which Apple's GPUs lack. Use ReplayBuffer(device=) there.")
        self._view = DeviceView(source.view, _table_dtypes(source), device)
        xp, valid = self._view.xp, source.valid
        self._gather, self._finish = source.reader.for_arrays_of(xp), source.finish
        self._firsts = xp.asarray(valid.firsts)
        self._episodes = torch.repeat_interleave(xp.asarray(valid.counts), output_size=valid.size)
        for key in self._finish.scalings.keys() & self._view.columns.keys():
            self._finish.moments_like(key, self._view.columns[key].table)  # Now, so that no call has to copy them.

    def __call__(self, draws: Mapping[str, Tensor]) -> dict[Key, Tensor]:
        """The leaves that `sample()` gives before its `transform`, for draws with one leading axis of any length."""
        numbers = draws["numbers"]
        episode = self._episodes.take(numbers)
        steps = Steps(self._view, episode, numbers - self._firsts.take(episode))  # type: ignore[arg-type]
        values = read_drawn(self._gather, steps, draws)
        return {key: self._finish(key, tensor, draws.get("shifts")) for key, tensor in values.items()}


def _column_keys(source: BatchSource) -> list[Key]:
    wanted = [*map(source_of, source.reader.keys), REWARD, TERMINATED, TRUNCATED]
    return [key for key in dict.fromkeys(wanted) if key in source.view.columns]


def _host_only_keys(source: BatchSource) -> list[Key]:
    unfit = [key for key in _column_keys(source) if not tables.can_index(source.view.columns[key])]
    return [key for key in source.reader.keys if covers(NEXT + INFO, key)] + unfit


def _table_dtypes(source: BatchSource) -> dict[Key, torch.dtype]:
    """Floats are cast once, unless they first go through arithmetic, for which they keep their precision."""
    precise = {*source.finish.scalings, *([REWARD] if source.settings.n_step > 1 else [])}
    stored = {key: tables.torch_dtype(source.view.columns[key]) for key in _column_keys(source)}
    cast = source.settings.dtype
    return {key: cast if cast and own.is_floating_point and key not in precise else own for key, own in stored.items()}
