"""From a plan to a loop: the data's split and scaling, the networks, the batches and the evaluations."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

import torch

from rlhub.core.progress import logger
from rlhub.core.timers import Timers
from rlhub.dataset.dataset import Dataset, concat, view_behind
from rlhub.dataset.environments import showing
from rlhub.dataset.scoring import reward_limit, scores_by_best_reward, scores_by_success
from rlhub.errors import UsageError
from rlhub.replay.buffer import cursor_behind
from rlhub.replay.transforms import check_has_double
from rlhub.samplers import Epochs
from rlhub.training.algorithm import Algorithm
from rlhub.training.config import Schedule
from rlhub.training.distributed import DistributedContext
from rlhub.training.epochs import FilledEpochs, sampler_of
from rlhub.training.evaluation.early_stopping import choose_monitor, is_score
from rlhub.training.evaluation.evaluator import Evaluator, prospect_of
from rlhub.training.evaluation.simulators import Simulator, Simulators
from rlhub.training.evaluation.vector_envs import check_fit, environment_of, splits_of
from rlhub.training.features import warn_of_large_inputs, warn_of_left_out
from rlhub.training.feed import Feed
from rlhub.training.held_out import split_off
from rlhub.training.idle_settings import idle_in_config, idle_in_schedule, say_idle, warn_of_idle
from rlhub.training.info_inputs import with_info_inputs
from rlhub.training.io_spec import (
    ObsActionSpec,
    double_keys,
    fitted_to,
    named_like,
    spec_from_json,
    spec_of,
    warn_of_new_words,
)
from rlhub.training.learner import Learner, seeded
from rlhub.training.loop import Loop
from rlhub.training.memory import check_sizes
from rlhub.training.networks.scalers import Scalers
from rlhub.training.objective import Objective, leaves_of
from rlhub.training.online import EpisodeStore, OnlineFeed
from rlhub.training.plan import Plan
from rlhub.training.policy import Policy, agent_of
from rlhub.training.preprocess import BatchRecipe, RewardScaling, reward_scaling
from rlhub.training.runs import RunFolder
from rlhub.training.saved_policy import reward_scaling_of
from rlhub.training.seed_run import SeedRun
from rlhub.training.tensor_spec import infos_of
from rlhub.training.trial import try_acting
from rlhub.training.updater import Updater
from rlhub.training.warm_start import inherited_reward_scaling, inherited_spec, load_networks

# Compiling takes about a minute, which only a long run wins back.
_COMPILE_FROM_STEPS = 50_000


@dataclass(frozen=True)
class _Data:
    parts: list[Dataset]
    """What is trained on, with raw rewards."""
    validation: Dataset | None
    spec: ObsActionSpec
    scaling: RewardScaling


def _prepared(plan: Plan, dataset: Dataset) -> Dataset:
    view = plan.algorithm.prepare(dataset, plan.config)
    if not isinstance(view, Dataset):
        raise UsageError(f"{plan.algorithm.__name__}.prepare() must return a dataset, not {view!r:.60}.")
    return view


def _given(plan: Plan) -> tuple[list[Dataset], float | Dataset | None]:
    """The datasets that have a share of their own in a batch, and what is held out, with their `info_inputs`."""
    job, held_out = plan.job, plan.job.held_out
    # Before they are joined, which leaves out the fields that they store under different names.
    named = {f"dataset {n}" if len(job.datasets) > 1 else "the dataset": own for n, own in enumerate(job.datasets)}
    named |= {"the validation data": held_out} if isinstance(held_out, Dataset) else {}
    datasets = with_info_inputs(named, plan.config.info_inputs)
    held_out = datasets.pop() if isinstance(held_out, Dataset) else held_out
    return datasets if job.weights is not None or len(datasets) == 1 else [concat(datasets)], held_out


def _split(plan: Plan) -> tuple[list[Dataset], Dataset | None]:
    datasets, held_out = _given(plan)
    if isinstance(held_out, float) and plan.holds_out_first:
        datasets, held_out = split_off(datasets, held_out)
    parts = [_prepared(plan, dataset) for dataset in datasets]
    if isinstance(held_out, float):
        return split_off(parts, held_out)
    return parts, None if held_out is None else _prepared(plan, held_out)


def _data(plan: Plan, device: torch.device) -> _Data:
    (parts, validation), config, start = _split(plan), plan.config, plan.job.start
    whole = parts[0] if len(parts) == 1 else concat(parts)
    if plan.saved:
        spec, scaling = spec_from_json(plan.saved["task"], config), reward_scaling_of(plan.saved)
    elif start:
        spec, scaling = inherited_spec(start, whole, config), inherited_reward_scaling(start, config)
    else:
        spec, scaling = spec_of(whole, config), None
        if not (config.normalize_observations or plan.presets or "normalize_observations" in plan.job.settings):
            warn_of_large_inputs(spec.observations, view_behind(whole))
    warn_of_left_out(spec.observations, view_behind(whole), config)
    parts = [named_like(spec, part, "the dataset", "the run") for part in parts]
    if validation is not None:
        validation = fitted_to(spec, validation, config, "the validation data", "the training data")
        warn_of_new_words(spec, infos_of(validation, config), "the validation data")
    for key in double_keys(spec):
        check_has_double(key, device)
    scaling = scaling or reward_scaling(whole, config)
    if scaling != RewardScaling():
        logger.info("Training on the reward %.6g * r %+g. Evaluation uses raw rewards.", scaling.scale, scaling.shift)
    return _Data(parts, validation, spec, scaling)


def _algorithms(plan: Plan, spec: ObsActionSpec, seeds: list[int], device: torch.device) -> list[Algorithm]:
    check_sizes(plan.config, len(seeds), device)
    algorithms: list[Algorithm] = []
    for seed in seeds:
        with seeded(seed):
            algorithms.append(plan.algorithm(spec, plan.config))
    if start := plan.job.start:
        taken = [load_networks(algorithm, start) for algorithm in algorithms]
        logger.info("Starting with %s from the run %s.", ", ".join(taken[0]), start.label)
    return algorithms


def _feed(
    plan: Plan, data: _Data, recipe: BatchRecipe, seeds: list[int], context: DistributedContext, held: ExitStack
) -> tuple[Feed | OnlineFeed, int]:
    """The feed, and how many rows it can draw from the data."""
    job, rows = plan.job, plan.config.batch_size // context.world_size
    if plan.config.batch_size % context.world_size:
        raise UsageError(
            f"{context.world_size} ranks cannot share batches of {plan.config.batch_size}. Change batch_size."
        )

    buffer = partial(recipe.buffer, data.parts, weights=job.inputs["weights"])

    def offline(size: int) -> Feed:
        return Feed(partial(buffer, size), seeds, plan.schedule, context)

    if job.offline_share is None:
        feed = offline(rows)
        return feed, feed.size
    if context.world_size > 1:
        raise UsageError("Fine-tuning acts in one environment, so it runs in one process. Start it without torchrun.")
    environment = showing(environment_of(job.env, data.spec.environment), data.spec.observation_space)
    host = held.enter_context(closing(Simulators(job.env, plan.schedule)))

    def open_simulator() -> Simulator:
        with ExitStack() as on_failure:
            simulator = on_failure.enter_context(closing(host.open(environment, splits_of(environment)[0])))
            check_fit(simulator, data.spec, environment["id"] if environment else "that was given")
            on_failure.pop_all()
        return simulator

    kept, whole = min(round(rows * job.offline_share), rows - 1), buffer(rows, only_draws=True)
    online = OnlineFeed(
        offline(kept) if kept else None,
        EpisodeStore(data.spec, data.parts[0]),
        recipe,
        open_simulator,
        rows=rows - kept,
        seed=seeds[0],
        example={key: values.to(context.device) for key, values in leaves_of(whole.sample()).items()},
        most_updates=plan.schedule.updates_per_graph,
        reward_limit=reward_limit(environment or data.spec.environment),
    )
    return held.enter_context(closing(online)), len(whole)


def _updates_an_epoch(plan: Plan, data: _Data, recipe: BatchRecipe, size: int, ranks: int) -> int:
    if not isinstance(recipe.sampler, FilledEpochs):
        return max(1, size // plan.config.batch_size)
    options = {"weights": plan.job.inputs["weights"], "sampler": Epochs(over=recipe.sampler.over)}
    buffer = recipe.buffer(data.parts, plan.config.batch_size // ranks, only_draws=True, **options)
    return cursor_behind(buffer).indices.epoch_batches or 1


def _completed(schedule: Schedule, steps: int, epoch: int) -> Schedule:
    """The schedule with what was left open decided."""
    given = schedule.eval_every or (epoch if schedule.epochs else None)
    return replace(
        schedule,
        eval_every=given or max(1000, steps // 10),
        validate_every=schedule.validate_every or given or max(1, min(1000, steps // 10), steps // 100),
        compile=steps >= _COMPILE_FROM_STEPS if schedule.compile is None else schedule.compile,
    )


def _warn_of_idle(plan: Plan, algorithm: Algorithm, *, evaluates: bool, saves: bool) -> None:
    job, earlier = plan.job, plan.saved or (plan.job.start.description if plan.job.start else {})
    acts, validates = job.offline_share is not None, job.held_out is not None
    spec, reasons = algorithm.spec, idle_in_config(plan.config, algorithm.spec) | algorithm.idle_settings()
    reasons |= idle_in_schedule(plan.schedule, spec, evaluates=evaluates, acts=acts, validates=validates, saves=saves)
    for settings in (plan.config, plan.schedule):
        warn_of_idle(settings, reasons, job.settings, earlier.get("settings"))
    if job.overwrite and (job.resume or not saves):
        say_idle("overwrite", "resume goes on with the run" if job.resume else "there is no run folder")


def assemble(plan: Plan, folders: Mapping[int, RunFolder | None], context: DistributedContext, held: ExitStack) -> Loop:
    """The loop for these seeds. Every mistake that can show before the first update does so here."""
    job, config, seeds, timers = plan.job, plan.config, list(folders), Timers()
    data = _data(plan, context.device)
    algorithms = _algorithms(plan, data.spec, seeds, context.device)
    recipe = BatchRecipe(algorithms[0], plan.name, data.scaling, sampler_of(plan, sum(map(len, data.parts))))
    feed, size = _feed(plan, data, recipe, seeds, context, held)
    host = held.enter_context(closing(Simulators(job.env, plan.schedule)))
    prospect = context.on_main(partial(prospect_of, host, data.spec, plan.schedule, needs_goals=recipe.has_goals))
    if (
        job.settings.get("patience")
        and plan.schedule.patience
        and not prospect.has_simulator
        and data.validation is None
    ):
        raise UsageError(
            "patience stops by evaluations, and there is no simulator. Pass validation= or env=, or leave it out."
        )

    epoch = _updates_an_epoch(plan, data, recipe, size, context.world_size)
    steps = plan.schedule.steps or epoch * (plan.schedule.epochs or 1)
    schedule = _completed(plan.schedule, steps, epoch)
    scalers = Scalers(data.spec, config.pixel_scale).to(context.device)
    objective = Objective(scalers, job.transform, needs_priority=feed.is_prioritised)
    learner = Learner(algorithms, objective, steps, context.device)
    updater = held.enter_context(closing(Updater(learner, feed, seeds, schedule, context, timers)))
    try_acting(agent_of(Policy(learner.snapshot(0), data.scaling, schedule.action_scale)))

    validation, losses = None, []
    if data.validation is not None:
        in_epochs = Epochs().with_layout(recipe.sampler.layout)
        validation = recipe.buffer(
            [data.validation], config.batch_size, sampler=in_epochs, random_shift=0, rank=0, world_size=1
        )
        losses = [f"validation/{name}" for name in objective.names[True, True]]
    loss_ranks_policies = plan.algorithm.loss_ranks_policies
    evaluator = Evaluator(host, prospect, schedule, validation)
    splits = prospect.splits if prospect.has_simulator and schedule.monitor else evaluator.splits
    played = (environment_of(job.env, data.spec.environment) or data.spec.environment) if prospect.splits else None
    score = "success_rate" if scores_by_success(played) else "normalized" if scores_by_best_reward(played) else "return"
    monitor = choose_monitor(schedule, splits, losses, loss_ranks_policies=loss_ranks_policies, score=score)
    if monitor and monitor.endswith("/normalized") and data.spec.reference_scores is None and score == "return":
        raise UsageError(f"The dataset has no reference scores, and so no {monitor}. Monitor the return.")
    if context.is_main_process:
        _warn_of_idle(plan, algorithms[0], evaluates=bool(prospect.splits), saves=any(folders.values()))
    return Loop(
        updater=updater,
        runs=[SeedRun(number, seed, folders[seed], schedule) for number, seed in enumerate(seeds)],
        evaluator=evaluator,
        schedule=schedule,
        steps=steps,
        resumes=plan.job.resume,
        scaling=data.scaling,
        monitor=monitor,
        acts_with_best=loss_ranks_policies and monitor is not None and not is_score(monitor),
        context=context,
        timers=timers,
    )
