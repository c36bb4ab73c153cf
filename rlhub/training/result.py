"""What a finished run gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhub.dataset.dataset import Dataset
from rlhub.training.evaluation.evaluate import Evaluation, evaluation_from_json
from rlhub.training.policy import Policy
from rlhub.training.registry import AlgorithmLike
from rlhub.training.runs import RunFolder
from rlhub.training.saved_policy import load_policy

Record = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Run:
    """A finished run."""

    policy: Policy = field(repr=False)
    """It has the last weights, or the best ones of a cloning run with `validation`."""
    path: Path | None
    settings: dict[str, Any] = field(repr=False)
    metrics: list[Record] = field(repr=False)
    """What `metrics.jsonl` holds."""
    evaluations: dict[str, Evaluation] = field(repr=False)
    """The policy's, by split. Empty without a simulator."""
    summary: dict[str, Any]
    _description: dict[str, Any] = field(repr=False, default_factory=dict)
    _datasets: list[Dataset] = field(repr=False, default_factory=list)

    def q(self, observations: Any, actions: Any = None, *, goal: Any = None) -> Any:
        """The learnt value of each row's action, or without `actions` of every discrete one. See `Policy.q`."""
        return self.policy.q(observations, actions, goal=goal)


def load_run(path: Path, algo: AlgorithmLike, encoder: Any, datasets: list[Dataset]) -> Run:
    folder = RunFolder(path)
    described, summary = folder.description(), folder.summary() or {}
    return Run(
        policy=load_policy(path, algo=algo, encoder=encoder),
        path=path,
        settings=described["settings"],
        metrics=folder.metrics(),
        evaluations={split: evaluation_from_json(result) for split, result in summary["evaluations"].items()},
        summary=summary,
        _description=described,
        _datasets=datasets,
    )
