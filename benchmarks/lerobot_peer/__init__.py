"""Programs for lerobot's own interpreter, which has no rlhub, and how to start them. `make lerobot` installs it."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import WORK

_PROJECT = Path(__file__).parents[2]


def start(program: str, *arguments: object, **streams: int) -> subprocess.Popen[str]:
    python = Path(os.environ.get("RLHUB_LEROBOT_PYTHON") or _PROJECT / ".lerobot/bin/python")
    if not python.exists():
        sys.exit(f"{python} is missing. Run `make lerobot`, or name lerobot's interpreter in RLHUB_LEROBOT_PYTHON.")
    words = [str(python), "-m", f"benchmarks.lerobot_peer.{program}", *map(str, arguments)]
    settings = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(WORK / "huggingface")}
    return subprocess.Popen(words, cwd=_PROJECT, env=settings, text=True, **streams)


def recording(name: str) -> Path:
    """One of the datasets of `record`. The first call makes them all, in about two minutes."""
    folder = WORK / "lerobot"
    if not (folder / name).exists() and start("record", folder).wait():
        sys.exit("lerobot could not record the datasets.")
    return folder / name
