"""Who is drawing: the rank, the `DataLoader` worker, and how often that worker has been started."""

from contextlib import suppress

import torch
import torch.distributed as distributed
from torch.utils.data import get_worker_info

from rlhub.errors import UsageError, check_count
from rlhub.replay.index_sampler import Shard

_MOST_WORKERS = 256


def rank_shard(rank: int | None, world_size: int | None) -> Shard:
    """The given rank, or by default that of torch.distributed."""
    if rank is None and world_size is None:
        is_distributed = distributed.is_available() and distributed.is_initialized()
        return Shard(distributed.get_rank(), distributed.get_world_size()) if is_distributed else Shard()
    shard = Shard(check_count("rank", rank, least=0), check_count("world_size", world_size))
    if shard.rank >= shard.ranks:
        raise UsageError(f"rank counts from 0, so it must be below world_size: {rank} is not below {world_size}.")
    return shard


def worker_shard(shard: Shard) -> Shard | None:
    """This process's part of a rank's shard, if it is a `DataLoader` worker."""
    worker = get_worker_info()
    return None if worker is None else Shard(shard.rank, shard.ranks, worker.id, worker.num_workers)


class Passes:
    """Counts a `DataLoader`'s passes in shared memory, since each pass gets fresh copies of the buffer.

    Each worker advances its own slots, and all slots together, so the number of workers may change.
    """

    def __init__(self) -> None:
        self._slots = torch.zeros(_MOST_WORKERS, dtype=torch.int64)
        with suppress(RuntimeError):  # Without shared memory a DataLoader has no workers either.
            self._slots.share_memory_()

    def begin(self, shard: Shard) -> int:
        """The number of passes before this one."""
        before = int(self._slots[shard.worker])
        self._slots[shard.worker :: shard.workers] += 1
        return before

    def clear(self) -> None:
        self._slots.zero_()
