"""RLDS with cameras and without, and RL Unplugged's Atari and control suite."""

import gzip
import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.formats import Case
from benchmarks.writers.images import image_files, pixels
from benchmarks.writers.tfds_features import group, image, sequence, tensor
from benchmarks.writers.tfrecords import read_shard, shard_bytes

_SHARDS = 4


def _floats(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _write_rlds(folder: Path, nodes: dict[str, Any], lists: dict[str, Any], rows: int, episodes: int) -> Path:
    last = np.arange(rows) == rows - 1
    flags = {"is_first": last[::-1], "is_last": last, "is_terminal": last}
    nodes = nodes | dict.fromkeys(flags, tensor("bool")) | {"action": tensor("float32", 7), "reward": tensor("float32")}
    lists = lists | flags | {"action": _floats(rows, 7), "reward": _floats(rows)}
    shard = shard_bytes([{f"steps/{key}": values for key, values in lists.items()}]) * episodes
    for number in range(_SHARDS):
        (folder / f"made-train.tfrecord-{number:05}-of-{_SHARDS:05}").write_bytes(shard)
    splits = [{"name": "train", "shardLengths": [str(episodes)] * _SHARDS}]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "made", "splits": splits}))
    (folder / "features.json").write_text(json.dumps(group(steps=sequence(group(**nodes)))))
    return folder


def _make_robot(folder: Path) -> Path:
    rows, rng = 40, np.random.default_rng(0)
    scene = rng.integers(0, 224, (16, 20, 3), np.uint8).repeat(16, axis=0).repeat(16, axis=1)
    frames = (scene + rng.integers(0, 32, scene.shape, np.uint8) for _ in range(rows))
    nodes = {
        "observation": group(image=image("uint8", 256, 320, 3), state=tensor("float32", 7)),
        "language_instruction": tensor("string"),
        "language_embedding": tensor("float32", 512),
    }
    lists = {
        "observation/image": image_files(frames, "JPEG"),
        "observation/state": _floats(rows, 7),
        "language_instruction": [b"put the cup into the sink"] * rows,
        "language_embedding": _floats(rows, 512),
    }
    return _write_rlds(folder, nodes, lists, rows, episodes=8)


def _make_states(folder: Path) -> Path:
    return _write_rlds(folder, {"observation": tensor("float32", 39)}, {"observation": _floats(500, 39)}, 500, 300)


def _write_unplugged(folder: Path, lists: dict[str, Any], episodes: int) -> Path:
    shard = gzip.compress(shard_bytes([lists]) * episodes, 6)
    for number in range(_SHARDS):
        (folder / f"train-{number:05}-of-{_SHARDS:05}").write_bytes(shard)
    return folder


def _make_atari(folder: Path) -> Path:
    steps, rng = 800, np.random.default_rng(0)
    frames = (rng.random((steps, 21, 21)) < 0.1).astype(np.uint8).repeat(4, axis=1).repeat(4, axis=2) * 142
    lists = dict.fromkeys(("clipped_rewards", "unclipped_rewards"), np.zeros(steps))
    lists |= {"observations": image_files(frames), "actions": rng.integers(0, 6, steps), "discounts": np.ones(steps)}
    return _write_unplugged(folder, lists, episodes=3)


def _make_control(folder: Path) -> Path:
    widths = {"observation/orientations": 14, "observation/velocity": 9, "observation/height": 1, "action": 6}
    rng = np.random.default_rng(0)
    lists = {key: rng.standard_normal((1001, width)) for key, width in widths.items()}
    lists |= {"reward": rng.random(1001), "discount": np.ones(1001), "step_type": np.r_[0.0, np.ones(999), 2.0]}
    return _write_unplugged(folder, lists, episodes=150)


def _decode(folder: Path) -> None:
    for path in sorted(folder.glob("*-of-*")):
        data = path.read_bytes()
        for lists in read_shard(data if "tfrecord" in path.name else gzip.decompress(data)):
            for key in lists.keys() & {"steps/observation/image", "observations"}:
                pixels(lists[key])


CASES = (
    Case("rlds, JPEG camera", _make_robot, _decode),
    Case("rlds, states", _make_states, _decode),
    Case("rl_unplugged, Atari", _make_atari, _decode),
    Case("rl_unplugged, control suite", _make_control, _decode),
)
