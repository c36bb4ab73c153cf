"""python -m benchmarks.lerobot_peer.record FOLDER: video datasets that lerobot writes, with its default codec.

Each recording comes as it is, as ten copies that lerobot merged (`-x10`), and in Lance storage (`-lance`).
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from shutil import rmtree

import cv2
import numpy as np
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.aggregate import aggregate_datasets
from lerobot_lancedb.convert import convert

JOINTS = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
SENSOR_NOISE = 3.0


@dataclass(frozen=True)
class Recording:
    cameras: tuple[str, ...]
    height: int
    width: int
    fps: int
    episodes: int
    length: int


RECORDINGS = {
    "small": Recording(("observation.image",), 96, 96, 10, 40, 125),
    "large": Recording(("observation.images.top", "observation.images.wrist"), 480, 640, 30, 4, 300),
}


def texture(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Detail at every scale, which fades towards the finest, as in a photograph."""
    picture = np.full((height, width, 3), rng.uniform(90, 160, 3), np.float32)
    for cell in (128, 64, 32, 16, 8, 4, 2):
        shape = (height // cell + 2, width // cell + 2)
        grid = rng.standard_normal((*shape, 1)) + 0.3 * rng.standard_normal((*shape, 3))
        picture += cv2.resize(grid.astype(np.float32), (width, height), interpolation=cv2.INTER_CUBIC) * 3 * cell**0.4
    return picture.clip(0, 255).astype(np.uint8)


def film(rng: np.random.Generator, joints: np.ndarray, height: int, width: int, *, pans: bool) -> Iterator[np.ndarray]:
    """A table on which three blocks follow the joints. A camera on the wrist pans as well."""
    table = texture(rng, height * 2, width * 2)
    side = height // 4
    blocks = [texture(rng, side, side) for _ in range(3)]
    noise = rng.normal(0, SENSOR_NOISE, (height * 2, width * 2, 3)).round().astype(np.int16)
    for places in (joints.reshape(-1, 3, 2) + 1) / 2:
        top, left = places[0] * (height, width) if pans else (0, 0)
        frame = cv2.warpAffine(table, np.array([[1.0, 0, -left], [0, 1, -top]]), (width, height))
        for block, place in zip(blocks, places, strict=True):
            y, x = (place * (height - side, width - side)).astype(int)
            frame[y : y + side, x : x + side] = block
        y, x = rng.integers((height, width))
        yield cv2.add(frame, noise[y : y + height, x : x + width], dtype=cv2.CV_8U)


def record(recording: Recording, root: Path) -> None:
    rng = np.random.default_rng(0)
    shape = (recording.height, recording.width, 3)
    features = {
        **{key: {"dtype": "float32", "shape": (6,), "names": JOINTS} for key in ("observation.state", "action")},
        **{
            key: {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"]}
            for key in recording.cameras
        },
    }
    dataset = LeRobotDataset.create(
        "local/recording",
        recording.fps,
        features,
        root,
        robot_type="so101_follower",
        streaming_encoding=True,
        encoder_drop_on_full=False,
    )
    times = np.arange(recording.length + 1)[:, None] / recording.fps
    for episode in range(recording.episodes):
        joints = np.sin(times * rng.uniform(0.3, 1.2, 6) + rng.uniform(0, 6, 6)).astype(np.float32)
        films = {key: film(rng, joints, *shape[:2], pans=key.endswith("wrist")) for key in recording.cameras}
        for step in range(recording.length):
            frame = {key: next(frames) for key, frames in films.items()}
            task = f"Push the {('left', 'right')[episode % 2]} block to the goal."
            dataset.add_frame({**frame, "observation.state": joints[step], "action": joints[step + 1], "task": task})
        dataset.save_episode()
    dataset.finalize()


def ten_copies(source: Path, root: Path) -> None:
    aggregate_datasets(["local/recording"] * 10, "local/copies", [source] * 10, root, concatenate_videos=False)


def make(root: Path, write: Callable[[Path], None]) -> None:
    """Write a dataset unless it is there. One that was cut short is never taken for a whole one."""
    if not root.exists():
        unfinished = root.with_suffix(".unfinished")
        rmtree(unfinished, ignore_errors=True)
        write(unfinished)
        unfinished.rename(root)


def main(folder: Path) -> None:
    for name, recording in RECORDINGS.items():
        make(folder / name, partial(record, recording))
        make(folder / f"{name}-x10", partial(ten_copies, folder / name))
        for each in (name, f"{name}-x10"):
            make(folder / f"{each}-lance", partial(convert, root=folder / each))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
