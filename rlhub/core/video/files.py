"""Video files, read frame-exactly: each frame is found by its own time stamp, never by counting after a seek."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core.limits import VIDEO, check_expansion
from rlhub.core.source import Source
from rlhub.core.threads import cores, in_runs
from rlhub.core.trees import Array
from rlhub.core.video.decoding import Colours, decoded, pyav, refuse_damage
from rlhub.core.video.indexing import Listing, listing_of, track_of
from rlhub.core.video.packets import ByteSource, FileBytes, Track, frame_layout, video_field
from rlhub.core.wording import counted
from rlhub.errors import DamagedFileError, FormatError

# Playlists and lists of files, which FFmpeg would also open, can name any other file or host.
_CONTAINERS = {"format_whitelist": "mov,matroska", "protocol_whitelist": "file"}
_LEAST_FRAMES_A_THREAD = 24


class Video:
    """An MP4 or Matroska file. Making one lists its packets, and decodes nothing.

    Errors call it `label`. A store remembers it as `name`, which holds no path of this machine.
    """

    def __init__(self, path: Path, label: str, name: str = "") -> None:
        self.label, self._name = label, name or "the video"
        self._path = path.absolute()
        self._bytes: ByteSource = FileBytes(self._path, label)
        with self._opened() as (container, stream):
            self._index(listing_of(container, stream, self._bytes))

    def _index(self, listing: Listing) -> None:
        self._listing = listing
        stamps, codec = self._listing.stamps, self._listing.codec
        self.dtype, self._shape = frame_layout(codec.pix_fmt, codec.height, codec.width)
        # An edit list may hide frames, which later ones still need for decoding.
        shown = np.flatnonzero(~self._listing.is_hidden)
        self._packets = shown[np.argsort(stamps[shown], kind="stable")]
        self._stamps, self._key_stamps = stamps[self._packets], np.sort(stamps[self._listing.is_key])
        self.times: Array = self._stamps * self._listing.tick.numerator / self._listing.tick.denominator
        """When each frame is shown, in seconds."""

    def __len__(self) -> int:
        return len(self._stamps)

    def _container(self) -> Any:
        return pyav().open(str(self._path), container_options=_CONTAINERS, metadata_errors="ignore")

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        av = pyav()
        try:
            with self._container() as container:
                if not container.streams.video:
                    raise self._bytes.damaged("it has no video stream")
                if container.streams.video[0].codec_context is None:
                    raise FormatError(f"{self.label} is in a codec that this PyAV cannot decode. Encode it as H.264.")
                yield container, container.streams.video[0]
        except av.FFmpegError as error:
            raise self._bytes.damaged(error.strerror) from error

    def positions(self, numbers: Array, fps: float) -> Array:
        """Where the frames shown at `numbers / fps` seconds are. Whole numbers do not drift as times do."""
        found: Array = np.searchsorted(self.times, (numbers - 0.5) / fps)
        counts = np.searchsorted(self.times, (numbers + 0.5) / fps) - found
        if (counts != 1).any():
            row = int((counts != 1).argmax())
            raise FormatError(
                f"{self.label} has {counts[row] or 'no'} frames at {numbers[row] / fps:.3f} s, where row {row} "
                f"needs one. It has {counted(len(self), 'frame')} in all"
            )
        return found

    @cached_property
    def track(self) -> Track | None:
        """The packets, if a store can keep them."""
        return track_of(self._listing, self._bytes, self._name)

    def packet_sizes(self, positions: Array) -> Array:
        sizes: Array = self._listing.sizes[self._packets[positions]]
        return sizes

    def field(self, positions: Array) -> Array:
        """The frames at these positions, as packets where a store can keep those, and else decoded."""
        return video_field(self.track, self._packets[positions]) if self.track else self.frames(positions)

    def frames(self, positions: Array) -> Array:
        """The frames at these positions, as uint8 RGB. Grey of over 8 bits, which is depth, is uint16 (H, W, 1)."""
        check_expansion(self.label, len(positions) * math.prod(self._shape), self._path.stat().st_size, VIDEO)
        if self.track:
            return decoded(self.track, self._packets[positions])
        if (np.diff(positions) > 0).all():
            return self._by_seeking(self._stamps[positions])
        distinct, order = np.unique(positions, return_inverse=True)
        return self._by_seeking(self._stamps[distinct])[order]

    def _by_seeking(self, stamps: Array) -> Array:
        """For the codecs that have no track, and so are read through their container."""
        frames = np.empty((len(stamps), *self._shape), self.dtype)
        # Threads part at key frames, so that no frame is decoded twice.
        threads = max(1, min(cores(), len(stamps) // _LEAST_FRAMES_A_THREAD))
        groups = np.searchsorted(self._key_stamps, stamps, side="right")
        starts = np.unique(np.searchsorted(groups, groups[np.arange(threads) * len(stamps) // threads]))
        parts = [slice(start, stop) for start, stop in pairwise([*starts, len(stamps)])]

        def decode(numbers: range) -> None:
            for number in numbers:
                self._decode(stamps[parts[number]].tolist(), frames[parts[number]], cores() // len(parts))

        in_runs(decode, len(parts), least=1)
        return frames

    def _decode(self, stamps: list[int], out: Array, threads: int) -> None:
        key, step = int(np.searchsorted(self._key_stamps, stamps[0], side="right")) - 1, 1
        # A seek may overshoot, or land on a key frame whose followers refer to frames before it.
        while key > 0:
            with suppress(DamagedFileError):
                return self._decode_from(key, stamps, out, threads)
            key, step = key - step, 2 * step
        return self._decode_from(0, stamps, out, threads)

    def _decode_from(self, key: int, stamps: list[int], out: Array, threads: int) -> None:
        with self._opened() as (container, stream):
            # On threads, the H.264 decoder no longer says that it has painted over something.
            stream.codec_context.thread_count = 1 if self._listing.codec.name == "h264" else threads
            refuse_damage(stream.codec_context)
            if key:
                container.seek(int(self._key_stamps[key]), stream=stream)
            if (sound := self._fill(container.decode(stream), stamps, out)) < len(stamps):
                frame = np.searchsorted(self._stamps, stamps[sound])
                raise self._bytes.damaged(f"frame {frame} of {self._name} cannot be decoded")

    def _fill(self, frames: Iterator[Any], stamps: list[int], out: Array) -> int:
        """How many of the wanted frames arrived, before one was missing or corrupt."""
        colours, row = Colours(self._listing.codec.pix_fmt), 0
        with suppress(pyav().FFmpegError):
            for frame in frames:
                if frame.is_corrupt or frame.pts is None or frame.pts > stamps[row]:
                    break
                if frame.pts < stamps[row]:
                    continue
                if (frame.height, frame.width) != self._shape[:2]:
                    raise FormatError(f"{self.label} changes its frame size at {frame.time:.3f} s")
                out[row] = colours.pixels(frame)
                if (row := row + 1) == len(stamps):
                    break
        return row


def read_video(source: Source, name: str = "") -> Array:
    """The frames of an MP4 or Matroska file, as a field for an `Episode`. Slice it to give each episode its own.

    AV1, H.264 and HEVC are not decoded here. Each row stands for its frame, and the writer decodes it, or keeps its
    packet for `images="video"`. Any other codec is decoded at once.

    Args:
        source: What the converter was handed.
        name: The file's name in it. A source that is one file needs none.

    Returns:
        A row for each frame, in the order in which they are shown.

    Raises:
        FormatError: The file is no video, or is cut short.

    Example:
        >>> from rlhub.plugin import Episode, read_video
        >>> def read(source, conversion):
        ...     frames = read_video(source, "camera.mp4")
        ...     for start in range(0, len(frames), 100):
        ...         yield Episode(observations=frames[start : start + 100])
    """
    video = Video(source.path(name), source.label(name), name)
    return video.field(np.arange(len(video)))
