"""Fitting a view into a format that holds less, and saying what is lost."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rlhub.core.episode import ACTION, FINAL_INFO, REWARD
from rlhub.core.trees import Array, Key, dotted
from rlhub.core.wording import counted
from rlhub.dataset.summary import ends_terminated
from rlhub.dataset.view import RETURN, View
from rlhub.errors import FormatError, UsageError


def require_actions_and_rewards(view: View, format: str) -> None:
    if not view.keys_under(ACTION):
        raise UsageError(f"{format} needs actions, and the data has none. Export it as zarr.")
    if REWARD not in view.columns:
        raise UsageError(f"{format} needs rewards, and the data has none. Add them with relabel, or export as zarr.")


def with_next_observations(view: View, format: str, losses: list[str]) -> View:
    """The view without the last steps that would bootstrap from an invented observation."""
    if view.final_known.all():
        return view
    is_terminated = ends_terminated(view)
    dropped, filled = ~view.final_known & ~is_terminated, ~view.final_known & is_terminated
    if filled.any():
        losses.append(
            f"{format} cannot leave a final observation unknown. The last observation is repeated in its place "
            f"in {counted(int(filled.sum()), 'terminated episode')}."
        )
    if not dropped.any():
        return view
    count = int(dropped.sum())
    whose = "its" if count == 1 else "their"
    losses.append(f"{counted(count, 'truncated episode')} lost {whose} last step, whose next observation is unknown.")
    lengths = np.where(dropped, view.lengths - 1, view.lengths)
    kept = lengths > 0
    if not kept.any():
        raise UsageError(f"No step has a known next observation, which {format} needs. Export the data as zarr.")
    return view.runs(view.starts[kept], lengths[kept], (view.final_known | dropped)[kept])


def listed(keys: Iterable[Key]) -> str:
    return ", ".join(map(dotted, keys))


def note_description(view: View, format: str, losses: list[str]) -> None:
    """Add to `losses` the episode metadata and the description, for a format that holds only arrays."""
    if metadata := [key for key in view.episode_columns if key != RETURN and key[:1] != FINAL_INFO]:
        losses.append(f"{format} has no place for episode metadata. Left out: {listed(metadata)}.")
    names = {"licence": "licence", "citation": "citation", "environment": "environment", "action_space": "spaces"}
    if known := [word for name, word in names.items() if view.about.get(name)]:
        losses.append(f"{format} has no place for the {', '.join(known)}. Pass them on with the data.")


class Hdf5Names:
    """Paths in an HDF5 file, where a slash would nest, and so cannot be part of a name."""

    def __init__(self, losses: list[str]) -> None:
        self._losses = losses
        self._owners: dict[str, Key] = {}

    def of(self, key: Key) -> str:
        plain = [name.encode(errors="replace").decode().replace("/", "_").replace("\0", "_") for name in key]
        path = "/".join(name if name.strip(".") else f"_{name}" for name in plain)
        if path not in self._owners and tuple(path.split("/")) != key:
            self._losses.append(f"HDF5 cannot spell {dotted(key)}, so it is called {path}.")
        if self._owners.setdefault(path, key) != key:
            raise FormatError(f"HDF5 cannot tell {dotted(key)} from {dotted(self._owners[path])}. Export as zarr.")
        return path


def for_hdf5(values: Array, key: Key) -> Any:
    import h5py

    if not values.dtype.hasobject:
        return values
    for item in set(values.flat):
        if not isinstance(item, str) or "\0" in item or item.encode(errors="replace").decode() != item:
            raise FormatError(
                f"{dotted(key)} has bytes, or text that HDF5 cannot hold. Leave it out with keys=, or export as zarr."
            )
    return values.astype(h5py.string_dtype())
