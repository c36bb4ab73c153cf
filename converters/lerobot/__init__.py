"""LeRobot v2.0, v2.1 and v3.0: Parquet rows, one for each frame, beside MP4 videos. Or the same in Lance tables."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

import numpy as np

from rlhub.core.episode import INFO, REWARD, TERMINATED, TRUNCATED, Block, Episode, as_flags, take
from rlhub.core.format import Conversion, Format
from rlhub.core.guesses import with_option
from rlhub.core.partial_files import StreamedSource
from rlhub.core.source import Source
from rlhub.core.threads import read_ahead
from rlhub.core.trees import Array, Key, Leaves, dotted, nest
from rlhub.errors import FormatError, unknown_choice

from .._common.layouts import only_root, roots
from .blocks import block_of, runs_of
from .fields import TASK, field_keys
from .files import Camera, Images, RowFiles, column, task_texts
from .lance_storage import Lance
from .meta import INFO_FILE, Entry, Meta
from .names import describe_spaces
from .rlhub_export import ExportReader, label_of
from .scores import SCORES, Scores, score_files
from .storage import Storage
from .streamed import Streamed

# These place a row, and are read whatever `keys=` says.
_ROW_COLUMNS = ("episode_index", "frame_index", "timestamp", "task_index", "index")
_DONE_MEANINGS = {"terminated": TERMINATED, "truncated": TRUNCATED}


def _detect(source: Source) -> bool:
    return any(b'"codebase_version"' in source.head(root + INFO_FILE) for root in roots(source, [INFO_FILE]))


def _read(source: Source, conversion: Conversion) -> Iterator[Episode | Block]:
    # An id's layout is known, and asking for its files gives the host's own answer if they are absent.
    meta = Meta(source, "" if conversion.is_registered else only_root(source, roots(source, [INFO_FILE]), "LeRobot"))
    if not (label := label_of(meta, conversion)):
        meta.describe(conversion)
    if "split" not in conversion.options:
        counts = (meta.info.get("total_frames"), meta.info.get("total_episodes"))
        conversion.expected_steps, conversion.expected_episodes = (n if isinstance(n, int) else None for n in counts)
    kind = Lance if meta.is_lance else Streamed if isinstance(source, StreamedSource) else Storage
    storage = kind(meta, conversion)
    reader = ExportReader(meta, label, conversion, storage) if label else _Reader(meta, conversion, storage)
    episodes = _episodes(meta, reader, conversion)
    # Decoding video takes about as long as writing its frames, so the two run side by side.
    return read_ahead(episodes, depth=1) if reader.cameras and not conversion.is_limited else episodes


def _episodes(
    meta: Meta, reader: "_Reader | ExportReader", conversion: Conversion
) -> Generator[Episode | Block, None, None]:
    source, entries = meta.source, meta.entries(list(reader.cameras), conversion)
    if (first := next(entries, None)) is None:
        return
    if isinstance(reader, _Reader):
        reader.check_videos(first)
        conversion.note("LeRobot stores no observation after the last action, so each final one is unknown.")

    # The first episode goes alone, so that its size tells early whether the disk has room for the rest.
    groups = chain([[first]], (list(group) for _, group in groupby(entries, attrgetter("files"))))
    for group in reader.storage.ahead(groups, reader.is_read):
        for run in runs_of(group):
            if isinstance(reader, _Reader) and (block := reader.block(run)):
                yield block
                continue
            for entry in run:
                with conversion.episode(f"{source.label(entry.file)}, episode {entry.number}"):
                    yield from reader.episodes(entry)


class _Reader:
    """Makes episodes of the fields that are wanted."""

    def __init__(self, meta: Meta, conversion: Conversion, storage: Storage) -> None:
        self._meta, self._conversion = meta, conversion
        keys = self._with_done_settled(field_keys(meta.features, conversion))
        has_tasks = "task_index" in keys and not any(key[:2] == TASK for key in keys.values())
        self._fields = [*keys.values(), *([TASK] if has_tasks else [])]
        scores = {} if any(key[:2] == SCORES for key in keys.values()) else score_files(meta)
        self._scores = Scores(scores, meta, conversion)
        self._fields += [*scores, *self._scores.fields]
        conversion.check_keys(self._fields)
        self._keys = {name: key for name, key in keys.items() if conversion.wants(key)}
        self._tasks = meta.tasks() if has_tasks and conversion.wants(TASK) else None
        self.storage = storage
        self.cameras = {
            name: Camera(name, keys[name], meta, conversion, storage) for name in meta.videos if name in self._keys
        }
        self._rows = RowFiles(meta, self.is_read, conversion, storage)
        self._images = Images(meta, conversion, storage)
        self._is_described = False
        has_images = any(meta.features[name].get("dtype") == "image" for name in self._keys)
        is_picky = conversion.is_limited or conversion.options.get("skip_bad_episodes")
        self._makes_blocks = not (has_images or is_picky or self._scores.fields)

    def is_read(self, name: str) -> bool:
        is_wanted = name in self._keys or self._is_undeclared_extra(name)
        return name in _ROW_COLUMNS or (is_wanted and name not in self.cameras)

    def _is_undeclared_extra(self, name: str) -> bool:
        is_known = name in self._meta.features or name in ("episode_index", "__index_level_0__")
        key = (*INFO, name)
        return not is_known and self._conversion.wants(key) and not any(field[:2] == key for field in self._fields)

    def _with_done_settled(self, keys: dict[str, Key]) -> dict[str, Key]:
        meaning = self._conversion.options.get("done", "terminated")
        if meaning not in list(_DONE_MEANINGS):
            raise unknown_choice("meaning of done", meaning, _DONE_MEANINGS)
        if keys.get("next.done") != TERMINATED or "next.truncated" in keys:
            return keys
        is_settled = self._conversion.options.keys() & {"done", "time_limit"}
        # Without rewards nothing bootstraps, so the meaning changes no value.
        tell = self._conversion.note if is_settled or REWARD not in keys.values() else self._conversion.warn
        tell(
            f"next.done does not say why an episode ended, and was read as {meaning}. "
            f"{with_option('done', 'terminated')} or {with_option('done', 'truncated')} settles it."
        )
        return keys | {"next.done": _DONE_MEANINGS[meaning]}

    def check_videos(self, entry: Entry) -> None:
        """Fail before anything is decoded where cameras are declared, but their files were left out."""
        source = self._meta.source
        absent = {name: clip.file for name, clip in entry.clips.items() if not self.storage.has_video(clip.file)}
        if not absent or self._conversion.options.get("skip_bad_episodes"):
            return
        lost = [self._keys[name] for name in absent]
        kept = [key for key in self._fields if key not in lost and self._conversion.wants(key)]
        names = [dotted(key if key[0] == "observation" else key[:1]) for key in kept]
        rest = sorted(set(names) - {"reward", "terminated", "truncated"})
        raise FormatError(
            f"{source.name} declares videos that it lacks: "
            f"{', '.join(f'{name} ({file})' for name, file in absent.items())}. "
            f"Get a complete copy, or load the rest with keys={rest}."
        )

    def episodes(self, entry: Entry) -> list[Episode]:
        """The entry's episode, or its pieces if the user asked to cut it where frames are missing."""
        table = self._rows.rows(entry)
        leaves = self._scores.of(entry, table) | self._leaves(table, [entry])
        return [_episode(take(leaves, rows), rows.stop - rows.start, entry) for rows in self._rows.runs(table)]

    def block(self, entries: list[Entry]) -> Block | None:
        """These episodes at once, or None if they are better read one by one, which also names a bad one."""
        if len(entries) == 1 or not self._makes_blocks:
            return None
        with suppress(FormatError):
            is_small = all(camera.stays_video(entries[0].clips[name]) for name, camera in self.cameras.items())
            if is_small and (table := self._rows.rows_in_one_piece(entries)) is not None:
                rows = _episode(self._leaves(table, entries), len(table), entries[0])
                return block_of(rows, entries, self._conversion.warn)
        return None

    def _leaves(self, table: Any, entries: list[Entry]) -> Leaves:
        leaves = {}
        extras = {name: (*INFO, name) for name in table.column_names if self._is_undeclared_extra(name)}
        for name, key in (self._keys | extras).items():
            try:
                leaves[key] = self._values(table, name, entries)
            except FormatError as error:
                if key[:1] != INFO or len(entries) > 1:
                    raise
                self._conversion.warn(f"Skipped {dotted(key)}: {error}.")
        if self._tasks is not None and "task_index" in table.column_names:
            leaves[TASK] = task_texts(column(table, "task_index").reshape(-1), self._tasks)
        if self._keys.get("next.done") == TERMINATED and TRUNCATED in leaves:
            leaves[TERMINATED] = as_flags(leaves[TERMINATED], TERMINATED) & ~as_flags(leaves[TRUNCATED], TRUNCATED)
        elif "is_terminal" in self._keys and TRUNCATED not in leaves:
            # This flag is no time limit, so no warning should say that it looks like one.
            leaves[TRUNCATED] = np.zeros(len(table), bool)
        if not self._is_described:
            features = {key: self._meta.features[name] for name, key in self._keys.items()}
            describe_spaces(leaves, features, self._conversion)
            self._is_described = True
        return leaves

    def _values(self, table: Any, name: str, entries: list[Entry]) -> Array:
        feature = self._meta.features.get(name, {})
        if name in self.cameras:
            ends = np.cumsum([entry.length for entry in entries])
            timestamps = np.split(column(table, "timestamp").reshape(-1), ends[:-1])
            return self.cameras[name].frames_of_all([entry.clips[name] for entry in entries], timestamps)
        if feature.get("dtype") == "image" and name in table.column_names:
            return self._images.files(table, name, entries[0].number, self._rows.file)
        values = column(table, name)
        # Parquet holds a feature of shape [1] as a scalar.
        is_vector = feature.get("shape") == [1] and self._keys[name][0] in ("observation", "action")
        return values[:, None] if is_vector and values.ndim == 1 and not values.dtype.hasobject else values


def _episode(leaves: Leaves, length: int, entry: Entry) -> Episode:
    fields = nest(leaves)
    return Episode(
        observations=fields.get("observation"),
        actions=fields.get("action"),
        rewards=fields.get("reward"),
        terminations=fields.get("terminated"),
        truncations=fields.get("truncated"),
        infos=fields.get("info", {}),
        facts=entry.metadata,
        length=length,
        name=f"episode {entry.number}",
    )


FORMAT = Format(
    name="lerobot", version=2, detect=_detect, read=_read, options=("split", "done", "shared_frames", "gaps")
)
