"""The videos that Diffusion Policy records beside a real robot's store, as `videos/EPISODE/CAMERA.mp4`."""

import posixpath
import re
import sys
from pathlib import Path

import numpy as np

from rlhub.core.format import Conversion
from rlhub.core.guesses import with_option
from rlhub.core.trees import Array
from rlhub.core.video.files import Video
from rlhub.errors import FormatError, UsageError, unknown_choice

from .arrays import ZarrArray
from .files import Files

_TOLERANCE = 1e-3
"""In seconds. Time stamps count from 1970, so their differences are not exact."""
_MOST_STEPS_WITHOUT_A_FRAME = 10
"""The recorder stops its cameras before its arm. Diffusion Policy's own loader makes up for as many."""


class Cameras:
    """The cameras that the option `cameras` asks for. Each stands for an array, under Diffusion Policy's name for it.

    A video from a zip lies in the folder `scratch` until the camera's next one is read.
    """

    def __init__(self, files: Files, root: str, conversion: Conversion, scratch: Path) -> None:
        self._files, self._conversion, self._scratch = files, conversion, scratch
        self._folder = posixpath.join(posixpath.dirname(root.rstrip("/")), "videos/")
        pattern = re.compile(re.escape(self._folder) + r"\d+/(\d+)\.mp4")
        found = sorted({match[1] for match in map(pattern.fullmatch, files.names) if match}, key=int)
        self.numbers = {f"camera_{number}": number for number in self._chosen(found)}

    def _chosen(self, found: list[str]) -> list[str]:
        options = self._conversion.options
        if (given := options.get("cameras")) is None:
            if found:
                tell = self._conversion.warn if options.keys() & {"images", "image_size"} else self._conversion.note
                tell(
                    f"The videos beside the store were not read. Name some of the cameras {', '.join(found)} with "
                    f"{with_option('cameras', ','.join(found))}."
                )
            elif any(name.endswith(".mp4") for name in self._files.names):
                self._conversion.note("The videos beside the store were not read: none is videos/EPISODE/CAMERA.mp4.")
            return []
        if not found:
            raise UsageError(
                "cameras needs files videos/EPISODE/CAMERA.mp4 beside the store, and there is none. "
                "Load the folder that holds both, or leave the option out."
            )
        asked = [str(part).strip() for part in (given if isinstance(given, list | tuple) else str(given).split(","))]
        for number in asked:
            if number not in found:
                raise unknown_choice("camera", number, found)
        return asked

    def frames(self, name: str, episode: int, timestamps: Array) -> Array:
        """For each step, the first frame from its time on. An episode's videos begin with its first step."""
        file = f"{self._folder}{episode}/{self.numbers[name]}.mp4"
        label = self._files.label(file)
        if file not in self._files.names:
            raise FormatError(f"{label} is missing")
        if timestamps.ndim != 1 or not (np.diff(timestamps) > 0).all():
            raise FormatError("data/timestamp does not rise from step to step, so no frames can be matched to them")
        video = Video(self._files.on_disk(file, self._scratch / name), label, file)
        positions = np.searchsorted(video.times, timestamps - timestamps[:1] - _TOLERANCE)
        if (late := int((positions == len(video)).sum())) > _MOST_STEPS_WITHOUT_A_FRAME:
            raise FormatError(f"{label} ends {late} steps before its episode does")
        if late:
            self._conversion.warn(
                f"Some videos of {name} end up to {_MOST_STEPS_WITHOUT_A_FRAME} steps before their episodes. Those "
                "steps have the last frame, as in Diffusion Policy's own loader."
            )
        return video.field(np.minimum(positions, len(video) - 1))


class CameraField:
    """A camera in the place of an array."""

    row_bytes = sys.maxsize
    """So that episodes are read one by one."""

    def __init__(self, name: str, cameras: Cameras, timestamps: ZarrArray, ends: Array) -> None:
        self._name, self._cameras, self._timestamps, self._ends = name, cameras, timestamps, ends

    def rows(self, start: int, end: int) -> Array:
        if not start < end <= len(self._timestamps):
            raise FormatError("it has no steps with a timestamp")
        episode = int(np.searchsorted(self._ends, start, side="right"))
        return self._cameras.frames(self._name, episode, self._timestamps.rows(start, end))
