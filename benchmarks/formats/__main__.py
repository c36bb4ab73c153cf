"""python -m benchmarks.formats [WORD...]: run the cases whose names hold one of the words."""

import gc
import hashlib
import importlib
import os
import pkgutil
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import rlhub
from benchmarks import formats
from benchmarks.harness import WORK, seconds
from rlhub.store.cache import size_of

ROUNDS = 5
LINE = "{:34}{:>10}{:>10}{:>10}{:>10}{:>16}{:>8}"


def only_store(path: Path, size: int) -> None:
    """What any store of this size costs besides decoding: writing, hashing and flushing its bytes, on one thread."""
    piece, digest = memoryview(b"\1" * (2 << 20)), hashlib.sha256()
    with path.open("wb", buffering=0) as file:
        for start in range(0, size, len(piece)):
            file.write(piece[: size - start])
            digest.update(piece[: size - start])
        os.fsync(file.fileno())


def measure(case: formats.Case, folder: Path) -> str:
    (folder / "source").mkdir()
    source, rounds = case.make(folder / "source"), []
    for _ in range(1 + ROUNDS):  # The first round warms imports and the page cache.
        with tempfile.TemporaryDirectory(dir=folder) as home:
            os.environ["RLHUB_HOME"] = home
            os.sync()
            gc.freeze()  # Or a collection would walk the peers' modules.
            times = [seconds(case.decode, source), seconds(rlhub.load_dataset, source, **case.options)]
            steps, size = len(rlhub.load_dataset(source, **case.options)), size_of(Path(home))
        os.sync()
        rounds.append([*times, seconds(only_store, folder / "bytes", size)])
        (folder / "bytes").unlink()
    decode, convert, store = map(statistics.median, zip(*rounds[1:], strict=True))
    shown = (f"{value:.2f} s" for value in (decode, store, convert))
    return LINE.format(case.name, f"{steps:,}", *shown, f"{steps / convert:,.0f}", f"{convert / decode:.2f}")


def main(words: list[str]) -> None:
    warnings.simplefilter("ignore", rlhub.errors.DataWarning)
    WORK.mkdir(exist_ok=True)
    names = [module.name for module in pkgutil.iter_modules(formats.__path__) if not module.name.startswith("_")]
    cases = [case for name in names for case in importlib.import_module(f"benchmarks.formats.{name}").CASES]
    print(LINE.format("format", "steps", "decode", "store", "convert", "steps a second", "ratio"))
    for case in cases:
        if not words or any(word in case.name for word in words):
            with tempfile.TemporaryDirectory(dir=WORK) as folder:
                print(measure(case, Path(folder)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
