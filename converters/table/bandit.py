"""Logs of single decisions, in which each row is an episode that ends with its reward."""

from collections.abc import Iterable
from typing import Any

from rlhub.core.format import Conversion
from rlhub.core.guesses import refuse_idle
from rlhub.errors import UsageError

from .._common.field_names import find_fields
from .options import STEP_OPTIONS

_BOUNDARIES = ("terminated", "truncated", "done", "start", "end")
_REASON = "With bandit=True each row is a terminated episode"


def is_bandit(conversion: Conversion) -> bool:
    return bool(conversion.options.get("bandit"))


def check_bandit_options(conversion: Conversion) -> None:
    refuse_idle(conversion, ("rows", "terminals", "flags", "time_limit", "autoreset", *STEP_OPTIONS), _REASON)


def without_boundaries(names: Iterable[str], mapping: dict[str, Any]) -> dict[str, Any]:
    """The user's `map=`, with the fields that end episodes turned off. Columns of those names are then infos."""
    off: dict[str, Any] = dict.fromkeys(_BOUNDARIES, "")
    for field in find_fields(names, off | mapping).keys() & off.keys():
        raise UsageError(f"{_REASON}, so {field} has nothing to settle. Leave it out of map=.")
    return mapping | off
