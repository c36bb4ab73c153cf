"""What a user waits for before any data moves, each time in a new process."""

import compileall
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import rlhub
from benchmarks.harness import Result, race
from benchmarks.processes import in_fresh_process

WARM_LOAD = """
import time, rlhub
start = time.perf_counter()
rlhub.load_dataset("pendulum-mixed")
print(time.perf_counter() - start)
"""


def run(_folder: Path) -> Iterator[Result]:
    for folder in ("rlhub", "converters", "datasets_registry"):  # As installing a wheel does.
        compileall.compile_dir(Path(__file__).parents[1] / folder, quiet=1)
    rlhub.load_dataset("pendulum-mixed")
    seconds = statistics.median(in_fresh_process(WARM_LOAD) for _ in range(11))
    yield Result("warm load_dataset, the first in its process", "s", seconds, target="under 50 ms")

    def python(*words: str) -> None:
        subprocess.run([sys.executable, *words], stdout=subprocess.DEVNULL, check=True)

    rivals = {"rlhub": lambda: python("-m", "rlhub", "list"), "floor": lambda: python("-c", "import numpy")}
    yield race("rlhub list", rivals, target="under 0.5 s")
