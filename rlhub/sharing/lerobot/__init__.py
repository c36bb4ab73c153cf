"""LeRobot v3.0: Parquet rows beside MP4 videos, and beside those what only rlhub reads back."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core.episode import FINAL_INFO, INFO
from rlhub.core.progress import progress_bar
from rlhub.core.trees import Array, Key
from rlhub.dataset.columns import Column
from rlhub.dataset.gather import Steps
from rlhub.dataset.saving import episode_runs, steps_at_once
from rlhub.dataset.view import View
from rlhub.sharing.label import LABEL_FILE, label_of
from rlhub.sharing.lerobot.cameras import described, image_files
from rlhub.sharing.lerobot.features import Features, is_scalar
from rlhub.sharing.lerobot.files import (
    CHUNK_SIZE,
    DATA_MEGABYTES,
    PATHS,
    VIDEO_MEGABYTES,
    Tables,
    arrow,
    as_arrow,
    typed,
)
from rlhub.sharing.lerobot.fitting import fitted, note_limits
from rlhub.sharing.lerobot.options import Options
from rlhub.sharing.lerobot.origin import robot_type
from rlhub.sharing.lerobot.statistics import episode_statistics, whole_statistics
from rlhub.sharing.lerobot.tasks import tasks_of, write_tasks
from rlhub.sharing.lerobot.videos import write_videos
from rlhub.store.manifest import write_json

_MOST_STEPS_AT_ONCE = 1 << 16
_EPISODE_COLUMNS = ("episode_index", "tasks", "length", "dataset_from_index", "dataset_to_index")


def is_lerobot_export(path: Path) -> bool:
    """Someone's own recording is not one, and so is never overwritten."""
    return (path / LABEL_FILE).is_file() and (path / "meta" / "info.json").is_file()


def write_lerobot(view: View, folder: Path, options: Options) -> list[str]:
    arrow()
    losses: list[str] = []
    view = fitted(view, losses)
    stated = options.fps or view.about.get("fps")
    features = Features(view, stated or 1, tasks_of(view, options.task, losses), losses)
    (folder / "meta").mkdir()
    write_videos(features, folder, options.codec, losses)
    info = _info(features)
    _write_tables(features, info["features"], folder)
    write_tasks(features.tasks, folder / PATHS["tasks"])
    write_json(folder / "meta" / "stats.json", whole_statistics(features))
    write_json(folder / "meta" / "info.json", info)
    write_json(folder / LABEL_FILE, _label(features, folder) | {"fps": stated})
    note_limits(features, has_rate=bool(stated), losses=losses)
    return losses


def _write_tables(features: Features, entries: dict[str, Any], folder: Path) -> None:
    """Each data file has an episode table and a file of the rest, with the same number."""
    table = features.table
    names = [name for name in features.names if name not in features.videos]
    most = min(_MOST_STEPS_AT_ONCE, steps_at_once(table, [(name,) for name in names]))
    with Tables(folder) as files, progress_bar("Exporting", table.size, "step") as bar:
        for episodes in episode_runs(table, most):
            first = int(table.starts[episodes[0]])
            end = first + int(table.lengths[episodes].sum())
            for start in range(first, end, most):
                steps = Steps.at(table, np.arange(start, min(start + most, end)))
                files.append("data", typed({name: _cells(features, name, steps) for name in names}, entries))
                bar.update(len(steps.step))
            files.append("episodes", arrow().table(_episode_rows(features, episodes, files.number)))
            files.append("rest", arrow().table(_rest(features, episodes)))
            files.go_on_if_full()


def _cells(features: Features, name: str, steps: Steps) -> Any:
    if layout := features.cameras.get(name):
        return image_files(steps, (name,), layout)
    values = steps.column((name,))
    return as_arrow(values.reshape(-1) if is_scalar(values.shape[1:]) else values)


def _episode_rows(features: Features, episodes: Array, file: int) -> dict[str, Any]:
    view = features.view
    starts, lengths = view.starts[episodes], view.lengths[episodes]
    rows: dict[str, Array] = {"dataset_from_index": starts, "dataset_to_index": starts + lengths}
    files = dict.fromkeys(("data", "meta/episodes"), np.full(len(episodes), file))
    for name, clip in features.videos.items():
        files[f"videos/{name}"], first_frames = clip.files[episodes], clip.first_frames[episodes]
        rows[f"videos/{name}/from_timestamp"] = first_frames / features.fps
        rows[f"videos/{name}/to_timestamp"] = (first_frames + lengths) / features.fps
    for group, numbers in files.items():
        rows[f"{group}/chunk_index"], rows[f"{group}/file_index"] = np.divmod(numbers, CHUNK_SIZE)
    rows |= episode_statistics(features, episodes)
    for key, column in view.episode_columns.items():
        name = ".".join(key[1:])
        if key[:1] == INFO and not column.row_shape and name not in _EPISODE_COLUMNS and _is_plain(name):
            rows.setdefault(name, column.per_episode(episodes))
    tasks = arrow().array(features.tasks.of_runs(starts, lengths), arrow().list_(arrow().string()))
    own = {"episode_index": as_arrow(episodes), "tasks": tasks, "length": as_arrow(lengths)}
    return own | {name: as_arrow(values) for name, values in rows.items()}


def _is_plain(name: str) -> bool:
    """Whether LeRobot would take a column of the episode table for no more than it is."""
    return bool(name) and name.isprintable() and "/" not in name


def _episode_fields(view: View) -> dict[Key, Column]:
    return {key: column for key, column in view.episode_columns.items() if key[:1] in (INFO, FINAL_INFO)}


def _rest(features: Features, episodes: Array) -> dict[str, Any]:
    """A row for each episode, of what LeRobot has no place for. Fields go by their number in the label."""
    view = features.view
    lengths, known = view.lengths[episodes], view.final_known[episodes]
    rest = {"episode_index": as_arrow(episodes), "final_known": as_arrow(known)}
    finals = Steps(view, episodes, np.where(known, lengths, lengths - 1))
    for number, key in enumerate(view.columns):
        name = features.name_of.get(key)
        if key in features.displaced:
            values = Steps.at(view, view.starts[episodes[0]] + np.arange(lengths.sum())).column(key)
            rest[f"steps/{number}"] = arrow().LargeListArray.from_arrays(np.append(0, lengths.cumsum()), values)
        elif name and features.has_finals(name) and name not in features.videos:
            layout = features.cameras.get(name)
            rest[f"finals/{number}"] = image_files(finals, key, layout) if layout else as_arrow(finals.column(key))
    for number, column in enumerate(_episode_fields(view).values()):
        rest[f"episodes/{number}"] = as_arrow(column.per_episode(episodes))
    return rest


def _info(features: Features) -> dict[str, Any]:
    view = features.view
    return {
        "codebase_version": "v3.0",
        "robot_type": robot_type(view),
        "fps": features.fps,
        "total_episodes": len(view.lengths),
        "total_frames": view.size,
        "total_tasks": len(features.tasks.texts),
        "chunks_size": CHUNK_SIZE,
        "data_files_size_in_mb": DATA_MEGABYTES,
        "video_files_size_in_mb": VIDEO_MEGABYTES,
        "splits": {"train": f"0:{len(view.lengths)}"},
        "data_path": PATHS["data"],
        "video_path": PATHS["video"] if features.videos else None,
        "features": {
            name: described(features, name) if name in features.cameras else features.described(name)
            for name in features.names
        },
    }


def _label(features: Features, folder: Path) -> dict[str, Any]:
    view = features.view
    label = label_of(view)
    del label["provenance"]
    return label | {
        "features": features.names,
        "tasks": hashlib.sha256((folder / PATHS["tasks"]).read_bytes()).hexdigest(),
        "task_key": features.tasks.key,
        "leaves": [
            {"key": key, "shape": column.row_shape, "feature": features.name_of.get(key)}
            for key, column in view.columns.items()
        ],
        "episode_leaves": list(_episode_fields(view)),
    }
