"""The processes that train one model: one, or those that `torchrun` started."""

import hashlib
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed, nn

from rlhub.dataset.tensors import checked_device
from rlhub.errors import TrainingError

# The others wait while the first rank evaluates.
_TIMEOUT = timedelta(hours=2)


class Team:
    """Rank 0 leads: only it evaluates, prints and writes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        is_joined = distributed.is_available() and distributed.is_initialized()
        self.rank, self.size = (distributed.get_rank(), distributed.get_world_size()) if is_joined else (0, 1)
        self.leads = self.rank == 0
        # On the CPU, so that agreeing never waits for a GPU.
        self._group = distributed.new_group(backend="gloo", timeout=_TIMEOUT) if self.size > 1 else None

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self._group)
        return values

    def largest(self, number: int) -> int:
        if self.size == 1:
            return number
        shared = torch.tensor(number)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX, self._group)
        return int(shared)

    def weights_digest(self, module: nn.Module) -> str:
        """The SHA-256 of the weights, which all ranks must share."""
        digest = hashlib.sha256()
        for parameter in module.parameters():
            digest.update(parameter.detach().cpu().contiguous().numpy().tobytes())
        if len(set(self.gather(digest.hexdigest()))) > 1:
            raise TrainingError("The ranks' weights differ. Run them all on the same kind of device and software.")
        return digest.hexdigest()


@contextmanager
def join_team(device: str | torch.device | None) -> Iterator[Team]:
    """By default on a GPU if there is one. Under `torchrun`, a process group is made unless the caller has one."""
    is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    wanted = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if is_launched and str(wanted) == "cuda":
        wanted = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    place = checked_device(wanted)
    assert place is not None
    is_ours = is_launched and not distributed.is_initialized()
    with torch.cuda.device(place if place.type == "cuda" else -1):
        if is_ours:
            distributed.init_process_group("nccl" if place.type == "cuda" else "gloo", timeout=_TIMEOUT)
        try:
            yield Team(place)
        finally:
            if is_ours:
                distributed.destroy_process_group()


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that a run can stop between two updates. A second Ctrl-C is not held back."""
    caught: list[int] = []

    def note(number: int, _frame: Any) -> None:
        if number == signal.SIGINT and caught.count(number) >= 1 + ("TORCHELASTIC_RUN_ID" in os.environ):
            raise KeyboardInterrupt  # torchrun passes on the signal that its workers also get from the terminal.
        caught.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
