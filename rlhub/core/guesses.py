"""Options that settle what a reader would otherwise guess, and how a warning names them."""

import json
from collections.abc import Collection

from rlhub.core.format import Conversion
from rlhub.errors import UsageError, unknown_choice

GAPS = ("cut", "join")
"""What happens to an episode where its step counter skips, or slips back."""


def setting(conversion: Conversion, name: str, choices: Collection[str]) -> str | None:
    """The value of a format option, or None if it was not given."""
    value = conversion.options.get(name)
    if value is not None and value not in list(choices):
        raise unknown_choice(f"{name} setting", value, choices)
    return None if value is None else str(value)


def refuse_idle(conversion: Conversion, names: Collection[str], reason: str) -> None:
    """Refuse options that the format has for its other layouts."""
    for name in names:
        if name in conversion.options:
            raise UsageError(f"{reason}, so the option {name} has nothing to settle. Leave it out.")


def with_option(name: str, value: str | list[str]) -> str:
    return f"format_options={json.dumps({name: value}, ensure_ascii=False)}"


def with_map(field: str, value: str | int) -> str:
    return f"map={json.dumps({field: value}, ensure_ascii=False)}"
