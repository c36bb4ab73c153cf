"""torchcodec on one thread, on request: each line of input names a batch, and is answered once that is decoded.

It is at its best: its decoders stay open, and it gets all of a batch's frames in one call, in their order.
"""

import json
import sys
from functools import cache
from pathlib import Path

import torch
from torchcodec.decoders import VideoDecoder

from benchmarks.bare_decoding import Draws, cameras_of


@cache
def opened(*, root: str, batch_size: int, history: int) -> tuple[list[VideoDecoder], Draws]:
    decoders = [VideoDecoder(path, dimension_order="NHWC", num_ffmpeg_threads=1) for path in cameras_of(Path(root))]
    return decoders, Draws(Path(root), batch_size, history)


def main() -> None:
    torch.set_num_threads(1)
    for line in sys.stdin:
        decoders, draw = opened(**json.loads(line))
        frames = sorted(frame for wanted in draw() for frame in wanted)
        print(sum(len(decoder.get_frames_at(frames)) for decoder in decoders), flush=True)


if __name__ == "__main__":
    main()
