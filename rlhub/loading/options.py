"""The options of `load_dataset`, checked."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from rlhub.core.trees import KeyLike, dotted, key_list
from rlhub.errors import ArgumentTypeError, UsageError, check_count, check_flag, check_text, unknown_choice
from rlhub.loading import registry
from rlhub.store.image_encoding import COMPRESSED_V1

LIMITS = ("max_steps", "max_episodes")
IMAGES = ("raw", "compressed", "video", COMPRESSED_V1)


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
    bandit: bool = False,
    image_size: int | tuple[int, int] | None = None,
    images: str = "raw",
    skip_bad_episodes: bool = False,
    format_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The options that were given, each in one spelling, so that equal requests share a store."""
    counts = {"max_steps": max_steps, "max_episodes": max_episodes, "time_limit": time_limit}
    if check_text("images", images) not in IMAGES:
        raise unknown_choice("images setting", images, IMAGES)
    sides: list[Any] = list(image_size) if isinstance(image_size, tuple | list) else [image_size, image_size]
    if len(sides) != 2:
        raise UsageError(f"image_size is one number or (height, width), not {image_size!r}.")
    options = {
        "image_size": None if image_size is None else [check_count("image_size", side) for side in sides],
        "images": None if images == "raw" else str(images),
        "format": registry.find_format(format).name if format is not None and check_text("format", format) else None,
        "split": None if split is None else check_text("split", split),
        "keys": None if keys is None else sorted({dotted(key) for key in key_list(keys)}),
        "map": _plain(map, "map"),
        "format_options": _plain(format_options, "format_options"),
        "discrete": None if discrete is None else check_flag("discrete", discrete),
        "bandit": check_flag("bandit", bandit) or None,
        "skip_bad_episodes": check_flag("skip_bad_episodes", skip_bad_episodes) or None,
        **{name: check_count(name, count) for name, count in counts.items() if count is not None},
    }
    return {name: value for name, value in options.items() if value is not None}


def _plain(given: Mapping[str, Any] | None, name: str) -> dict[str, Any] | None:
    """A mapping as JSON would hold it, since it becomes part of the cache key and the manifest."""
    try:
        plain = {} if given is None else json.loads(json.dumps(dict(given), default=lambda value: value.tolist()))
    except (TypeError, ValueError, AttributeError) as error:
        raise ArgumentTypeError(f"{name} takes a dict of names, numbers and lists, not {given!r:.200}.") from error
    return plain or None
