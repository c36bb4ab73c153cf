"""What a store takes with each choice of `images`."""

from contextlib import suppress

import numpy as np

from rlhub.core.episode import OBSERVATION
from rlhub.core.images import is_image
from rlhub.core.trees import Key, dotted
from rlhub.dataset.gather import Steps
from rlhub.dataset.view import View
from rlhub.errors import MissingExtraError
from rlhub.store.image_encoding import packed_size
from rlhub.store.packing import PACKINGS
from rlhub.store.reader import BlobLeaf

_SAMPLED_EPISODES, _SAMPLED_FRAMES = 3, 32
_CHOICES_OF = {**dict.fromkeys(PACKINGS, ("compressed",)), "image": ("compressed", "video"), "video": ("video",)}


def sizes_by_images(view: View) -> dict[str, int]:
    """The sizes that can be told without fetching a frame, for a whole store. All but its own are estimates."""
    if (store := view.store) is None:
        return {}
    linked = {tuple(leaf["key"]) for leaf in store.manifest["leaves"] if "linked" in leaf}
    in_source, rows = store.manifest["provenance"].get("frame_bytes"), view.size + len(view.lengths)
    cameras: list[dict[str, int]] = []
    rest = store.size
    for key in view.keys_under(OBSERVATION):
        column, leaf = view.columns[key], store.leaf(("observations", *key))
        sizes = {choice: rows * size for choice, size in (in_source or {}).get(dotted(key), {}).items()}
        encoding = leaf.encoding if isinstance(leaf, BlobLeaf) else "raw"
        is_frame = is_image(column.dtype, column.row_shape)
        if not (sizes or is_frame or encoding in _CHOICES_OF):
            continue
        stored = store.size_of(leaf.key)
        own_choices = () if leaf.key in linked else _CHOICES_OF.get(encoding, ())
        sizes |= {"raw": rows * column.row_bytes} | dict.fromkeys(own_choices, stored)
        if "compressed" not in sizes and not store.address:
            with suppress(MissingExtraError):  # A store is described even where its frames cannot be decoded.
                sizes["compressed"] = int(rows * _packed_bytes(view, key)) if is_frame else sizes["raw"]
        if in_source is not None and "video" not in sizes and "compressed" in sizes:
            sizes["video"] = sizes["compressed"]
        cameras.append(sizes)
        rest -= stored
    known = [choice for choice in ("raw", "compressed", "video") if all(choice in sizes for sizes in cameras)]
    return {choice: rest + sum(sizes[choice] for sizes in cameras) for choice in known} if cameras else {}


def _packed_bytes(view: View, key: Key) -> float:
    """A frame's mean size under lossless compression, from the starts of a few episodes."""
    episodes = np.unique(np.linspace(0, len(view.lengths) - 1, _SAMPLED_EPISODES).astype(np.int64))
    counts = np.minimum(view.lengths[episodes], _SAMPLED_FRAMES)
    starts = (Steps(view, episode[None], np.arange(count)) for episode, count in zip(episodes, counts, strict=True))
    return sum(packed_size(steps.column(key)) for steps in starts) / int(counts.sum())
