"""The packets that show an episode, and putting those of several episodes into one file."""

from dataclasses import dataclass
from fractions import Fraction
from typing import BinaryIO

import numpy as np

from rlhub.core.trees import Array
from rlhub.core.video.packets import Codec, Track
from rlhub.core.video.units import earlier_start, has_own_parameters, resets_decoder
from rlhub.dataset.columns import Column
from rlhub.sharing.lerobot.mp4 import fits_mp4, mp4_header
from rlhub.store.reader import VideoLeaf

_PACKETS_AT_ONCE = 256


class CannotCopyError(Exception):
    """Its message is the reason, as a clause."""


@dataclass(kw_only=True)
class Run:
    """A track's packets from a key frame on. They show some episodes, and perhaps frames before and between those."""

    track: Track
    codec: Codec
    first: int
    last: int
    may_follow_any: bool
    """Whether it can come after other footage in a file."""
    openings: list[int]
    """The packet of each episode's first frame."""
    next_frame: int
    """The frame after the last episode's steps. No two episodes may claim the same."""

    def packets(self) -> Array:
        """All but those that need something before the first."""
        numbers = np.arange(self.first, self.last + 1)
        return numbers[numbers - self.track.leads[numbers] >= self.first]

    @property
    def size(self) -> int:
        starts, ends = self.track.spans(self.packets())
        return int((ends - starts).sum())


def _add_episode(runs: list[Run], track: Track, packets: Array, steps: int) -> None:
    if track.size:
        raise CannotCopyError("they are resized")
    key, last, frames = int((packets - track.leads[packets]).min()), int(packets.max()), track.frames[packets]
    clip = track.clips_of(key)
    if clip != track.clips_of(last) or (np.diff(frames) != 1).any():
        raise CannotCopyError("an episode skips or repeats frames of its video, or changes its codec's settings")
    codec = track.codecs[int(track.clip_codecs[clip])]
    if not fits_mp4(codec):
        raise CannotCopyError("its video lacks the header that MP4 needs")

    def resets_at(packet: int) -> bool:
        return resets_decoder(track.read(np.array([packet]))[0], codec)

    run = runs[-1] if runs else None
    if run and (run.track is not track or track.clips_of(run.first) != clip or frames[0] < run.next_frame):
        run = None
    first = key if run and key <= run.last + 1 else earlier_start(track, key)
    if run and run.first <= first <= run.last + (not resets_at(first)):  # It needs what the run has.
        run.last, run.next_frame = max(run.last, last), int(frames[0]) + steps
        run.openings.append(int(packets[0]))
        return
    own = {"first": first, "last": last, "next_frame": int(frames[0]) + steps}
    runs.append(Run(track=track, codec=codec, may_follow_any=resets_at(first), openings=[int(packets[0])], **own))


def runs_of(column: Column, lengths: Array, final_known: Array) -> list[Run]:
    runs: list[Run] = []
    for episode, part in enumerate(column.parts_of(np.arange(len(lengths))).tolist()):
        if not isinstance(leaf := column.leaves[part], VideoLeaf):
            raise CannotCopyError("only some of its episodes are video")
        rows = column.layout.first_rows[episode] + np.arange(lengths[episode] + final_known[episode])
        _add_episode(runs, leaf.track, leaf.packets(rows), int(lengths[episode]))
    return runs


def write_runs(file: BinaryIO, runs: list[Run], rate: Fraction) -> list[int]:
    """Write runs of one codec as an MP4 file. Returns the number there of each episode's first frame."""
    codec = runs[0].codec
    # A reader may seek to any key frame, so each gets the parameters that the file's header does not give.
    prefix = codec.headers if has_own_parameters(codec) else b""
    packets, places, sizes, is_key, first_frames, count = [], [], [], [], [], 0
    for run in runs:
        numbers = run.packets()
        shown = count + run.track.frames[numbers].argsort().argsort()
        starts, ends = run.track.spans(numbers)
        packets.append(numbers)
        places.append(shown)
        is_key.append(run.track.leads[numbers] == 0)
        sizes.append(ends - starts + len(prefix) * is_key[-1])
        first_frames += shown[numbers.searchsorted(run.openings)].tolist()
        count += len(numbers)
    file.write(mp4_header(codec, rate, *map(np.concatenate, (places, sizes, is_key))))
    for run, numbers in zip(runs, packets, strict=True):
        for some in np.split(numbers, range(_PACKETS_AT_ONCE, len(numbers), _PACKETS_AT_ONCE)):
            for packet, lead in zip(run.track.read(some), run.track.leads[some].tolist(), strict=True):
                file.write(packet if lead else prefix + packet)
    return first_frames
