"""The least that shuffled video samples take: PyAV decodes packets that are in memory, and the frames are dropped."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq


def cameras_of(recording: Path) -> list[Path]:
    """Each camera's one file, which has all episodes end to end."""
    return [path for camera in sorted(recording.glob("videos/*")) for [path] in [list(camera.rglob("*.mp4"))]]


class Draws:
    """The frames that a batch needs: for each sample, its step and those before it in its episode."""

    def __init__(self, recording: Path, batch_size: int, history: int) -> None:
        self._steps = pq.read_table(recording / "data", columns=["frame_index"])["frame_index"].to_numpy()
        self._rng, self._size, self._history = np.random.default_rng(0), batch_size, history

    def __call__(self) -> list[range]:
        lasts = self._rng.integers(len(self._steps), size=self._size)
        firsts = lasts - np.minimum(self._steps[lasts], self._history - 1)
        return list(map(range, firsts.tolist(), (lasts + 1).tolist()))


class BareDecoding:
    """For AV1, whose packets are in the order of their frames. Each thread has one decoder."""

    def __init__(self, recording: Path, batch_size: int, history: int, threads: int) -> None:
        self._draw, self._threads = Draws(recording, batch_size, history), ThreadPoolExecutor(threads)
        self._cameras = []
        for path in cameras_of(recording):
            with av.open(str(path)) as file:
                self._cameras.append([packet for packet in file.demux(video=0) if packet.size])
        self._decoders = [av.CodecContext.create("libdav1d", "r") for _ in range(threads)]
        self._colours = [av.video.reformatter.VideoReformatter() for _ in range(threads)]
        for decoder in self._decoders:
            decoder.thread_count = 1

    def __call__(self) -> None:
        waiting = iter([(packets, wanted) for wanted in self._draw() for packets in self._cameras])

        def work(decoder: av.CodecContext, colours: av.video.reformatter.VideoReformatter) -> None:
            for packets, wanted in waiting:
                key = next(number for number in range(wanted.start, -1, -1) if packets[number].is_keyframe)
                for number in range(key, wanted.stop):
                    [frame] = decoder.decode(packets[number])
                    if number in wanted:
                        colours.reformat(frame, format="rgb24", threads=1)

        list(self._threads.map(work, self._decoders, self._colours))
