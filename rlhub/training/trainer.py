"""`train`: check everything, claim the run folders, run the loop and sum up."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from rlhub.core.progress import logger
from rlhub.core.wording import counted
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.dataset.old_entries import corrected
from rlhub.errors import RlhubError, StoreError, UsageError
from rlhub.replay.transforms import Transform
from rlhub.samplers import Sampler
from rlhub.store.manifest import digest_of
from rlhub.training.assembly import assemble
from rlhub.training.distributed import DistributedContext, distributed_context
from rlhub.training.evaluation.early_stopping import is_score
from rlhub.training.evaluation.evaluate import generalisation_gap
from rlhub.training.evaluation.vector_envs import EnvLike
from rlhub.training.held_out import held_out_share
from rlhub.training.job import DatasetLike, Job, RunLike, as_datasets
from rlhub.training.loop import Loop
from rlhub.training.memory import explaining_full_memory
from rlhub.training.plan import Plan, check_same_start, make_plan
from rlhub.training.policy import Policy
from rlhub.training.presets import preset_id
from rlhub.training.registry import AlgorithmLike
from rlhub.training.result import Record, Run, in_memory
from rlhub.training.resuming import carry_on
from rlhub.training.runs import RunFolder, versions
from rlhub.training.seed_run import SeedRun

Out = str | os.PathLike[str] | None


def train(
    dataset: DatasetLike | Sequence[DatasetLike],
    algo: AlgorithmLike = "iql",
    *,
    out: Out = None,
    env: EnvLike = None,
    resume: bool = False,
    overwrite: bool = False,
    preset: str | None = None,
    device: str | torch.device | None = None,
    callback: Callable[[Record], object] | None = None,
    tensorboard: bool = False,
    weights: Sequence[float] | None = None,
    sampler: Sampler | None = None,
    transform: Transform | None = None,
    validation: float | DatasetLike | None = None,
    init_from: RunLike | None = None,
    **settings: Any,
) -> Run:
    """Train a policy. Ctrl-C and SIGTERM save a checkpoint, and then take their usual course.

    A simulator that fails costs only its evaluation, and is listed in the summary's `simulator_failures`.

    Args:
        dataset: A dataset, its id or its path, or a list of those to mix.
        algo: A built-in algorithm's name, `auto` for one that suits the data, a subclass of
            `rlhub.algorithms.Algorithm`, or `FILE.py:CLASS`.
        out: The run folder. Without one, nothing is written.
        env: A Gymnasium id, a dataset's id or a function that makes an environment. By default, the data's.
        resume: Go on from the checkpoint in `out`, if there is one, with its settings.
        overwrite: Replace the run that `out` holds.
        preset: Use the presets of this dataset id, or `none`. By default, those of the dataset.
        device: Where to train. By default on a GPU, if there is one.
        callback: Called with each record that goes to `metrics.jsonl`.
        tensorboard: Also write the records to `out` for TensorBoard.
        weights: Each listed dataset's share of a batch. By default, its share of the steps.
        sampler: How often steps are drawn, such as `rlhub.samplers.Prioritized()`. By default, uniformly.
        transform: A function from a batch, as `ReplayBuffer` gives it, to the batch to learn from.
        validation: A share of the episodes to hold out, or another dataset, to log the losses on.
        init_from: A run, or its folder, whose networks, scaling and settings to start with.
        settings: `steps` or `epochs`, `seed`, `batch_size`, `encoder` and the others in the manual.

    Returns:
        The run, with its `policy`, `metrics` and `evaluations`.

    Example:
        >>> import rlhub
        >>> run = rlhub.train("pendulum-mixed", "iql", steps=10, expectile=0.8, eval_episodes=2)
        >>> run.evaluations["test"].returns.shape
        (2,)
    """
    job = Job(
        datasets=as_datasets(dataset),
        algo=algo,
        settings=settings,
        env=env,
        resume=resume,
        overwrite=overwrite,
        preset=preset,
        device=device,
        callback=callback,
        tensorboard=tensorboard,
        weights=weights,
        sampler=sampler,
        transform=transform,
        validation=validation,
        init_from=init_from,
    )
    return train_one(job, out)


def train_one(job: Job, out: Out) -> Run:
    (outcome,) = train_seeds(job, {None: out}).values()
    if isinstance(outcome, RlhubError):
        raise outcome
    return outcome


def train_seeds(job: Job, outs: Mapping[Any, Out]) -> dict[Any, Run | RlhubError]:
    """Train these seeds as one stacked model, each into its own folder. The seed None is that of the settings.

    One that fails does not stop the others. Seeds that resume from different steps are trained in turn.
    """
    outcomes: dict[Any, Run | RlhubError] = {}
    groups: dict[str, list[tuple[Any, Plan, RunFolder | None]]] = defaultdict(list)
    with distributed_context(job.device) as context, ExitStack() as locks:
        for seed, out in outs.items():
            try:
                folder = None if out is None else RunFolder(out)
                plan = _plan(job if seed is None else job.with_seed(seed), folder, context, locks)
                step = folder.saved_step() if folder and plan.saved else 0
            except RlhubError as error:
                outcomes[seed] = error
            else:
                groups[_kind_of(plan, step)].append((seed, plan, folder))
        for members in groups.values():
            folders = {plan.schedule.seed: folder for _, plan, folder in members}
            found = _train_together(members[0][1], folders, context, locks)
            outcomes |= {seed: found[plan.schedule.seed] for seed, plan, _ in members}
    return {seed: outcomes[seed] for seed in outs}


def _kind_of(plan: Plan, step: int) -> str:
    """What seeds must share to be trained as one, which then has the first one's plan."""
    saved = plan.saved and [plan.saved.get(name) for name in ("task", "env", "presets", "epochs_are_whole", "held_out")]
    return repr((step, saved, plan.settings | {"seed": 0}))


def _plan(job: Job, folder: RunFolder | None, context: DistributedContext, locks: ExitStack) -> Plan:
    if folder is None:
        if job.resume or job.tensorboard:
            raise UsageError("resume and tensorboard need a run folder. Pass out=.")
        return make_plan(job, None)
    # A new folder is made, and locked, only once all checks have passed.
    context.on_main(lambda: folder.lock(locks) if folder.holds_run else None)
    if not (job.resume and folder.holds_run):
        folder.check_free(overwrite=job.overwrite)
        return make_plan(job, None)
    saved = folder.description()
    if folder.has_checkpoint:
        check_same_start(saved, job)
        if saved["ranks"] != context.world_size:
            raise UsageError(
                f"That run began on {counted(saved['ranks'], 'rank')}, and {context.world_size} would draw other "
                "batches. Resume it on as many, or start a new run from its weights with init_from=."
            )
        job = replace(job, init_from=None) if job.init_from is not None else job
    elif saved.get("init_from") and job.init_from is None:
        raise StoreError(f"{folder.path} stopped before its first checkpoint. Pass init_from= again.")
    return make_plan(job, saved)


def _train_together(
    plan: Plan, folders: Mapping[int, RunFolder | None], context: DistributedContext, locks: ExitStack
) -> dict[int, Run | RlhubError]:
    job = plan.job
    with ExitStack() as held, explaining_full_memory():
        loop = assemble(plan, folders, context, held)
        for run in loop.runs:
            if plan.saved and run.folder and run.folder.has_checkpoint:
                loop.restore(run)
        for run in loop.runs:
            run.description = _description(plan, loop, run.seed)
            if run.folder and run.saved_step is not None:
                carry_on(run, run.folder.description(), loop)
            else:
                run.description["id"] = digest_of(run.description)

        def begin() -> None:
            for run in loop.runs:
                if run.folder and not plan.saved:
                    run.folder.lock(locks)
                    run.folder.check_free(overwrite=job.overwrite)  # Another run may have come and gone meanwhile.
            for run in loop.runs:
                held.enter_context(closing(run)).begin(tensorboard=job.tensorboard)
                if job.callback:
                    own = {"seed": run.seed} if len(loop.runs) > 1 else {}
                    run.callback = partial(lambda own, record: job.callback(record | own), own)  # type: ignore[misc]
            _announce(loop.runs[0].description, loop, plan)

        def finish(run: SeedRun) -> None:
            run.summary = _summary(loop, run, plan)
            context.on_main(run.finish)

        context.on_main(begin)
        loop.run(finish)
    return {run.seed: _outcome(run, job) for run in loop.runs}


def _outcome(run: SeedRun, job: Job) -> Run | RlhubError:
    if not isinstance(run.outcome, Policy):
        assert run.outcome is not None
        return run.outcome
    path = run.folder.path if run.folder else None
    return Run(
        policy=run.outcome,
        path=path,
        settings=run.description["settings"],
        metrics=run.metrics,
        evaluations=run.evaluations,
        summary=run.summary,
        _saved=in_memory(run.outcome, path, run.description, job.datasets),
    )


def _source(dataset: Dataset) -> dict[str, Any]:
    if (store := view_behind(dataset).store) and store.address:
        return {"digest": dataset.digest, "path": None, "stream": store.address}
    return {"digest": dataset.digest, "path": store and str(store.path)}


def _description(plan: Plan, loop: Loop, seed: int) -> dict[str, Any]:
    job, dataset, spec = plan.job, plan.job.dataset, loop.learner.algorithm.spec
    names = [view_behind(own).about["provenance"].get("name", "") for own in job.datasets]
    return {
        "algorithm": plan.name,
        "dataset": {
            "name": " + ".join(names) if all(names) else None,
            "digest": dataset.digest,
            "steps": len(dataset),
            "episodes": dataset.num_episodes,
        },
        "sources": list(map(_source, job.datasets)),
        "env": job.env if isinstance(job.env, str) else None,
        "env_is_function": callable(job.env),
        "preset": plan.saved.get("preset") if plan.saved else preset_id(dataset, job.preset),
        "presets": plan.presets,
        "updates": loop.steps,
        "epochs_are_whole": plan.has_whole_epochs,
        "resumed": [],
        "settings": replace(plan, schedule=replace(loop.schedule, seed=seed)).settings,
        "inputs": job.inputs,
        "held_out": held_out_share(job.datasets, job.inputs).digest if plan.holds_out_first else None,
        "init_from": job.start.label if job.start else (plan.saved or {}).get("init_from"),
        "reward_scaling": asdict(loop.scaling),
        "policy": "best" if loop.acts_with_best else "last",
        "device": loop.context.device.type,
        "ranks": loop.context.world_size,
        "versions": versions(),
        "task": asdict(replace(spec, environment=corrected(spec.environment))),
    }


def _announce(description: dict[str, Any], loop: Loop, plan: Plan) -> None:
    together = f" for {len(loop.runs)} seeds together" if len(loop.runs) > 1 else ""
    resumed = f", from step {loop.step:,}" if loop.step else ""
    name = description["dataset"]["name"] or "the dataset"
    logger.info(
        "%s on %s: %s on %s%s%s.",
        description["algorithm"],
        name,
        counted(loop.steps, "update"),
        loop.context.device,
        together,
        resumed,
    )
    for preset in description["presets"]:
        state = "benchmarked" if preset["benchmarked"] else "not benchmarked by rlhub"
        but_for = f" but for {', '.join(preset['but_for'])}" if "but_for" in preset else ""
        logger.info("Preset %s, from %s%s (%s).", preset["name"], preset["source"], but_for, state)
    changed = (f"{name}={value}".replace(" ", "") for name, value in plan.changed_settings.items())
    logger.info("Settings that differ from the defaults: %s", " ".join(changed))
    if loop.monitor and not is_score(loop.monitor) and not loop.acts_with_best and loop.schedule.patience:
        logger.info("Stopping by %s, which says little of how good this algorithm's policy is.", loop.monitor)


def _summary(loop: Loop, run: SeedRun, plan: Plan) -> dict[str, Any]:
    returns = plan.job.dataset.episodes.get("return", None)
    return {
        **{name: run.description[name] for name in ("algorithm", "dataset", "ranks", "policy")},
        "seed": run.seed,
        "steps": loop.step,
        "stopped_early": run.stopped_early,
        "dataset_mean_return": None if returns is None else float(returns.mean()),
        "evaluations": {split: result.as_json() for split, result in run.evaluations.items()},
        "generalisation_gap": generalisation_gap(run.evaluations),
        "simulator_failures": run.failures,
        "best_return": run.early_stopping.state["best"],
        "best_step": run.early_stopping.state["best_step"],
        "best": run.best,
        "seconds": loop.seconds,
        "weights_sha256": loop.context.weights_digest(loop.learner.stack.algorithms[run.number]),
    }
