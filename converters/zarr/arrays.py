"""Zarr arrays of formats 2 and 3, read a chunk at a time.

The zarr library would run whichever codec a file names, and would read a lost chunk as zeros.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rlhub.core.limits import ARRAY, PIECE, check_expansion
from rlhub.core.metadata import parse_json
from rlhub.core.source import Source, is_litter
from rlhub.core.threads import in_runs
from rlhub.core.trees import Array
from rlhub.errors import DamagedFileError, FormatError, RlhubError

from .._common.zips import open_zip, read_member, unzipping
from .codecs import decoder_for

ARRAY_FILES = (".zarray", "zarr.json")
_THREAD_BYTES = 1 << 18


@dataclass(frozen=True)
class Files:
    """The files of a folder or of a zip."""

    names: Collection[str]
    read: Callable[[str], bytes]
    label: Callable[[str], str]


@contextmanager
def open_files(source: Source) -> Iterator[Files]:
    if source.is_folder:
        yield Files(set(source.names()), lambda name: source.path(name).read_bytes(), source.label)
        return

    def read(name: str) -> bytes:
        with unzipping(source.label(name)):
            return read_member(archive, name)

    with open_zip(source.path(), source.name) as archive:
        yield Files({name for name in archive.namelist() if not is_litter(name)}, read, source.label)


def _as_format_2(metadata: dict[str, Any]) -> dict[str, Any]:
    """A format 3 array's metadata in the words of format 2."""
    settings = {codec["name"]: codec.get("configuration", {}) for codec in metadata["codecs"]}
    is_big_endian = settings.pop("bytes", {}).get("endian") == "big"
    kind, keys = metadata["data_type"], metadata["chunk_key_encoding"]
    is_default = keys["name"] == "default"
    return {
        "shape": metadata["shape"],
        "chunks": metadata["chunk_grid"]["configuration"]["chunk_shape"],
        "dtype": "O" if kind == "string" else np.dtype(kind).newbyteorder(">" if is_big_endian else "<"),
        "fill_value": metadata["fill_value"],
        "filters": [{**config, "id": name} for name, config in settings.items()],
        "dimension_separator": keys.get("configuration", {}).get("separator", "/" if is_default else "."),
        "key_start": ["c"] if is_default else [],
    }


def array_metadata(files: Files, folder: str) -> dict[str, Any] | None:
    """The metadata of the array in this folder, or None if it is a group."""
    name = next(name for file in ARRAY_FILES if (name := f"{folder}/{file}") in files.names)
    metadata = parse_json(files.read(name), files.label(name))
    if name.endswith(".zarray"):
        return metadata
    return _as_format_2(metadata) if metadata["node_type"] == "array" else None


class ZarrArray:
    """An array that is read in runs of rows. It keeps its last chunks, so that reading in order decodes each once."""

    def __init__(self, files: Files, folder: str, metadata: dict[str, Any], absent: Callable[[str], None]) -> None:
        """`absent` is told of each chunk that has no file. If it returns, the chunk reads as the fill value."""
        self.shape: tuple[int, ...] = tuple(metadata["shape"])
        self.dtype = np.dtype(metadata["dtype"])
        self._files, self._folder, self._metadata, self._absent = files, folder, metadata, absent
        self._chunk: tuple[int, ...] = tuple(metadata["chunks"])
        self._chunk_bytes = math.prod(self._chunk) * self.dtype.itemsize
        self._last: dict[int, Array] = {}
        codecs = [*(metadata.get("filters") or []), metadata.get("compressor")]
        try:
            self._decoders = [decoder_for(config, self._chunk_bytes) for config in reversed(codecs) if config]
        except FormatError as error:
            raise FormatError(f"{files.label(folder)}: {error}.") from error

    def __len__(self) -> int:
        return self.shape[0]

    def rows(self, start: int, stop: int, convert: Callable[[Array], Array] = np.asarray, dtype: Any = None) -> Array:
        """Rows `start` to `stop`. `convert` gives them `dtype` a chunk at a time, which spares memory."""
        height, kept = self._chunk[0], self._last
        out = np.empty((stop - start, *self.shape[1:]), dtype or self.dtype)
        bands = range(start // height, -(-stop // height))

        def read(positions: range) -> None:
            for band in (bands[position] for position in positions):
                values = kept[band] if band in kept else self._band(band)
                low, high = max(start, band * height), min(stop, (band + 1) * height)
                out[low - start : high - start] = convert(values[low - band * height : high - band * height])
                if band == bands[-1]:
                    self._last = {band: values}

        in_runs(read, len(bands), least=1 if out.nbytes > _THREAD_BYTES else len(bands) + 1)
        return out

    def _band(self, band: int) -> Array:
        """The chunks that share some rows, joined. Those at an edge are stored at full size."""
        counts = [-(-size // side) for size, side in zip(self.shape[1:], self._chunk[1:], strict=True)]
        if math.prod(counts) == 1:
            values = self._decoded((band, *(0 for _ in counts)))
        else:
            sides = (count * side for count, side in zip(counts, self._chunk[1:], strict=True))
            values = np.empty((self._chunk[0], *sides), self.dtype)
            for place in itertools.product(*map(range, counts)):
                spans = (slice(n * side, (n + 1) * side) for n, side in zip(place, self._chunk[1:], strict=True))
                values[:, *spans] = self._decoded((band, *place))
        return values[:, *map(slice, self.shape[1:])]

    @cached_property
    def _written_bytes(self) -> int:
        """At most this much of the array has chunks. The folder's metadata is no chunk."""
        inside = (name for name in self._files.names if name.startswith(f"{self._folder}/"))
        return min(self._chunk_bytes, PIECE[0]) * sum(name[-1].isdigit() for name in inside)

    def _decoded(self, place: tuple[int, ...]) -> Array:
        separator = self._metadata.get("dimension_separator") or "."
        name = f"{self._folder}/{separator.join([*self._metadata.get('key_start', []), *map(str, place)])}"
        if name not in self._files.names:
            self._absent(name)
            check_expansion(
                self._files.label(self._folder), math.prod(self.shape) * self.dtype.itemsize, self._written_bytes, ARRAY
            )
            if self._metadata["fill_value"] is None:
                raise DamagedFileError(f"the chunk {name} is missing, and the array has no fill value")
            return np.broadcast_to(np.array(self._metadata["fill_value"]).astype(self.dtype), self._chunk)
        data: Any = self._files.read(name)
        what, stored = f"The chunk {name}", len(data)
        check_expansion(what, self._chunk_bytes, stored)
        try:
            for decode in self._decoders:
                data = decode(data, what, stored)
            is_text = isinstance(data, np.ndarray) and data.dtype.hasobject
            values: Array = data if is_text else np.frombuffer(data, self.dtype)
            return values.reshape(self._chunk, order=self._metadata.get("order", "C"))
        except RlhubError:
            raise
        except Exception as error:  # Each codec has errors of its own.
            raise DamagedFileError(f"the chunk {name} is cut short or corrupt ({error})") from error
