"""The training loop: updates, and between them logs, evaluations, checkpoints and stops."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rlhub.core.progress import logger, progress_bar
from rlhub.core.timers import Timers
from rlhub.errors import StoreError, TrainingError, UsageError
from rlhub.training.config import Schedule
from rlhub.training.distributed import DistributedContext
from rlhub.training.evaluation.early_stopping import is_score
from rlhub.training.evaluation.evaluate import generalisation_gap
from rlhub.training.evaluation.evaluator import Evaluator
from rlhub.training.online import OnlineFeed
from rlhub.training.policy import Policy, agent_of
from rlhub.training.preprocess import RewardScaling
from rlhub.training.result import Record
from rlhub.training.seed_run import SeedRun
from rlhub.training.signals import caught_signals
from rlhub.training.updater import Updater

PHASES = ("sampling", "transfer", "update", "evaluation", "checkpointing")

# Signals are heard between calls of the updater. Ranks must agree on its length, so theirs cannot follow the clock.
_SECONDS_A_CALL = 0.25
_UPDATES_A_CALL_ON_RANKS = 10


@dataclass(kw_only=True)
class Loop:
    """All seeds take every update. One that has stopped or failed is only no longer looked at."""

    updater: Updater
    runs: list[SeedRun]
    evaluator: Evaluator
    schedule: Schedule
    steps: int
    scaling: RewardScaling
    monitor: str | None
    acts_with_best: bool
    context: DistributedContext
    timers: Timers
    step: int = 0

    def __post_init__(self) -> None:
        self.learner, self.feed = self.updater.learner, self.updater.feed
        self._seconds_an_update = math.inf

    @property
    def _active(self) -> list[SeedRun]:
        return [run for run in self.runs if run.outcome is None]

    def restore(self, run: SeedRun) -> None:
        """Go back to a seed's checkpoint. All seeds' must be of one step."""
        assert run.folder is not None
        tensors, progress = run.folder.checkpoint()
        try:
            self.learner.load_state_dict(run.number, tensors)
        except (LookupError, RuntimeError) as error:
            raise StoreError(
                f"The checkpoint in {run.folder.path} is of other networks than the algorithm now has "
                f"({error!r:.200}). Put them back, or start again with overwrite=True (--overwrite)."
            ) from error
        self.feed.load_state(run.number, tensors, progress["buffer"])
        self.learner.metrics.load_state(run.number, progress.get("metric_sums", ()))
        self.step = run.saved_step = progress["step"]
        run.early_stopping.state, run.metrics_bytes = progress["judge"], progress["metrics_bytes"]
        run.best_weights, run.best = run.folder.best() or ({}, None)
        self.timers.seconds = progress["seconds"]

    def run(self, on_finish: Callable[[SeedRun], None]) -> None:
        """`on_finish` gets each seed that ends well, at the step where it does."""
        self._on_finish = on_finish
        self._last_log = self.step, time.perf_counter()
        bar = progress_bar("Training", self.steps, " updates", initial=self.step, show=self.context.is_main_process)
        with caught_signals() as signals, bar:
            self._stop_early()
            while self.step < self.steps and self._active:
                self._play_if_due()
                bar.update(self._update())
                self._between_updates()
                bar.set_postfix(self._latest_returns(), refresh=False)
                self._stop_if(self.context.all_reduce_max(max(signals, default=0)))
            self._save(self._active)
            self._stop_if(self.context.all_reduce_max(max(signals, default=0)))
        self._finish(self._active)

    def _intervals(self) -> list[int]:
        schedule, evaluator = self.schedule, self.evaluator
        optional = (evaluator.splits and schedule.eval_every, evaluator.validates and schedule.validate_every)
        return [schedule.log_every, schedule.checkpoint_every, self.steps, *(every for every in optional if every)]

    def _update(self) -> int:
        """Take updates up to the next thing that the host must do, and return how many."""
        count = min(self.feed.available(self.step), *(every - self.step % every for every in self._intervals()))
        if not self.updater.uses_graphs:
            fitting = max(1, int(_SECONDS_A_CALL / self._seconds_an_update))
            count = min(count, fitting if self.context.world_size == 1 else _UPDATES_A_CALL_ON_RANKS)
        start = time.perf_counter()
        self.updater.run(self.step, count)
        self._seconds_an_update = max(time.perf_counter() - start, 1e-9) / count
        self.step += count
        return count

    def _is_due(self, every: int | None) -> bool:
        return every is not None and self.step % every == 0

    def _between_updates(self) -> None:
        schedule, is_over = self.schedule, self.step == self.steps
        if self._is_due(schedule.log_every) or is_over:
            self._log()
        validates = self.evaluator.validates and self._is_due(schedule.validate_every)
        plays = bool(self.evaluator.splits) and self._is_due(schedule.eval_every)
        if (validates or plays) and not is_over:
            runs = self._finite(self._active)
            if runs and self.context.is_main_process:
                policies = [self._policy(run) for run in runs]
                if validates:
                    self._validate(runs, policies)
                if plays:
                    self._evaluate(runs, policies, is_final=False)
            self._stop_early()
        if self._is_due(schedule.checkpoint_every):
            self._save(self._active)

    def _policy(self, run: SeedRun) -> Policy:
        return Policy(self.learner.snapshot(run.number), self.scaling, self.schedule.action_scale)

    def _latest_returns(self) -> dict[str, str]:
        results = [run.evaluations for run in self.runs if run.evaluations]
        splits = [split for split in self.evaluator.splits if results and all(split in own for own in results)]
        return {split: f"{sum(own[split].mean for own in results) / len(results):.1f}" for split in splits}

    def _play_if_due(self) -> None:
        if isinstance(self.feed, OnlineFeed):
            with self.timers("acting"):
                metrics = self.feed.play_if_due(self.step, lambda: self._policy(self.runs[0]))
            if metrics:
                self._emit(self.runs[0], metrics)

    def _stop_early(self) -> None:
        active = self._active
        flags = self.context.gather([run.early_stopping.is_out_of_patience for run in active])[0]
        stopping = [run for run, flag in zip(active, flags, strict=True) if flag]
        for run in stopping:
            run.stopped_early = True
        self._save(stopping)
        self._finish([run for run in stopping if run.outcome is None])

    def _stop_if(self, number: int) -> None:
        if not number:
            return
        self._save(self._active)
        if self.context.is_main_process and (folders := [run.folder.path for run in self._active if run.folder]):
            where = folders[0] if len(folders) == 1 else f"{len(folders)} folders"
            logger.warning("Stopped at step %d and saved to %s. Go on with resume=True (--resume).", self.step, where)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _finite(self, runs: Sequence[SeedRun]) -> list[SeedRun]:
        """These runs, without those that have diverged, which end here."""
        for run in runs:
            try:
                with self.timers("update"):  # Here the host first waits for the device's queued updates.
                    self.learner.check_finite(run.number)
            except TrainingError as error:
                kept = f"The checkpoint of step {run.saved_step} is kept." if run.saved_step is not None else ""
                advice = "Look for NaN in the data, or lower learning_rate or reward_scale."
                run.outcome = TrainingError(f"{error}. {advice} {kept}")
        return [run for run in runs if run.outcome is None]

    def _emit(self, run: SeedRun, values: Record) -> None:
        if self.context.is_main_process:
            run.emit({"step": self.step, **values})

    def _log(self) -> None:
        runs = self._finite(self._active)
        (since_step, since), now = self._last_log, time.perf_counter()
        self._last_log = self.step, now
        speed = {"updates_per_second": (self.step - since_step) / (now - since)}
        speed |= {f"seconds/{phase}": seconds for phase, seconds in self.seconds.items()}
        for run in runs:
            self._emit(run, self.learner.metrics.means(run.number) | speed)
        self.learner.metrics.clear()

    @property
    def seconds(self) -> dict[str, float]:
        return dict.fromkeys(PHASES, 0.0) | self.timers.seconds

    def _judge(self, run: SeedRun, values: Record, policy: Policy) -> None:
        assert self.monitor is not None
        if self.monitor not in values:
            raise UsageError(f"This environment gives no {self.monitor}. Set monitor to one of {', '.join(values)}.")
        if math.isfinite(values[self.monitor]):
            run.judge(self.monitor, values[self.monitor], self.step, policy)

    def _validate(self, runs: Sequence[SeedRun], policies: Sequence[Policy]) -> None:
        with self.timers("evaluation"):
            found = self.evaluator.validate(self.learner, policies)
        for run, policy, values in zip(runs, policies, found, strict=True):
            if self.monitor and not is_score(self.monitor):
                self._judge(run, values, policy)
            self._emit(run, values)

    def _evaluate(self, runs: Sequence[SeedRun], policies: Sequence[Policy], *, is_final: bool) -> None:
        with self.timers("evaluation"):
            found = self.evaluator.play(policies, is_final=is_final)
        for run, policy, results in zip(runs, policies, found, strict=True):
            run.evaluations = results
            step = run.best["step"] if is_final and self.acts_with_best and run.best else self.step
            run.early_stopping.record_return(results.get("validation", next(iter(results.values()))).mean, step)
            values = {f"{split}/return": result.mean for split, result in results.items()}
            others = {
                f"{split}/{name}": getattr(r, name)
                for name in ("normalized", "success_rate")
                for split, r in results.items()
            }
            others["generalisation_gap"] = generalisation_gap(results)
            values |= {name: value for name, value in others.items() if value is not None}
            if self.monitor and is_score(self.monitor):
                self._judge(run, values, policy)
            self._emit(run, values)

    def _save(self, runs: Sequence[SeedRun]) -> None:
        for run in self._finite(runs):
            if run.folder is None or run.saved_step == self.step:
                continue
            with self.timers("checkpointing"):
                tensors, buffer = self.feed.state(run.number)
                progress = {
                    "step": self.step,
                    "buffer": buffer,
                    "judge": run.early_stopping.state,
                    "metric_sums": self.learner.metrics.state(run.number),
                    "seconds": self.timers.seconds,
                }
                if self.context.is_main_process:
                    run.folder.save_checkpoint(self.learner.state_dict(run.number) | tensors, progress)
            run.saved_step = self.step

    def _finish(self, runs: Sequence[SeedRun]) -> None:
        """The last evaluations, which no checkpoint knows of, since a run that is resumed for longer has none there."""
        policies, is_main = [self._policy(run) for run in runs], self.context.is_main_process
        if runs and is_main and self.evaluator.validates and not runs[0].stopped_early:
            self._validate(runs, policies)
        for number, run in enumerate(runs if self.acts_with_best else ()):
            best = self.context.gather({name: tensor.cpu() for name, tensor in run.best_weights.items()})[0]
            if best:
                policies[number] = self._policy(run)
                agent_of(policies[number]).algorithm.load_state_dict(best)
        if runs and is_main and self.evaluator.splits:
            self._evaluate(runs, policies, is_final=True)
        for run, policy in zip(runs, policies, strict=True):
            run.outcome = policy
            self._on_finish(run)
