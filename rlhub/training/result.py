"""What a finished run gives back."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhub.dataset.dataset import Dataset
from rlhub.errors import UsageError
from rlhub.training.evaluation.evaluate import Evaluation, evaluation_from_json
from rlhub.training.policy import Policy, agent_of
from rlhub.training.registry import AlgorithmLike
from rlhub.training.runs import RunFolder
from rlhub.training.saved_policy import SavedRun, load_policy, note_data

Record = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Run:
    """A finished run, from `train`, `finetune` or a sweep.

    Example:
        >>> import rlhub
        >>> run = rlhub.train("pendulum-mixed", "iql", steps=5, eval_episodes=1)
        >>> run.settings["expectile"], run.summary["steps"], list(run.evaluations)
        (0.7, 5, ['test'])
    """

    policy: Policy = field(repr=False)
    """It has the last weights, or the best ones of a cloning run with `validation`."""
    path: Path | None
    """Its folder, if it has one."""
    settings: dict[str, Any] = field(repr=False)
    """Every setting, as the run used it."""
    metrics: list[Record] = field(repr=False)
    """What `metrics.jsonl` holds."""
    evaluations: dict[str, Evaluation] = field(repr=False)
    """The policy's, by split. Empty without a simulator, or if it failed."""
    summary: dict[str, Any]
    """What `summary.json` holds."""
    _saved: SavedRun = field(repr=False)

    def q(
        self, observations: Any, actions: Any = None, *, info: Any = None, goal: Any = None, labels: bool = False
    ) -> Any:
        """The learnt value of each row's action, or without `actions` of every discrete one. See `Policy.q`."""
        return self.policy.q(observations, actions, info=info, goal=goal, labels=labels)


def in_memory(policy: Policy, path: Path | None, description: dict[str, Any], datasets: list[Dataset]) -> SavedRun:
    note_data(policy, description)
    algorithm = agent_of(policy).algorithm
    return SavedRun(str(path or "that was given"), description, algorithm.state_dict(), algorithm, datasets)


def saved_run(run: Run | str | os.PathLike[str]) -> SavedRun:
    if isinstance(run, Run):
        return run._saved  # noqa: SLF001 - users need not see it
    if not isinstance(run, str | os.PathLike):
        raise UsageError(f"A run to start from is what train returned, or its folder, not {run!r:.60}.")
    return SavedRun.read(run)


def load_run(path: Path, algo: AlgorithmLike, encoder: Any, datasets: list[Dataset]) -> Run:
    folder = RunFolder(path)
    described, summary = folder.description(), folder.summary() or {}
    policy = load_policy(path, algo=algo, encoder=encoder)
    return Run(
        policy=policy,
        path=path,
        settings=described["settings"],
        metrics=folder.metrics(),
        evaluations={split: evaluation_from_json(result) for split, result in summary["evaluations"].items()},
        summary=summary,
        _saved=in_memory(policy, path, described, datasets),
    )
