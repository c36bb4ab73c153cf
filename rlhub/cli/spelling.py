"""Messages name options as Python spells them. The command line shows each as the flag that does the same."""

import ast
import inspect
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress

import click

from rlhub.loading.load import load_dataset

_OPTIONS = {*inspect.signature(load_dataset).parameters, "overwrite", "resume", "env", "licence", "yes"}
_OPTIONS |= {"seeds", "jobs", "offline_share", "ope"}
"""Any other counts only with quoted text or no value, since `batch_size=64` is also how a sweep names a run."""

_OF_TRAINING = ("init_from", "validation")
"""Other commands' messages mention these to say how a run could be trained."""

_VALUE = r"""\{[^{}]*\}|\[[^\[\]]*\]|"[^"]*"|'[^']*'|True|False|\d+(?:\.\d+)?|\.\.\.|[A-Z]+\b"""
# Only whole words, since `split=train/part.parquet` is a file's name.
_KEYWORD = rf"(?<!\S)(?P<name>[a-z_]+)=(?P<value>{_VALUE})?(?=[.,;:)]?(?:\s|$))"
_SUBJECT = r"(?:^|(?<=: ))(?P<subject>[a-z_]+)(?= (?:must|takes|names|is one number) )"
_KEPT = r"--[a-z-]+ \S*=\S*|\bIn Python\b.*?(?:\.\s|$)"
_MENTION = re.compile(f"{_KEPT}|{_KEYWORD}|{_SUBJECT}")
_ENTRY = re.compile(r"""["']([^"']+)["']: (\[[^\]]*\]|"[^"]*"|'[^']*'|[^,}]+)""")


def as_flags(message: str, context: click.Context) -> str:
    """The message with each keyword spelt as the running command's flag. A sentence that begins `In Python` stays."""
    root = context.find_root()
    commands: Mapping[str, click.Command] = getattr(root.command, "commands", {})
    command = commands.get(root.invoked_subcommand or "", root.command)
    options, arguments = _options_of(command), [one.name for one in command.params if isinstance(one, click.Argument)]

    def spelt(found: re.Match[str]) -> str:
        name, value = found["name"] or found["subject"], found["value"]
        is_bare = bool(found["name"]) and value is None
        if name in options and (name in _OPTIONS or is_bare or (value or "").startswith('"')):
            return _flag(options[name], value) if found["name"] else options[name].opts[0]
        if value == "VALUE" and "assignments" in options:
            return f"--set {found[0]}"
        if name == "impute" and value:
            return f"--set {name}={_typed(value)}"
        if is_bare and name in (*arguments, *_OF_TRAINING):
            return name.upper() if name in arguments else f"--{name.replace('_', '-')}"
        return "`rlhub download --refresh`" if found[0] == "refresh=True" else found[0]

    return _MENTION.sub(spelt, message)


def _options_of(command: click.Command) -> dict[str, click.Option]:
    own = {option.name: option for option in command.params if isinstance(option, click.Option) and option.name}
    for inner in getattr(command, "commands", {}).values():
        own |= _options_of(inner)
    return own


def _flag(option: click.Option, value: str | None) -> str:
    flag = option.opts[0]
    if option.secondary_opts and value != "True":
        return option.secondary_opts[0] if value else f"{flag} or {option.secondary_opts[0]}"
    if value is None or option.is_flag:
        return flag
    if value.startswith("{"):
        return " ".join(f"{flag} {name}={_typed(item)}" for name, item in _ENTRY.findall(value)) or flag
    return f"{flag} {_typed(value)}"


def _typed(value: str) -> str:
    """A value as it is typed in a shell. Anything but text and lists of it is a number or a placeholder."""
    with suppress(ValueError, SyntaxError, TypeError):
        parsed = ast.literal_eval(value)
        return shlex.quote(parsed if isinstance(parsed, str) else ",".join(map(str, parsed)))
    return re.sub(r"""[\[\] "']""", "", value)
