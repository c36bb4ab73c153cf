"""Zarr arrays of formats 2 and 3, read by the zarr library through a store that checks each chunk.

Left to itself, the library would run whichever codec a file names, and would read a lost chunk as zeros.
"""

import asyncio
import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import zarr
from zarr.storage import MemoryStore, StorePath, WrapperStore

from rlhub.core.limits import ARRAY, PIECE, check_expansion, is_too_large
from rlhub.core.threads import in_runs
from rlhub.core.trees import Array
from rlhub.errors import DamagedFileError, FormatError, LimitError, RlhubError

from .files import Files
from .metadata import checked_layout

# zarr spends a few kilobytes on each chunk of a read before it fetches any, so a read has bounds on both.
_READ_BYTES, _READ_CHUNKS = 4 << 20, 1_000
_MOST_CHUNKS_IN_A_BAND = 100_000


class _NoChunks(dict[str, Any]):
    """What the wrapped store holds. If a later zarr reads past the wrapper, that must not look like fill values."""

    def __missing__(self, key: str) -> Any:
        raise RlhubError(f"zarr {zarr.__version__} reads chunks in a way that rlhub cannot check. Upgrade rlhub.")


class _CheckedStore(WrapperStore[MemoryStore]):
    """Serves one read of an array. zarr calls `get` for many chunks at once, on a thread of its own."""

    def __init__(self, array: "ZarrArray") -> None:
        super().__init__(MemoryStore(_NoChunks(), read_only=True))
        self._array = array
        self.is_abandoned = False

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if self.is_abandoned:  # After an error, zarr would go on to fetch the read's other chunks.
            raise asyncio.CancelledError
        if not self._array.has_file(key):
            return None
        data = await asyncio.to_thread(self._array.read_file, key)
        return await MemoryStore({key: prototype.buffer.from_bytes(data)}).get(key, prototype, byte_range)


class ZarrArray:
    """An array that is read in bands: the chunks or shards that share some rows.

    It keeps the last band, so that reading in order decodes each once.
    """

    def __init__(self, files: Files, folder: str, metadata: dict[str, Any], absent: Callable[[str], None]) -> None:
        """`absent` is told of each chunk that has no file. If it returns, the chunk reads as the fill value."""
        self._files, self._folder, self._absent, self._label = files, folder, absent, files.label(folder)
        try:
            self._layout = layout = checked_layout(metadata)
            self._metadata: Any = zarr.Array.from_dict(StorePath(MemoryStore()), dict(layout.metadata)).metadata
        except FormatError as error:
            raise FormatError(f"{self._label}: {error}.") from error
        self.shape: tuple[int, ...] = tuple(metadata["shape"])
        self.dtype = layout.dtype
        self._has_fill_value = metadata.get("fill_value") is not None
        self._file_bytes = math.prod(layout.file_shape) * self.dtype.itemsize
        self._shard_sizes: dict[str, int] = {}
        self._held_start, self._held = 0, np.empty(0)

        sides = zip(self.shape[1:], layout.file_shape[1:], strict=True)
        band_files = math.prod(math.ceil(size / side) for size, side in sides)
        band_chunks = band_files * math.prod(layout.file_shape) // math.prod(layout.chunk_shape)
        if is_too_large(band_chunks, 0, (_MOST_CHUNKS_IN_A_BAND, 0)):
            raise LimitError(
                f"{self._label} needs {band_chunks:,} chunks for one row, which could fill the memory. "
                "If you trust the file, set RLHUB_TRUST_SIZES=1."
            )
        bands = min(_READ_BYTES // max(1, band_files * self._file_bytes), _READ_CHUNKS // max(1, band_chunks))
        self._read_rows = max(1, bands) * layout.file_shape[0]

    def __len__(self) -> int:
        return self.shape[0]

    def rows(self, start: int, stop: int, convert: Callable[[Array], Array] = np.asarray, dtype: Any = None) -> Array:
        """Rows `start` to `stop`. `convert` gives them `dtype` a few megabytes at a time, which spares memory."""
        start, stop, height = int(start), int(stop), self._layout.file_shape[0]
        out = np.empty((stop - start, *self.shape[1:]), dtype or self.dtype)
        held = self._held[start - self._held_start : stop - self._held_start] if start >= self._held_start else out[:0]
        if len(held):
            out[: len(held)] = convert(held)
        if len(held) == len(out):
            return out
        first, end = (start + len(held)) // height * height, math.ceil(stop / height) * height
        reads = list(itertools.pairwise([*range(first, end, self._read_rows), end]))

        def read(numbers: range) -> None:
            for low, high in reads[numbers.start : numbers.stop]:
                values = self._read(low, high)
                top, bottom = max(start, low), min(stop, high)
                out[top - start : bottom - start] = convert(values[top - low : bottom - low])
                if high == end:
                    self._held_start, self._held = low, values

        in_runs(read, len(reads), least=1)
        return out

    def _read(self, start: int, stop: int) -> Array:
        store = _CheckedStore(self)
        try:
            values = np.asarray(zarr.Array(zarr.AsyncArray(self._metadata, StorePath(store, self._folder)))[start:stop])
        except (RlhubError, MemoryError, OSError, Warning):
            raise
        except Exception as error:  # Shards and text are taken apart by zarr, whose errors are of many kinds.
            raise DamagedFileError(
                f"a chunk of {self._folder} between rows {start} and {stop} is cut short or corrupt ({error})"
            ) from error
        finally:
            store.is_abandoned = True
        values = values[:, *map(slice, self.shape[1:])]
        return values.astype(object) if self.dtype.hasobject else values

    @cached_property
    def _written_bytes(self) -> int:
        """At most this much of the array has chunks. The folder's metadata is no chunk."""
        inside = (name for name in self._files.names if name.startswith(f"{self._folder}/"))
        return min(self._file_bytes, PIECE[0]) * sum(name[-1].isdigit() for name in inside)

    def has_file(self, name: str) -> bool:
        """Whether a chunk or a shard is there. One that is not, and may not be filled, is an error."""
        if name in self._files.names:
            return True
        self._absent(name)
        check_expansion(self._label, math.prod(self._metadata.shape) * self.dtype.itemsize, self._written_bytes, ARRAY)
        if not self._has_fill_value:
            raise DamagedFileError(f"the chunk {name} is missing, and the array has no fill value")
        return False

    def read_file(self, name: str) -> Any:
        """The bytes of a chunk, decompressed, or those of a shard."""
        data = self._files.read(name)
        check_expansion(what := f"The chunk {name}", self._file_bytes, len(data))
        if not data:  # zarr would take an empty shard for a missing one.
            raise DamagedFileError(f"the chunk {name} is cut short or corrupt (it is empty)")
        if self._layout.decode is None:
            # A shard leaves out chunks of the fill value, so many small files could stand for a huge array.
            self._shard_sizes[name] = len(data)
            if (unpacked := len(self._shard_sizes) * self._file_bytes) > ARRAY[0]:
                check_expansion(self._label, unpacked, sum(list(self._shard_sizes.values())), ARRAY)
            return data
        try:
            return self._layout.decode(data, what, len(data))
        except RlhubError:
            raise
        except Exception as error:  # Each codec has errors of its own.
            raise DamagedFileError(f"the chunk {name} is cut short or corrupt ({error})") from error
