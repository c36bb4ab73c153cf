"""The run folder. See docs/training.md for its format."""

import json
import math
import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from rlhub.errors import StoreError
from rlhub.store.disk import writing_to
from rlhub.store.staging import new_file

FORMAT_VERSION = 1
_DESCRIPTION, _METRICS, _CHECKPOINT, _SUMMARY = "run.json", "metrics.jsonl", "checkpoint.safetensors", "summary.json"


def versions() -> dict[str, str]:
    found = {name: version(name) for name in ("rlhub", "tensordict", "numpy", "gymnasium")}
    # Only torch itself says which CUDA it was built for.
    return {"python": platform.python_version(), "torch": str(torch.__version__), **found}


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    @property
    def holds_run(self) -> bool:
        return (self.path / _DESCRIPTION).is_file()

    @property
    def has_checkpoint(self) -> bool:
        return (self.path / _CHECKPOINT).is_file()

    def check_free(self, *, overwrite: bool) -> None:
        if self.holds_run and not overwrite:
            raise StoreError(
                f"{self.path} already holds a run. Go on with it (resume=True, --resume), replace it "
                "(overwrite=True, --overwrite), or choose another folder."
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

    def begin(self, description: Mapping[str, Any], *, metrics_bytes: int | None) -> None:
        """Start afresh, or with `metrics_bytes` go back to the metrics that the checkpoint knows."""
        with writing_to(self.path):
            for name in (_SUMMARY, *([_CHECKPOINT] if metrics_bytes is None else [])):
                (self.path / name).unlink(missing_ok=True)
            self._replace(
                _DESCRIPTION, json.dumps({"format_version": FORMAT_VERSION, **description}, indent=1).encode()
            )
            with (self.path / _METRICS).open("ab") as metrics:
                metrics.truncate(min(metrics.tell(), metrics_bytes or 0))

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
            metrics.write(json.dumps(record).encode() + b"\n")

    def metrics(self) -> list[dict[str, Any]]:
        records = []
        with suppress(FileNotFoundError), (self.path / _METRICS).open("rb") as lines:
            records = [json.loads(line) for line in lines if line.endswith(b"\n")]
        return records

    def save_checkpoint(self, tensors: Mapping[str, Tensor], progress: Mapping[str, Any]) -> None:
        known = {**progress, "metrics_bytes": (self.path / _METRICS).stat().st_size}
        dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        self._replace(_CHECKPOINT, safetensors.torch.save(dense, {"progress": json.dumps(known)}))

    def checkpoint(self, prefix: str = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors whose names start with `prefix`, without it, and the run's progress."""
        try:
            with safetensors.safe_open(self.path / _CHECKPOINT, "pt") as file:
                names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118 - not a dict
                tensors = {name.removeprefix(prefix): file.get_tensor(name) for name in names}
                return tensors, json.loads(file.metadata()["progress"])
        except (OSError, safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
            raise StoreError(
                f"{self.path / _CHECKPOINT} cannot be read ({error}). The run may not have reached its first "
                "checkpoint, or the file is damaged: train it again, or restore it from a copy."
            ) from error

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._replace(_SUMMARY, json.dumps(summary, indent=1).encode())

    def summary(self) -> dict[str, Any] | None:
        return self._read_json(_SUMMARY) if (self.path / _SUMMARY).is_file() else None
