"""Ten times the steps: the time for a batch, and the private memory for each further step."""

import pickle
from collections.abc import Iterator
from pathlib import Path

import rlhub
from benchmarks import data
from benchmarks.harness import Result, race
from benchmarks.processes import PRIVATE_BYTES, in_fresh_process
from rlhub.samplers import Epochs, Prioritized, Slices, Uniform

CASES = ((Uniform(), 256, 16), (Epochs(), 256, 16), (Slices(32), 8, 16), (Prioritized(), 256, 32))
"""A sampler, its batch size, and the private bytes that it may take for each step."""

MEMORY = f"""{PRIVATE_BYTES}
import pickle, sys, rlhub
buffer = rlhub.ReplayBuffer(rlhub.load_dataset(sys.argv[1]), 8, sampler=pickle.loads(bytes.fromhex(sys.argv[2])))
for _ in range(1000):
    buffer.sample()
print(private_bytes())
"""


def run(folder: Path) -> Iterator[Result]:
    small, large = (data.vectors(folder / str(steps), steps) for steps in (1_000_000, 10_000_000))
    for sampler, size, allowed in CASES:
        name, pickled = type(sampler).__name__, pickle.dumps(sampler).hex()
        buffers = [rlhub.ReplayBuffer(dataset, size, sampler=sampler) for dataset in (large, small)]
        rivals = dict(zip(("rlhub", "on 1M steps"), (buffer.sample for buffer in buffers), strict=True))
        yield race(f"{name} on 10M steps", rivals, target="at most twice the time on 1M")
        more = in_fresh_process(MEMORY, large.path, pickled) - in_fresh_process(MEMORY, small.path, pickled)
        yield Result(
            f"{name}, private memory", "B a step", more / (len(large) - len(small)), target=f"at most {allowed}"
        )
