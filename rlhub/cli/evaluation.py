"""`rlhub eval`. It imports torch only once it runs."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from rlhub.cli.estimates import print_estimates
from rlhub.cli.off_policy import ope_options, propensity_option
from rlhub.cli.options import Resolver, refuse_dataset_options, store_options
from rlhub.cli.output import echo, json_option, print_facts, print_json
from rlhub.cli.settings import algo_option, device_option, encoder_option, env_option, set_option, settings_of
from rlhub.dataset.dataset import Dataset, concat
from rlhub.errors import UsageError
from rlhub.loading.load import load


def _print_fitted_value(
    policy: Any, dataset: Dataset | None, described: dict[str, Any], settings: dict[str, Any], as_json: bool
) -> None:
    from rlhub.off_policy.fqe import fqe
    from rlhub.training.finetune import datasets_of

    parts = datasets_of(described) if dataset is None else [dataset]
    if parts is None:
        raise UsageError("The run's dataset is not in the cache. Name it: rlhub eval RUN DATASET --fqe.")
    settings = {"gamma": described["settings"]["gamma"], **settings}
    value, gamma = fqe(policy, concat(parts), **settings), settings["gamma"]
    if as_json:
        print_json({"fqe": value, "gamma": float(gamma)})
    else:
        echo(f"Discounted value {value:.4g} (gamma {gamma}). It ranks policies, and is no benchmark score.")


def _print_roll_outs(policy: Any, env: str | None, split: str | None, options: dict[str, Any], as_json: bool) -> None:
    from rlhub.training.evaluation import evaluate, vector_envs
    from rlhub.training.policy import agent_of

    splits = (
        [split] if split else vector_envs.splits_of(vector_envs.environment_of(env, agent_of(policy).spec.environment))
    )
    results = {name: evaluate.evaluate(policy, env, split=name, **options) for name in splits}
    gap = evaluate.generalisation_gap(results)
    if as_json:
        print_json(
            {"evaluations": {name: result.as_json() for name, result in results.items()}, "generalisation_gap": gap}
        )
    else:
        print_facts({**results, "generalisation gap": None if gap is None else f"{gap:.2f}"})


def _runs_and_dataset(words: Sequence[str]) -> tuple[dict[str, Path], str | None]:
    """Each run by its name. The last word is the dataset if it holds no run."""
    from rlhub.reporting.report import runs_in

    runs: dict[Path, str] = {}
    for place, word in enumerate(words):
        folder = Path(word).expanduser()
        if not (found := runs_in(folder)):
            if 0 < place == len(words) - 1:
                return {name: path for path, name in runs.items()}, word
            raise UsageError(f"{word} holds no run. Give the runs first, and then at most one dataset.")
        for path in found:
            is_below = path.is_relative_to(folder.resolve())  # A link may lead elsewhere.
            runs.setdefault(path, (Path(word) / path.relative_to(folder.resolve()) if is_below else path).as_posix())
    return {name: path for path, name in runs.items()}, None


def _named_dataset(name: str | None, request_for: Resolver) -> Dataset | None:
    if name is None:
        refuse_dataset_options(request_for, "no DATASET is named")
    return None if name is None else load(request_for(name))


def _without_split(request_for: Resolver) -> Resolver:
    options = {name: value for name, value in request_for.keywords["options"].items() if name != "split"}
    return functools.partial(request_for, options=options)


def _say_idle(names: Sequence[str], mode: str) -> None:
    from rlhub.training.idle_settings import say_idle

    for name in names:
        if click.get_current_context().get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            say_idle(f"--{name.replace('_', '-')}", f"{mode} has no roll-outs")


def _check_mode(*, ope: bool, fqe: bool, propensity: str | None, others: Sequence[str]) -> None:
    if ope and fqe:
        raise UsageError("--ope has the estimate of --fqe among its own. Give one of them.")
    if not ope and propensity is not None:
        raise UsageError("--propensity belongs to --ope. Add it, or leave it out.")
    if not ope and len(others) > 1:
        raise UsageError("Only --ope takes several runs. Add it, or evaluate them one by one.")


@click.command("eval")
@click.argument("run", metavar="RUN...")
@click.argument("dataset", metavar="[DATASET]", nargs=-1)
@env_option
@click.option("--episodes", default=100, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--action-scale", type=float, help="By default, as in training.")
@click.option(
    "--ope",
    is_flag=True,
    help="Off-policy evaluation with intervals, on DATASET or on the episodes that the runs held out.",
)
@propensity_option
@click.option("--fqe", is_flag=True, help="Only the value of fitted Q evaluation, on DATASET or on the run's.")
@click.option("--steps", metavar="INTEGER", help="Updates of fitted Q evaluation.")
@click.option("--checkpoint", metavar="last|best", help="By default, the weights that the run acts with.")
@algo_option
@encoder_option
@set_option
@device_option
@json_option
@store_options
def eval_(
    run: str,
    dataset: tuple[str, ...],
    request_for: Resolver,
    ope: bool,
    propensity: str | None,
    fqe: bool,
    steps: str | None,
    assignments: tuple[str, ...],
    device: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Evaluate the policy in the folder RUN, by roll-outs or from data alone.

    With --ope, several runs or a sweep's folder give a ranking. For roll-outs in Procgen, --split chooses the train,
    validation or test levels, and by default all are played.
    """
    from rlhub.training.runs import RunFolder
    from rlhub.training.saved_policy import load_policy

    _check_mode(ope=ope, fqe=fqe, propensity=propensity, others=dataset)
    which = {name: options.pop(name) for name in ("algo", "encoder", "checkpoint")}
    assigned, common = settings_of(assignments, steps=steps), {"seed": options["seed"], "device": device}
    if ope:
        _say_idle(("env", "episodes", "action_scale"), "--ope")
        folders, name = _runs_and_dataset([run, *dataset])
        given = common | ope_options(assigned, propensity)
        print_estimates(folders, _named_dataset(name, request_for), which, given, as_json=as_json)
        return
    policy, described = load_policy(run, device=device, **which), RunFolder(run).description()
    if fqe:
        _say_idle(("env", "split", "episodes", "action_scale"), "--fqe")
        loaded = _named_dataset(next(iter(dataset), None), _without_split(request_for))
        _print_fitted_value(policy, loaded, described, common | assigned, as_json)
        return
    if dataset or assigned.keys() - {"simulator_timeout", "isolate_simulator"}:
        raise UsageError("DATASET, --steps and --set belong to --ope and --fqe. Add one, or leave them out.")
    refuse_dataset_options(request_for, "roll-outs need no dataset", but="split")
    env, split = options.pop("env") or described["env"], request_for.keywords["options"].get("split")
    _print_roll_outs(policy, env, split, options | assigned, as_json)


COMMANDS = (eval_,)
