"""Doing without what PyAV gained in version 17. lerobot asks for version 15, and the two share environments."""

from typing import Any

from rlhub.core.video.packets import FULL_RANGE
from rlhub.errors import import_extra

DEEPEST_REORDERING = 15
"""It stands for the depth, which an old PyAV does not tell. One that is too deep only delays the frames."""
_BT_470BG, _SMPTE_170M = 5, 6
"""Two numbers for BT.601. An old PyAV takes the first to mean the matrix of the frame before."""


def is_old() -> bool:
    version: str = import_extra("av", extra="video", purpose="Decoding video").__version__
    return int(version.partition(".")[0]) < 17


def colour_settings(frame: Any) -> dict[str, int]:
    """An old PyAV applies a frame's matrix and range only if it is given two ranges that differ. RGB has no range."""
    is_full = frame.color_range == FULL_RANGE or frame.format.name.startswith(("yuvj", "gray"))
    return {
        "src_colorspace": _SMPTE_170M if frame.colorspace == _BT_470BG else frame.colorspace,
        "src_color_range": FULL_RANGE * is_full,
        "dst_color_range": FULL_RANGE * (not is_full),
    }


def has_several_sample_entries(header: bytes) -> bool:
    """Whether an MP4 header changes a video's parameters on the way, which an old PyAV does not pass on."""
    # After the box's name come its version, its count, and the first entry's size and kind.
    boxes = header.split(b"stsd")[1:]
    return any(int.from_bytes(box[4:8]) > 1 and box[12:14] in (b"av", b"he", b"hv") for box in boxes)
