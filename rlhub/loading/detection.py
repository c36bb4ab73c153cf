"""Telling a source's format from its content."""

from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhub.core.format import Format
from rlhub.core.source import Source, is_web_page
from rlhub.errors import CannotListError, FormatError
from rlhub.loading import registry

_NOT_DATA = (".md", ".txt", ".rst", ".yaml", ".yml", ".png", ".gif", "license", "licence", "readme", ".gitattributes")


class _OneFile(Source):
    """A file of a folder, as a source of its own."""

    def __init__(self, folder: Source, name: str) -> None:
        super().__init__(name.rpartition("/")[2], is_folder=False)
        self._folder, self._name = folder, name

    def names(self) -> list[str]:
        return [""]

    def has(self, name: str) -> bool:
        return False

    def path(self, name: str = "") -> Path:
        return self._folder.path(self._name)

    def chunks(self, name: str = "") -> Generator[bytes, None, None]:
        return self._folder.chunks(self._name)

    def provenance(self) -> dict[str, Any]:
        return self._folder.provenance()


def _data_files(source: Source) -> list[str]:
    return [name for name in source.listing() if not name.lower().endswith(_NOT_DATA)] if source.is_folder else []


def _recognises(candidate: Format, source: Source) -> bool:
    with suppress(CannotListError):
        return candidate.detect(source)
    return False


def format_of(source: Source, named: str | None, *, has_map: bool) -> tuple[Format, Source]:
    """The named or the detected format, and what it reads: the source, or the one data file in a folder."""
    if named and not source.is_folder:
        return registry.find_format(named), source
    if not source.is_folder and not source.head():
        raise FormatError(f"{source.name} is empty. Fetch or copy it again.")
    if is_web_page(source.head()):
        raise FormatError(f"{source.name} is an HTML page, not data. Download the file itself again.")

    candidates = [registry.find_format(named)] if named else list(registry.formats().values())
    # With map=, the user's names count for more than a loose layout that the file happens to fit.
    candidates.sort(
        key=lambda candidate: (
            has_map and candidate.priority < 0 and "map" not in candidate.options,
            -candidate.priority,
        )
    )
    if found := next((candidate for candidate in candidates if _recognises(candidate, source)), None):
        return found, source
    if len(files := _data_files(source)) == 1:
        return format_of(_OneFile(source, files[0]), named, has_map=has_map)
    if named:
        return candidates[0], source
    source.names()  # Where the server cannot list, that is the cause.
    inside = ""
    if files:
        inside = f" If one of its files is the dataset ({', '.join(files[:3])}, ...), give that file's path."
    raise FormatError(
        f"{source.name} is in no format that rlhub recognises.{inside} It reads {', '.join(registry.formats())}. "
        "Name one with format=, or load the arrays yourself and pass them to rlhub.from_arrays."
    )
