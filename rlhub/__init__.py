"""Offline-RL datasets with one line: exact values, memory-mapped stores, fast batches and a trainer."""

import importlib
from typing import TYPE_CHECKING, Any

from rlhub import errors
from rlhub.dataset.dataset import Dataset, concat
from rlhub.errors import RlhubError
from rlhub.loading.from_memory import from_arrays, from_episodes
from rlhub.loading.load import load_dataset
from rlhub.loading.registry import list_datasets

if TYPE_CHECKING:
    from rlhub import algorithms, samplers, values
    from rlhub.checking.check import check
    from rlhub.checking.finding import Finding
    from rlhub.core.timers import Timers
    from rlhub.off_policy.fqe import fqe
    from rlhub.off_policy.ope import ope
    from rlhub.off_policy.results import Estimate, OffPolicyResult, Ranking
    from rlhub.recording.wrappers import record
    from rlhub.replay.buffer import ReplayBuffer
    from rlhub.replay.online import OnlineBuffer
    from rlhub.reporting.report import report
    from rlhub.sharing.export import export
    from rlhub.sharing.push import push
    from rlhub.sweeps.result import Sweep
    from rlhub.sweeps.sweep import sweep
    from rlhub.training.evaluation.evaluate import Evaluation, evaluate
    from rlhub.training.finetune import finetune
    from rlhub.training.policy import Policy
    from rlhub.training.result import Run
    from rlhub.training.saved_policy import load_policy
    from rlhub.training.trainer import train

__version__ = "0.1.0"

__all__ = [
    "Dataset",
    "Estimate",
    "Evaluation",
    "Finding",
    "OffPolicyResult",
    "OnlineBuffer",
    "Policy",
    "Ranking",
    "ReplayBuffer",
    "RlhubError",
    "Run",
    "Sweep",
    "Timers",
    "algorithms",
    "check",
    "concat",
    "errors",
    "evaluate",
    "export",
    "finetune",
    "fqe",
    "from_arrays",
    "from_episodes",
    "list_datasets",
    "load_dataset",
    "load_policy",
    "ope",
    "push",
    "record",
    "report",
    "samplers",
    "sweep",
    "train",
    "values",
]

# Most of these need torch, which takes seconds to import, so they load on first use.
_LAZY = {
    "Estimate": "rlhub.off_policy.results",
    "Evaluation": "rlhub.training.evaluation.evaluate",
    "Finding": "rlhub.checking.finding",
    "OffPolicyResult": "rlhub.off_policy.results",
    "OnlineBuffer": "rlhub.replay.online",
    "Policy": "rlhub.training.policy",
    "Ranking": "rlhub.off_policy.results",
    "ReplayBuffer": "rlhub.replay.buffer",
    "Run": "rlhub.training.result",
    "Sweep": "rlhub.sweeps.result",
    "Timers": "rlhub.core.timers",
    "check": "rlhub.checking.check",
    "evaluate": "rlhub.training.evaluation.evaluate",
    "export": "rlhub.sharing.export",
    "finetune": "rlhub.training.finetune",
    "fqe": "rlhub.off_policy.fqe",
    "load_policy": "rlhub.training.saved_policy",
    "ope": "rlhub.off_policy.ope",
    "push": "rlhub.sharing.push",
    "record": "rlhub.recording.wrappers",
    "report": "rlhub.reporting.report",
    "sweep": "rlhub.sweeps.sweep",
    "train": "rlhub.training.trainer",
}

if not TYPE_CHECKING:  # Otherwise a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name in ("algorithms", "samplers", "values"):
            return importlib.import_module(f"rlhub.{name}")
        if name in _LAZY:
            return getattr(importlib.import_module(_LAZY[name]), name)
        raise AttributeError(f"module 'rlhub' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
