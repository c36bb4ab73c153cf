"""Made-up LeRobot datasets, in which every value says where it came from."""

import json
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from support.files import json_lines, write_parquet, written
from support.video import FPS, numbered_frames, write_video

TASKS = ["pick up the cube", "pose-le là"]
_PATHS = {
    "v2": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    "v3": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}
_CHUNK = 2


def edit_parquet(path, change):
    write_parquet(path, change(pq.read_table(path).to_pylist()))


def edit_info(root, change):
    info = json.loads((root / "meta/info.json").read_text())
    change(info)
    (root / "meta/info.json").write_text(json.dumps(info))


def states(lengths):
    return [[episode, step] for episode, length in enumerate(lengths) for step in range(length)]


def footage(lengths, camera=0):
    return [10_000 * camera + 100 * episode + step for episode, step in states(lengths)]


def _rows(episode, length, start, columns):
    steps = np.arange(length)
    values = {
        "observation.state": pa.array([[episode, step] for step in steps], pa.list_(pa.float32(), 2)),
        "action": pa.array([[100 * episode + step, -step] for step in steps], pa.list_(pa.float32())),
        "timestamp": (steps / FPS).astype(np.float32),
        "frame_index": steps,
        "episode_index": np.full(length, episode),
        "index": start + steps,
        "task_index": (steps >= 2).astype(np.int64),
    }
    values |= {name: make and make(episode, steps) for name, make in columns.items()}
    return pa.table({name: column for name, column in values.items() if column is not None})


def _feature(field):
    if pa.types.is_struct(field.type):
        return {"dtype": "image", "shape": [3, 64, 68]}
    is_list = pa.types.is_nested(field.type)
    dtype = "float32" if is_list else {"float": "float32", "double": "float64"}.get(str(field.type), str(field.type))
    return {"dtype": dtype, "shape": [2 if is_list else 1]}


def _files(count, per_file):
    """Each file's place, and its episodes."""
    for number, episodes in groupby(range(count), lambda episode: episode // per_file):
        yield {"chunk_index": number // _CHUNK, "file_index": number % _CHUNK}, list(episodes)


def make_lerobot(root, lengths=(5, 3, 4, 6, 3), *, version="v3.0", cameras=None, columns=None, per_file=2):
    """`cameras` gives each one's episodes for a file. `columns` adds functions of (episode, steps); None drops."""
    cameras = {f"observation.images.{name}": count for name, count in (cameras or {}).items()}
    tables = [_rows(n, length, sum(lengths[:n]), columns or {}) for n, length in enumerate(lengths)]
    episodes = [{"episode_index": n, "tasks": TASKS, "length": length} for n, length in enumerate(lengths)]
    data_path, video_path = _PATHS[version[:2]]
    is_v3 = version == "v3.0"

    def path(template, place, first, camera=None):
        return root / template.format(**place, episode_chunk=first // _CHUNK, episode_index=first, video_key=camera)

    for place, numbers in _files(len(lengths), per_file if is_v3 else 1):
        write_parquet(path(data_path, place, numbers[0]), pa.concat_tables(tables[n] for n in numbers))
        for n in numbers if is_v3 else ():
            episodes[n] |= {f"data/{name}": value for name, value in place.items()}
    for position, (camera, count) in enumerate(cameras.items()):
        for place, numbers in _files(len(lengths), count if is_v3 else 1):
            shown = [number for number in footage(lengths, position) if number % 10_000 // 100 in numbers]
            write_video(path(video_path, place, numbers[0], camera), numbered_frames(shown))
            for n in numbers if is_v3 else ():
                start = sum(lengths[numbers[0] : n])
                clip = place | {"from_timestamp": start / FPS, "to_timestamp": (start + lengths[n]) / FPS}
                episodes[n] |= {f"videos/{camera}/{name}": value for name, value in clip.items()}

    tasks = [{"task_index": n, "task": task} for n, task in enumerate(TASKS)]
    (root / "meta").mkdir()
    if is_v3:
        write_parquet(root / "meta/tasks.parquet", tasks)
        for place, numbers in _files(len(lengths), 2):
            name = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet".format(**place)
            write_parquet(root / name, [episodes[n] | {"stats/action/min": [0.0]} for n in numbers])
    else:
        for name, rows in (("tasks", tasks), ("episodes", episodes)):
            written(root / f"meta/{name}.jsonl", json_lines(rows))
    features = {field.name: _feature(field) for field in tables[0].schema}
    info = {
        "codebase_version": version,
        "robot_type": "so100",
        "fps": FPS,
        "total_episodes": len(lengths),
        "chunks_size": _CHUNK,
        "splits": {"train": "0:2", "test": f"2:{len(lengths)}"},
        "data_path": data_path,
        "video_path": video_path,
        "features": features | {camera: {"dtype": "video", "shape": [3, 64, 68]} for camera in cameras},
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    return root
