"""An MP4 file that lies inside another file, read in place."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core.trees import Array
from rlhub.core.video.decoding import pyav
from rlhub.core.video.files import Video
from rlhub.core.video.indexing import listing_of
from rlhub.core.video.packets import FileBytes
from rlhub.errors import DamagedFileError

_OPTIONS = {"format_whitelist": "mov", "protocol_whitelist": "subfile,file"}


@dataclass(frozen=True)
class _Part:
    """The `ByteSource` of a range of a file."""

    file: FileBytes
    start: int
    size: int

    def read(self, starts: Array, ends: Array) -> list[bytes]:
        return self.file.read(*(self.start + np.clip(places, 0, self.size) for places in (starts, ends)))

    def damaged(self, problem: str) -> DamagedFileError:
        return self.file.damaged(problem)


class EmbeddedVideo(Video):
    def __init__(self, path: Path, start: int, size: int, label: str, name: str) -> None:
        self.label, self._name, self._path = label, name, path.absolute()
        self._bytes = _Part(FileBytes(self._path, label), start, size)
        self._address = f"subfile,,start,{start},end,{start + size},,:{self._path}"
        if not 0 <= start < start + size <= path.stat().st_size:
            raise self._bytes.damaged(f"its {size:,} bytes from {start:,} on are not all there")
        with self._opened() as (container, stream):
            self._index(listing_of(container, stream, self._bytes))

    def _container(self) -> Any:
        return pyav().open(self._address, container_options=_OPTIONS, metadata_errors="ignore")
