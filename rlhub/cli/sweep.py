"""`rlhub sweep`. It imports torch only once it runs."""

import re
import signal
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import click

from rlhub.cli.config import ListArgument, Structured
from rlhub.cli.datasets import expanded
from rlhub.cli.off_policy import ope_options, propensity_option
from rlhub.cli.options import Resolver, dataset_options, pairs
from rlhub.cli.output import complain, echo, for_command, json_option, print_json
from rlhub.cli.settings import start_options, training_options
from rlhub.core.progress import logger
from rlhub.errors import UsageError
from rlhub.loading.load import load


class _Seeds(Structured):
    name = "seeds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[int]:
        # A file's bare 5 is refused, because it could mean five seeds or the seed 5.
        text = ",".join(str(seed).removesuffix(".0") for seed in value) if isinstance(value, list) else value
        if not isinstance(text, str) or not re.fullmatch(r"\d+(-\d+)?(, *\d+(-\d+)?)*", text):
            raise UsageError(f"--seeds takes a list such as 0,1,2 or a range such as 0-4, not {value!r}.")
        spans = [sorted(map(int, part.split("-"))) for part in text.split(",")]
        return [seed for span in spans for seed in range(span[0], span[-1] + 1)]


class _Axis(Structured):
    """`NAME=V1,V2`, or a file's name and list. Sizes are written `256x256` or `[256,256]`."""

    name = "axis"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, Any]:
        name, values = next(iter(pairs((value,), "--grid").items())) if isinstance(value, str) else value
        if isinstance(values, str):
            values = [part.strip() for part in re.split(r",(?![^\[(]*[\])])", values)]  # At commas outside brackets.
        if not isinstance(values, list | dict) or not values or "" in values:
            raise UsageError(f"The grid's {name} takes one or more values, such as [0.7, 0.9] or {name}=0.7,0.9.")
        if isinstance(values, list):
            values = [item.split("x") if re.fullmatch(r"\d+(x\d+)+", str(item)) else item for item in values]
        return str(name).replace("-", "_"), values


def _grid(axes: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in axes).items():
        if count > 1:
            raise UsageError(f"The grid has {name} twice. Give all of its values at once, as in {name}=1,2.")
    return dict(axes)


@click.command()
@click.argument("datasets", cls=ListArgument, nargs=-1, required=True)
@click.option("--algo", "--algos", "algos", multiple=True, default=["iql"], help="Repeat it, or use commas.")
@click.option("--seeds", type=_Seeds(), default="0-2", show_default=True, help="A list such as 0,1,2, or a range.")
@click.option(
    "--grid",
    type=_Axis(),
    multiple=True,
    metavar="NAME=V1,V2",
    help="Try each of these values of a setting. Repeat it for more settings. Sizes are written 256x256.",
)
@click.option(
    "--together/--no-together", default=None, help="Train a setting's seeds as one stacked model. By default, on a GPU."
)
@click.option("--out", type=click.Path(path_type=Path), default="runs/sweep", show_default=True)
@click.option("--jobs", type=click.IntRange(1), help="Local processes. By default one a core, or one with a GPU.")
@click.option(
    "--ray", "ray_address", metavar="ADDRESS", help="Use this Ray cluster, whose nodes share the file system."
)
@click.option(
    "--ope/--no-ope",
    default=None,
    help="Rank the runs by off-policy evaluation on held-out episodes. By default, for a log with no simulator.",
)
@propensity_option
@click.option("--ope-set", multiple=True, metavar="NAME=VALUE", help="Any other option of that evaluation.")
@start_options
@training_options
@json_option
@dataset_options
def sweep(
    datasets: tuple[str, ...],
    request_for: Resolver,
    algos: tuple[str, ...],
    seeds: list[int],
    grid: tuple[tuple[str, Any], ...],
    together: bool | None,
    out: Path,
    jobs: int | None,
    ray_address: str | None,
    ope: bool | None,
    propensity: str | None,
    ope_set: tuple[str, ...],
    settings: dict[str, Any],
    as_json: bool,
    **options: Any,
) -> None:
    """Train every algorithm on every dataset with every seed. Run it again to go on where it stopped."""
    from rlhub.sweeps import plan, result, running, selection

    if (given := ope_options(pairs(ope_set, "--ope-set"), propensity)) and ope is False:
        raise UsageError("--propensity and --ope-set belong to --ope. Leave them out, or leave out --no-ope.")
    off_policy = selection.checked_request(given or ope)
    requests = [request_for(name) for name in expanded(datasets)]
    if len({request.name for request in requests}) < len(requests):
        raise UsageError("Two of the datasets have the same name, so their runs would mix. Rename one.")
    loaded = {request.name: load(request) for request in requests}
    names = [name.strip() for listed in algos for name in listed.split(",")]
    settings |= {name: value for name, value in options.items() if value is not None}
    path = out.expanduser().absolute()
    groups = plan.plan_groups(loaded, names, seeds=seeds, grid=_grid(grid), out=path, settings=settings)
    groups = selection.holding_out(groups, off_policy)
    before = signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        # Even one job at a time gets another process, so that a run that is killed for memory costs no other.
        failures = running.run_groups(groups, together=together, here=False, workers=jobs, ray=ray_address)
    finally:
        signal.signal(signal.SIGTERM, before)
    for run, problem in failures.items():
        complain(f"{run}: {problem}")
    ended = result.sum_up(groups, failures, path, off_policy)
    logger.info("%s, %s and %s are in %s.", plan.CSV_FILE, plan.LATEX_FILE, plan.CURVES_FILE, out)
    if as_json:
        rankings = {name: ranking.as_json() for name, ranking in ended.rankings.items()}
        print_json({"path": out, "scores": ended.table(), "rankings": rankings, "failures": failures})
    else:
        echo(for_command(str(ended.table())))
    if failures:
        raise SystemExit(1)


COMMANDS = (sweep,)
