"""Made-up footage that compresses about as a simulator's does, and image files by way of Pillow."""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from rlhub.core.trees import Array


def moving_square(frames: int, side: int, seed: int) -> Array:
    """A textured square that wanders over a gradient."""
    rng = np.random.default_rng(seed)
    scene = np.empty((frames, side, side, 3), np.uint8)
    scene[:] = np.linspace(60, 220, side, dtype=np.uint8)[:, None, None]
    square = rng.integers(0, 256, (side // 4, side // 4, 3), np.uint8)
    corners = np.abs(rng.integers(-2, 3, (frames, 2)).cumsum(axis=0)) % (side - len(square))
    for frame, (top, left) in zip(scene, corners, strict=True):
        frame[top : top + len(square), left : left + len(square)] = square
    return scene


def image_files(frames: Iterable[Any], kind: str = "PNG") -> list[bytes]:
    def encoded(frame: Any) -> bytes:
        file = io.BytesIO()
        Image.fromarray(frame).save(file, kind)
        return file.getvalue()

    return [encoded(frame) for frame in frames]


def pixels(files: Iterable[bytes]) -> Any:
    return np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in files])
