"""The arrays of a large `.npz`, unpacked a few rows at a time."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from rlhub.core.limits import check_expansion
from rlhub.core.source import Source, is_litter
from rlhub.core.trees import Array
from rlhub.errors import DamagedFileError, damaged

from .npy import load_npy, read_header
from .zips import is_zip, open_member, open_zip, read_member, unzipping


@contextmanager
def _naming_damage(label: str) -> Iterator[None]:
    with unzipping(label):
        try:
            yield
        except DamagedFileError as error:
            raise damaged(label, error) from error


def is_npz(source: Source) -> bool:
    """Whether the source is a zip whose first member is an array."""
    head = source.head()
    return is_zip(source) and head[30 : 30 + int.from_bytes(head[26:28], "little")].endswith(b".npy")


class LazyMember:
    """An array in a `.npz` that reads on slicing. Going back means unpacking it from its start again.

    Its CRC is checked when its last row is read. Different members may be read on different threads.
    """

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, label: str, streams: ExitStack) -> None:
        self._archive, self._entry, self._label = archive, entry, label
        self._whole: Array | None = None
        with _naming_damage(label):
            self._stream = streams.enter_context(open_member(archive, entry))
            self.shape, self._fortran, self.dtype = read_header(self._stream)
            self._start = self._stream.tell()
            size = math.prod(self.shape) * self.dtype.itemsize
            if not self.dtype.hasobject and (size < 0 or self._start + size != entry.file_size):
                raise DamagedFileError(f"its size is not that of an array of {self.dtype} {self.shape}")

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 0

    def __getitem__(self, rows: Any) -> Array:
        """Consecutive rows, read-only. `[()]` gives the whole array, as does any other index before it is applied."""
        streams = self.shape and not self._fortran and not self.dtype.hasobject
        if not (streams and isinstance(rows, slice) and rows.step in (None, 1)):
            whole = self._load()
            return whole if isinstance(rows, tuple) and not rows else whole[rows]
        span = range(len(self))[rows]
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        check_expansion(self._label, len(span) * row_bytes, self._entry.compress_size)
        with _naming_damage(self._label):
            self._stream.seek(self._start + span.start * row_bytes)
            data = self._stream.read(len(span) * row_bytes)
            return np.frombuffer(data, self.dtype).reshape(len(span), *self.shape[1:])

    def _load(self) -> Array:
        if self._whole is None:
            with _naming_damage(self._label):
                data = read_member(self._archive, self._entry)
            try:
                self._whole = load_npy(data)
            except DamagedFileError as error:
                raise DamagedFileError(f"{self._label}: {error}") from error
        return self._whole


@contextmanager
def lazy_npz(source: Source, name: str = "") -> Iterator[dict[str, LazyMember]]:
    """Each array of a `.npz` by name. Only the headers are read until an array is sliced."""
    label, path = source.label(name), source.path(name)
    with ExitStack() as streams:
        archive = streams.enter_context(open_zip(path, label))
        yield {
            entry.filename.removesuffix(".npy"): LazyMember(archive, entry, f"{entry.filename} in {label}", streams)
            for entry in archive.infolist()
            if entry.filename.endswith(".npy") and not is_litter(entry.filename)
        }
