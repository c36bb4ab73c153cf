"""Datasets for the export to LeRobot. rlhub reads each export back, and so does the real lerobot."""

import io

import numpy as np
from PIL import Image

import rlhub
from rlhub.core.images import encoded_images
from rlhub.dataset.dataset import Dataset, view_behind

from support.lerobot import make_lerobot
from support.stored import load
from support.video import write_video

CAMERA = ("observation", "images", "top")
VIDEO = "videos/observation.images.top/chunk-000/file-000.mp4"
LENGTHS = (11, 6, 1, 13)
_HEVC = "log-level=0:keyint=8:min-keyint=8:scenecut=0"
CODINGS = {
    "av1": {"codec": "libsvtav1", "options": {"g": "8", "preset": "12"}},
    "h264 with B-frames": {"options": {"x264-params": "keyint=8:min-keyint=8:scenecut=0:bframes=3:b-adapt=0"}},
    "h264 in open groups": {"options": {"x264-params": "keyint=8:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}},
    "h264 in full range": {"options": {"g": "4", "x264-params": "range=pc:colormatrix=bt709"}},
    "hevc in open groups": {"codec": "libx265", "options": {"x265-params": f"{_HEVC}:bframes=3:b-adapt=0"}},
}


def drifting(count, height=64, width=64):
    """Coloured tiles that move, so that each frame differs and depends on its neighbours."""
    tiles = np.random.default_rng(0).integers(30, 226, (20, 20, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    return np.stack([tiles[n : n + height, 2 * n : 2 * n + width] for n in range(count)])


def filmed(folder, coding="h264 with B-frames", **options):
    """A video store whose episodes begin and end between key frames."""
    make_lerobot(folder, LENGTHS, cameras={"top": len(LENGTHS)})
    write_video(folder / VIDEO, drifting(sum(LENGTHS)), **CODINGS[coding])
    return load(folder, images="video", **options)


def rearranged(dataset):
    """Episodes out of order and twice, and a piece of one, whose final observation is known."""
    piece = view_behind(dataset).runs(np.array([20]), np.array([7]), np.array([True]))
    return rlhub.concat([dataset.select([3, 1, 1, 2]), Dataset(piece), dataset.select([0])])


def pictured(folder):
    """Frames in each layout, with final observations, and with frames in the infos."""
    rng = np.random.default_rng(0)
    layouts = {"rgb": (16, 20, 3), "first": (3, 16, 20), "stack": (4, 16, 20), "grey": (16, 20), "one": (16, 20, 1)}

    def episode(length):
        frames = {name: rng.integers(0, 256, (length + 1, *shape), np.uint8) for name, shape in layouts.items()}
        frames["depth"] = rng.integers(0, 65_000, (length + 1, 16, 20, 1), np.uint16)
        frames["depth_metres"] = rng.random((length + 1, 16, 20), np.float32)
        frames["many"] = rng.integers(0, 256, (length + 1, 5, 16, 16), np.uint8)
        infos = {"goal": frames["rgb"][::-1], "language_instruction": [f"go {length}"] * length}
        return {"observations": frames, "actions": rng.integers(4, size=length), "infos": infos}

    return rlhub.from_episodes([episode(3), episode(2)], folder)


def jpeg_files(frames):
    """The second says that it should be shown turned."""
    files, turned = [io.BytesIO() for _ in frames], Image.Exif()
    turned[0x0112] = 3
    for number, (frame, file) in enumerate(zip(frames, files, strict=True)):
        Image.fromarray(frame).save(file, "JPEG", exif=turned if number == 1 else b"")
    return encoded_images(file.getvalue() for file in files)


def photographed(folder):
    """A store that keeps its source's JPEG files."""
    files = jpeg_files(drifting(4))
    make_lerobot(folder, (4,), columns={"observation.image": lambda *_: [{"bytes": bytes(file)} for file in files]})
    return load(folder, images="compressed")
