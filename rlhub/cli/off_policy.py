"""The options of `rlhub.ope` as flags, for `eval` and `sweep`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

propensity_option = click.option(
    "--propensity",
    metavar="FIELD|NUMBER|RUN",
    help="How likely each logged action was: a field, one number, or the run that logged. By default it is estimated.",
)


def _value(text: str) -> Any:
    """Text that is no number and no truth value is passed on, for `ope` to refuse in its own words."""
    with suppress(ValueError):
        return float(text) if "." in text else json.loads(text.lower())
    return text


def _propensity(text: str) -> Any:
    if (Path(text).expanduser() / "run.json").is_file():
        return Path(text)
    return value if isinstance(value := _value(text), float | int) else text


def ope_options(texts: Mapping[str, Any], propensity: str | None) -> dict[str, Any]:
    """The keywords of `ope`, from text. The models' settings stay text, which they take."""
    options = dict(texts) | ({} if propensity is None else {"propensity": propensity})
    for name, text in options.items():
        if name in ("gamma", "seed", "level", "resamples", "refits", "deterministic"):
            options[name] = _value(text)
        elif name in ("estimators", "bandwidth"):
            options[name] = [_value(part.strip()) for part in text.strip("[]").split(",")]
        elif name == "propensity":
            options[name] = _propensity(text)
    return options
