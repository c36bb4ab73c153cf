"""Finding the files, and the groups within them, of formats that keep episodes under numbered names."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from rlhub.core.hdf5 import is_hdf5, open_hdf5
from rlhub.core.source import Source
from rlhub.errors import CannotListError, FormatError

HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")


def in_number_order(names: Iterable[str]) -> list[str]:
    """Sorted so that `demo_2` comes before `demo_10`."""

    def parts(name: str) -> list[Any]:
        return [int(part) if place % 2 else part for place, part in enumerate(re.split("([0-9]+)", name))]

    return sorted(names, key=lambda name: (parts(name), name))


def in_part_order(names: Iterable[str]) -> list[str]:
    """The same for the parts of one recording, where `data.csv` also comes before `data2.csv`."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def files_ending(source: Source, suffixes: tuple[str, ...], *, prefix: str = "") -> list[str]:
    """A folder's files of one kind, in order. A source that is one file is taken whatever its name."""
    if not source.is_folder:
        return [""]
    names = [name for name in source.names() if name.startswith(prefix) and name.lower().endswith(suffixes)]
    if not names:
        raise FormatError(f"{source.name} holds no file {prefix}*{suffixes[0]}. Check that it is the right folder.")
    return in_number_order(names)


def files_to_probe(source: Source, suffixes: tuple[str, ...]) -> list[str]:
    """`files_ending` for detection, where a folder without such files, or without a listing, is no error."""
    try:
        return files_ending(source, suffixes)
    except (CannotListError, FormatError):
        return []


def first_hdf5_fits(source: Source, fits: Callable[[Any], bool]) -> bool:
    """Whether the source's file, or its folder's first HDF5 file, passes a test."""
    names = files_to_probe(source, HDF5_SUFFIXES)
    if not names or not is_hdf5(source, names[0]):
        return False
    with open_hdf5(source, names[0]) as file:
        try:
            return fits(file)
        except FormatError:
            return False
