"""A remote MP4 file's packets, listed from its header.

FFmpeg reads the header and the first frames as it would any file's. It then walks through the packets with a filler
in their place, so that it alone says what the sample tables and edit lists mean.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlhub.core.partial_files import PartialFile
from rlhub.core.trees import Array
from rlhub.core.video.decoding import pyav
from rlhub.core.video.files import Video
from rlhub.core.video.indexing import Listing, boxes, listing_of
from rlhub.core.video.packets import CODECS, damaged_video
from rlhub.errors import DamagedFileError, FormatError

# A parser would look for key frames in the filler. Without one, FFmpeg would fetch 50 frames to find the first's time.
_OPTIONS = {"format_whitelist": "mov", "protocol_whitelist": "none", "fflags": "+noparse+nofillin", "max_ts_probe": "1"}
_FILLER = b"\xff"
_MATROSKA = b"\x1a\x45\xdf\xa3"
_PARAMETER_SET_BYTES = 1 << 13


@dataclass(frozen=True, eq=False)
class LinkedBytes:
    """The `ByteSource` of a track that a store only points to."""

    file: PartialFile

    def read(self, starts: Array, ends: Array) -> list[bytes]:
        return list(map(self.file.at, starts.tolist(), ends.tolist()))

    def damaged(self, problem: str) -> DamagedFileError:
        return damaged_video(self.file.label, problem)


def _unstreamable(file: PartialFile, kind: str) -> FormatError:
    return FormatError(f"{file.label} cannot be streamed, since it is {kind}. Leave stream=True out to download it")


def _hold_header(file: PartialFile) -> None:
    """Fetch the index in one request, wherever it lies."""
    if file.at(0, 4) == _MATROSKA:
        raise _unstreamable(file, "Matroska, whose header lists no frames")
    for kind, start, end in boxes(LinkedBytes(file), file.size):
        if kind == b"moof":
            raise _unstreamable(file, "a fragmented MP4, whose header lists no frames")
        if kind == b"moov":
            file.hold([(start, end + 16)])


class RemoteVideo(Video):
    """`joins` are the times at which another recording may have been joined on, with parameters of its own."""

    def __init__(self, file: PartialFile, name: str, joins: Sequence[float], fps: float) -> None:
        self.label, self._name, self._file = file.label, name, file
        self._bytes = LinkedBytes(file)
        _hold_header(file)
        listing = self._listed()
        if listing.codec.name not in CODECS:
            raise _unstreamable(file, f"in the codec {listing.codec.name}, and not in AV1, H.264 or HEVC")
        if listing.codec.name != "av1" and any(joins):  # AV1 repeats its parameters in every key frame.
            keys = np.flatnonzero(listing.is_key)
            ticks = np.rint(listing.stamps[keys] * float(listing.tick) * fps)
            keys = keys[np.isin(ticks, np.rint(np.multiply(joins, fps)))]
            starts, sizes = listing.starts[keys], np.minimum(listing.sizes[keys], _PARAMETER_SET_BYTES)
            file.hold(zip(starts.tolist(), (starts + sizes).tolist(), strict=True))
            listing = self._listed()
        self._index(listing)

    def _listed(self) -> Listing:
        with self._opened() as (container, stream):
            self._file.filler = _FILLER
            try:
                return listing_of(container, stream, self._bytes)
            finally:
                self._file.filler = None

    def _container(self) -> Any:
        self._file.seek(0)
        return pyav().open(self._file, "r", container_options=_OPTIONS, metadata_errors="ignore", buffer_size=1 << 12)
