"""How a LeRobot dataset's rows and videos are reached. By default they are whole Parquet and MP4 files."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from rlhub.core.format import Conversion
from rlhub.core.video.files import Video
from rlhub.errors import FormatError

from .._common.arrow import read_table
from .meta import Entry, Meta


class Storage:
    """Its files go by the names that entries give them."""

    def __init__(self, meta: Meta, conversion: Conversion) -> None:
        self._meta, self._conversion = meta, conversion

    def ahead(self, groups: Iterable[list[Entry]], wanted: Callable[[str], bool]) -> Iterator[list[Entry]]:
        """Groups of episodes that share their files, each once those are at hand."""

        def fetched(group: list[Entry]) -> list[Entry]:
            with suppress(FormatError):  # Reading reports a missing file, and names its episode.
                for name in self._files_of(group[0]):
                    self._meta.source.path(name)
            return group

        return self._conversion.parallel(fetched, groups)

    def _files_of(self, entry: Entry) -> list[str]:
        return entry.files

    def table(self, name: str, wanted: Callable[[str], bool]) -> Any:
        return read_table(self._meta.source, name, wanted)

    def has_video(self, name: str) -> bool:
        return self._meta.source.has(name)

    def video(self, name: str) -> Video:
        source = self._meta.source
        return Video(source.path(name), source.label(name), name.removeprefix(self._meta.root))
