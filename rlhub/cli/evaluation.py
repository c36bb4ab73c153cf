"""`rlhub eval`. It imports torch only once it runs."""

from pathlib import Path
from typing import Any

import click

from rlhub.cli.output import echo, json_option, print_facts, print_json
from rlhub.cli.settings import algo_option, device_option, encoder_option, env_option, set_option, settings_of
from rlhub.dataset.dataset import concat
from rlhub.errors import UsageError
from rlhub.loading.load import load_dataset


def _print_fitted_value(
    policy: Any, dataset: str | None, described: dict[str, Any], settings: dict[str, Any], as_json: bool
) -> None:
    from rlhub.off_policy.fqe import fqe
    from rlhub.training.finetune import datasets_of

    parts = [load_dataset(dataset)] if dataset else datasets_of(described)
    if parts is None:
        raise UsageError("The run's dataset is not in the cache. Name it: rlhub eval RUN DATASET --fqe.")
    value, gamma = fqe(policy, concat(parts), **settings), settings["gamma"]
    if as_json:
        print_json({"fqe": value, "gamma": float(gamma)})
    else:
        echo(f"Discounted value {value:.4g} (gamma {gamma}). It ranks policies, and is no benchmark score.")


@click.command("eval")
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("dataset", required=False)
@env_option
@click.option("--split", help="Procgen's train, validation or test levels. By default, all that there are.")
@click.option("--episodes", default=100, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--action-scale", type=float, help="By default, as in training.")
@click.option(
    "--fqe", is_flag=True, help="Fitted Q evaluation on DATASET, by default the run's. It needs no simulator."
)
@click.option("--steps", metavar="INTEGER", help="Updates of fitted Q evaluation.")
@click.option("--checkpoint", metavar="last|best", help="By default, the weights that the run acts with.")
@algo_option
@encoder_option
@set_option
@device_option
@json_option
def eval_(
    run: Path,
    dataset: str | None,
    fqe: bool,
    steps: str | None,
    assignments: tuple[str, ...],
    device: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Evaluate the policy in the folder RUN, by roll-outs or from data alone."""
    from rlhub.training.evaluation import evaluate, vector_envs
    from rlhub.training.idle_settings import say_idle
    from rlhub.training.policy import agent_of
    from rlhub.training.runs import RunFolder
    from rlhub.training.saved_policy import load_policy

    which = {name: options.pop(name) for name in ("algo", "encoder", "checkpoint")}
    policy, described = load_policy(run, device=device, **which), RunFolder(run).description()
    if fqe:
        context = click.get_current_context()
        for name in ("env", "split", "episodes", "action_scale"):
            if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
                say_idle(f"--{name.replace('_', '-')}", "--fqe has no roll-outs")
        settings = {"gamma": described["settings"]["gamma"], "seed": options["seed"], "device": device}
        _print_fitted_value(policy, dataset, described, settings | settings_of(assignments, steps=steps), as_json)
        return
    options |= (assigned := settings_of(assignments))
    if dataset or steps or assigned.keys() - {"simulator_timeout", "isolate_simulator"}:
        raise UsageError("DATASET, --steps and --set belong to --fqe. Add it, or leave them out.")
    env, split = options.pop("env") or described["env"], options.pop("split")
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


COMMANDS = (eval_,)
