"""A LeRobot episode's rows and frames, out of files that may hold other episodes too."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from rlhub.core.episode import OBSERVATION
from rlhub.core.format import Conversion
from rlhub.core.guesses import GAPS, setting, with_option
from rlhub.core.images import encoded_images
from rlhub.core.trees import Array, Key
from rlhub.core.video.files import Video
from rlhub.core.wording import counted
from rlhub.errors import FormatError

from .._common.arrow import is_struct, plain, to_numpy
from .claims import may_share_frames, shared_frames
from .meta import Clip, Entry, Meta, Shard
from .storage import Storage
from .streamed import Streamed


def column(table: Any, name: str) -> Array:
    try:
        values = table[name]
    except KeyError:
        raise FormatError(f"the column {name} is missing") from None
    return to_numpy(values, name)


def rows_by_episode(episodes: Array) -> dict[int, Array]:
    order = np.argsort(episodes, kind="stable")
    numbers, starts = np.unique(episodes[order], return_index=True)
    return dict(zip(numbers.tolist(), np.split(order, starts[1:]), strict=False))


def task_texts(numbers: Array, tasks: dict[int, str]) -> Array:
    distinct, rows = np.unique(numbers, return_inverse=True)
    texts = [tasks.get(number) for number in distinct.tolist()]
    if None in texts:
        raise FormatError(f"task_index is {distinct[texts.index(None)]}, for which the task table has no text")
    return np.array(texts, object)[rows]


class RowFiles:
    """Finds each episode's rows by their own `episode_index`. The table's offsets are wrong in many datasets."""

    def __init__(self, meta: Meta, wanted: Callable[[str], bool], conversion: Conversion, storage: Storage) -> None:
        self._meta, self._wanted, self._conversion = meta, wanted, conversion
        self._read = storage.table
        self._gaps = setting(conversion, "gaps", GAPS)
        self._shard: Shard | None = None
        self.file = ""
        self._table: Any = None
        self._rows: dict[int, Array] = {}

    def _load(self, file: str, shard: Shard | None) -> None:
        if file == self.file:
            return
        self._table, self.file, self._rows = None, "", {}  # Two files are never in memory together.
        table = self._read(file, self._wanted)
        self._rows = rows_by_episode(column(table, "episode_index").reshape(-1))
        self._table, self.file, self._shard = table, file, shard

    def _find(self, entry: Entry) -> None:
        """Load the episode's file. Before LeRobot 0.5, the converter to v3 could name an earlier one."""
        if entry.shard is None:
            self._load(entry.file, None)
            return
        furthest = max(entry.shard, self._shard or entry.shard)
        if furthest != self._shard or entry.number not in self._rows:
            self._load(entry.file, entry.shard)
        if entry.number not in self._rows:
            following = self._meta.after(furthest)
            try:
                self._load(self._meta.data_file(following), following)
            except FormatError as error:
                raise type(error)(f"no row has this episode_index, and {error}") from error

    def rows(self, entry: Entry) -> Any:
        """The episode's table, in the order of its frames."""
        self._find(entry)
        rows = self._rows.get(entry.number, np.empty(0))
        if len(rows) != entry.length or not entry.length:
            raise FormatError(f"{len(rows)} rows have this episode_index, but its length is given as {entry.length}")
        if self.file != entry.file:
            self._conversion.note(
                "The episode table names the wrong data file for some episodes. Their rows were found."
            )
        is_one_run = rows[-1] - rows[0] + 1 == len(rows)
        return self._in_order(self._table.slice(rows[0], len(rows)) if is_one_run else self._table.take(rows))

    def rows_in_one_piece(self, entries: list[Entry]) -> Any:
        """These episodes' table, or None unless their file has just their rows there, in order and with no gap."""
        self._find(entries[0])
        lengths, first = np.array([entry.length for entry in entries]), self._rows.get(entries[0].number, [0])[0]
        counts = [len(self._rows.get(entry.number, ())) for entry in entries]
        if self.file != entries[0].file or not lengths.all() or (lengths != counts).any():
            return None
        table, numbers = self._table.slice(first, lengths.sum()), np.repeat([one.number for one in entries], lengths)
        if not np.array_equal(column(table, "episode_index").reshape(-1), numbers):
            return None
        steps = np.diff(column(table, "frame_index").reshape(-1)) if "frame_index" in table.column_names else 1
        return table if ((steps == 1) | (np.diff(numbers) != 0)).all() else None

    def _in_order(self, table: Any) -> Any:
        if "frame_index" not in table.column_names:
            return table
        frames = column(table, "frame_index").reshape(-1)
        if (np.diff(frames) == 1).all():
            return table
        gaps = np.diff(np.sort(frames))
        if not gaps.all():
            raise FormatError("frame_index has a value twice")
        if (gaps > 1).any() and not self._gaps:
            self._conversion.warn(
                "frame_index has gaps, so some next observations are more than one step later. "
                f"{with_option('gaps', 'cut')} ends an episode at each gap, and {with_option('gaps', 'join')} "
                "keeps it whole."
            )
        return table.take(np.argsort(frames))

    def runs(self, table: Any) -> list[slice]:
        """An episode's rows: all together, or with `gaps=cut` each run of consecutive frames."""
        cuts = []
        if self._gaps == "cut" and "frame_index" in table.column_names:
            cuts = (np.flatnonzero(np.diff(column(table, "frame_index").reshape(-1)) > 1) + 1).tolist()
        return [slice(start, stop) for start, stop in pairwise([0, *cuts, len(table)])]


class Images:
    """The `image` features: each row has a file's bytes, or only its path."""

    def __init__(self, meta: Meta, conversion: Conversion, storage: Storage) -> None:
        self._meta, self._conversion, self._storage = meta, conversion, storage
        self._owners: dict[str, int] = {}

    def files(self, table: Any, name: str, episode: int, file: str) -> Array:
        if unit := (self._meta.features.get(name, {}).get("info") or {}).get("depth_unit"):
            self._conversion.note(f"{name} holds depths in {unit}.")
        if isinstance(self._storage, Streamed):
            return self._storage.images(file, name, column(table, name))
        files: list[bytes] = []
        # Chunk by chunk, since one Arrow array holds at most 2 GiB.
        for chunk in map(plain, table[name].chunks):
            for row in chunk.to_pylist():
                image = (row or {}) if is_struct(chunk) else {"bytes": row}
                if not image.get("bytes") and not image.get("path"):
                    raise FormatError(f"{name} has no image in row {len(files)}")
                files.append(image.get("bytes") or self._claimed(image["path"], episode))
        return encoded_images(files)

    def _claimed(self, path: str, episode: int) -> bytes:
        owner = self._owners.setdefault(path, episode)
        if owner != episode and not may_share_frames(self._conversion):
            raise FormatError(shared_frames(owner, path))
        return self._meta.source.path(self._meta.root + path).read_bytes()


class Camera:
    """One `video` feature. It keeps the index of the file that it read last."""

    def __init__(self, name: str, key: Key, meta: Meta, conversion: Conversion, storage: Storage) -> None:
        self._name, self._key, self._meta, self._conversion = name, key, meta, conversion
        self._storage = storage
        self._keeps_packets = isinstance(storage, Streamed) or conversion.options.get("images") == "video"
        self._last: tuple[str, Video] | None = None

    def frames(self, clip: Clip, timestamps: Array) -> Array:
        """One frame for each row."""
        return self.frames_of_all([clip], [timestamps])

    def frames_of_all(self, clips: list[Clip], timestamps: list[Array]) -> Array:
        """Those of several episodes in one file, end to end."""
        try:
            video = self._opened(clips[0].file)
            positions = np.concatenate(list(map(partial(self._positions, video), clips, timestamps)))
            frames = self._field(video, positions)
        except FormatError as error:
            raise type(error)(f"{self._name}: {error}") from error
        if video.dtype == np.uint16:
            self._note_depth()
        return frames

    def stays_video(self, clip: Clip) -> bool:
        """Whether the frames of this clip's file are never decoded."""
        return self._keeps_packets and self._key[:1] == OBSERVATION and self._opened(clip.file).track is not None

    def _opened(self, file: str) -> Video:
        if self._last is None or self._last[0] != file:
            self._last = file, self._storage.video(file)
        return self._last[1]

    def _field(self, video: Video, positions: Array) -> Array:
        if self._keeps_packets:
            return video.field(positions)
        if video.track:
            self._conversion.source_frames.add_packets(self._key, video.packet_sizes(positions))
        return video.frames(positions)  # Here and not in the writer, so that the two work side by side.

    def _positions(self, video: Video, clip: Clip, timestamps: Array) -> Array:
        fps, rows = self._meta.fps, np.arange(len(timestamps))
        first, end = (round(seconds * fps) for seconds in clip.seconds) if clip.seconds else (0, len(video))
        ticks = timestamps.astype(np.float64) * fps
        on_time = (np.rint(ticks) == rows).all()
        if end - first == len(rows):
            if not on_time:
                self._conversion.note(
                    f"The timestamps do not count frames from 0, but {self._name} has one frame for each row. "
                    "They were paired in order."
                )
            return video.positions(first + rows, fps) if clip.seconds else rows
        # Rows were dropped, or the camera ran on. Then only the timestamps say which frames are meant.
        if not (np.abs(ticks - np.rint(ticks)) < 0.25).all() or ticks.min() < -0.5 or ticks.max() + 0.5 > end - first:
            raise FormatError(
                f"{video.label} has {counted(end - first, 'frame')} of this episode, which do not match "
                f"the timestamps of its {counted(len(rows), 'row')}"
            )
        self._conversion.note(f"{self._name} has not one frame for each row. Its frames were chosen by timestamp.")
        return video.positions(first + np.rint(ticks), fps)

    def _note_depth(self) -> None:
        feature = self._meta.features[self._name]
        details = feature.get("info") or feature.get("video_info") or {}
        names = ("depth_min", "depth_max", "shift", "use_log")
        scale = ", ".join(f"{name}={details[f'video.{name}']}" for name in names if f"video.{name}" in details)
        self._conversion.note(f"{self._name} holds quantised depth codes, not metres ({scale or 'no scale is given'}).")
