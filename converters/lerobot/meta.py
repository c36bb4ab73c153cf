"""A LeRobot dataset's `meta` folder: its tasks, and which files hold each episode."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

from rlhub.core.format import Conversion
from rlhub.core.metadata import parse_json
from rlhub.core.source import Source, check_name
from rlhub.errors import DownloadError, FormatError, unknown_choice

from .._common.arrow import read_table
from .._common.layouts import read_json
from .claims import Claims, may_share_frames, shared_frames

INFO_FILE = "meta/info.json"
_LANCE_ROWS = "frames.lance"
_EPISODE_TABLE = "meta/episodes/chunk-{:03d}/file-{:03d}.parquet"
_LAYOUT_COLUMN = re.compile(r"(data|meta)[/_].*_index|dataset_(from|to)_index|videos/.*|tasks|length")

Shard = tuple[int, int]
"""A v3 file's chunk, and its number in that chunk."""


@dataclass(frozen=True)
class Clip:
    """One camera's footage of one episode."""

    file: str
    seconds: tuple[float, float] | None = None
    """Its start and end, where the file holds other episodes too."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """What the episode table says of one episode."""

    number: int
    length: int
    file: str
    shard: Shard | None
    clips: Mapping[str, Clip]
    metadata: Mapping[str, Any]

    @property
    def files(self) -> list[str]:
        return [self.file, *(clip.file for clip in self.clips.values())]


def _whole(value: Any, name: str) -> int:
    """Some writers store integers as doubles."""
    if not isinstance(value, int | float) or not float(value).is_integer() or value < 0:
        raise FormatError(f"{name} should be a whole number, but is {value!r}")
    return int(value)


class Meta:
    """The metadata of the dataset at `root` in a source."""

    def __init__(self, source: Source, root: str) -> None:
        self.source, self.root = source, root
        self.label = source.label(root + INFO_FILE)
        self.info = read_json(source, root + INFO_FILE)
        self.version = str(self.info.get("codebase_version"))
        if not self.version.startswith(("v2.", "v3.")):
            raise FormatError(
                f"{self.label} gives the codebase_version {self.version}, and rlhub reads LeRobot v2.0 to v3.0. "
                "Choose another revision=, or convert the dataset with LeRobot."
            )
        self.is_sharded = self.version.startswith("v3.")
        storage = self.info.get("storage_format") or (self._storage_by_layout() if self.is_sharded else "lerobot")
        if storage not in ("lerobot", "lance"):
            raise FormatError(
                f"{self.label} gives the storage_format {storage}, and rlhub reads only lerobot and lance. Load the "
                "dataset that this one was converted from, or open it with LeRobotDataset and pass its episodes to "
                "rlhub.from_episodes."
            )
        self.is_lance = storage == "lance"
        self.features: dict[str, dict[str, Any]] = self.info["features"]
        self.videos = [name for name, feature in self.features.items() if feature["dtype"] == "video"]
        self.fps = float(self.info["fps"])
        self._chunk_size = _whole(self.info.get("chunks_size", 1000), "chunks_size")
        self._path = lru_cache(self._filled_in)  # Many episodes share a file.

    def _storage_by_layout(self) -> str:
        """The first conversions to Lance did not state it."""
        folders = {
            name.removeprefix(self.root).partition("/")[0]
            for name in self.source.listing()
            if name.startswith(self.root)
        }
        return "lance" if _LANCE_ROWS in folders and "data" not in folders else "lerobot"

    def describe(self, conversion: Conversion) -> None:
        robot = f" of the robot {self.info['robot_type']}" if self.info.get("robot_type") else ""
        conversion.describe(
            description=f"A LeRobot {self.version} dataset{robot}, labelled as {self.fps:g} steps a second.",
            licence=self._licence(),
            fps=self.fps,
        )

    def _licence(self) -> str | None:
        name, card = self.root + "README.md", ""
        with suppress(DownloadError):  # The data is whole without its card.
            card = self.source.head(name).decode(errors="replace") if self.source.has(name) else ""
        front_matter = card.split("---")[1] if card.startswith("---") else ""
        stated = re.search(r"^license:\s*(?:- )?['\"]?([\w.+-]+)\W*$", front_matter, re.MULTILINE)
        return f"{stated[1]} (as its card states)" if stated else None

    def _lines(self, name: str) -> Iterator[dict[str, Any]]:
        with self.source.path(self.root + name).open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield parse_json(line, f"{self.source.label(self.root + name)}, line {number}")

    def tasks(self) -> dict[int, str]:
        """Each task's text, by its `task_index`."""
        # Some converters to v3 leave the older file in place.
        if self.is_sharded and not self._has_only("meta/tasks.jsonl", "meta/tasks.parquet"):
            rows = read_table(self.source, self.root + "meta/tasks.parquet").to_pylist()
        else:
            rows = self._lines("meta/tasks.jsonl")
        # The text is a pandas index, which has no name in the first v3 files.
        return {_whole(row["task_index"], "task_index"): row.get("task", row.get("__index_level_0__")) for row in rows}

    def _has_only(self, name: str, other: str) -> bool:
        return not self.source.has(self.root + other) and self.source.has(self.root + name)

    def _filled_in(self, template: str, **values: int | str) -> str:
        """A template, filled in. `str.format` would let it read attributes, or pad to any width."""

        def fill(match: re.Match[str]) -> str:
            field = re.fullmatch(r"(\w+)(?::(\d{0,2}d))?", match[1])
            if field is None or field[1] not in values:
                raise FormatError(f"{template} in {self.label} has {match[0]}, but may use only {', '.join(values)}")
            return format(values[field[1]], field[2] or "")

        return self.root + check_name(re.sub(r"\{([^}]*)\}", fill, self.info[template]))

    def data_file(self, shard: Shard) -> str:
        if self.is_lance:
            return self.root + _LANCE_ROWS
        return self._path("data_path", chunk_index=shard[0], file_index=shard[1])

    def video_file(self, camera: str, shard: Shard) -> str:
        return self._path("video_path", video_key=camera, chunk_index=shard[0], file_index=shard[1])

    def after(self, shard: Shard) -> Shard:
        return (shard[0] + 1, 0) if shard[1] + 1 == self._chunk_size else (shard[0], shard[1] + 1)

    def _episode_tables(self) -> Iterator[str]:
        pattern = re.compile(re.escape(self.root) + r"meta/episodes/chunk-(\d+)/file-(\d+)\.parquet")
        listed = [match for name in self.source.listing() if (match := pattern.fullmatch(name))]
        if listed:
            yield from (match[0] for match in sorted(listed, key=lambda match: (int(match[1]), int(match[2]))))
            return
        shard = (0, 0)
        while shard == (0, 0) or self.source.has(self.root + _EPISODE_TABLE.format(*shard)):
            yield self.root + _EPISODE_TABLE.format(*shard)
            shard = self.after(shard)

    def _episode_rows(self, *, piecewise: bool) -> Iterator[list[dict[str, Any]]]:
        """The episode table: whole, or file by file so that none is fetched before it is needed."""
        if not self.is_sharded:
            yield list(self._lines("meta/episodes.jsonl"))
            return
        pieces = (
            read_table(self.source, name, lambda column: not column.startswith("stats/")).to_pylist()
            for name in self._episode_tables()
        )
        yield from pieces if piecewise else [list(chain.from_iterable(pieces))]

    def _split(self, name: str) -> range:
        splits = self.info.get("splits") or {}
        if name not in splits:
            raise unknown_choice("split", name, splits)
        return range(*map(int, splits[name].split(":")))

    def entries(self, cameras: list[str], conversion: Conversion) -> Iterator[Entry]:
        """The episodes in the table's order, with the clips of these cameras."""
        split = self._split(conversion.options["split"]) if "split" in conversion.options else None
        if split:
            conversion.expected_episodes = len(split)
        seen: set[int] = set()
        claims = Claims()
        for rows in self._episode_rows(piecewise=conversion.is_limited):
            if cameras and not may_share_frames(conversion):
                claims.add(claim for row in rows for claim in self._claims(row, cameras))
            for row in rows:
                number = _whole(row.get("episode_index"), "episode_index in the episode table")
                if number in seen:
                    raise FormatError(f"its episode table lists episode {number} twice")
                seen.add(number)
                if split is None or number in split:
                    with conversion.episode(f"{self.source.name}, episode {number} of the episode table"):
                        if number in claims.rivals:
                            raise FormatError(shared_frames(*claims.rivals[number]))
                        yield self._entry(number, row, cameras)
        with conversion.episode(self.label):
            if len(seen) < self.info.get("total_episodes", 0):
                raise FormatError(f"total_episodes is {self.info['total_episodes']}, but {len(seen)} are listed")

    def shared_clips(self) -> Iterator[Clip]:
        """Those of all episodes, where a video file may hold several."""
        for rows in self._episode_rows(piecewise=True) if self.is_sharded and self.videos else ():
            for row in rows:
                with suppress(FormatError):  # A bad row is reported when its turn comes.
                    yield from self._entry(0, row, self.videos).clips.values()

    def _claims(self, row: dict[str, Any], cameras: list[str]) -> Iterator[tuple[str, range, int]]:
        """The frames that an episode takes from each video. Spare ones at the end of its clip do not count."""
        with suppress(FormatError):  # A bad row is reported when its turn comes.
            entry = self._entry(_whole(row.get("episode_index"), "episode_index"), row, cameras)
            for clip in entry.clips.values():
                first, end = (round(seconds * self.fps) for seconds in clip.seconds or (0, entry.length / self.fps))
                yield clip.file, range(first, min(end, first + entry.length)), entry.number

    def _entry(self, number: int, row: dict[str, Any], cameras: list[str]) -> Entry:
        def shard_of(group: str) -> Shard:
            chunk, file = (
                _whole(row.get(f"{group}/{part}", row.get(f"{group}_{part}")), f"{group}/{part}")
                for part in ("chunk_index", "file_index")
            )
            return chunk, file

        def shared_clip(camera: str) -> Clip:
            # Each camera rolls over to a new file on its own.
            file = self.video_file(camera, shard_of(f"videos/{camera}"))
            start, end = (row.get(f"videos/{camera}/{side}_timestamp") for side in ("from", "to"))
            if start is None or end is None:
                raise FormatError(f"videos/{camera} has no from_timestamp or no to_timestamp")
            return Clip(file, (start, end))

        shard = shard_of("data") if self.is_sharded else None
        if shard:
            file, clips = self.data_file(shard), {camera: shared_clip(camera) for camera in cameras}
        else:
            place = {"episode_chunk": number // self._chunk_size, "episode_index": number}
            file = self._path("data_path", **place)
            clips = {camera: Clip(self._path("video_path", video_key=camera, **place)) for camera in cameras}
        metadata = {name: value for name, value in row.items() if not _LAYOUT_COLUMN.fullmatch(name)}
        return Entry(
            number=number,
            length=_whole(row.get("length"), "length"),
            file=file,
            shard=shard,
            clips=clips,
            metadata=metadata | {"episode_index": number},
        )
