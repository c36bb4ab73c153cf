"""Whether the disk can hold a store: by the registry's sizes at first, and by the store's own growth after that."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

from rlhub.core.episode import OBSERVATION, Block
from rlhub.core.format import Conversion
from rlhub.core.home import home
from rlhub.core.spaces import leaf_spaces
from rlhub.core.spec import Origin
from rlhub.core.video.packets import is_video
from rlhub.core.wording import format_bytes
from rlhub.loading.options import LIMITS
from rlhub.loading.request import Request
from rlhub.store.cache import size_of
from rlhub.store.disk import check_free_space, free_space
from rlhub.store.writer import StoreWriter

_OTHER_ROWS = {"split", "format_options"}
_OTHER_FIELDS = {"keys", "images", "image_size"}
_MOST_BYTES_UNCHECKED = 64 << 20
_TRUSTED_AFTER = 10
"""A forecast from this many episodes or files counts half, since they may be unusually large ones."""


def is_of_unknown_size(request: Request) -> bool:
    """Whether this is a whole dataset from the registry that has no size there."""
    is_whole = not request.options.keys() & {*_OTHER_ROWS, *_OTHER_FIELDS, *LIMITS}
    return is_whole and request.spec is not None and not request.spec.disk_bytes


def _remedy(folder: Path, request: Request, *, has_frames: bool, whole: float, smaller: Mapping[str, float]) -> str:
    """`whole` is the size of the store as it was asked for, and `smaller` has it for other choices of `images`."""
    disk = "set RLHUB_HOME to" if folder.is_relative_to(home()) else "choose a path on"
    compressed = ' or images="compressed"' * ("images" not in request.options)
    frames = f" Frames take less room with image_size={compressed}." * has_frames
    if smaller and (least := min(smaller.values())) < 0.9 * whole:
        choices = " or ".join(f'images="{choice}"' for choice, size in smaller.items() if size == least)
        frames = (
            f" With {choices} the store takes about {format_bytes(int(least))} instead of {format_bytes(int(whole))}, "
            "and gives the same frames."
        )
    return f"Free some space, {disk} a larger disk, or take a part with max_steps=.{frames}"


def check_room(folder: Path, request: Request, origin: Origin, *, is_downloaded: bool) -> None:
    """Before the first request. A store of unknown size is taken to be as large as its source."""
    spec, options = request.spec, request.options
    if spec is None or options.keys() & _OTHER_ROWS:
        return
    share = 1.0
    for limit, whole in zip(LIMITS, (spec.steps, spec.episodes), strict=True):
        if limit in options:
            share = min(share, options[limit] / whole if whole else 0.0)
    source = origin.size or 0
    store = 0 if options.keys() & _OTHER_FIELDS else share * (spec.disk_bytes or source)
    download = max(0, share * source - size_of(request.downloads)) if is_downloaded else 0
    leaves = leaf_spaces(spec.observation_space, OBSERVATION).values()
    may_have_frames = any(len(leaf.get("shape", ())) > 2 for leaf in leaves) if leaves else store > share * source
    smaller = {choice: share * size for choice, size in spec.disk_bytes_by_images.items()}
    remedy = _remedy(folder, request, has_frames=bool(store) and may_have_frames, whole=store, smaller=smaller)
    check_free_space(folder.parent, int(store + download), spec.id, remedy=remedy)


class Forecast:
    """Stops a conversion as soon as it shows that the rest of the store will not fit.

    `source_progress` gives how much of the source was read and how much there is, if it knows.
    """

    def __init__(
        self, request: Request, conversion: Conversion, source_progress: Callable[[], tuple[int, int] | None]
    ) -> None:
        self._request, self._conversion, self._source_progress = request, conversion, source_progress
        self._next_check = 0.0

    def __call__(self, writer: StoreWriter, block: Block) -> None:
        """Check before a block is written. Most calls return at once."""
        steps = writer.steps + int(block.lengths.sum())
        if steps < self._next_check:
            return
        if (free := free_space(writer.folder)) is None:
            self._next_check = math.inf
            return
        leaves = [*block.observations.values(), *block.steps.values()]
        written = writer.size
        step_bytes = max(1, written / writer.steps if writer.steps else sum(leaf.nbytes for leaf in leaves) / steps)
        rest = step_bytes * steps * self._growth(steps, writer.episodes + len(block.lengths))
        needed = int(step_bytes * (steps - writer.steps) + rest)
        is_packed = "images" in self._request.options and not any(map(is_video, leaves))  # Packets are not resized.
        has_frames = is_packed or any(leaf.ndim > 3 for leaf in leaves)
        whole = step_bytes * steps + rest
        smaller = {choice: size * whole / step_bytes for choice, size in self._step_bytes_by_images(block).items()}
        remedy = _remedy(writer.folder, self._request, has_frames=has_frames, whole=whole, smaller=smaller)
        if self._request.origins:
            remedy += " What was downloaded is kept."
        check_free_space(writer.folder.parent, needed, f"Storing the rest of {self._request.name}", remedy=remedy)
        self._next_check = steps + min(step_bytes * steps / 2, (free - needed) / 2, _MOST_BYTES_UNCHECKED) / step_bytes

    def _step_bytes_by_images(self, block: Block) -> dict[str, float]:
        """What a step would take with each choice that keeps some frames as the source has them."""
        if self._request.options.get("images") == "video":
            return {}
        rows = {key: values[:1].nbytes for key, values in (block.observations | block.steps).items()}
        known = {key: self._conversion.source_frames.of(key) for key in rows}
        choices = sorted({choice for sizes in known.values() for choice in sizes})
        return {choice: sum(known[key].get(choice, rows[key]) for key in rows) for choice in choices}

    def _growth(self, steps: int, episodes: int) -> float:
        """What is still to come, as a multiple of what has come. It errs low: a false alarm refuses a sound load."""
        conversion, options = self._conversion, self._request.options
        spec = None if options.keys() & _OTHER_ROWS else self._request.spec
        stated = [(steps, conversion.expected_steps), (episodes, conversion.expected_episodes)]
        listed = [(steps, spec.steps), (episodes, spec.episodes)] if spec else []
        counted = [count for count in (conversion.parts, self._source_progress()) if count]
        # In order of trust. A count that has been passed already was too low.
        counts = [(done, total) for done, total in (*stated, *listed, *counted) if total and total >= done]
        if not counts:
            return 0.0
        limits = [
            (done, options[limit]) for done, limit in zip((steps, episodes), LIMITS, strict=True) if limit in options
        ]
        return max(0.0, min((total - done) / (done + _TRUSTED_AFTER) for done, total in (counts[0], *limits)))
