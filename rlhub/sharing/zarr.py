"""The exchange form: a store's three tables as compressed zarr arrays. See docs/store-format.md."""

import base64
import itertools
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core.episode import OBSERVATION
from rlhub.core.progress import progress_bar
from rlhub.core.spec import Description
from rlhub.core.trees import Array, Key, Leaves
from rlhub.dataset.gather import Steps, scan
from rlhub.dataset.saving import blocks_of
from rlhub.dataset.view import View
from rlhub.store.names import Paths
from rlhub.store.tables import EXCHANGE_VERSION, TABLES, row_counts, table_rows

# About 256 chunks an array: a sample then fetches little, and a repository has few files.
CHUNK_BYTES = (1 << 20, 64 << 20)


def is_exchange(path: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return "rlhub" in json.loads((path / "zarr.json").read_bytes())["attributes"]
    return False


def _table_rows(view: View) -> Iterator[Leaves]:
    steps = 0
    for block in blocks_of(view):
        observations = {key: block.observation_rows(key) for key in block.observations}
        yield table_rows(replace(block, observations=observations), steps)
        steps += int(block.lengths.sum())


def _is_plain_text(item: Any) -> bool:
    """Whether UTF-8 holds it, and NumPy's strings, which drop NULs at the end."""
    with suppress(UnicodeEncodeError):
        return isinstance(item, str) and not item.encode().endswith(b"\0")
    return False


def _encodings(view: View) -> dict[Key, str]:
    """The encoding of each field of text or bytes. It takes a pass, since any one value can need base64."""
    episodes, found = np.arange(len(view.lengths)), {}
    for key, column in (*view.columns.items(), *view.episode_columns.items()):
        if not column.dtype.hasobject:
            continue
        table = "episodes" if column is not view.columns.get(key) else TABLES[key[:1] != OBSERVATION]
        finals = [Steps(view, episodes, view.lengths)] if table == "observations" else []
        rows = (steps.column(key) for steps in itertools.chain(scan(view, [key]), finals))
        parts = [column.per_episode(episodes)] if table == "episodes" else rows
        odd = next((item for part in parts for item in set(part.flat) if not _is_plain_text(item)), None)
        found[table, *key] = "text" if odd is None else "text-base64" if isinstance(odd, str) else "bytes-base64"
    return found


class _Array:
    """Collects rows until they fill a chunk, so that each chunk is compressed once."""

    def __init__(self, group: Any, path: str, first: Array, rows: int, encoding: str) -> None:
        from zarr import codecs

        row_bytes = max(1, math.prod(first.shape[1:]) * first.dtype.itemsize)
        least, most = CHUNK_BYTES
        self._height = min(rows, max(1, min(max(rows * row_bytes // 256, least), most) // row_bytes))
        is_bytewise = first.dtype.itemsize == 1 or encoding != "raw"
        squeeze = codecs.ZstdCodec(level=3) if is_bytewise else codecs.BloscCodec(cname="zstd", shuffle="shuffle")
        self._array = group.create_array(
            path,
            shape=(rows, *first.shape[1:]),
            chunks=(self._height, *(max(1, side) for side in first.shape[1:])),
            dtype=first.dtype if encoding == "raw" else str,
            compressors=[squeeze, codecs.Crc32cCodec()],
            config={"write_empty_chunks": True},  # Then a missing chunk is a lost one, and never reads as zeros.
        )
        self._encoding, self._written = encoding, 0
        self._waiting: list[Array] = []

    def append(self, values: Array) -> None:
        if self._encoding.endswith("base64"):
            data = (item.encode(errors="surrogatepass") if isinstance(item, str) else item for item in values.flat)
            values = np.fromiter((base64.b64encode(item).decode() for item in data), object).reshape(values.shape)
        self._waiting.append(values)
        held = sum(map(len, self._waiting))
        ready = held if self._written + held == self._array.shape[0] else held - held % self._height
        if ready:
            rows = np.concatenate(self._waiting)
            if rows.size:
                self._array[self._written : self._written + ready] = rows[:ready]
            self._written, self._waiting = self._written + ready, [rows[ready:].copy()]


def write_exchange(view: View, folder: Path) -> list[str]:
    import zarr

    group, paths, encodings = zarr.create_group(folder, zarr_format=3), Paths(), _encodings(view)
    episodes = len(view.lengths)
    counts = row_counts(view.size, episodes)
    arrays: dict[Key, _Array] = {}
    leaves = []
    with progress_bar("Exporting", view.size, "step") as bar:
        for rows in _table_rows(view):
            for key, values in rows.items():
                if key not in arrays:
                    path, encoding = "/".join(paths.of(key)), encodings.get(key, "raw")
                    arrays[key] = _Array(group, path, values, counts[key[0]], encoding)
                    leaves.append({"key": key, "path": path, "encoding": encoding})
                arrays[key].append(values)
            bar.update(int(rows["episodes", "length"].sum()))
    kept = (*(item.name for item in fields(Description)), "provenance", "notes", "skipped_episodes")
    about: dict[str, Any] = {name: view.about.get(name) for name in kept}
    group.attrs["rlhub"] = {
        "version": EXCHANGE_VERSION,
        "steps": view.size,
        "episodes": episodes,
        **about,
        "leaves": leaves,
    }
    return []
