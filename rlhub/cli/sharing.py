"""`rlhub record`, `export` and `push`."""

import sys
from pathlib import Path
from typing import Any

import click

import rlhub
from rlhub.cli.datasets import print_store
from rlhub.cli.facts import store_facts
from rlhub.cli.options import Resolver, dataset_options, dataset_options_with
from rlhub.cli.output import echo, json_option, print_json
from rlhub.cli.settings import algo_option, encoder_option
from rlhub.errors import UsageError
from rlhub.loading.load import load


@click.command()
@click.argument("env")
@click.argument("path", required=False, type=click.Path(path_type=Path))
@click.option("--out", "-o", type=click.Path(path_type=Path), help="The same as PATH. By default, recordings/ENV.")
@click.option("--policy", default="random", metavar="random|RUN", help="A run's folder. By default, random actions.")
@algo_option
@encoder_option
@click.option("--episodes", type=click.IntRange(1), help="Play until PATH holds this many. By default 100.")
@click.option("--steps", type=click.IntRange(1), help="Play whole episodes until PATH holds this many steps.")
@click.option("--seed", default=0, type=click.IntRange(0), help="Episode n is played with this seed plus n.")
@click.option("--split", default="train", help="Which of Procgen's levels to play.")
@click.option("--resume", is_flag=True, help="Go on with what PATH holds.")
@click.option("--overwrite", is_flag=True, help="Replace it.")
@json_option
def record(env: str, path: Path | None, out: Path | None, policy: str, as_json: bool, **options: Any) -> None:
    """Play episodes of a Gymnasium environment into a store at PATH."""
    from rlhub.cli.record import play

    if path and out:
        raise UsageError("Give PATH or --out, not both.")
    if policy == "random" and (options["algo"] or options["encoder"]):
        raise UsageError("--algo and --encoder give the code of a run. Name it with --policy, or leave them out.")
    target = path or out or Path("recordings", env.replace("/", "-"))
    facts = store_facts(play(env, target, run=None if policy == "random" else policy, **options))
    if as_json:
        print_json(facts)
    else:
        print_store(env, facts)


@click.command()
@click.argument("dataset")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--format", "to", default="zarr", metavar="zarr|minari|d4rl|torchrl|lerobot", help="By default, zarr.")
@click.option("--fps", type=float, help="For lerobot, the steps a second. By default the data's own.")
@click.option("--task", help="For lerobot, the task of every step. By default the data's own.")
@click.option("--codec", metavar="av1|h264|hevc", help="For lerobot, encode cameras as lossy video.")
@click.option("--overwrite", is_flag=True, help="Replace an export that is already at OUT.")
@json_option
@dataset_options_with(format_flag="--source-format")
def export(
    dataset: str, out: Path, request_for: Resolver, to: str, overwrite: bool, as_json: bool, **options: Any
) -> None:
    """Write a dataset in another format, and say what that format cannot hold."""
    from rlhub.sharing.export import checked_options

    checked_options(to, **options)
    losses = rlhub.export(load(request_for(dataset)), out, format=to, overwrite=overwrite, **options)
    if as_json:
        print_json({"path": out.expanduser().resolve(), "format": to, "losses": losses})
    else:
        echo(out.expanduser().resolve())


@click.command()
@click.argument("dataset")
@click.argument("repo", metavar="OWNER/NAME")
@click.option("--as", "form", default="zarr", metavar="zarr|store", help="By default, zarr. A store can be streamed.")
@click.option("--private", is_flag=True, help="Create the repository as private.")
@click.option("--licence", "--license", help="The licence of your own data, such as cc-by-4.0.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask about an unknown or non-commercial licence.")
@click.option("--overwrite", is_flag=True, help="Upload although the repository holds other data.")
@json_option
@dataset_options
def push(dataset: str, repo: str, form: str, request_for: Resolver, yes: bool, as_json: bool, **options: Any) -> None:
    """Upload a dataset and its card to the Hugging Face Hub, and print the address that loads it."""
    from rlhub.sharing.push import check_form, checked_repo, licence_doubt

    repo = checked_repo(repo)
    check_form(form)
    loaded = load(request_for(dataset))
    if doubt := licence_doubt(loaded, options["licence"]):
        echo(doubt, err=True)
        if not (yes or _confirmed(f"Upload it to {repo} all the same?")):
            raise UsageError("Nothing was uploaded. For your own data pass --licence; to share it anyway, --yes.")
    address = rlhub.push(loaded, repo, format=form, yes=True, **options)
    if as_json:
        print_json({"address": address})
    else:
        echo(address)


def _confirmed(question: str) -> bool:
    try:
        return sys.stdin is not None and click.confirm(question, err=True)
    except click.Abort:  # No one is there to ask.
        return False


COMMANDS = (record, export, push)
