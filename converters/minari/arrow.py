"""Minari's `arrow` and `parquet` storages: a folder for each episode, with one table of T + 1 rows."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from rlhub.core import spaces
from rlhub.core.episode import INFO, OBSERVATION, Episode
from rlhub.core.format import Conversion
from rlhub.core.source import Source
from rlhub.core.trees import Array, Key, dotted
from rlhub.core.wording import counted
from rlhub.errors import FormatError

from .._common.arrow import is_struct, plain, read_table, to_numpy
from .._common.layouts import read_json
from .episode import FIELDS, JPEG_START, Readers, episode, jpeg_frames
from .metadata import Spaces, describe


def read_arrow(source: Source, folder: str, metadata: dict[str, Any], conversion: Conversion) -> Iterator[Episode]:
    declared = describe(metadata, conversion)

    def fetch(number: int) -> tuple[int, str, str]:
        names = f"{folder}{number}/part-0.{metadata['data_format']}", f"{folder}{number}/metadata.json"
        with suppress(FormatError):  # Reading reports a missing file, and names its episode.
            for name in names:
                source.path(name)
        return number, *names

    for number, table_file, metadata_file in conversion.parallel(fetch, range(metadata["total_episodes"])):
        with conversion.episode(f"{source.label(table_file)}, episode {number}"):
            episode_metadata = read_json(source, metadata_file)
            # The whole table: a long episode spans several record batches.
            table = read_table(source, table_file)
            readers = _readers(table, episode_metadata.get("total_steps", len(table) - 1), declared, conversion)
            yield episode(readers, episode_metadata, f"episode {number}", conversion, is_first=not number)


def _readers(table: Any, steps: int, declared: Spaces, conversion: Conversion) -> Readers:
    if len(table) not in (steps, steps + 1):
        raise FormatError(f"it has {counted(len(table), 'row')}, but total_steps in its metadata.json is {steps}")
    if absent := [name for name in FIELDS if name not in table.column_names]:
        raise FormatError(f"{absent[0]} is missing")
    readers: Readers = {}

    def add(column: Any, key: Key, stated_shape: bytes | None) -> None:
        if is_struct(column):
            for field, child in zip(column.type, column.flatten(), strict=True):
                add(child, (*key, field.name), (field.metadata or {}).get(b"shape"))
            return
        shape = spaces.shape_of(declared[key]) if key in declared else None
        if stated_shape is not None:
            shape = tuple(int(size) for size in stated_shape.split(b",") if size)
        readers[key] = partial(_values, column, key, shape, conversion)

    for name, key in {**FIELDS, "infos": INFO}.items():
        if name in table.column_names:
            # All but observations and infos end with a row of padding.
            add(plain(table[name] if key in (OBSERVATION, INFO) else table[name][:steps]), key, None)
    return readers


def _values(column: Any, key: Key, shape: tuple[int, ...] | None, conversion: Conversion) -> Array:
    """A column in the shape that its space gives. The metadata does not always say which frames are JPEG."""
    values = to_numpy(column, dotted(key))
    if values.dtype.hasobject and values.ndim == 1:
        is_jpeg = key[:1] != INFO and len(values) and isinstance(values[0], bytes) and values[0][:3] == JPEG_START
        return jpeg_frames(values.tolist(), key, conversion) if is_jpeg else values
    if shape is None:
        return values
    if math.prod(values.shape[1:]) != math.prod(shape):
        raise FormatError(
            f"{dotted(key)} has {counted(math.prod(values.shape[1:]), 'value')} a row, but the shape {shape}"
        )
    return values.reshape(len(values), *shape)
