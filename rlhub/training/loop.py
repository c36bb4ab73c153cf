"""The training loop: updates, and between them logs, evaluations, checkpoints and stops."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlhub.errors import TrainingError
from rlhub.progress import logger, progress_bar
from rlhub.replay.buffer import ReplayBuffer
from rlhub.timers import Timers
from rlhub.training.compile import Updater
from rlhub.training.config import Schedule
from rlhub.training.distributed import Team, caught_signals
from rlhub.training.evaluation.early_stopping import Judge, generalisation_gap
from rlhub.training.evaluation.rollout import Evaluation
from rlhub.training.learner import Learner
from rlhub.training.policy import Policy
from rlhub.training.runs import RunFolder

Record = dict[str, Any]
PHASES = ("sampling", "transfer", "update", "evaluation", "checkpointing")

_AGREE_EVERY = 10


@dataclass(kw_only=True)
class Loop:
    learner: Learner
    updater: Updater
    buffer: ReplayBuffer
    policy: Policy
    judge: Judge
    schedule: Schedule
    team: Team
    timers: Timers
    folder: RunFolder | None
    listeners: Sequence[Callable[[Record], object]]
    step: int = 0
    saved_step: int | None = None
    evaluations: dict[str, Evaluation] = field(default_factory=dict)
    stopped_early: bool = False

    def restore(self, folder: RunFolder) -> int:
        """Go back to the folder's checkpoint, and return how much of the metrics file that covers."""
        tensors, progress = folder.checkpoint()
        self.learner.load_state_dict(tensors)
        self.buffer.load_state_dict(progress["buffer"])
        self.step = self.saved_step = progress["step"]
        self.judge.state, self.timers.seconds = progress["judge"], progress["seconds"]
        self.stopped_early = self.judge.is_out_of_patience
        return int(progress["metrics_bytes"])

    def run(self) -> None:
        steps, schedule = self.learner.steps, self.schedule
        self._last_log = self.step, time.perf_counter()
        bar = progress_bar("Training", steps, " updates", initial=self.step, show=self.team.leads)
        with caught_signals() as signals, bar:
            while self.step < steps and not self.stopped_early:
                batch = self.buffer.sample()
                with self.timers("update"):
                    self.updater(batch, self.step)
                self.step += 1
                bar.update()
                if self.step % schedule.log_every == 0 or self.step == steps:
                    self._log()
                if self.judge.splits and self.step % (schedule.eval_every or steps) == 0 and self.step < steps:
                    self._evaluate(is_final=False)
                    bar.set_postfix({split: f"{result.mean:.1f}" for split, result in self.evaluations.items()})
                if self.step % schedule.checkpoint_every == 0:
                    self._save()
                if self.team.size == 1 or self.step % _AGREE_EVERY == 0:
                    self._stop_if(self.team.largest(max(signals, default=0)))
            self._save()
            self._stop_if(self.team.largest(max(signals, default=0)))
        if self.judge.splits:
            self._evaluate(is_final=True)

    def _stop_if(self, number: int) -> None:
        if not number:
            return
        self._save()
        if self.folder and self.team.leads:
            logger.warning(
                "Stopped at step %d and saved to %s. Go on with resume=True (--resume).", self.step, self.folder.path
            )
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _check_finite(self) -> None:
        try:
            with self.timers("update"):  # Here the host first waits for the device's queued updates.
                self.learner.check_finite()
        except TrainingError as error:
            kept = f"The checkpoint of step {self.saved_step} is kept." if self.saved_step is not None else ""
            raise TrainingError(
                f"{error}. Look for NaN in the data, or lower learning_rate or reward_scale. {kept}"
            ) from None

    def _emit(self, values: Record) -> None:
        record = {"step": self.step, **values}
        if self.team.leads:
            for listener in self.listeners:
                listener(dict(record))

    def _log(self) -> None:
        self._check_finite()
        (since_step, since), now = self._last_log, time.perf_counter()
        self._last_log = self.step, now
        seconds = {f"seconds/{phase}": self.timers.seconds.get(phase, 0.0) for phase in PHASES}
        self._emit(
            {**self.learner.take_means(), "updates_per_second": (self.step - since_step) / (now - since), **seconds}
        )

    def _evaluate(self, *, is_final: bool) -> None:
        self._check_finite()
        if self.team.leads:
            with self.timers("evaluation"):
                self.evaluations = self.judge.evaluate(self.policy, is_final=is_final)
            self.judge.record(self.evaluations, self.step)
            values = {f"{split}/return": result.mean for split, result in self.evaluations.items()}
            others = {f"{split}/normalized": result.normalized for split, result in self.evaluations.items()}
            others["generalisation_gap"] = generalisation_gap(self.evaluations)
            self._emit(values | {name: value for name, value in others.items() if value is not None})
        if not is_final:
            self.stopped_early = bool(self.team.largest(self.judge.is_out_of_patience))

    def _save(self) -> None:
        self._check_finite()
        if self.folder and self.saved_step != self.step:
            with self.timers("checkpointing"):
                progress = {"step": self.step, "buffer": self.buffer.state_dict(), "judge": self.judge.state}
                if self.team.leads:
                    self.folder.save_checkpoint(self.learner.state_dict(), progress | {"seconds": self.timers.seconds})
            self.saved_step = self.step
