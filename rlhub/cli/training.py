"""`rlhub train` and `rlhub finetune`. They import torch only once they run."""

import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from rlhub.cli.config import ListArgument
from rlhub.cli.options import Resolver, dataset_options
from rlhub.cli.output import json_option, print_facts, print_json
from rlhub.cli.settings import start_options, training_options
from rlhub.core.progress import logger
from rlhub.core.timers import Timers
from rlhub.core.wording import counted
from rlhub.errors import UsageError
from rlhub.loading.load import load


def _default_folder(stem: str, options: dict[str, Any]) -> Path:
    stem, must_be_new = re.sub(r"[^\w.-]+", "_", stem), not (options["resume"] or options["overwrite"])
    folders = (Path("runs", stem + (f"-{number}" if number > 1 else "")) for number in itertools.count(1))
    return next(folder for folder in folders if not (must_be_new and folder.exists()))


def _run_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option("--out", type=click.Path(path_type=Path), help="The run folder. By default a new one in runs/."),
        click.option("--seed", metavar="INTEGER", help="Decides the weights, the batches and the noise."),
        click.option("--resume", is_flag=True, help="Go on from the folder's checkpoint, with its settings."),
        click.option("--overwrite", is_flag=True, help="Replace the run in the folder."),
        click.option("--tensorboard", is_flag=True, help="Also write the metrics for TensorBoard."),
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@click.argument("dataset", cls=ListArgument, nargs=-1, required=True)
@click.option(
    "--algo",
    default="auto",
    metavar="NAME",
    help="bc, cql, dt, flow_bc, fql, gcbc, gciql, hiql, iql, rebrac, td3bc, or FILE.py:CLASS. "
    "By default, one that suits the data.",
)
@click.option("--weights", multiple=True, metavar="W1,W2", help="Each DATASET's share of a batch.")
@_run_options
@start_options
@training_options
@json_option
@dataset_options
def train(
    dataset: tuple[str, ...],
    request_for: Resolver,
    algo: str,
    weights: tuple[str, ...],
    out: Path | None,
    seed: str | None,
    settings: dict[str, Any],
    as_json: bool,
    **options: Any,
) -> None:
    """Train a policy on DATASET, or on a mix of several. It also runs under torchrun.

    The settings are in docs/training.md.
    """
    from rlhub.training import choosing
    from rlhub.training.job import Job
    from rlhub.training.trainer import train_one

    is_main_process = os.environ.get("RANK", "0") == "0"
    if not is_main_process:
        logger.setLevel("ERROR")
    requests = [request_for(name) for name in dataset]
    settings |= {} if seed is None else {"seed": seed}
    datasets, names = [load(request) for request in requests], "+".join(request.name for request in requests)

    def folder_for(algo: str) -> Path:
        label = algo.rpartition(":")[2].lower() if ":" in algo else algo
        return _default_folder(f"{names}-{label}-seed{settings.get('seed', 0)}", options)

    shares: Any = [share for listed in weights for share in listed.split(",")] or None
    job = Job(datasets=datasets, algo=algo, settings=settings, weights=shares, **options)
    if algo == choosing.AUTO and out is None:  # The folder is named for the algorithm.
        began_as_iql = options["resume"] and folder_for("iql").exists()
        algo = "iql" if began_as_iql else choosing.suitable_algorithm(job.dataset, job.preset, settings)
    run = train_one(job.with_algorithm(algo), out or folder_for(algo))
    if is_main_process:
        _print_run(run, as_json)


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("dataset", cls=ListArgument, nargs=-1)
@click.option("--algo", help="By default the run's. One of your own is given as FILE.py:CLASS.")
@click.option("--offline-share", type=float, help="The share of each batch from the dataset. By default 0.5.")
@_run_options
@training_options
@json_option
@dataset_options
def finetune(
    run: Path,
    dataset: tuple[str, ...],
    request_for: Resolver,
    out: Path | None,
    seed: str | None,
    preset: str | None,
    settings: dict[str, Any],
    as_json: bool,
    **options: Any,
) -> None:
    """Train the run in the folder RUN further, on episodes that it plays, mixed with its data or with DATASET."""
    from rlhub.training.finetune import finetune

    if preset is not None:
        raise UsageError("Fine-tuning keeps the run's own settings, and takes no --preset. Change them with --set.")
    settings |= {} if seed is None else {"seed": seed}
    out = out or _default_folder(f"{run.resolve().name}-finetuned", options)
    datasets = [load(request_for(name)) for name in dataset] or None
    _print_run(finetune(run, dataset=datasets, out=out, **options, **settings), as_json)


def _print_run(run: Any, as_json: bool) -> None:
    if as_json:
        print_json({"path": run.path, **run.summary})
    else:
        print_facts(_run_facts(run))


def _run_facts(run: Any) -> dict[str, Any]:
    summary, timers = run.summary, Timers()
    timers.seconds = summary["seconds"]
    data_return, best, gap = summary["dataset_mean_return"], summary["best_return"], summary["generalisation_gap"]
    rate = summary["steps"] / (sum(timers.seconds[phase] for phase in ("sampling", "transfer", "update")) or 1)
    policy, monitored, failures = f"{summary['policy']} policy", summary["best"], summary["simulator_failures"]
    results = {(f"{split} levels" if len(run.evaluations) > 1 else policy): r for split, r in run.evaluations.items()}
    return {
        "run": run.path,
        "updates": f"{summary['steps']:,}, at {rate:,.1f} a second" + (", stopped early" * summary["stopped_early"]),
        "time": timers.summary(),
        "dataset": None if data_return is None else f"mean return {data_return:.1f}",
        **(results or {policy: "not evaluated; `rlhub eval --ope` needs no simulator"}),
        "simulator": f"failed {counted(len(failures), 'time')}. {failures[-1]['error']}" if failures else None,
        "generalisation gap": None if gap is None else f"{gap:.2f}",
        "best evaluation": None if best is None else f"return {best:.1f} at step {summary['best_step']:,}",
        "best checkpoint": monitored and "{metric} {value:.4g} at step {step:,}".format(**monitored),
    }


COMMANDS = (finetune, train)
