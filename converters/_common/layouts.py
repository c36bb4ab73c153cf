"""Datasets that are folders: finding one inside a source, and its JSON files."""

from collections.abc import Collection, Sequence
from typing import Any

from rlhub.core.metadata import parse_json
from rlhub.core.source import Source
from rlhub.errors import FormatError


def roots_in(names: Collection[str], markers: Sequence[str]) -> list[str]:
    """The prefix of each folder that holds one of these files."""
    found = {name.removesuffix(marker) for marker in markers for name in names if name.endswith(marker)}
    return sorted(prefix for prefix in found if prefix[-1:] in ("", "/"))


def roots(source: Source, markers: Sequence[str], usual: Sequence[str] = ("",)) -> list[str]:
    """`roots_in` for a folder. The usual prefixes are asked for by name, which works without a listing."""
    if not source.is_folder:
        return []
    for marker in markers:
        for prefix in usual:
            if source.has(prefix + marker):
                return [prefix]
    return roots_in(source.listing(), markers)


def only_root(source: Source, found: Sequence[str], kind: str, usual: str = "") -> str:
    """The one dataset that was found. With none it is the usual place, whose files are then reported missing."""
    if len(found) > 1:
        listed = ", ".join(prefix.removesuffix(usual).rstrip("/") for prefix in found[:5])
        raise FormatError(f"{source.name} holds {len(found)} {kind} datasets ({listed}). Give the folder of one.")
    return found[0] if found else usual


def read_json(source: Source, name: str) -> dict[str, Any]:
    return parse_json(source.path(name).read_bytes(), source.label(name))
