"""`rlhub train`. It imports torch only once it runs."""

import itertools
import os
import re
from pathlib import Path
from typing import Any

import click

from rlhub import loading
from rlhub.cli.options import Resolver, dataset_options
from rlhub.cli.output import json_option, print_facts, print_json
from rlhub.cli.settings import training_options
from rlhub.progress import logger
from rlhub.timers import Timers


def _default_folder(name: str, algo: str, seed: Any, *, must_be_new: bool) -> Path:
    stem = re.sub(r"[^\w.-]+", "_", f"{name}-{algo}-seed{seed}")
    folders = (Path("runs", stem + (f"-{number}" if number > 1 else "")) for number in itertools.count(1))
    return next(folder for folder in folders if not (must_be_new and folder.exists()))


@click.command()
@click.argument("dataset")
@click.option("--algo", default="iql", show_default=True, help="bc, cql, iql, rebrac or td3bc.")
@click.option("--out", type=click.Path(path_type=Path), help="The run folder. By default a new one in runs/.")
@click.option("--seed", help="Decides the weights, the batches and the noise.")
@click.option("--resume", is_flag=True, help="Go on from the folder's checkpoint, with its settings.")
@click.option("--overwrite", is_flag=True, help="Replace the run in the folder.")
@click.option("--tensorboard", is_flag=True, help="Also write the metrics for TensorBoard.")
@training_options
@json_option
@dataset_options
def train(
    dataset: str,
    request_for: Resolver,
    algo: str,
    out: Path | None,
    seed: str | None,
    settings: dict[str, Any],
    as_json: bool,
    **options: Any,
) -> None:
    """Train a policy on DATASET. It also runs under torchrun. The settings are in docs/training.md."""
    from rlhub.training import trainer

    leads = os.environ.get("RANK", "0") == "0"
    if not leads:
        logger.setLevel("ERROR")
    request = request_for(dataset)
    settings |= {} if seed is None else {"seed": seed}
    must_be_new = not (options["resume"] or options["overwrite"])
    out = out or _default_folder(request.name, algo, settings.get("seed", 0), must_be_new=must_be_new)
    run = trainer.train(loading.load(request), algo, out=out, **options, **settings)
    if leads and as_json:
        print_json({"path": out, **run.summary})
    elif leads:
        print_facts(_run_facts(run))


def _run_facts(run: Any) -> dict[str, Any]:
    summary, timers = run.summary, Timers()
    timers.seconds = summary["seconds"]
    data_return, best, gap = summary["dataset_mean_return"], summary["best_return"], summary["generalisation_gap"]
    rate = summary["steps"] / (sum(timers.seconds[phase] for phase in ("sampling", "transfer", "update")) or 1)
    results = {
        (f"{split} levels" if len(run.evaluations) > 1 else "last policy"): r for split, r in run.evaluations.items()
    }
    return {
        "run": run.path,
        "updates": f"{summary['steps']:,}, at {rate:,.1f} a second" + (", stopped early" * summary["stopped_early"]),
        "time": timers.summary(),
        "dataset": None if data_return is None else f"mean return {data_return:.1f}",
        **(results or {"last policy": "not evaluated; `rlhub eval --fqe` needs no simulator"}),
        "generalisation gap": None if gap is None else f"{gap:.2f}",
        "best evaluation": None if best is None else f"return {best:.1f} at step {summary['best_step']:,}",
    }


COMMANDS = (train,)
