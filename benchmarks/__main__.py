"""python -m benchmarks [SUITE...] [--out FILE]: rlhub beside its peers, in one run."""

import argparse
import contextlib
import importlib
import json
import os
import platform
import tempfile
import warnings
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import rlhub
from benchmarks.harness import WORK, describe

SUITES = ("startup", "conversion", "compression", "sampling", "scaling", "limits", "values", "ope", "updates")
ON_REQUEST = ("full_size", "gpu", "video", "video_floors", "streaming")
PACKAGES = ("torch", "triton", "torchrl", "jax", "d3rlpy", "cpprb", "minari", "scope-rl")


def about_machine(*, with_gpu: bool) -> dict[str, object]:
    """The hardware, and the versions of the packages that are installed. rlhub may be run from its folder."""
    machine: dict[str, object] = {"platform": platform.platform(), "cores": os.cpu_count(), "rlhub": rlhub.__version__}
    for name in PACKAGES:
        with contextlib.suppress(PackageNotFoundError):
            machine[name] = version(name)
    if with_gpu:
        import torch

        if torch.cuda.is_available():
            machine["GPU"] = torch.cuda.get_device_name()
    return machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"by default {', '.join(SUITES)}; or {', '.join(ON_REQUEST)}"
    )
    parser.add_argument("--out", type=Path, help="write the results here, for benchmarks.compare")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - {*SUITES, *ON_REQUEST}:
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    machine = about_machine(with_gpu="gpu" in arguments.suites)
    print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)

    WORK.mkdir(exist_ok=True)
    results = []
    for suite in arguments.suites or SUITES:
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            os.environ.update(RLHUB_HOME=f"{folder}/cache", RLHUB_MIRROR=f"{folder}/mirror")
            for result in importlib.import_module(f"benchmarks.{suite}").run(Path(folder)):
                print(describe(result), flush=True)
                results.append(asdict(result))
                if arguments.out:  # After every result, so that a later failure loses nothing.
                    arguments.out.write_text(json.dumps({"machine": machine, "results": results}, indent=1))


if __name__ == "__main__":
    main()
