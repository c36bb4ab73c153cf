"""Several updates as one CUDA graph, so that the host launches once for all of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlhub.core.progress import logger
from rlhub.training.learner import restored

_WARM_UPS = 3


class CudaGraphs:
    """`update(update_actor)` takes its inputs from tensors that stay in place, and `state` has all that it changes."""

    def __init__(self, update: Callable[[bool], None], state: Sequence[Tensor], device: torch.device) -> None:
        self._update, self._state, self._device = update, state, device
        self._stream = torch.cuda.Stream(device)
        # No update leaves anything behind in the pool, so the graphs may share it and run in any order.
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[tuple[bool, ...], Any] = {}
        self._is_warm: set[bool] = set()
        self._has_failed = False

    def run(self, cases: tuple[bool, ...]) -> None:
        """One update for each value of `update_actor`."""
        if cases not in self._graphs and not self._has_failed:
            self._warm_up(set(cases) - self._is_warm)
            self._capture(cases)
        if cases in self._graphs:
            self._graphs[cases].replay()
        else:
            for update_actor in cases:
                self._update(update_actor)

    def _warm_up(self, cases: set[bool]) -> None:
        """Compiling, tuning and the libraries' first allocations cannot be captured."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            for update_actor in sorted(cases) * _WARM_UPS:
                with restored(self._state):
                    self._update(update_actor)
        current.wait_stream(self._stream)
        self._is_warm |= cases

    def _capture(self, cases: tuple[bool, ...]) -> None:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        try:
            # A capture runs nothing. Meanwhile a buffer's thread may pin memory, and NCCL's may poll.
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                for update_actor in cases:
                    self._update(update_actor)
        except RuntimeError as error:
            torch.cuda.set_stream(current)  # A failed capture does not always leave its stream.
            self._has_failed = True
            reason = str(error.__context__ or error).partition("\n")[0]
            logger.warning("The update cannot be captured, so it runs without CUDA graphs: %s", reason)
        else:
            self._graphs[cases] = graph

    def close(self) -> None:
        """NCCL cannot shut down while a graph still holds its work."""
        self._graphs.clear()
