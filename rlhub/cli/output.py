"""Printing results, as text for people or as JSON for programs."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from rlhub.core.wording import aligned, printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def complain(error: Exception | str) -> None:
    click.echo(f"Error: {printable(str(error))}", err=True)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: Any) -> None:
    click.echo(json.dumps(_finite(value), indent=2, default=str))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    click.echo(aligned(header, rows))


def print_facts(facts: Mapping[str, Any]) -> None:
    """A line for each fact that is known. A list takes a line for each item."""
    width = max(map(len, facts))
    for name, value in facts.items():
        items = value if isinstance(value, list) else [] if value is None else [value]
        lines = [line for item in items for line in printable(str(item)).splitlines()]
        for number, line in enumerate(lines):
            click.echo(f"{name if number == 0 else '':{width}}  {line}")
