"""What the user asked to train, with its arguments checked."""

import copy
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch

from rlhub.dataset.concat import concatenated
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.errors import UsageError, check_flag, check_text
from rlhub.loading.data_frames import refuse_data_frame
from rlhub.loading.load import load_dataset
from rlhub.replay.transforms import Transform
from rlhub.samplers import Sampler
from rlhub.training.config import CUSTOM
from rlhub.training.evaluation.vector_envs import EnvLike, environment_of
from rlhub.training.registry import AlgorithmLike
from rlhub.training.result import Record, Run, saved_run
from rlhub.training.saved_policy import SavedRun

DatasetLike: TypeAlias = Dataset | str | os.PathLike[str]
RunLike: TypeAlias = Run | str | os.PathLike[str]


def as_datasets(given: DatasetLike | Sequence[DatasetLike]) -> list[Dataset]:
    several = list(given) if isinstance(given, list | tuple) else [given]
    for item in several:
        refuse_data_frame(item, "Training")
    if not several or not all(isinstance(item, Dataset | str | os.PathLike) for item in several):
        raise UsageError(f"Training takes a dataset, its id or its path, or a list of those, not {given!r:.60}.")
    return [item if isinstance(item, Dataset) else load_dataset(item) for item in several]  # type: ignore[arg-type]


def as_share(given: Any) -> float | None:
    """A number, also if it was typed as text."""
    try:
        return float(given) if isinstance(given, Real | str) and not isinstance(given, bool) else None
    except ValueError:
        return None


@dataclass(frozen=True, kw_only=True)
class Job:
    """The arguments of `train`, but for the seed and the folder."""

    datasets: list[Dataset]
    algo: AlgorithmLike
    settings: Mapping[str, Any] = field(default_factory=dict)
    env: EnvLike = None
    resume: bool = False
    overwrite: bool = False
    preset: str | None = None
    device: str | torch.device | None = None
    callback: Callable[[Record], object] | None = None
    tensorboard: bool = False
    weights: Sequence[float] | None = None
    sampler: Sampler | None = None
    transform: Transform | None = None
    validation: float | DatasetLike | None = None
    init_from: RunLike | None = None
    offline_share: float | None = None
    """Set only for fine-tuning."""

    def __post_init__(self) -> None:
        if not (self.callback is None or callable(self.callback)):
            raise UsageError(f"callback must be a function that takes a record, not {self.callback!r:.60}.")
        for name in ("resume", "overwrite", "tensorboard"):
            check_flag(name, getattr(self, name))
        if self.preset is not None:
            check_text("preset", self.preset)
        if self.env is not None:
            environment_of(self.env, None)

    def with_seed(self, seed: int) -> "Job":
        """It shares the datasets and the run that this one has loaded."""
        _ = self.dataset, self.held_out, self.start
        return self._with("settings", {**self.settings, "seed": seed})

    def with_algorithm(self, algo: AlgorithmLike) -> "Job":
        return self._with("algo", algo)

    def _with(self, name: str, value: Any) -> "Job":
        """Unlike `dataclasses.replace`, it keeps what has been loaded and joined."""
        job = copy.copy(self)
        object.__setattr__(job, name, value)
        return job

    @cached_property
    def dataset(self) -> Dataset:
        """All of the data, end to end, to describe it. What training leaves out is said where it joins them."""
        views = [view_behind(dataset) for dataset in self.datasets]
        return self.datasets[0] if len(views) == 1 else Dataset(concatenated(views, warns=False))

    @cached_property
    def held_out(self) -> float | Dataset | None:
        if self.validation is None:
            return None
        share = as_share(self.validation)
        if share is not None and 0 < share < 1:
            return share
        if share is not None or not isinstance(self.validation, Dataset | str | os.PathLike):
            raise UsageError(
                f"validation is a share of the episodes between 0 and 1, or a dataset, not {self.validation!r:.60}."
            )
        return as_datasets(self.validation)[0]

    @cached_property
    def start(self) -> SavedRun | None:
        return None if self.init_from is None else saved_run(self.init_from)

    @property
    def inputs(self) -> dict[str, Any]:
        """The arguments that are no settings, and that a resumed run must share, as JSON."""
        weights = np.ravel(np.array(self.weights, object))
        shares = None if self.weights is None else [as_share(weight) for weight in weights]
        if shares is not None and (None in shares or len(shares) != len(self.datasets)):
            raise UsageError(f"weights needs one number for each dataset, so {len(self.datasets)}, not {self.weights}.")
        return {
            "weights": shares,
            "sampler": None if self.sampler is None else re.sub(r" at 0x\w+", "", repr(self.sampler)),
            "transform": None if self.transform is None else CUSTOM,
            "validation": self.held_out.digest if isinstance(self.held_out, Dataset) else self.held_out,
            "offline_share": self.offline_share,
        }
