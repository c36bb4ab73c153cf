"""One seed's own part of a run: its folder, its records, its best weights and how it ended."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

from torch import Tensor

from rlhub.errors import RlhubError, import_extra
from rlhub.training.config import Schedule
from rlhub.training.evaluation.early_stopping import EarlyStopping, score_of
from rlhub.training.evaluation.evaluate import Evaluation
from rlhub.training.policy import Policy, agent_of
from rlhub.training.result import Record
from rlhub.training.runs import RunFolder


class SeedRun:
    def __init__(self, number: int, seed: int, folder: RunFolder | None, schedule: Schedule) -> None:
        self.number, self.seed, self.folder = number, seed, folder
        """`number` is its place on the axis of seeds."""
        self.early_stopping = EarlyStopping(schedule)
        self.metrics: list[Record] = []
        self.listeners: list[Callable[[Record], object]] = [self.metrics.append]
        self.metrics_bytes: int | None = None
        """How much of the metrics file the checkpoint covers, if the run was restored from one."""
        self.saved_step: int | None = None
        self.best: dict[str, Any] | None = None
        self.best_weights: dict[str, Tensor] = {}
        self.evaluations: dict[str, Evaluation] = {}
        self.stopped_early = False
        self.summary: dict[str, Any] = {}
        self.outcome: Policy | RlhubError | None = None
        """Its policy once it has finished, or what ended it."""

    def begin(self, description: Mapping[str, Any], held: ExitStack, *, tensorboard: bool) -> None:
        """Start to write to the folder."""
        if self.folder is None:
            return
        board = tensorboard and import_extra("torch.utils.tensorboard", extra="tensorboard", purpose="TensorBoard")
        self.folder.begin(description, metrics_bytes=self.metrics_bytes)
        self.metrics += self.folder.metrics()
        self.listeners.append(self.folder.log)
        if board:
            writer = held.enter_context(
                closing(board.SummaryWriter(self.folder.path, purge_step=(self.saved_step or 0) + 1))
            )
            self.listeners.append(lambda record: [writer.add_scalar(*item, record["step"]) for item in record.items()])

    def emit(self, record: Record) -> None:
        for listener in self.listeners:
            listener(dict(record))

    def judge(self, metric: str, value: float, step: int, policy: Policy) -> None:
        """Take the monitored metric's latest value, and keep the policy's weights if they are the best so far."""
        found = {"metric": metric, "value": value, "step": step}
        self.early_stopping.record(score_of(found))
        if self.best is None or self.best["metric"] != metric or score_of(found) > score_of(self.best):
            self.best, self.best_weights = found, dict(agent_of(policy).algorithm.state_dict())
            if self.folder:
                self.folder.save_best(self.best_weights, found)
