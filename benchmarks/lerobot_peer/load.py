"""lerobot's loader, on request: each line of input names its settings, and is answered once their batches are there.

A turn is one epoch of a `DataLoader`. So its workers begin idle and end idle, and take no time from a rival's turn.
"""

import json
import multiprocessing
import sys
from functools import cache

from lerobot.datasets import LeRobotDataset, LeRobotDatasetMetadata
from torch.utils.data import DataLoader, RandomSampler


@cache
def loader(*, root: str, history: int, batch_size: int, batches: int, workers: int) -> DataLoader:
    meta = LeRobotDatasetMetadata("local/recording", root)
    offsets = [step / meta.fps for step in range(1 - history, 1)]
    observed = [key for key in meta.features if key.startswith("observation")]
    dataset = LeRobotDataset(
        "local/recording",
        root,
        delta_timestamps=dict.fromkeys(observed, offsets) if history > 1 else None,
        video_backend="torchcodec",
        return_uint8=True,
    )
    return DataLoader(
        dataset,
        batch_size,
        sampler=RandomSampler(dataset, replacement=True, num_samples=batch_size * batches),
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="forkserver" if workers else None,  # Lance does not survive a plain fork.
    )


def main() -> None:
    multiprocessing.set_forkserver_preload(["lerobot.datasets"])
    for line in sys.stdin:
        batches = loader(**json.loads(line))
        cameras = batches.dataset.meta.camera_keys
        print(sum(batch[key].nbytes for batch in batches for key in cameras), flush=True)


if __name__ == "__main__":
    main()
