"""`rlhub sweep`. It imports torch only once it runs."""

import re
import signal
import sys
from pathlib import Path
from typing import Any

import click

from rlhub import loading
from rlhub.cli.datasets import expanded
from rlhub.cli.options import Resolver, dataset_options
from rlhub.cli.output import complain, json_option, print_json, print_table
from rlhub.cli.settings import training_options
from rlhub.errors import UsageError


def _seeds(text: str) -> list[int]:
    if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", text):
        raise UsageError(f"--seeds takes a list such as 0,1,2 or a range such as 0-4, not {text!r}.")
    spans = [sorted(map(int, part.split("-"))) for part in text.split(",")]
    return [seed for span in spans for seed in range(span[0], span[-1] + 1)]


@click.command()
@click.argument("datasets", nargs=-1, required=True)
@click.option("--algo", "--algos", "algos", multiple=True, default=["iql"], help="Repeat it, or use commas.")
@click.option("--seeds", default="0-2", show_default=True, help="A list such as 0,1,2, or a range.")
@click.option("--out", type=click.Path(path_type=Path), default="runs/sweep", show_default=True)
@click.option("--jobs", type=click.IntRange(1), help="Local processes. By default one a core, or one with a GPU.")
@click.option(
    "--ray", "ray_address", metavar="ADDRESS", help="Use this Ray cluster, whose nodes share the file system."
)
@training_options
@json_option
@dataset_options
def sweep(
    datasets: tuple[str, ...],
    request_for: Resolver,
    algos: tuple[str, ...],
    seeds: str,
    out: Path,
    jobs: int | None,
    ray_address: str | None,
    settings: dict[str, Any],
    as_json: bool,
    **options: Any,
) -> None:
    """Train every algorithm on every dataset with every seed. Run it again to go on where it stopped."""
    from rlhub.training import sweep as sweeping

    requests = [request_for(name) for name in expanded(datasets)]
    if len({request.name for request in requests}) < len(requests):
        raise UsageError("Two of the datasets have the same name, so their runs would mix. Rename one.")
    loaded = {request.name: loading.load(request) for request in requests}
    names = [name for listed in algos for name in listed.split(",")]
    planned = sweeping.plan_jobs(loaded, names, _seeds(seeds), out, settings, options)
    before = signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        failures = sweeping.run_jobs(planned, workers=jobs, ray_address=ray_address)
    finally:
        signal.signal(signal.SIGTERM, before)
    for job, problem in failures.items():
        complain(UsageError(f"{job}: {problem}"))
    rows = sweeping.score_table(planned)
    if as_json:
        print_json({"path": out, "scores": rows, "failures": failures})
    elif rows:
        print_table(
            ("dataset", "algo", "score", "runs", "mean [95% interval]", "IQM [95% interval]"), map(_cells, rows)
        )
    else:
        click.echo(f"No run in {out} has a score. Without a simulator, compare them with `rlhub eval --fqe`.")
    if failures:
        raise SystemExit(1)


def _cells(row: dict[str, Any]) -> list[Any]:
    spreads = ["{:.1f} [{:.1f}, {:.1f}]".format(row[name], *row[f"{name}_interval"]) for name in ("mean", "iqm")]
    return [row["dataset"], row["algo"], row["score"], row["runs"], *spreads]


COMMANDS = (sweep,)
