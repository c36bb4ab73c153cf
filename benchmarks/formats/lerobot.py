"""LeRobot: a v3.0 dataset with two cameras, and a v2.1 dataset of rows alone."""

import json
from functools import partial
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.formats import Case
from benchmarks.writers.images import moving_square

_FPS, _JOINTS, _SIDE = 30, 14, 224


def _rows(episode: int, length: int) -> pa.Table:
    rng, steps = np.random.default_rng(episode), np.arange(length)
    vectors = {
        name: pa.FixedSizeListArray.from_arrays(rng.random(length * _JOINTS, np.float32), _JOINTS)
        for name in ("observation.state", "action")
    }
    places = {"frame_index": steps, "episode_index": np.full(length, episode), "index": episode * length + steps}
    return pa.table({**vectors, **places, "timestamp": np.float32(steps / _FPS), "task_index": 0 * steps})


def _film(path: Path, frames: int) -> None:
    with av.open(str(path), "w") as file:
        # LeRobot's own settings, but for a faster preset.
        stream = file.add_stream("libsvtav1", _FPS, {"g": "2", "crf": "30", "preset": "12"})
        stream.height = stream.width = _SIDE
        for values in moving_square(frames, _SIDE, seed=0):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(values)))
        file.mux(stream.encode())


def _make(folder: Path, *, episodes: int, length: int, cameras: tuple[str, ...] = ()) -> Path:
    (folder / "meta/episodes/chunk-000").mkdir(parents=True)
    tables = [_rows(episode, length) for episode in range(episodes)]
    listed = [{"episode_index": episode, "length": length} for episode in range(episodes)]
    tasks = [{"task_index": 0, "task": "pick up the cube"}]
    info = {"fps": _FPS, "features": {name: {"dtype": "float32"} for name in tables[0].column_names}}
    if cameras:
        info |= {"codebase_version": "v3.0", "data_path": "rows.parquet", "video_path": "{video_key}.mp4"}
        pq.write_table(pa.concat_tables(tables), folder / "rows.parquet")
        for episode, row in enumerate(listed):
            place = {"chunk_index": 0, "file_index": 0}
            span = {"from_timestamp": episode * length / _FPS, "to_timestamp": (episode + 1) * length / _FPS}
            row |= {f"data/{name}": value for name, value in place.items()}
            row |= {f"videos/{camera}/{name}": value for camera in cameras for name, value in (place | span).items()}
        for camera in cameras:
            info["features"][camera] = {"dtype": "video"}
            _film(folder / f"{camera}.mp4", episodes * length)
        for name, rows in (("tasks", tasks), ("episodes/chunk-000/file-000", listed)):
            pq.write_table(pa.Table.from_pylist(rows), folder / f"meta/{name}.parquet")
    else:
        info |= {"codebase_version": "v2.1", "data_path": "episode_{episode_index:06d}.parquet"}
        for episode, table in enumerate(tables):
            pq.write_table(table, folder / f"episode_{episode:06d}.parquet")
        for name, rows in (("tasks", tasks), ("episodes", listed)):
            (folder / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def _decode(folder: Path) -> None:
    for path in folder.glob("*.parquet"):
        for column in pq.read_table(path).columns:
            values = column.combine_chunks()
            getattr(values, "values", values).to_numpy()
    for path in folder.glob("*.mp4"):
        with av.open(str(path)) as file:
            for frame in file.decode(video=0):
                frame.to_ndarray(format="rgb24")


CASES = [
    Case(
        "lerobot v3.0, AV1 video",
        partial(_make, episodes=4, length=150, cameras=("observation.images.top", "observation.images.wrist")),
        _decode,
    ),
    Case("lerobot v2.1, rows", partial(_make, episodes=600, length=300), _decode),
]
