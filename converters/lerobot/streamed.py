"""A LeRobot dataset for `stream=True`: its rows, and only the places of its frames."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import numpy as np

from rlhub.core.format import Conversion
from rlhub.core.image_chunks import ImageChunk, LinkedImage
from rlhub.core.images import decode_image
from rlhub.core.partial_files import StreamedSource
from rlhub.core.threads import ordered_map
from rlhub.core.trees import Array
from rlhub.core.video.files import Video
from rlhub.core.video.headers import RemoteVideo
from rlhub.errors import FormatError

from .._common.arrow import read_table, read_table_without
from .meta import Entry, Meta
from .storage import Storage

_GROUPS_AHEAD = 16


class Streamed(Storage):
    """Opens the dataset's files by their headers. There may be thousands, so many are opened ahead, side by side."""

    def __init__(self, meta: Meta, conversion: Conversion) -> None:
        super().__init__(meta, conversion)
        self._source = cast("StreamedSource", meta.source)
        self._images = [name for name, feature in meta.features.items() if feature["dtype"] == "image"]
        self._opened: dict[str, Any] = {}
        self._chunks: dict[str, dict[str, list[ImageChunk]]] = {}
        self._layouts: dict[str, dict[str, Any]] = {}

    def ahead(self, groups: Iterable[list[Entry]], wanted: Callable[[str], bool]) -> Iterator[list[Entry]]:
        """The groups, each once the files that it is the first to need are open."""

        def opened(work: tuple[list[Entry], list[str]]) -> list[Entry]:
            group, names = work
            with suppress(FormatError):  # Reading reports it, and names the episode.
                for name in names:
                    self._opened[name] = self._table(name, wanted) if name == group[0].file else self._video(name)
            return group

        _ = self._joins
        return ordered_map(opened, self._with_new_files(groups), _GROUPS_AHEAD)

    def _with_new_files(self, groups: Iterable[list[Entry]]) -> Iterator[tuple[list[Entry], list[str]]]:
        options, seen = self._conversion.options, set[str]()
        steps, episodes = options.get("max_steps", np.inf), options.get("max_episodes", np.inf)
        for group in groups:
            names = [name for name in group[0].files if name not in seen and min(steps, episodes) > 0]
            seen.update(names)
            steps, episodes = steps - sum(entry.length for entry in group), episodes - len(group)
            yield group, names

    @cached_property
    def _joins(self) -> dict[str, list[float]]:
        """When each episode starts in each video file."""
        joins = defaultdict(list)
        for clip in self._meta.shared_clips():
            joins[clip.file].append(clip.seconds[0] if clip.seconds else 0.0)
        return joins

    def video(self, name: str) -> Video:
        return self._opened.pop(name, None) or self._video(name)

    def _video(self, name: str) -> Video:
        file, meta = self._source.partial(name), self._meta
        return RemoteVideo(file, name.removeprefix(meta.root), self._joins.get(name, ()), meta.fps)

    def table(self, name: str, wanted: Callable[[str], bool]) -> Any:
        """A file's rows. A column of images has each row's number in the file in their place."""
        return self._opened.pop(name) if name in self._opened else self._table(name, wanted)

    def _table(self, name: str, wanted: Callable[[str], bool]) -> Any:
        if not self._images:
            return read_table(self._source, name, wanted)
        table, self._chunks[name] = read_table_without(self._source.partial(name), wanted, self._images)
        for image in self._chunks[name]:
            table = table.append_column(image, [np.arange(len(table))])
        return table

    def images(self, file: str, name: str, rows: Array) -> Array:
        chunks = self._chunks[file][name]
        ends = np.cumsum([chunk.rows for chunk in chunks])
        owners = np.searchsorted(ends, rows, side="right")
        if name not in self._layouts:  # Many datasets misstate the shape.
            first = decode_image(chunks[owners[0]].images(self._source.partial(file))[0])
            self._layouts[name] = {"dtype": first.dtype.name, "shape": list(first.shape)}
        places = zip(owners.tolist(), (rows - ends[owners]).tolist(), strict=True)
        images = (LinkedImage(chunks[n], chunks[n].rows + row, self._layouts[name]) for n, row in places)
        return np.fromiter(images, object, len(rows))
