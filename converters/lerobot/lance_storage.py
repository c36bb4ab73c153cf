"""LeRobot's Lance storage: all rows in `frames.lance`, and each MP4 file as a blob in `videos.lance`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from rlhub.core.format import Conversion
from rlhub.core.partial_files import StreamedSource
from rlhub.core.video.embedded import EmbeddedVideo
from rlhub.core.video.files import Video
from rlhub.errors import FormatError, UsageError

from .._common.lance_tables import Blob, blob_of, read_lance
from .meta import Entry, Meta
from .storage import Storage

_VIDEOS, _BYTES = "videos.lance", "video_bytes"


class Lance(Storage):
    def __init__(self, meta: Meta, conversion: Conversion) -> None:
        super().__init__(meta, conversion)
        if isinstance(meta.source, StreamedSource):
            raise UsageError(
                f"{meta.source.name} is in Lance storage, which cannot be streamed. Leave stream=True out, and pass "
                'images="video" to keep it at its size.'
            )
        self._features = {name.replace(".", "_"): name for name in meta.features if name not in meta.videos}
        if len(self._features) + len(meta.videos) < len(meta.features):
            raise FormatError(
                f"{meta.label} has two features that Lance spells alike, with _ for each dot. "
                "Load the dataset that this one was converted from."
            )

    def table(self, name: str, wanted: Callable[[str], bool]) -> Any:
        left_out = [column for column, feature in self._features.items() if not wanted(feature)]
        table = read_lance(self._meta.source, name, self._conversion.scratch, left_out)
        table = table.rename_columns([self._features.get(column, column) for column in table.column_names])
        return table.select(list(filter(wanted, table.column_names)))

    @cached_property
    def _blobs(self) -> dict[str, Blob]:
        meta, name = self._meta, self._meta.root + _VIDEOS
        blobs: dict[str, Blob] = {}
        table = read_lance(meta.source, name, self._conversion.scratch, ("kf_indices", "kf_positions"), _BYTES)
        for row in table.to_pylist():
            file = meta.video_file(row["video_key"], (row["chunk_index"], row["file_index"]))
            if file in blobs:
                raise FormatError(f"{meta.source.label(name)} has {file} twice. Convert the dataset to Lance again.")
            blobs[file] = blob_of(name, row, _BYTES)
        return blobs

    def _files_of(self, entry: Entry) -> list[str]:
        return [self._blobs[clip.file].file for clip in entry.clips.values() if self.has_video(clip.file)]

    def has_video(self, name: str) -> bool:
        return name in self._blobs

    def video(self, name: str) -> Video:
        source, own_name = self._meta.source, name.removeprefix(self._meta.root)
        label = f"{own_name} in {source.label(self._meta.root + _VIDEOS)}"
        if not self.has_video(name):
            raise FormatError(f"{label} is missing")
        file, start, size = self._blobs[name]
        return EmbeddedVideo(source.path(file), start, size, label, own_name)
