"""rlhub's own exports. Their label says what each feature was, and tables beside it hold what LeRobot cannot."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np

from rlhub.core.episode import FINAL_INFO, INFO, OBSERVATION, TERMINATED, TRUNCATED, Block, take
from rlhub.core.format import Conversion
from rlhub.core.images import channel_axis, decode_images
from rlhub.core.trees import Array, Key, Leaves
from rlhub.core.video.decoding import decoded_field
from rlhub.core.video.packets import is_video
from rlhub.errors import FormatError, UsageError

from .._common.arrow import read_table
from .._common.flat_exports import LABEL, VERSION
from .._common.layouts import read_json
from .files import Camera, Images, RowFiles, column, rows_by_episode, task_texts
from .meta import Entry, Meta
from .storage import Storage
from .streamed import Streamed

_REST = "rlhub-export/chunk-{:03d}/file-{:03d}.parquet"
_ROW_COLUMNS = ("episode_index", "frame_index", "task_index")


def label_of(meta: Meta, conversion: Conversion) -> dict[str, Any] | None:
    """The label, unless the dataset was changed after its export, or the user reads it in another way."""
    source = meta.source
    if "done" in conversion.options or not source.has(meta.root + LABEL):
        return None
    label = read_json(source, meta.root + LABEL)
    found = {
        "version": VERSION,
        "steps": meta.info.get("total_frames"),
        "episodes": meta.info.get("total_episodes"),
        "features": list(meta.features),
        "tasks": hashlib.sha256(source.path(meta.root + "meta/tasks.parquet").read_bytes()).hexdigest(),
    }
    if all(label.get(name) == value for name, value in found.items()):
        return label
    conversion.warn(f"{source.name} no longer matches its {LABEL}, so it was read like any other LeRobot dataset.")
    return None


class ExportReader:
    """Makes episodes of the fields that are wanted, as they were before the export."""

    def __init__(self, meta: Meta, label: dict[str, Any], conversion: Conversion, storage: Storage) -> None:
        self._meta = meta
        conversion.inherit(label)
        leaves = {tuple(leaf["key"]): leaf | {"number": number} for number, leaf in enumerate(label["leaves"])}
        task_key: Key = tuple(label["task_key"] or ())
        conversion.check_keys([*leaves, *filter(None, [task_key])])
        self._leaves = {key: leaf for key, leaf in leaves.items() if conversion.wants(key)}
        self._task_key = task_key if task_key and conversion.wants(task_key) else None
        self._tasks = meta.tasks()
        self._episode_keys = [tuple(key) for key in label["episode_leaves"]]
        self._wants = conversion.wants
        keys = {leaf["feature"]: key for key, leaf in self._leaves.items()}
        self.is_read = {*_ROW_COLUMNS, *keys}.__contains__
        self.storage = storage
        self.cameras = {
            name: Camera(name, keys[name], meta, conversion, storage) for name in meta.videos if name in keys
        }
        self._rows = RowFiles(meta, self.is_read, conversion, storage)
        self._images = Images(meta, conversion, storage)
        self._rest: tuple[str, Any, dict[int, Array]] = "", None, {}

    def _rest_of(self, entry: Entry) -> Any:
        """The episode's row of what LeRobot has no place for."""
        name = self._meta.root + _REST.format(*entry.shard or ())
        if name != self._rest[0]:
            if not self._meta.source.has(name):
                raise FormatError(
                    f"{self._meta.source.label(name)} is missing. Get a complete copy, or delete {LABEL} to read "
                    "only what LeRobot does"
                )
            table = read_table(self._meta.source, name)
            self._rest = name, table, rows_by_episode(column(table, "episode_index"))
        _, table, rows = self._rest
        if entry.number not in rows:
            raise FormatError(f"{self._meta.source.label(name)} has no row for it")
        return table.slice(rows[entry.number][0], 1)

    def episodes(self, entry: Entry) -> list[Block]:
        table, rest = self._rows.rows(entry), self._rest_of(entry)
        final_known = column(rest, "final_known")
        fields: Leaves = {}
        for key, leaf in self._leaves.items():
            if leaf["feature"]:
                has_final = key[:1] == OBSERVATION and final_known[0]
                fields[key] = self._values(leaf, entry, table, rest if has_final else None)
            elif key in (TERMINATED, TRUNCATED):
                fields[key] = np.zeros(entry.length, bool)
            elif key != self._task_key:
                fields[key] = column(rest, f"steps/{leaf['number']}")[0]
        if self._task_key:
            fields[self._task_key] = task_texts(column(table, "task_index"), self._tasks)
        observations = {key: fields.pop(key) for key in list(fields) if key[:1] == OBSERVATION}
        facts = {
            key: column(rest, f"episodes/{number}")
            for number, key in enumerate(self._episode_keys)
            if key[:1] != FINAL_INFO or self._wants(INFO + key[1:])
        }
        block = Block(
            lengths=np.array([entry.length]),
            observations=take(observations, slice(entry.length)),
            finals=take(observations, slice(-1, None)),
            final_known=final_known,
            steps=fields,
            facts=facts,
            name=f"episode {entry.number}",
        )
        return [block]

    def _values(self, leaf: dict[str, Any], entry: Entry, table: Any, rest: Any) -> Array:
        """A field's rows, and with `rest` its final one too."""
        name, shape = leaf["feature"], tuple(leaf["shape"])
        places = [(table, name), *([] if rest is None else [(rest, f"finals/{leaf['number']}")])]
        if name in self.cameras:
            clip, fps, count = entry.clips[name], self._meta.fps, entry.length + (rest is not None)
            start, _ = clip.seconds or (0, 0)
            frames = self.cameras[name].frames(
                replace(clip, seconds=(start, start + count / fps)), np.arange(count) / fps
            )
            if channel_axis(shape) == 2:
                return frames
            self._check_local(name, "was exported with its channels first")
            frames = decoded_field(frames) if is_video(frames) else frames
        elif self._meta.features[name]["dtype"] == "image":
            if rest is not None:
                self._check_local(name, "has final observations, which lie in other files")
            files = np.concatenate([self._images.files(*place, entry.number, self._rows.file) for place in places])
            if len(shape) == 2 or (channel_axis(shape) == 2 and shape[2] > 1):  # As the files decode.
                return files
            self._check_local(name, "has other axes than its image files")
            frames = decode_images(files)
        else:
            return np.concatenate([column(rows, cells).reshape(-1, *shape) for rows, cells in places])
        frames = frames.reshape(*frames.shape[:3], -1)
        return np.ascontiguousarray(np.moveaxis(frames, -1, 1)) if channel_axis(shape) == 0 else frames

    def _check_local(self, name: str, obstacle: str) -> None:
        if isinstance(self.storage, Streamed):
            raise UsageError(
                f"{self._meta.source.name} cannot be streamed, since {name} {obstacle}. Leave stream=True out, or "
                'publish the data with rlhub.push(ds, repo, format="store").'
            )
