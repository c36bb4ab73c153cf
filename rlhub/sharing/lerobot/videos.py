"""Cameras as `video` features: a store's packets as they are, or frames in the lossy codec that the user asked for."""

from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rlhub.core.progress import progress_bar
from rlhub.core.trees import Array
from rlhub.core.video.decoding import pyav
from rlhub.dataset.gather import Steps
from rlhub.dataset.saving import steps_at_once
from rlhub.errors import UsageError
from rlhub.sharing.lerobot.features import Clips, Features
from rlhub.sharing.lerobot.files import VIDEO_MEGABYTES, new_file, path_of
from rlhub.sharing.lerobot.options import ENCODERS
from rlhub.sharing.lerobot.origin import depth_scales, depth_settings
from rlhub.sharing.lerobot.packet_runs import CannotCopyError, Run, runs_of, write_runs
from rlhub.store.reader import VideoLeaf

_LEROBOT_SETTINGS = {"g": "2", "crf": "30"}
_PIX_FMT = "yuv420p"


def write_videos(features: Features, folder: Path, codec: str | None, losses: list[str]) -> None:
    """Write the cameras that become video, and enter them in `features.videos`. The others are left to be images."""
    clips, encoded = features.videos, []
    for name, camera in features.cameras.items():
        may_encode = codec and camera.shape[2] == 3 and features.is_observed(name)
        runs, obstacle = _copyable(features, name)
        if runs and not (may_encode and any(run.codec.name != codec for run in runs)):
            clips[name] = _copy(features, name, runs, folder)
        elif codec and may_encode:
            clips[name] = _encode(features, name, codec, folder)
            encoded.append(name)
        elif obstacle:
            remedy = ' With codec="av1" they are smaller, but not exact.' * (camera.shape[2] == 3)
            losses.append(f"The frames of {name} became images, since {obstacle}.{remedy}")
        if name not in clips and depth_scales(features.view, name):
            losses.append(f"LeRobot gives {name} as the depth codes that it holds, and not as lengths.")
    if encoded:
        losses.append(f"The frames of {', '.join(encoded)} were encoded as {codec}, which changes their values.")
    elif codec and not clips:
        losses.append(f'No observation is an RGB camera, so codec="{codec}" changed nothing.')


def _copyable(features: Features, name: str) -> tuple[list[Run], str]:
    """Each episode's packets. Where there is video that cannot be copied, the reason comes instead."""
    column = features.table.columns[name,]
    if not any(isinstance(leaf, VideoLeaf) for leaf in column.leaves):
        return [], ""
    is_deep = features.cameras[name].is_depth
    if is_deep and depth_settings(features.view, name) is None:
        return [], "its depth codes have no one known scale"
    try:
        runs = runs_of(column, features.view.lengths, features.view.final_known)
    except CannotCopyError as error:
        return [], str(error)
    if is_deep and any(run.codec.pix_fmt != "gray12le" for run in runs):
        return [], "LeRobot reads depth video only with 12 bits"
    return runs, ""


def _rate(features: Features) -> Fraction:
    """Such as 30000/1001, in numbers that a video's header can hold."""
    return Fraction(features.fps).limit_denominator(max(1, min(10**6, int(2**30 / features.fps))))


def _by_file(runs: list[Run]) -> Iterator[list[Run]]:
    group, size = [runs[0]], runs[0].size
    for run in runs[1:]:
        if run.codec != group[0].codec or not run.may_follow_any or size + run.size > VIDEO_MEGABYTES * 2**20:
            yield group
            group, size = [], 0
        group.append(run)
        size += run.size
    yield group


def _copy(features: Features, name: str, runs: list[Run], folder: Path) -> Clips:
    files: list[int] = []
    first_frames: list[int] = []
    with progress_bar(f"Copying {name}", sum(run.size for run in runs), "B") as bar:
        for number, group in enumerate(_by_file(runs)):
            with new_file(folder / path_of("video", number, name)) as file:
                first_frames += write_runs(file, group, _rate(features))
            files += [number] * (len(first_frames) - len(files))
            bar.update(sum(run.size for run in group))
    return Clips(runs[0].codec.name, runs[0].codec.pix_fmt, np.array(files), np.array(first_frames))


class _Encoder:
    """One video file, with LeRobot's own settings."""

    def __init__(self, stack: ExitStack, file: BinaryIO, codec: str, shape: tuple[int, ...], rate: Fraction) -> None:
        self._av, self.frames = pyav(), 0
        encoder, settings = ENCODERS[codec]
        self._container = stack.enter_context(self._av.open(file, "w", format="mp4"))
        try:
            self._stream = self._container.add_stream(encoder, rate, _LEROBOT_SETTINGS | settings)
            self._stream.height, self._stream.width, self._stream.pix_fmt = *shape[:2], _PIX_FMT
            self._stream.codec_context.time_base = 1 / rate
            self._stream.codec_context.open()
        except (self._av.FFmpegError, ValueError) as error:
            raise UsageError(
                f"{encoder} cannot encode frames of {shape[0]} x {shape[1]} at {float(rate):g} a second ({error}). "
                "Leave codec= out, choose another, or load the data with an even image_size=."
            ) from error

    def add(self, pictures: Array) -> None:
        for picture in pictures:
            frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            frame.pts, self.frames = self.frames, self.frames + 1
            self._container.mux(self._stream.encode(frame))

    def finish(self) -> None:
        self._container.mux(self._stream.encode())


def _encode(features: Features, name: str, codec: str, folder: Path) -> Clips:
    table, camera = features.table, features.cameras[name]
    counts, most = (table.lengths + table.final_known).tolist(), steps_at_once(table, [(name,)])
    files: list[int] = []
    first_frames: list[int] = []
    with progress_bar(f"Encoding {name}", sum(counts), "frame") as bar:
        while len(files) < len(counts):
            number = files[-1] + 1 if files else 0
            with ExitStack() as stack:
                file = stack.enter_context(new_file(folder / path_of("video", number, name)))
                encoder = _Encoder(stack, file, codec, camera.shape, _rate(features))
                for episode in range(len(files), len(counts)):
                    files.append(number)
                    first_frames.append(encoder.frames)
                    for steps in np.split(np.arange(counts[episode]), range(most, counts[episode], most)):
                        encoder.add(camera.pictures(Steps(table, np.full_like(steps, episode), steps).column((name,))))
                        bar.update(len(steps))
                    if file.tell() >= VIDEO_MEGABYTES * 2**20:
                        break
                encoder.finish()
    return Clips(codec, _PIX_FMT, np.array(files), np.array(first_frames))
