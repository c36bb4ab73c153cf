"""The encoding `pixel-lz`: LZ77 on whole pixels, with the key frame as its dictionary. See docs/store-format.md.

The encoder and the decoder work in a window, which has the key frame, then the frame at hand, then `SLACK` bytes.
There, a frame's pixels lie in reading order, each with its channels together.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rlhub.core.images import channel_axis

IN_KEY, AS_BEFORE, NEAR, FAR = range(4)
"""The lowest two bits of a sequence's first byte say where its match lies."""
LITERALS_SHIFT, MOST_LITERALS = 2, 3
MATCH_SHIFT, MOST_MATCHED = 4, 15
"""The other bits count its literal pixels and its matched ones. A count that fills its bits goes on in a varint."""

CHECKSUM_BYTES = 4
SLACK = 64
"""Short reads and copies are rounded up to a fixed size, which is faster. So each buffer has room after its end."""


class Geometry(NamedTuple):
    pixels: int
    channels: int
    columns: int
    is_planar: bool
    """Whether users' frames have the channels first, so that a window has them in another order."""
    far_bytes: int
    """The size of a distance that reaches across the whole window."""
    largest_entry: int


def geometry_of(shape: Sequence[int]) -> Geometry:
    """Planes that are not three colours, such as a stack of grey frames, count as one tall grey frame."""
    if channel_axis(shape) == 2:
        pixels, channels, columns, is_planar = shape[0] * shape[1], shape[2], shape[1], False
    elif len(shape) == 3 and shape[0] == 3:
        pixels, channels, columns, is_planar = shape[1] * shape[2], 3, shape[2], True
    else:
        pixels, channels, columns, is_planar = math.prod(shape), 1, shape[-1], False
    far_bytes = ((2 * pixels - 1).bit_length() + 7) // 8
    return Geometry(pixels, channels, columns, is_planar, far_bytes, 2 * pixels * channels + SLACK)
