"""The options of `load_dataset`, as flags for every command that takes a dataset."""

import functools
from collections.abc import Callable
from typing import Any

import click

from rlhub.errors import UsageError
from rlhub.loading.options import checked_options
from rlhub.loading.request import Request, resolve

Resolver = functools.partial[Request]

_COMMAS = " Put commas between several names."


def pairs(given: tuple[str, ...], flag: str) -> dict[str, str]:
    """Repeated `NAME=VALUE` flags as a dict."""
    for pair in given:
        if "=" not in pair:
            raise UsageError(f"{flag} takes NAME=VALUE, not {pair!r}.")
    return {name.strip(): value for name, _, value in (pair.partition("=") for pair in given)}


def _distinct_pairs(given: tuple[str, ...], flag: str) -> dict[str, str]:
    found = pairs(given, flag)
    for pair in given:
        ((name, value),) = pairs((pair,), flag).items()
        if found[name] != value:
            raise UsageError(f"{flag} gives {name} twice. Give it once." + _COMMAS * (flag == "--map"))
    return found


def _image_size(text: str | None) -> Any:
    if text is None:
        return None
    sides = [int(side) if side.isdecimal() else side for side in text.replace("x", ",").split(",")]
    return sides if len(sides) > 1 else sides[0]


_FLAGS = {
    "split": click.option("--split", help="Which split of the data to take."),
    "keys": click.option("--keys", multiple=True, help="Keep only these fields. Repeat it, or use commas."),
    "max_steps": click.option("--max-steps", type=int, help="Take the first whole episodes that reach this."),
    "max_episodes": click.option("--max-episodes", type=int, help="Take at most this many episodes."),
    "map": click.option("--map", multiple=True, metavar="FIELD=NAME", help="The source's name for a field."),
    "time_limit": click.option("--time-limit", type=int, help="Episodes of this length were cut short."),
    "discrete": click.option("--discrete/--continuous", default=None, help="The kind of the actions."),
    "bandit": click.option("--bandit", is_flag=True, help="Each row of a table is a terminated episode."),
    "image_size": click.option("--image-size", metavar="H[xW]", help="Resize frames."),
    "images": click.option("--images", default="raw", metavar="raw|compressed|video", help="How frames are stored."),
    "skip_bad_episodes": click.option("--skip-bad-episodes", is_flag=True, help="Leave out, and record, bad ones."),
    "format_options": click.option(
        "--format-option", "format_options", multiple=True, metavar="NAME=VALUE", help="A setting of one format."
    ),
    "revision": click.option("--revision", help="A Hub branch, tag or commit, or a registry revision."),
    "lock": click.option("--lock", metavar="FILE", help="Get exactly the data that this lock file names, or fail."),
}


_STREAM = click.option("--stream", is_flag=True, help="Fetch frames as they are needed, and download only the tables.")


def _with_options(command: Callable[..., None], format_flag: str, may_stream: bool) -> Callable[..., None]:
    """Adds the flags, and passes the command `request_for`, which applies them to a dataset's name."""
    flags = {
        "format": click.option(format_flag, "format", help="The source's format, if it is not to be detected.")
    } | _FLAGS
    flags |= {"stream": _STREAM} if may_stream else {}

    @functools.wraps(command)
    def with_resolver(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in flags}
        pins = {name: given.pop(name) for name in ("revision", "lock")}
        pins["stream"] = given.pop("stream", False)
        given["keys"] = [key.strip() for keys in given["keys"] for key in keys.split(",")] or None
        given["map"] = _distinct_pairs(given["map"], "--map")
        given["format_options"] = _distinct_pairs(given["format_options"], "--format-option")
        given["image_size"] = _image_size(given["image_size"])
        command(request_for=functools.partial(resolve, options=checked_options(**given), **pins), **arguments)

    for flag in reversed(flags.values()):
        with_resolver = flag(with_resolver)
    return with_resolver


def refuse_dataset_options(request_for: Resolver, reason: str, *, but: str = "") -> None:
    """For a use of a command in which there is nothing to apply them to."""
    given = request_for.keywords["options"] | {name: request_for.keywords[name] for name in ("revision", "lock")}
    given["stream"] = request_for.keywords["stream"] or None
    if names := [f"{name}=" for name, value in given.items() if value is not None and name != but]:
        raise UsageError(f"{', '.join(names)} cannot apply, since {reason}. Leave that out.")


def dataset_options_with(
    *, format_flag: str = "--format", may_stream: bool = True
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """For a command whose own --format means something else, or that is about whole stores."""
    return functools.partial(_with_options, format_flag=format_flag, may_stream=may_stream)


dataset_options = dataset_options_with()
store_options = dataset_options_with(may_stream=False)
