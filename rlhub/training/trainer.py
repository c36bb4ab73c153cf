"""`train`: check everything, put the parts together, run the loop and sum up."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from rlhub.dataset.dataset import Dataset
from rlhub.errors import UsageError, import_extra
from rlhub.loading import load_dataset
from rlhub.progress import logger
from rlhub.replay.buffer import ReplayBuffer
from rlhub.samplers import Epochs
from rlhub.timers import Timers
from rlhub.training.compile import Updater
from rlhub.training.config import Schedule
from rlhub.training.distributed import Team, join_team
from rlhub.training.evaluation.early_stopping import Judge, generalisation_gap, usable_splits
from rlhub.training.evaluation.rollout import Evaluation
from rlhub.training.evaluation.vector_envs import EnvLike
from rlhub.training.io_spec import Task, task_of
from rlhub.training.learner import Learner
from rlhub.training.loop import PHASES, Loop, Record
from rlhub.training.policy import Policy
from rlhub.training.preprocess import training_view
from rlhub.training.presets import Plan, make_plan
from rlhub.training.runs import RunFolder, versions

# Compiling takes about a minute, which only a long run wins back.
_COMPILE_FROM_STEPS = 50_000


@dataclass(frozen=True, kw_only=True)
class Run:
    """A finished run."""

    policy: Policy = field(repr=False)
    path: Path | None
    settings: dict[str, Any] = field(repr=False)
    metrics: list[Record] = field(repr=False)
    """What `metrics.jsonl` holds."""
    evaluations: dict[str, Evaluation] = field(repr=False)
    """The last policy's, by split. Empty without a simulator."""
    summary: dict[str, Any]


def train(
    dataset: Dataset | str | os.PathLike[str],
    algo: str = "iql",
    *,
    out: str | os.PathLike[str] | None = None,
    env: EnvLike = None,
    resume: bool = False,
    overwrite: bool = False,
    preset: str | None = None,
    device: str | torch.device | None = None,
    callback: Callable[[Record], object] | None = None,
    tensorboard: bool = False,
    **settings: Any,
) -> Run:
    """Train a policy. Ctrl-C and SIGTERM save a checkpoint, and then take their usual course.

    Args:
        algo: `bc`, `cql`, `iql`, `rebrac` or `td3bc`.
        out: The run folder. Without one, nothing is written.
        env: A Gymnasium id, or a function that makes an environment, to evaluate in. By default, the data's.
        resume: Go on from the checkpoint in `out`, if there is one, with its settings.
        preset: Use the presets of this dataset id, or `none`. By default, those of the dataset.
        callback: Called with each record that goes to `metrics.jsonl`.
        tensorboard: Also write the records to `out` for TensorBoard.
        settings: `steps` or `epochs`, `seed`, `batch_size`, `hidden_sizes` and the others in docs/training.md.
    """
    if out is None and (resume or tensorboard):
        raise UsageError("resume and tensorboard need a run folder. Pass out= (--out).")
    dataset = dataset if isinstance(dataset, Dataset) else load_dataset(dataset)
    folder = None if out is None else RunFolder(out)
    saved = folder.description() if folder and resume and folder.holds_run else None
    if folder and saved is None:
        folder.check_free(overwrite=overwrite)
    given = {name: value for name, value in settings.items() if value is not None or name not in ("steps", "epochs")}
    plan = make_plan(dataset, algo, given, preset, saved)
    env = env or (saved and saved["env"]) or None
    view = training_view(dataset, plan.algo, plan.config)
    task = Task.from_json(saved["task"]) if saved else task_of(view, plan.config)
    splits = usable_splits(env, task, plan.schedule)
    if given.get("patience") and not splits:
        raise UsageError(
            "patience stops by evaluations, and there is no simulator. Pass env= (--env), or leave it out."
        )

    with join_team(device) as team, ExitStack() as stack:
        metrics: list[Record] = []
        listeners = [metrics.append, *([folder.log] if folder else []), *([callback] if callback else [])]
        plan, loop = _assemble(plan, view, task, team, Judge(env, splits, plan.schedule), folder, listeners)
        metrics_bytes = loop.restore(folder) if folder and saved and folder.has_checkpoint else None
        description = _description(plan, dataset, task, env, team)
        team.gather(None)  # Every rank has read the folder before the leader writes to it.
        if team.leads:
            _announce(description, loop)
            board = tensorboard and import_extra("torch.utils.tensorboard", extra="tensorboard", purpose="TensorBoard")
            if folder:
                folder.begin(description, metrics_bytes=metrics_bytes)
                metrics += folder.metrics()
            if folder and board:
                writer = stack.enter_context(closing(board.SummaryWriter(folder.path, purge_step=loop.step + 1)))
                listeners.append(lambda record: [writer.add_scalar(*item, record["step"]) for item in record.items()])
        loop.run()
        summary = _summary(description, loop, dataset)
        if folder and team.leads:
            folder.finish(summary)
    return Run(
        policy=loop.policy.requires_grad_(False),
        path=folder.path if folder else None,
        settings=plan.settings,
        metrics=metrics,
        evaluations=loop.evaluations,
        summary=summary,
    )


def _assemble(
    plan: Plan, view: Dataset, task: Task, team: Team, judge: Judge, folder: RunFolder | None, listeners: list[Any]
) -> tuple[Plan, Loop]:
    """The loop, and the plan with what was left open decided."""
    config, schedule, timers = plan.config, plan.schedule, Timers()
    if config.batch_size % team.size:
        raise UsageError(f"{team.size} ranks cannot share batches of {config.batch_size}. Change batch_size.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(schedule.seed)
        algorithm = plan.algorithm(task, config)
    learner = Learner(algorithm, config, ranks=team.size, device=team.device)
    buffer = ReplayBuffer(
        view,
        config.batch_size // team.size,
        sampler=Epochs(drop_last=True) if schedule.epochs and len(view) >= 2 * config.batch_size else None,
        keys=learner.batch_keys(),
        **{
            name: getattr(config, name)
            for name in ("n_step", "gamma", "frame_stack", "random_shift")
            if hasattr(config, name)
        },
        device=team.device,
        seed=schedule.seed,
        timers=timers,
    )
    epoch = max(1, len(buffer) // config.batch_size)
    learner.steps = schedule.steps or epoch * (schedule.epochs or 1)
    schedule = _completed(schedule, learner.steps, epoch)
    return replace(plan, schedule=schedule), Loop(
        learner=learner,
        updater=Updater(learner, seed=schedule.seed, rank=team.rank, compile=bool(schedule.compile)),
        buffer=buffer,
        policy=Policy(algorithm.actor, task, config, schedule.action_scale),
        judge=judge,
        schedule=schedule,
        team=team,
        timers=timers,
        folder=folder,
        listeners=listeners,
    )


def _completed(schedule: Schedule, steps: int, epoch: int) -> Schedule:
    usual_interval = epoch if schedule.epochs else max(1000, steps // 10)
    compiles = steps >= _COMPILE_FROM_STEPS if schedule.compile is None else schedule.compile
    return replace(schedule, eval_every=schedule.eval_every or usual_interval, compile=compiles)


def _description(plan: Plan, dataset: Dataset, task: Task, env: EnvLike, team: Team) -> dict[str, Any]:
    name = dataset._view.about["provenance"].get("name")
    return {
        "algorithm": plan.algo,
        "dataset": {"name": name, "digest": dataset.digest, "steps": len(dataset), "episodes": dataset.num_episodes},
        "env": env if isinstance(env, str) else None,
        "presets": plan.presets,
        "settings": plan.settings,
        "device": team.device.type,
        "ranks": team.size,
        "versions": versions(),
        "task": asdict(task),
    }


def _announce(description: dict[str, Any], loop: Loop) -> None:
    resumed = f", from step {loop.step:,}" if loop.step else ""
    name = description["dataset"]["name"] or "the dataset"
    logger.info(
        "%s on %s: %s updates on %s%s.",
        description["algorithm"],
        name,
        f"{loop.learner.steps:,}",
        loop.team.device,
        resumed,
    )
    for preset in description["presets"]:
        state = "benchmarked" if preset["benchmarked"] else "not benchmarked by rlhub"
        logger.info("Preset %s, from %s (%s).", preset["name"], preset["source"], state)
    logger.info(
        "Settings: %s", " ".join(f"{name}={value}".replace(" ", "") for name, value in description["settings"].items())
    )


def _summary(description: dict[str, Any], loop: Loop, dataset: Dataset) -> dict[str, Any]:
    returns = dataset.episodes.get("return", None)
    return {
        **{name: description[name] for name in ("algorithm", "dataset", "ranks")},
        "seed": loop.schedule.seed,
        "steps": loop.step,
        "stopped_early": loop.stopped_early,
        "dataset_mean_return": None if returns is None else float(returns.mean()),
        "evaluations": {split: result.as_json() for split, result in loop.evaluations.items()},
        "generalisation_gap": generalisation_gap(loop.evaluations),
        "best_return": loop.judge.state["best"],
        "best_step": loop.judge.state["best_step"],
        "seconds": {phase: loop.timers.seconds.get(phase, 0.0) for phase in PHASES},
        "weights_sha256": loop.team.weights_digest(loop.learner.algorithm),
    }
