"""What `rlhub export --format zarr` writes: a store's three tables as zarr arrays. See docs/store-format.md."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from rlhub.core.episode import Block, apart_from_finals
from rlhub.core.format import Conversion
from rlhub.core.source import Source
from rlhub.core.trees import Array, Key, Leaves, as_leaf, dotted
from rlhub.core.wording import counted
from rlhub.errors import DamagedFileError, FormatError, StoreError, UsageError
from rlhub.store.tables import EXCHANGE_VERSION, row_counts

from .arrays import ZarrArray
from .export_texts import DECODERS, TextRows, is_as_exported
from .files import Files, array_metadata

_BLOCK_BYTES = 16 << 20
_DERIVED = (("start",), ("length",), ("return",), ("final_known",))


class _Expected(Collection[str]):
    """An export has every chunk, so no listing is needed, and a lost file fails when it is read."""

    def __contains__(self, name: object) -> bool:
        return not str(name).endswith(".zarray")

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0


class _Field:
    def __init__(self, files: Files, leaf: dict[str, Any], rows: int) -> None:
        metadata = array_metadata(files, leaf["path"])
        if metadata is None or metadata["shape"][:1] != [rows]:
            raise DamagedFileError(f"{files.label(leaf['path'])} is not an array of {counted(rows, 'row')}")
        self._array, self._encoding = ZarrArray(files, leaf["path"], metadata, lambda _: None), leaf["encoding"]
        self.row_bytes = math.prod(self._array.shape[1:]) * self._array.dtype.itemsize
        if self._encoding not in ("raw", *DECODERS):
            raise FormatError(f"{files.label(leaf['path'])} has the encoding {self._encoding!r}. Upgrade rlhub.")
        is_text = self._encoding != "raw" and self.row_bytes and is_as_exported(metadata)
        self.texts = TextRows(files, leaf["path"], metadata, self._encoding) if is_text else None

    def rows(self, start: int, stop: int) -> Array:
        if self.texts:
            return self.texts.rows(stop)
        values = self._array.rows(start, stop)
        if self._encoding.endswith("base64"):
            return np.fromiter(map(DECODERS[self._encoding], values.flat), object).reshape(values.shape)
        return values if values.dtype.hasobject else as_leaf(values, ())


def read_exchange(source: Source, attributes: dict[str, Any], conversion: Conversion) -> Iterator[Block]:
    if attributes["version"] > EXCHANGE_VERSION:
        raise StoreError(f"{source.name} was exported in version {attributes['version']} of its form. Upgrade rlhub.")
    if attributes.get("unfinished"):
        raise FormatError(
            f"The push of {source.name} is not finished. Wait for it, or have its owner run it again. "
            "The commits of earlier pushes still load with revision=."
        )
    for option in conversion.options.keys() & {"split", "map"}:
        raise UsageError(f"{source.name} was exported by rlhub, so {option} cannot apply. Leave it out.")
    conversion.inherit(attributes)
    steps, episodes = attributes["steps"], attributes["episodes"]
    counts, conversion.expected_steps = row_counts(steps, episodes), steps
    files = Files(
        _Expected(), lambda name: source.path(name).read_bytes(), source.label, lambda name, _: source.path(name)
    )
    conversion.check_keys([tuple(leaf["key"][1:]) for leaf in attributes["leaves"] if leaf["key"][0] != "episodes"])
    tables: dict[str, dict[Key, _Field]] = {table: {} for table in counts}
    for leaf in attributes["leaves"]:
        table, key = leaf["key"][0], tuple(leaf["key"][1:])
        if table == "episodes" or conversion.wants(key):
            tables[table][key] = _Field(files, leaf, counts[table])

    lengths, final_known = (tables["episodes"][name,].rows(0, episodes) for name in ("length", "final_known"))
    if lengths.dtype != np.int64 or final_known.dtype != bool or lengths.min() < 1 or lengths.sum() != steps:
        raise DamagedFileError(f"{dotted(('episodes', 'length'))} does not add up to the {counted(steps, 'step')}")
    tables["episodes"] = {key: field for key, field in tables["episodes"].items() if key not in _DERIVED}
    bounds = np.concatenate([[0], lengths.cumsum()])
    numbers = np.arange(episodes + 1)
    starts = {"observations": bounds + numbers, "steps": bounds, "episodes": numbers}
    row_bytes = sum(field.row_bytes for table in ("observations", "steps") for field in tables[table].values())
    wanted_steps, wanted = conversion.options.get("max_steps", steps), conversion.options.get("max_episodes", episodes)
    wanted = min(wanted, int(np.searchsorted(bounds, wanted_steps)), episodes)

    def read(table: str, first: int, last: int) -> Leaves:
        return {key: field.rows(*starts[table][[first, last]].tolist()) for key, field in tables[table].items()}

    def block_end(first: int) -> int:
        last = min(wanted, int(np.searchsorted(bounds, bounds[first] + 1 + _BLOCK_BYTES // (row_bytes + 1))))
        for table, fields in tables.items():  # Only reading texts tells how long they are.
            for texts in (field.texts for field in fields.values() if field.texts):
                last = max(first + 1, int(np.searchsorted(starts[table], texts.reach(int(starts[table][last])))))
        return last

    first = 0
    while first < wanted:
        last = block_end(first)
        observations, finals = apart_from_finals(read("observations", first, last), lengths[first:last])
        yield Block(
            lengths=lengths[first:last],
            observations=observations,
            finals=finals,
            final_known=final_known[first:last],
            steps=read("steps", first, last),
            facts=read("episodes", first, last),
        )
        first = last
