"""A program for lerobot's own interpreter: `record FOLDER`, or `read RECORDING EXPORT_TO_MERGE EXPORT_TO_SHORTEN ...`.

What it reads in a folder is written beside that folder.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets
from lerobot.utils.feature_utils import dataset_to_policy_features
from lerobot_lancedb.convert import convert


def record(root):
    """Three episodes, with a camera and a depth camera in lerobot's default codecs, also in Lance storage."""
    rng, axes = np.random.default_rng(0), ["height", "width", "channels"]
    features = {
        "observation.state": {"dtype": "float32", "shape": (2,), "names": ["pan", "lift"]},
        "observation.grid": {"dtype": "float32", "shape": (2, 3), "names": None},
        "observation.images.top_left": {"dtype": "video", "shape": (64, 64, 3), "names": axes},
        "observation.images.far": {
            "dtype": "video",
            "shape": (64, 64, 1),
            "names": axes,
            "info": {"is_depth_map": True},
        },
        "action": {"dtype": "float32", "shape": (2,), "names": ["pan", "lift"]},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "next.done": {"dtype": "bool", "shape": (1,), "names": None},
        "operator": {"dtype": "string", "shape": (1,), "names": None},
    }
    dataset = LeRobotDataset.create("local/data", 30, features, root, robot_type="so100")
    for episode, length in enumerate((5, 3, 4)):
        for step in range(length):
            frame = {
                key: rng.random(features[key]["shape"], np.float32)
                for key in features
                if features[key]["dtype"] == "float32"
            }
            frame["observation.images.top_left"] = rng.integers(0, 256, (4, 4, 3), np.uint8).repeat(16, 0).repeat(16, 1)
            frame["observation.images.far"] = rng.integers(200, 9000, (64, 64, 1), np.uint16)
            frame |= {"next.done": np.array([step == length - 1]), "operator": "Zoë"}
            dataset.add_frame(frame | {"task": ("Pick.", "Place.")[episode % 2]})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    convert(root.with_name(f"{root.name}-lance"), root=root)


def read(root):
    """Every item, by both video back ends. The order is shuffled, so that each frame is found by a seek."""
    for backend in ("torchcodec", "pyav"):
        dataset = LeRobotDataset("local/data", root, video_backend=backend)
        order = np.random.default_rng(0).permutation(len(dataset))
        items = [dataset[number] for number in order.tolist()]
        columns = {key: np.stack([np.asarray(items[n][key]) for n in order.argsort()]) for key in items[0]}
        np.savez(f"{root}.{backend}.npz", **columns)
    meta = dataset.meta
    facts = {"fps": meta.fps, "names": meta.names, "robot_type": meta.robot_type, "episodes": meta.total_episodes}
    facts["stats"] = {key: {kind: rows.tolist() for kind, rows in kinds.items()} for key, kinds in meta.stats.items()}
    facts["policy"] = {
        key: [one.type.value, one.shape] for key, one in dataset_to_policy_features(meta.features).items()
    }
    Path(f"{root}.json").write_text(json.dumps(facts))


def edit(recording, export, other_export):
    """What lerobot's own tools make of an export of a recording."""
    both = [LeRobotDataset("local/data", root) for root in (recording, export)]
    merge_datasets(both, "local/merged", export.with_name("merged"), concatenate_data=False)
    delete_episodes(LeRobotDataset("local/data", other_export), [0], export.with_name("shortened"), "local/shortened")


if __name__ == "__main__":
    torch.set_num_threads(1)
    verb, *roots = sys.argv[1], *map(Path, sys.argv[2:])
    if verb == "record":
        record(*roots)
    else:
        edit(*roots[:3])
        for root in (*roots, roots[1].with_name("merged"), roots[1].with_name("shortened")):
            read(root)
