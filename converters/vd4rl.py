"""V-D4RL's 84px sets: HDF5 shards of dm_env time steps, with whole episodes end to end."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rlhub.core.episode import Episode, check_rows
from rlhub.core.format import Conversion, Format
from rlhub.core.hdf5 import is_group, lazy_tree, member, open_hdf5
from rlhub.core.source import Source
from rlhub.core.trees import Array
from rlhub.errors import FormatError

from ._common.episode_fields import read_fields
from ._common.episode_files import HDF5_SUFFIXES, files_ending, first_hdf5_fits
from ._common.time_steps import shifted_episode, time_step_fields

_REQUIRED = ("observation", "action", "reward", "step_type")
_FIRST, _MIDDLE, _LAST = 0, 1, 2


class _Banded:
    """A dataset that is read in whole bands of chunks.

    One chunk spans several episodes, and a band of frames outgrows HDF5's cache, so reading
    episode by episode would decompress each chunk many times.
    """

    def __init__(self, dataset: Any) -> None:
        self._array = lazy_tree(dataset)
        self._band = dataset.chunks[0] if dataset.chunks else 1
        self._start = 0
        self._held: Array = self._array[:0]

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, rows: slice) -> Array:
        """Rows at or after those asked for last."""
        held = self._held[rows.start - self._start : rows.stop - self._start]
        if (start := rows.start + len(held)) == rows.stop:
            return held
        self._held = self._array[start : -(-rows.stop // self._band) * self._band]
        self._start = start
        fresh = self._held[: rows.stop - start]
        return np.concatenate([held, fresh]) if len(held) else fresh


def _holds_time_steps(file: Any) -> bool:
    return all(name in file for name in _REQUIRED) and not any(name.startswith("next_") for name in file)


def _detect(source: Source) -> bool:
    return first_hdf5_fits(source, _holds_time_steps)


def _read(source: Source, conversion: Conversion) -> Iterator[Episode]:
    names = files_ending(source, HDF5_SUFFIXES)
    for name, _ in zip(names, conversion.parallel(source.path, names), strict=True):
        with open_hdf5(source, name) as file:
            yield from _shard(file, name, source, conversion)


def _shard(file: Any, name: str, source: Source, conversion: Conversion) -> Iterator[Episode]:
    with conversion.episode(source.label(name), may_skip=False):
        nodes = {field: member(file, field) for field in dict.fromkeys((*_REQUIRED, *file))}
        arrays = {field: _Banded(node) for field, node in nodes.items() if not is_group(node) and node.shape}
        for field in nodes.keys() - arrays.keys():
            conversion.warn(f"Skipped {field}: it is not an array with a row for each step.")
        step_types = np.ravel(nodes["step_type"][()])
        if not np.isin(step_types, (_FIRST, _MIDDLE, _LAST)).all():
            raise FormatError("step_type should hold only 0, 1 and 2")
        fields = time_step_fields(arrays, conversion)
        check_rows(fields, len(step_types), "step_type")

    starts = np.flatnonzero((step_types[1:] == _FIRST) | (step_types[:-1] == _LAST)) + 1
    for number, (start, stop) in enumerate(itertools.pairwise([0, *starts.tolist(), len(step_types)])):
        with conversion.episode(f"{source.label(name)}, episode {number}"):
            if step_types[start : start + 1].tolist() != [_FIRST]:
                raise FormatError(f"step_type should be 0 on its first row, which is row {start} of the file")
            leaves = read_fields(fields, slice(start, stop))
            episode = shifted_episode(leaves, f"{name or source.name}, episode {number}", conversion)
            yield replace(episode, facts={"file": name or source.name})


FORMAT = Format(name="vd4rl", version=1, detect=_detect, read=_read)
