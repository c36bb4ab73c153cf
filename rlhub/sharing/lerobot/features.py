"""Which feature each field becomes, and the columns that LeRobot adds to them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlhub.core import spaces
from rlhub.core.episode import ACTION, INFO, OBSERVATION, REWARD, TERMINATED, TRUNCATED
from rlhub.core.images import channel_axis, is_image
from rlhub.core.trees import Array, Key, dotted
from rlhub.dataset.alignment import leaf_spaces_of
from rlhub.dataset.columns import Column, Layout
from rlhub.dataset.gather import Steps, scan
from rlhub.dataset.view import View
from rlhub.sharing.lerobot.origin import depth_scales, depth_unit
from rlhub.sharing.lerobot.tasks import Tasks
from rlhub.store.reader import Leaf

_SIGNALS = {REWARD: "next.reward", TERMINATED: "next.terminated", TRUNCATED: "next.truncated"}
_RESERVED = ("task", "language_persistent", "language_events", "next.done", *_SIGNALS.values())
_LONGEST_NAME = 60
"""In characters, since a camera's name is a folder's too."""


def is_scalar(shape: tuple[int, ...]) -> bool:
    """LeRobot makes no difference between a number and a vector of one."""
    return shape in ((), (1,))


@dataclass(frozen=True)
class Camera:
    """How a field's rows are pictures."""

    shape: tuple[int, ...]
    """Height, width and channels."""
    has_channels_first: bool
    is_depth: bool

    def pictures(self, rows: Array) -> Array:
        return (np.moveaxis(rows, 1, -1) if self.has_channels_first else rows).reshape(-1, *self.shape)


@dataclass(frozen=True)
class Clips:
    """Where each episode's frames are. A final observation that is known follows them."""

    codec: str
    pix_fmt: str
    files: Array
    first_frames: Array


def _camera(view: View, name: str, column: Column) -> Camera | None:
    shape, axis = column.row_shape, channel_axis(column.row_shape)
    if not is_image(np.uint8, shape):
        return None
    height, width = (size for place, size in enumerate(shape) if place != axis)
    channels = 1 if axis is None else shape[axis]
    is_depth = column.dtype in (np.uint16, np.float32) and channels == 1
    is_depth = is_depth and bool("depth" in name.lower() or depth_unit(view, name) or depth_scales(view, name))
    fits_png = column.dtype == np.uint8 and channels <= 4
    return Camera((height, width, channels), axis == 0, is_depth) if is_depth or fits_png else None


class _Derived(Leaf):
    """A column that is worked out from the steps as it is read."""

    def __init__(self, view: View, dtype: str, values: Callable[[Steps], Array]) -> None:
        super().__init__(np.empty(0, dtype))
        self._view, self._values = view, values

    def take(self, rows: Array) -> Array:
        return self._values(Steps.at(self._view, rows)).astype(self.dtype)


class Features:
    """A view as LeRobot's table."""

    def __init__(self, view: View, fps: float, tasks: Tasks, losses: list[str]) -> None:
        self.view, self.tasks = view, tasks
        self.fps = int(fps) if float(fps).is_integer() else fps
        self.name_of: dict[Key, str] = {}
        """The feature that has each field's values. Flags that are never set have none."""
        self.displaced: list[Key] = []
        """The infos whose names LeRobot uses for other numbers."""
        own = {
            "timestamp": self._derived("float32", lambda steps: steps.step / fps),
            "frame_index": self._derived("int64", lambda steps: steps.step),
            "episode_index": self._derived("int64", lambda steps: steps.episode),
            "index": self._derived("int64", lambda steps: steps.index),
            "task_index": self._derived("int64", lambda steps: tasks.numbers[steps.index]),
        }
        for name, column in own.items():
            self._match((*INFO, name), column)
        own = self._name_signals() | own
        self._name_fields(losses, taken={*_RESERVED, *own})
        columns = {name: view.columns[key] for key, name in self.name_of.items() if name not in own} | own
        self.names = list(columns)
        self.table = replace(view, columns={(name,): column for name, column in columns.items()}, store=None)
        """The same episodes, with a column for each feature."""
        self.cameras = {name: found for name, column in columns.items() if (found := _camera(view, name, column))}
        self.videos: dict[str, Clips] = {}
        """The cameras that were written as video."""
        self._key_of = {name: key for key, name in self.name_of.items()}
        self._spaces = leaf_spaces_of(view.about)
        self._has_finals = bool(view.final_known.any())

    def _derived(self, dtype: str, values: Callable[[Steps], Array]) -> Column:
        return Column((_Derived(self.view, dtype, values),), Layout(self.view.starts))

    def _match(self, key: Key, own: Column) -> None:
        """Data from LeRobot has these columns already, and they still fit unless episodes were picked or cut."""
        column = self.view.columns.get(key)
        if column is None or column.row_shape or column.dtype.kind not in "iuf":
            return
        runs = scan(self.view, [key])
        if column.dtype == own.dtype and all((s.column(key) == own.take(s.index, s.episode)).all() for s in runs):
            self.name_of[key] = key[-1]
        else:
            self.displaced.append(key)

    def _name_signals(self) -> dict[str, Column]:
        """LeRobot's `next.done` is either flag. Returns it, unless it is a field of the view."""
        view = self.view
        if REWARD in view.columns:
            self.name_of[REWARD] = _SIGNALS[REWARD]
        is_set = {flag: any(steps.column(flag).any() for steps in scan(view, [])) for flag in (TERMINATED, TRUNCATED)}
        if is_set[TRUNCATED]:
            self.name_of |= {flag: _SIGNALS[flag] for flag in is_set}
            return {"next.done": self._derived("bool", lambda steps: steps.terminated | steps.column(TRUNCATED))}
        if is_set[TERMINATED]:
            self.name_of[TERMINATED] = "next.done"
        return {}

    def _usual_name(self, key: Key) -> str:
        if key == OBSERVATION:
            column = self.view.columns[key]
            return "observation.image" if _camera(self.view, "", column) else "observation.state"
        return ".".join(key[1:] if key[:1] == INFO else key)

    def _name_fields(self, losses: list[str], taken: set[str]) -> None:
        settled = {*self.name_of, *self.displaced, self.tasks.key, TERMINATED, TRUNCATED}
        fields = [key for key in self.view.columns if key not in settled]
        names, changes = {}, []
        for key in sorted(fields, key=lambda key: key[:1] not in (OBSERVATION, ACTION)):
            name = re.sub(r"[^\w. -]", "_", usual := self._usual_name(key))[:_LONGEST_NAME]
            # A policy takes whatever starts with these words for its input or its output.
            is_beside_action = name.startswith("action.") and ACTION in self.view.columns
            is_misleading = name.startswith(("observation", "action")) and not is_beside_action
            if key[:1] not in (OBSERVATION, ACTION) and (is_misleading or not name):
                name = f"info.{name}"
            while name.casefold() in taken or name.endswith((".", " ", "_is_pad")):
                name += "_"
            taken.add(name.casefold())
            names[key] = name
            changes += [f"{dotted(key)} is called {name}"] * (name != usual)
        self.name_of = names | self.name_of
        if changes:
            losses.append(f"LeRobot cannot spell some names, and has a meaning for others, so {', '.join(changes)}.")

    def is_observed(self, name: str) -> bool:
        return self._key_of.get(name, ())[:1] == OBSERVATION

    def has_finals(self, name: str) -> bool:
        return self._has_finals and self.is_observed(name)

    def described(self, name: str) -> dict[str, Any]:
        """The entry in `info.json` of a feature that is no camera."""
        column = self.table.columns[name,]
        space: spaces.Space = self._spaces.get(self._key_of.get(name, ()), {})
        dtype = "string" if column.dtype.hasobject else column.dtype.name
        return {"dtype": dtype, "shape": column.row_shape or [1], "names": space.get("names")}
