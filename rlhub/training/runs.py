"""The run folder. See docs/training.md for its format."""

import json
import math
import os
import platform
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

import filelock
import torch
from torch import Tensor

from rlhub import __version__
from rlhub.dataset.old_entries import corrected
from rlhub.errors import StoreError, check_path, unknown_choice
from rlhub.store.disk import writing_to
from rlhub.store.staging import new_file

FORMAT_VERSION = 1
_DESCRIPTION, _METRICS, _CHECKPOINT, _SUMMARY = "run.json", "metrics.jsonl", "checkpoint.safetensors", "summary.json"
_BEST, _LOCK = "best.safetensors", ".lock"

WEIGHTS, AVERAGES = "algorithm.", "average."
"""How a checkpoint's names begin for the networks' weights, and for their moving averages."""


def versions() -> dict[str, str]:
    found = {name: version(name) for name in ("tensordict", "numpy", "gymnasium")}
    # Only torch itself says which CUDA it was built for.
    return {"python": platform.python_version(), "torch": str(torch.__version__), "rlhub": __version__, **found}


def final_failure(summary: Mapping[str, Any]) -> str | None:
    """What kept the simulator from scoring a finished run's policy, if anything did."""
    last = [failure for failure in summary.get("simulator_failures", ()) if failure["step"] == summary["steps"]]
    return last[-1]["error"] if last and not summary["evaluations"] else None


def _line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = check_path("A run's folder", path)
        self._is_locked = False
        self._run_id: str | None = None

    def lock(self, held: ExitStack) -> None:
        """Keep other runs out of the folder until `held` closes. A process that dies lets go of it."""
        if self._is_locked:
            return
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(filelock.FileLock(self.path / _LOCK, thread_local=False).acquire(timeout=0))
        except filelock.Timeout:
            raise StoreError(
                f"Another run is writing to {self.path}. Wait for it, stop it, or choose another folder."
            ) from None
        except (OSError, NotImplementedError):
            pass  # This file system has no locks.
        self._is_locked = True

    @property
    def holds_run(self) -> bool:
        return (self.path / _DESCRIPTION).is_file()

    @property
    def has_checkpoint(self) -> bool:
        return (self.path / _CHECKPOINT).is_file()

    def check_free(self, *, overwrite: bool) -> None:
        if self.holds_run and not overwrite:
            raise StoreError(
                f"{self.path} already holds a run. Go on with resume=True, replace it with "
                "overwrite=True, or choose another folder."
            )
        if self.path.is_file():
            raise StoreError(f"{self.path} is a file. A run needs a folder.")

    def _replace(self, name: str, data: bytes) -> None:
        with new_file(self.path / name, overwrite=True) as staged:
            staged.write_bytes(data)

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            content: dict[str, Any] = json.loads((self.path / name).read_bytes())
        except (OSError, ValueError) as error:
            raise StoreError(f"{self.path} is not a whole rlhub run: {name} cannot be read ({error}).") from error
        return content

    def begin(self, description: Mapping[str, Any], records: Sequence[Any], *, keeps_checkpoint: bool) -> None:
        """What the new `run.json` would not describe goes first, so that a kill in between leaves nothing wrong."""
        self._run_id = description["id"]
        with writing_to(self.path):
            for name in (_SUMMARY, *([] if keeps_checkpoint else [_BEST, _CHECKPOINT])):
                (self.path / name).unlink(missing_ok=True)
            self._replace(
                _DESCRIPTION, json.dumps({"format_version": FORMAT_VERSION, **description}, indent=1).encode()
            )
            self._replace(_METRICS, b"".join(map(_line, records)))

    def description(self) -> dict[str, Any]:
        described = self._read_json(_DESCRIPTION)
        if described.get("format_version", math.inf) > FORMAT_VERSION:
            raise StoreError(
                f"The run {self.path} has format version {described.get('format_version')}, and this rlhub reads "
                f"up to {FORMAT_VERSION}. Upgrade rlhub."
            )
        return described

    def log(self, record: Mapping[str, Any]) -> None:
        with writing_to(self.path), (self.path / _METRICS).open("ab") as metrics:
            metrics.write(_line(record))

    def metrics(self, most_bytes: int = -1) -> list[dict[str, Any]]:
        """The whole lines."""
        try:
            with (self.path / _METRICS).open("rb") as file:
                return [json.loads(line) for line in file.read(most_bytes).split(b"\n")[:-1]]
        except FileNotFoundError:
            return []
        except (OSError, ValueError) as error:
            raise StoreError(f"{self.path / _METRICS} cannot be read ({error}). Mend it, or delete it.") from error

    def _save(self, name: str, tensors: Mapping[str, Tensor], progress: Mapping[str, Any]) -> None:
        import safetensors.torch  # Here, so that training without a folder, as a benchmark does, needs none.

        # Copies, since safetensors refuses tensors that share memory, as stacked seeds' and tied ones do.
        dense = {
            key: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for key, tensor in tensors.items()
        }
        self._replace(name, safetensors.torch.save(dense, {"progress": json.dumps({**progress, "run": self._run_id})}))

    def _load(self, name: str, prefix: str | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
        import safetensors

        try:
            with safetensors.safe_open(self.path / name, "pt") as file:
                keys = [] if prefix is None else [key for key in file.keys() if key.startswith(prefix)]  # noqa: SIM118 - not a dict
                tensors = {key.removeprefix(prefix): file.get_tensor(key) for key in keys}
                progress = json.loads(file.metadata()["progress"])
        except (OSError, safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
            raise StoreError(
                f"{self.path / name} cannot be read ({error}). The run may not have reached its first "
                "checkpoint, or the file is damaged: train it again, or restore it from a copy."
            ) from error
        if progress.pop("run", None) != self.description().get("id"):  # Earlier releases wrote neither.
            raise StoreError(
                f"{self.path / name} is of another run than the run.json beside it, whose settings and scaling "
                "would give wrong actions. Copy a run's folder whole."
            )
        return tensors, progress

    def save_checkpoint(self, tensors: Mapping[str, Tensor], progress: Mapping[str, Any]) -> None:
        self._save(_CHECKPOINT, tensors, progress)

    def checkpoint(self, prefix: str = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors whose names start with `prefix`, without it, and the run's progress."""
        return self._load(_CHECKPOINT, prefix)

    def saved_step(self) -> int:
        """How many updates the checkpoint has had."""
        return int(self._load(_CHECKPOINT, None)[1]["step"]) if self.has_checkpoint else 0

    def save_best(self, weights: Mapping[str, Tensor], score: Mapping[str, Any]) -> None:
        self._save(_BEST, {WEIGHTS + name: tensor for name, tensor in weights.items()}, score)

    def drop_best(self) -> None:
        with writing_to(self.path):
            (self.path / _BEST).unlink(missing_ok=True)

    def best(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        """The best weights so far, with the metric that says so, its value and their step."""
        return self._load(_BEST, WEIGHTS) if (self.path / _BEST).is_file() else None

    def acting_weights(self, which: str | None = None) -> dict[str, Tensor]:
        """The `last` or the `best` weights, averaged if the run keeps averages. By default, those of its policy."""
        if which not in (None, "last", "best"):
            raise unknown_choice("checkpoint", which, ("last", "best"))
        if (which or self.description().get("policy")) == "best":
            if best := self.best():
                return best[0]
            if which:
                raise StoreError(
                    f"{self.path} has no best checkpoint, which takes a simulator or validation= while training. "
                    "Load the last one."
                )
        return self.checkpoint(WEIGHTS)[0] | self.checkpoint(AVERAGES)[0]

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._replace(_SUMMARY, json.dumps(summary, indent=1).encode())

    def summary(self) -> dict[str, Any] | None:
        return self._read_json(_SUMMARY) if (self.path / _SUMMARY).is_file() else None

    def names_wrong_simulator(self) -> bool:
        """Whether an earlier release has scored the run in a simulator that did not give the data's observations."""
        environment = self.description().get("task", {}).get("environment")
        return bool(corrected(environment) != environment and environment["library"] == "gymnasium")
