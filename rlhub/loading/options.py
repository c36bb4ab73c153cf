"""The options of `load_dataset`, checked."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from rlhub.core.trees import KeyLike, dotted, key_list
from rlhub.errors import UsageError, check_count, unknown_choice
from rlhub.loading import registry

LIMITS = ("max_steps", "max_episodes")


def checked_options(
    *,
    format: str | None = None,
    split: str | None = None,
    keys: str | Iterable[KeyLike] | None = None,
    max_steps: int | None = None,
    max_episodes: int | None = None,
    map: Mapping[str, Any] | None = None,
    time_limit: int | None = None,
    discrete: bool | None = None,
    image_size: int | tuple[int, int] | None = None,
    images: str = "raw",
    skip_bad_episodes: bool = False,
    format_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The options that were given, each in one spelling, so that equal requests share a store."""
    counts = {"max_steps": max_steps, "max_episodes": max_episodes, "time_limit": time_limit}
    if discrete not in (None, True, False):
        raise UsageError(f"discrete must be True, False or None, not {discrete!r}.")
    if images not in ("raw", "compressed"):
        raise unknown_choice("images setting", images, ("raw", "compressed"))
    sides = list(image_size) if isinstance(image_size, tuple | list) else [image_size, image_size]
    if len(sides) != 2:
        raise UsageError(f"image_size is one number or (height, width), not {image_size!r}.")
    options = {
        "image_size": None if image_size is None else [check_count("image_size", side) for side in sides],
        "images": None if images == "raw" else images,
        "format": format and registry.find_format(format).name,
        "split": split,
        "keys": None if keys is None else sorted({dotted(key) for key in key_list(keys)}),
        "map": _plain(map, "map"),
        "format_options": _plain(format_options, "format_options"),
        "discrete": None if discrete is None else bool(discrete),
        "skip_bad_episodes": True if skip_bad_episodes else None,
        **{name: check_count(name, count) for name, count in counts.items() if count is not None},
    }
    return {name: value for name, value in options.items() if value is not None}


def _plain(given: Mapping[str, Any] | None, name: str) -> dict[str, Any] | None:
    """A mapping as JSON would hold it, since it becomes part of the cache key and the manifest."""
    try:
        return json.loads(json.dumps(dict(given))) if given else None
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} takes a dict of names, numbers and lists, not {given!r}.") from error
