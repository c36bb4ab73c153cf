"""The files of a zarr store, in a folder or a zip, and the metadata of its arrays."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhub.core.metadata import parse_json
from rlhub.core.source import Source, is_litter

from .._common.zips import open_zip, read_member, unzipping

ARRAY_FILES = (".zarray", "zarr.json")


@dataclass(frozen=True)
class Files:
    """The files of a folder or of a zip."""

    names: Collection[str]
    read: Callable[[str], bytes]
    label: Callable[[str], str]
    on_disk: Callable[[str, Path], Path]
    """A file's own path, or the given one once it has been unpacked there."""


@contextmanager
def open_files(source: Source) -> Iterator[Files]:
    if source.is_folder:
        path = source.path
        yield Files(set(source.names()), lambda name: path(name).read_bytes(), source.label, lambda name, _: path(name))
        return

    def read(name: str) -> bytes:
        with unzipping(source.label(name)):
            return read_member(archive, name)

    def unpacked(name: str, path: Path) -> Path:
        path.write_bytes(read(name))
        return path

    with open_zip(source.path(), source.name) as archive:
        yield Files({name for name in archive.namelist() if not is_litter(name)}, read, source.label, unpacked)


def array_metadata(files: Files, folder: str) -> dict[str, Any] | None:
    """The metadata of the array in this folder, or None if it is a group."""
    if (name := f"{folder}/.zarray") in files.names:
        return parse_json(files.read(name), files.label(name)) | {"zarr_format": 2}
    name = f"{folder}/zarr.json"
    metadata = parse_json(files.read(name), files.label(name))
    return metadata if metadata["node_type"] == "array" else None
