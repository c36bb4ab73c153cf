"""Frames as PNG inside the page. Pillow is optional, and writing a PNG takes only zlib."""

import base64
import math
import struct
import zlib

import numpy as np
from markupsafe import Markup

from rlhub.core.images import channel_axis
from rlhub.core.trees import Array
from rlhub.reporting.html.markup import tag

_LONGEST_SIDE = 160
_FRAMES_A_SECOND = 12


def as_rgb(frames: Array) -> Array:
    """Small (N, H, W, 3) frames. Of a stack of frames along the channels, the last is shown."""
    axis = channel_axis(frames.shape[1:])
    frames = frames[..., None] if axis is None else np.moveaxis(frames, axis + 1, -1)
    stride, channels = math.ceil(max(frames.shape[1:3]) / _LONGEST_SIDE), frames.shape[-1]
    return frames[:, ::stride, ::stride][..., [-3, -2, -1] if channels % 3 == 0 else [-1] * 3]


def _png(image: Array) -> bytes:
    def chunk(content: bytes) -> bytes:
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    height, width, _ = image.shape
    rows = np.pad(image.reshape(height, -1), ((0, 0), (1, 0)))  # Each row starts with its filter: none.
    heading = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (heading, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND")))


def _shown(png: bytes, shape: tuple[int, ...], side: int, style: str = "", **attributes: str) -> Markup:
    scale = side / max(shape[:2])
    size = f"width:{shape[1] * scale:.0f}px;height:{shape[0] * scale:.0f}px"
    image = f"background-image:url(data:image/png;base64,{base64.b64encode(png).decode()})"
    return tag("div", style=f"{size};{image};{style}", role="img", **attributes)


def still(frame: Array, label: str) -> Markup:
    return _shown(_png(frame), frame.shape, 96, class_="frames", aria_label=label, title=label)


def video(frames: Array, steps: Array, most_bytes: int) -> Markup:
    """Frames in one tall image, which a style sheet plays. Frames are left out until it fits."""
    png = _png(np.concatenate(list(frames)))
    if len(png) > most_bytes and len(frames) > 2:
        kept = np.linspace(0, len(frames) - 1, max(2, len(frames) * most_bytes // len(png) - 1)).astype(int)
        return video(frames[kept], steps[kept], most_bytes)
    count = max(2, len(frames))
    timing = f"--count:{count};--seconds:{max(2, count / _FRAMES_A_SECOND):.2f}s"
    numbers = ",".join(map(str, steps.tolist()))
    return _shown(png, frames.shape[1:], 256, timing, class_="frames playing", data_steps=numbers, aria_label="Frames")
