"""The arrays of one Zarr replay buffer: its episode ends, its episode metadata and its fields."""

import math
import re
from functools import partial
from typing import Any

import numpy as np

from rlhub.core.episode import as_frames, extra_leaves
from rlhub.core.format import Conversion
from rlhub.core.images import channel_axis, is_image
from rlhub.core.trees import Array, Key, Leaves, cast_exactly, nest
from rlhub.core.wording import counted
from rlhub.errors import DamagedFileError, FormatError, unknown_choice

from .._common.layouts import roots_in
from .arrays import ZarrArray
from .cameras import CameraField, Cameras
from .fields import field_keys
from .files import ARRAY_FILES, Files, array_metadata


class Field:
    """One array under `data`."""

    def __init__(self, name: str, key: Key, array: ZarrArray, conversion: Conversion) -> None:
        self._name, self._key, self._array, self._conversion = f"data/{name}", key, array, conversion
        shape = array.shape[1:]
        self.row_bytes = math.prod(shape) * array.dtype.itemsize
        is_colour = is_image(np.uint8, shape) and len(shape) == 3 and shape[channel_axis(shape) or 0] == 3
        self._is_float_frames: bool | None = None if is_colour and array.dtype.kind == "f" else False

    def rows(self, start: int, end: int) -> Array:
        if end > len(self._array):
            raise FormatError(
                f"{self._name} has {counted(len(self._array), 'row')}, but this episode ends at row {end}"
            )
        if self._is_float_frames is None and end > start:
            first = cast_exactly(self._array.rows(start, start + 1), np.uint8)
            # Frames that are scaled to 0..1 may start out all black and white.
            self._is_float_frames = first is not None and bool(first.max() > 1)
        if not self._is_float_frames:
            return self._array.rows(start, end)
        self._conversion.note(f"{self._name} holds whole numbers in 0..255 as floats. It is stored as uint8.")
        return self._array.rows(start, end, partial(as_frames, key=self._key), np.uint8)


class Store:
    def __init__(self, files: Files, root: str, conversion: Conversion, *, is_zipped: bool) -> None:
        self._files, self._root, self._conversion, self._is_zipped = files, root, conversion, is_zipped
        self._missing_chunks = conversion.options.get("missing_chunks")
        if self._missing_chunks not in (None, "error", "fill"):
            raise unknown_choice("missing_chunks setting", self._missing_chunks, ("error", "fill"))

    def _arrays(self, group: str) -> dict[str, dict[str, Any]]:
        """The metadata of each array in a group, by its path there."""
        prefix = f"{self._root}{group}/"
        names = [name.removeprefix(prefix) for name in self._files.names if name.startswith(prefix)]
        folders = [folder.rstrip("/") for folder in roots_in(names, ARRAY_FILES) if folder]
        found = {folder: array_metadata(self._files, prefix + folder) for folder in folders}
        described = {folder.partition("/")[0] for folder in folders}
        chunked = {name.partition("/")[0] for name in names if re.search(r"/[\d.]+$", name)}
        if bare := sorted(chunked - described):
            raise DamagedFileError(
                f"{self._files.label(prefix + bare[0])} has chunks, but no .zarray. Get a fresh copy."
            )
        return {folder: metadata for folder, metadata in found.items() if metadata}

    def _open(self, name: str, metadata: dict[str, Any]) -> ZarrArray:
        # zarr 3 leaves out chunks that hold only the fill value, and always states the separator. In a folder
        # that looks just like an interrupted copy; a zip that was cut does not open.
        may_be_sparse = self._is_zipped and (metadata["zarr_format"] == 3 or "dimension_separator" in metadata)

        def absent(chunk: str) -> None:
            if (self._missing_chunks or ("fill" if may_be_sparse else "error")) == "error":
                raise DamagedFileError(
                    f"the chunk {chunk} is missing. If its writer left out chunks that hold only the fill value, "
                    'pass format_options={"missing_chunks": "fill"}'
                )
            self._conversion.warn(f"{name} lacks chunks. They were read as its fill value, {metadata['fill_value']}.")

        return ZarrArray(self._files, self._root + name, metadata, absent)

    def _whole(self, name: str, metadata: dict[str, Any]) -> Array:
        array = self._open(f"meta/{name}", metadata)
        return array.rows(0, len(array))

    def episode_ends(self) -> Array:
        ends = cast_exactly(self._whole("episode_ends", self._arrays("meta")["episode_ends"]), np.int64)
        if ends is None or ends.ndim != 1:
            raise FormatError("meta/episode_ends should be one whole number for each episode")
        if (falls := np.diff(ends, prepend=0) < 0).any():
            raise FormatError(f"meta/episode_ends should never fall, but does at episode {falls.argmax()}")
        return ends

    def episode_metadata(self, episodes: int) -> Leaves:
        episode_metadata = {}
        for name, metadata in self._arrays("meta").items():
            if metadata["shape"][:1] != [episodes]:
                self._conversion.note(f"Skipped meta/{name}: it has no row for each episode.")
            elif name != "episode_ends":
                episode_metadata[tuple(name.split("/"))] = self._whole(name, metadata)
        return extra_leaves(nest(episode_metadata), self._conversion.warn)

    def fields(self, ends: Array, cameras: Cameras) -> dict[Key, Field | CameraField]:
        steps = int(ends.max(initial=0))
        arrays = {name: metadata for name, metadata in self._arrays("data").items() if metadata["shape"]}
        if cameras.numbers and ("timestamp" not in arrays or arrays.keys() & cameras.numbers):
            raise FormatError(
                "its videos cannot be read, since that needs data/timestamp, and no arrays with the cameras' names. "
                "Leave the option cameras out"
            )
        keys = field_keys([*arrays, *cameras.numbers], self._conversion)
        self._conversion.check_keys(keys.values())
        keys = {name: key for name, key in keys.items() if self._conversion.wants(key)}
        wanted = {name: self._open(f"data/{name}", arrays[name]) for name in keys if name in arrays}
        if longer := [name for name, array in wanted.items() if len(array) > steps]:
            self._conversion.warn(
                f"Left out the rows after the last episode's end ({steps}) in {', '.join(longer)}. "
                "An interrupted recording leaves such rows."
            )
        return {
            key: Field(name, key, wanted[name], self._conversion)
            if name in arrays
            else CameraField(name, cameras, self._open("data/timestamp", arrays["timestamp"]), ends)
            for name, key in keys.items()
        }
