"""A grid's axes, and the names of its points."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from rlhub.errors import UsageError

# File systems take 255 bytes, and Windows little more than that for a whole path.
_LONGEST_NAME = 100


class Choice(NamedTuple):
    """One value of an axis."""

    value: Any
    name: str | None
    """What the user called it, if anything."""


def checked_axes(grid: Any) -> dict[str, list[Choice]]:
    """The axes are sorted, so that the order in which they were given changes no folder's name."""
    if not isinstance(grid, Mapping):
        raise UsageError(f'grid takes a dict such as {{"expectile": [0.7, 0.9]}}, not {grid!r}.')
    axes = {}
    for axis, values in grid.items():
        if isinstance(values, Mapping):
            choices = [Choice(value, str(name)) for name, value in values.items()]
        elif isinstance(values, Iterable) and not isinstance(values, str):
            choices = [Choice(value, None) for value in values]
        else:
            choices = []
        if not choices:
            raise UsageError(f"The grid's {axis} takes a list of one or more values, not {values!r}.")
        axes[str(axis)] = choices
    return dict(sorted(axes.items()))


def plain(axis: str, value: Any) -> Any:
    """A value as JSON can hold it. An object has no spelling that would be the same in the next process."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, list | tuple):
        return tuple(plain(axis, item) for item in value)
    raise UsageError(
        f"The grid's {axis} holds {value!r:.60}, which cannot name a folder. Name its values in a dict, such as "
        f'grid={{"{axis}": {{"mine": ..., "theirs": ...}}}}.'
    )


def spelt(value: Any) -> str:
    """The one spelling of a plain value, such as `0.7`, `3`, `true` or `256x256`."""
    if isinstance(value, tuple):
        return "x".join(map(spelt, value))
    if isinstance(value, float):
        return repr(value + 0.0).removesuffix(".0")  # Adding zero makes -0.0 into 0.0.
    return value if isinstance(value, str) else str(value).lower()


def point_label(algo: str, point: Mapping[str, Any]) -> str:
    """An algorithm at a grid point, as tables and legends show it."""
    return " ".join([algo, *(f"{axis}={spelt(value)}" for axis, value in point.items())])


def point_folder(algo: str, point: Mapping[str, Any]) -> str:
    """The same as a folder's name. One that had to be changed ends in a digest, so that it stays distinct."""
    pairs = ",".join(f"{axis}={spelt(value)}" for axis, value in point.items())
    name = f"{algo}-{pairs}" if pairs else algo
    # Windows and macOS tell no capitals apart, and Windows drops a final dot.
    safe = re.sub(r"[^a-z0-9_.,=+-]+", "_", name.lower())[:_LONGEST_NAME].rstrip(".")
    if safe == algo.lower() + name.removeprefix(algo):
        return name
    return f"{safe}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
