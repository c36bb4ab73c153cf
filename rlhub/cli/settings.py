"""A run's settings as flags, for `train`, `finetune`, `eval` and `sweep`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from rlhub.cli.config import Config
from rlhub.cli.options import pairs
from rlhub.errors import UsageError
from rlhub.samplers import BlockShuffle

env_option = click.option("--env", metavar="ID", help="A Gymnasium id to evaluate in. By default, the data's.")
device_option = click.option("--device", metavar="NAME", help="Such as cpu or cuda. By default a GPU, if there is one.")
algo_option = click.option("--algo", metavar="FILE.py:CLASS", help="The run's algorithm, if it is your own.")
encoder_option = click.option("--encoder", metavar="FILE.py:NAME", help="The run's encoder, if it is your own.")
set_option = click.option("--set", "assignments", multiple=True, metavar="NAME=VALUE", help="Any setting.")


_SETTING_FLAGS = {
    "steps": ("INTEGER", "How many updates."),
    "epochs": ("INTEGER", "How many passes over the data, in place of --steps."),
    "batch_size": ("INTEGER", "Steps in a batch, over all ranks."),
    "hidden_sizes": ("SIZES", "The hidden layers' widths, such as 256,256."),
    "encoder": ("NAME", "auto, mlp, impala, nature, or your own function as FILE.py:NAME."),
    "eval_every": ("INTEGER", "Updates between evaluations."),
    "eval_episodes": ("INTEGER", "Episodes in each evaluation; 0 for none."),
    "checkpoint_every": ("INTEGER", "Updates between checkpoints."),
    "log_every": ("INTEGER", "Updates between records."),
    "patience": ("INTEGER", "Stop after this many evaluations without a gain."),
    "action_scale": ("FLOAT", "The environment takes this many times the data's action."),
}


_NOT_SETTINGS = {"dataset", "algo", "policy", "out", "env", "device", "preset", "resume", "overwrite"}
_NOT_SETTINGS |= {
    "callback",
    "tensorboard",
    "weights",
    "sampler",
    "transform",
    "validation",
    "init_from",
    "offline_share",
}


def _read_config(context: click.Context, _option: click.Parameter, path: Path | None) -> Config | None:
    return None if path is None else Config(path, context, (*_SETTING_FLAGS, "compile"))


# It is eager, so that the file's values are there as defaults when the other options are read.
_config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    is_eager=True,
    callback=_read_config,
    help="A TOML, YAML or JSON file of options and settings. Flags override it.",
)


def start_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options of a run that starts on offline data."""
    command = click.option(
        "--block-shuffle",
        "sampler",
        type=click.IntRange(1),
        metavar="STEPS",
        callback=lambda _context, _option, size: size and BlockShuffle(block_size=size),
        help="Shuffle blocks of this many steps, so that a stream makes few requests.",
    )(command)
    command = click.option("--init-from", metavar="RUN", help="Start from the networks and scaling of this run.")(
        command
    )
    return click.option(
        "--validation", metavar="SHARE|DATASET", help="Hold out this share of the episodes, or use another dataset."
    )(command)


def training_options(command: Callable[..., None]) -> Callable[..., None]:
    """Passes the command `settings`, from the common ones' own flags, from `--set` and from `--config`."""

    @functools.wraps(command)
    def with_settings(assignments: tuple[str, ...], config: Config | None, **arguments: Any) -> None:
        flags = {name: arguments.pop(name) for name in (*_SETTING_FLAGS, "compile")}
        settings = settings_of(assignments, **flags)
        if config is None:
            command(settings=settings, **arguments)
            return
        settings = config.merge(arguments, settings)
        with config.named_in_errors():
            _check_are_settings(settings)
            command(settings=settings, **arguments)

    options = [
        click.option(f"--{name.replace('_', '-')}", metavar=kind, help=text)
        for name, (kind, text) in _SETTING_FLAGS.items()
    ]
    options += [click.option("--compile/--no-compile", default=None, help="By default, long runs are compiled.")]
    options += [
        click.option("--preset", metavar="ID", help="Use this id's presets, or none."),
        set_option,
        _config_option,
        env_option,
        device_option,
    ]
    for option in reversed(options):
        with_settings = option(with_settings)
    return with_settings


def _check_are_settings(given: dict[str, Any]) -> None:
    for name in given.keys() & _NOT_SETTINGS:
        raise UsageError(f"{name} is no setting. See the command's --help for its own flags.")


def settings_of(assignments: tuple[str, ...], **flags: Any) -> dict[str, Any]:
    assigned = {name.replace("-", "_"): value for name, value in pairs(assignments, "--set").items()}
    _check_are_settings(assigned)
    return assigned | {name: value for name, value in flags.items() if value is not None}
