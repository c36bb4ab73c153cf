"""Fuzz rlhub's own parsers with atheris (`pip install atheris`). Any outcome but a result or an RlhubError fails.

python scripts/fuzz.py [--seconds 60] [TARGET...]

A target is a format, whose seeds are the sources that its tests make, or one of the parsers that sit behind a
checksum or a compressor, where changes to a whole file would not reach.
"""

import argparse
import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
WORK = ROOT / "benchmarks" / "work" / "fuzz"
SEEDS = WORK / "seeds"
MOST_SEED_BYTES, MOST_SEEDS = 60_000, 60
# HDF5, Arrow, parquet and video are parsed by their own libraries, which their makers fuzz.
NATIVE_MARKS = (b"\x89HDF", b"PAR1", b"ARROW1", b"ftyp")

Target = tuple[Callable[[bytes], object], list[bytes]]


def keeping_seeds(seeds: Path, *, but_not: Path) -> Callable:
    from rlhub.cache import size_of
    from rlhub.converting import fill

    def fill_and_keep(folder, request):
        manifest, source = fill(folder, request), request.path
        if (
            source
            and not source.is_relative_to(but_not)
            and (size_of(source) or source.stat().st_size) < MOST_SEED_BYTES
        ):
            seed = seeds / manifest["provenance"]["converter"]["name"] / manifest["digest"][:12]
            if not seed.exists():
                (seed / "source").mkdir(parents=True)
                (shutil.copytree if source.is_dir() else shutil.copy)(source, seed / "source" / source.name)
                (seed / "options.json").write_text(json.dumps(request.options))
        return manifest

    return fill_and_keep


def changed_files(slots: list[tuple[Path, Path]], read: Callable[[Path], object]) -> Target:
    """An input is one byte that picks a file, and that file's new content."""
    originals = [file.read_bytes() for _, file in slots]

    def attempt(data: bytes) -> None:
        number = int.from_bytes(data[:1]) % len(slots)
        source, file = slots[number]
        file.write_bytes(data[1:])
        try:
            read(source)
        finally:
            file.write_bytes(originals[number])

    return attempt, [bytes([number]) + content for number, content in enumerate(originals)]


def format_target(name: str, scratch: Path) -> Target:
    from rlhub import loading, request

    slots, options = [], {}
    for seed in sorted(shutil.copytree(SEEDS / name, scratch / "seeds").iterdir())[:MOST_SEEDS]:
        (source,) = (seed / "source").iterdir()
        options[source] = json.loads((seed / "options.json").read_text())
        files = [file for file in sorted((seed / "source").rglob("*")) if file.is_file()]
        slots += [(source, file) for file in files if not any(mark in file.read_bytes()[:12] for mark in NATIVE_MARKS)]
    slots.sort(key=lambda slot: hashlib.sha256(str(slot[1].relative_to(scratch)).encode()).digest())

    def read(source: Path) -> None:
        loading.convert(request.resolve(source, options[source]), scratch / "store", overwrite=True).to_numpy()

    return changed_files(slots[:256], read)


def inner_target(name: str, scratch: Path) -> Target:
    import numpy as np

    import rlhub
    from rlhub.pins import read_lock
    from rlhub.reading import archives, npy, pickles, table_cells, tf_example

    from support.episodes import rich_episode
    from support.files import npy_bytes, tar_bytes
    from support.procgen import procgen_episode, procgen_members

    episode = procgen_episode(2, side=2)
    match name:
        case "unpickler":
            return pickles.load_pickle, [pickle.dumps([episode, {1, (2.5, b"x")}], level) for level in range(6)]
        case "npy":
            return npy.load_npy, [npy_bytes(episode), npy_bytes(np.ones((2, 3), ">f4").T)]
        case "tar":
            members = procgen_members([episode]) | {"é" * 120: b"x", "inner.tar": tar_bytes({"a": b"b"})}
            return lambda data: list(archives.tar_members((part for part in [data]), "", bool)), [tar_bytes(members)]
        case "tf-example":
            lists = (b"\n\x04\n\x02hi", b"\x12\x06\n\x04\0\0\x80?", b"\x1a\x05\n\x03\x01\xac\x02")
            entries = [b"\n\x01%c\x12%c%s" % (97 + n, len(values), values) for n, values in enumerate(lists)]
            features = b"".join(b"\n%c%s" % (len(entry), entry) for entry in entries)
            return lambda data: (tf_example.first_key(data), dict(tf_example.Example(data))), [
                b"\n%c%s" % (len(features), features)
            ]
        case "cells":
            texts = [
                b"1,5\n2",
                b"[[1. 2.] [3 nan]]\n[[1, 2], [3, 4]]",
                b"TRUE\n\nfalse",
                b"array([1e3], dtype=float32)",
            ]
            return lambda data: table_cells.parsed(
                data.decode(errors="replace").split("\n"), table_cells.Notation(None)
            ), texts
        case "lock":
            file = Path(shutil.copy(ROOT / "tests/released/1/rlhub.lock", scratch))
            return changed_files([(file, file)], read_lock)
    store = rlhub.from_episodes([rich_episode(0, 2)], scratch / "store").path
    files = [store / "rlhub.json", *(store / "episodes").glob("*.memmap")]
    return changed_files(
        [(store, file) for file in files], lambda path: (repr(data := rlhub.load_dataset(path)), data[:])
    )


INNER = ("unpickler", "npy", "tar", "tf-example", "cells", "lock", "manifest")


def fuzz(name: str, seconds: int, scratch: Path) -> None:
    import atheris

    os.environ.update(RLHUB_HOME=str(scratch / "cache"), RLHUB_OFFLINE="1")
    os.fsync = lambda _: None
    warnings.simplefilter("ignore")
    sys.path.append(str(ROOT / "tests"))
    import rlhub

    attempt, seeds = (inner_target if name in INNER else format_target)(name, scratch)
    (corpus := scratch / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
        with suppress(rlhub.RlhubError):
            attempt(seed)  # Also imports what is to be instrumented.
    instrument(atheris)

    def one_input(data: bytes) -> None:
        with suppress(rlhub.RlhubError):
            attempt(data)

    if seeds:
        limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=3000", f"-artifact_prefix={WORK}/{name}-"]
        atheris.Setup([sys.argv[0], str(corpus), *limits], atheris.instrument_func(one_input))
        atheris.Fuzz()


def instrument(atheris) -> None:
    """atheris' import hook does not see through an editable install, so loaded functions are patched."""
    import gc
    import types

    for function in [item for item in gc.get_objects() if type(item) is types.FunctionType]:
        is_ours = function.__code__.co_filename.startswith((str(ROOT / "rlhub"), str(ROOT / "converters")))
        if is_ours and "<locals>" not in function.__code__.co_qualname:
            atheris.instrument_func(function)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.scratch:
        return fuzz(*arguments.targets, arguments.seconds, arguments.scratch)
    if not SEEDS.exists():
        tests = [sys.executable, "-m", "pytest", "-q", "tests/formats", "tests/sharing/test_export.py"]
        subprocess.run(tests, cwd=ROOT, env=os.environ | {"RLHUB_FUZZ_SEEDS": str(SEEDS)}, check=True)
    failures = 0
    for name in arguments.targets or [*INNER, *sorted(os.listdir(SEEDS))]:
        with tempfile.TemporaryDirectory() as scratch, (WORK / f"{name}.log").open("w+", errors="replace") as log:
            command = [sys.executable, __file__, name, f"--seconds={arguments.seconds}", f"--scratch={scratch}"]
            failed = subprocess.run(command, stdout=log, stderr=log, check=False).returncode != 0
            log.seek(0)
            done = next((line.strip() for line in log if line.startswith("Done")), "only other libraries' files")
        print(f"{name:16} {f'FAILED: see {log.name}' if failed else done}", flush=True)
        failures += failed
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
