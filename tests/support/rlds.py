"""RLDS folders for tests."""

import json

import numpy as np

from benchmarks.writers.tfds_features import group, sequence, tensor
from benchmarks.writers.tfrecords import shard_bytes

FLAGS = ("is_first", "is_last", "is_terminal")


def features(facts=None, **steps):
    """`features.json` for `record`. A step feature given as None is left out."""
    usual = {"observation": group(state=tensor("float32", 2)), "action": tensor("float32", 1)}
    usual |= {"reward": tensor("float32"), "discount": tensor("float32"), **dict.fromkeys(FLAGS, tensor("bool"))}
    return group(steps=sequence(group(**{k: node for k, node in (usual | steps).items() if node})), **(facts or {}))


def record(number=0, rows=3, *, padded=False, terminal=True, facts=None, **steps):
    """An episode whose state is (number, row). `padded` zeroes its last action and reward."""
    row = np.arange(rows)
    last = row == rows - 1
    acted = ~(last & padded)
    usual = {
        "observation/state": np.stack([np.full(rows, number), row], axis=1).astype(np.float32),
        "action": (1.0 + row) * acted,
        "reward": (10.0 + row) * acted,
        "discount": 1.0 * acted,
        "is_first": row == 0,
        "is_last": last,
        "is_terminal": last & terminal,
    }
    return {f"steps/{key}": values for key, values in (usual | steps).items() if values is not None} | (facts or {})


def write_rlds(folder, declared=None, *, name="made", info=None, **splits):
    """Each split is a list of shards, and each shard a list of records."""
    folder.mkdir(parents=True, exist_ok=True)
    for split, shards in splits.items():
        for number, records in enumerate(shards):
            (folder / f"{name}-{split}.tfrecord-{number:05}-of-{len(shards):05}").write_bytes(shard_bytes(records))
    listed = [{"name": split, "shardLengths": [str(len(s)) for s in shards]} for split, shards in splits.items()]
    (folder / "dataset_info.json").write_text(json.dumps({"name": name, "splits": listed} | (info or {})))
    (folder / "features.json").write_text(json.dumps(declared or features()))
    return folder
