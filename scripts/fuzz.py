"""Fuzz rlhub's own parsers with atheris (`pip install atheris`). Any outcome but a result or an RlhubError fails.

python scripts/fuzz.py [--seconds 60] [TARGET...]

A target is a format, whose seeds are the sources that its tests make, or one of `INNER` in fuzz_targets.py.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import types
import warnings
from contextlib import suppress
from pathlib import Path

from fuzz_targets import INNER, ROOT, SEEDS, WORK, format_target, inner_target

import rlhub


def fuzz(name: str, seconds: int, scratch: Path) -> None:
    import atheris

    os.environ.update(RLHUB_HOME=str(scratch / "cache"), RLHUB_OFFLINE="1")
    os.fsync = lambda _: None
    warnings.simplefilter("ignore")
    sys.path.append(str(ROOT / "tests"))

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


def instrument(atheris: types.ModuleType) -> None:
    """atheris' import hook does not see through an editable install, so loaded functions are patched."""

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
