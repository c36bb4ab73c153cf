"""Tables with a whole episode in each row, as imitation and JAT write them."""

import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rlhub.core import spaces
from rlhub.core.episode import Block, Episode
from rlhub.core.format import Conversion
from rlhub.core.guesses import refuse_idle
from rlhub.core.images import encoded_images
from rlhub.core.trees import Array, Key, Tree, cast_exactly, flatten, nest
from rlhub.errors import FormatError

from .._common.arrow import is_list, is_struct, list_items, plain, to_numpy
from .._common.field_names import Fields, find_fields
from .._common.named_arrays.trajectories import read_trajectories
from .episode_columns import FROM_TEXT, episode_columns, map_of_columns
from .features import declared_labels
from .options import FEATURE_OPTIONS, STEP_OPTIONS
from .parquet import is_file_column
from .parts import Part

_TIME_LIMIT = "TimeLimit.truncated"


def _values(column: Any, name: str) -> Tree:
    """A column as an array with a row for each item, or as a dict of those."""
    column = plain(column)
    if is_file_column(column):
        files = to_numpy(column.flatten()[column.type.get_field_index("bytes")], f"the content of {name}")
        return encoded_images(files)
    if is_struct(column):
        members = zip(column.type, column.flatten(), strict=True)
        return {field.name: _values(member, f"{name}/{field.name}") for field, member in members}
    return to_numpy(column, name)


def _cell(column: Any, row: int, name: str) -> Tree:
    """One episode's value in a column: an item for each step, or one for the whole episode."""
    cell = plain(column.slice(row, 1))
    if cell.null_count:
        raise FormatError(f"{name} has no value")
    if is_struct(cell) and not is_file_column(cell):
        members = zip(cell.type, cell.flatten(), strict=True)
        return {field.name: _cell(member, 0, f"{name}/{field.name}") for field, member in members}
    return _values(list_items(cell)[0], name) if is_list(cell) else to_numpy(cell, name)[0]


def _with_infos_decoded(arrays: dict[str, Tree], conversion: Conversion) -> dict[str, Tree]:
    """imitation keeps each step's info as JSON. Objects that it pickled into that are never rebuilt."""
    texts = arrays.get("infos")
    if not (isinstance(texts, np.ndarray) and texts.dtype.hasobject and texts.ndim == 1 and "terminal" in arrays):
        return arrays
    try:
        infos = [dict(json.loads(text)) for text in texts]
    except (ValueError, TypeError, RecursionError):
        return arrays
    if infos and _TIME_LIMIT in infos[-1] and "truncated" not in arrays:
        is_cut = infos[-1][_TIME_LIMIT] is True
        arrays = arrays | {"terminal": arrays["terminal"] & (not is_cut), "truncated": np.bool_(is_cut)}
    kept = {}
    for name in dict.fromkeys(name for info in infos for name in info if name != _TIME_LIMIT):
        if all(isinstance(info.get(name), bool | int | float | str) for info in infos):
            kept[name] = [info[name] for info in infos]
        else:
            conversion.note(f"Skipped info.{name}: not every step has it as a plain value.")
    return {name: values for name, values in arrays.items() if name != "infos"} | ({"infos": kept} if kept else {})


class _Labels:
    """Numbers the words and the declared classes of observations and actions alike in all files and splits."""

    def __init__(self, parts: Sequence[Part], conversion: Conversion) -> None:
        self._parts, self._conversion = parts, conversion
        self._mapping = conversion.options.get("map", {})
        self._labels: dict[Key, list[str]] = {}

    def _of_source(self, key: Key, *, are_declared: bool) -> list[str]:
        found: dict[str, None] = {}
        seen: set[str] = set()
        for part in self._parts:
            if part.records is None or (are_declared and part.shard_of in seen):
                continue
            seen.add(part.shard_of or part.label)
            for record in itertools.islice(part.records(), 1 if are_declared else None):
                if are_declared:
                    found |= dict.fromkeys(_declared(record).get(key, ()))
                elif (column := episode_columns(record, self._mapping).get(key[0])) is not None:
                    found |= dict.fromkeys(plain(list_items(column)[0]).drop_null().unique().to_pylist())
        return list(found) if are_declared else sorted(found)

    def numbered(self, arrays: dict[str, Tree], fields: Fields, declared: Mapping[Key, list[str]]) -> dict[str, Tree]:
        for field in ("observation", "next_observation", "action"):
            names = fields.get(field, [])
            leaves = {key: values for name in names for key, values in flatten(arrays[name], (name,)).items()}
            described = {}
            for key, values in leaves.items():
                are_words = field == "action" and len(key) == 1 and np.ndim(values) == 1 and _is_text(values)
                if np.ndim(values) == 1 and (key in declared or are_words):
                    if key not in self._labels:
                        self._labels[key] = self._of_source(key, are_declared=not are_words)
                    leaves[key] = self._codes(key, values, declared.get(key))
                    labels = self._labels[key]
                    described[key if names[1:] else key[1:]] = {**spaces.discrete(len(labels)), "labels": labels}
                elif key in self._labels:
                    raise FormatError(f"{'/'.join(key)} has labels in earlier files, but bare numbers here")
            if described:
                arrays = arrays | nest(leaves)
                if field != "next_observation":
                    self._conversion.describe(**{f"{field}_space": spaces.nested(described)})
        return arrays

    def _codes(self, key: Key, values: Array, own: list[str] | None) -> Array:
        if own is not None and ((values < 0) | (values >= len(own))).any():
            raise FormatError(f"{'/'.join(key)} has a step without one of its {len(own)} labels")
        numbers = {label: number for number, label in enumerate(self._labels[key])}
        if unknown := set(values if own is None else own) - numbers.keys():
            raise FormatError(f"{'/'.join(key)} has the label {min(unknown)!r}, which the other files do not declare")
        codes = np.array([numbers[label] for label in (values if own is None else own)], np.int64)
        return codes if own is None else codes[values]


def _is_text(values: Array) -> bool:
    return values.dtype.hasobject and all(isinstance(value, str) for value in values)


def _declared(record: Any) -> dict[Key, list[str]]:
    """The declared labels, by the keys that `episode_columns` gives."""
    labels = {tuple(name.split("/")): names for name, names in declared_labels(record.schema).items()}
    return {("actions",) if key == ("discrete_actions",) else key: names for key, names in labels.items()}


def read_episodes(parts: Sequence[Part], chosen: Sequence[Part], conversion: Conversion) -> Iterator[Episode | Block]:
    """An episode for each row of the chosen parts. Only one batch of rows is in memory at a time."""
    refuse_idle(conversion, (*STEP_OPTIONS, *FEATURE_OPTIONS), "Each row is an episode")
    conversion.note("Each row is an episode.")
    mapping, labels = conversion.options.get("map", {}), _Labels(parts, conversion)
    order = functools.cache(lambda: _first_names(parts[0], mapping))

    def trajectories() -> Iterator[tuple[str, dict[str, Tree]]]:
        for part in chosen:
            done = None
            for record in part.records() if part.records else ():
                columns, declared, done = episode_columns(record, mapping), _declared(record), done or 0
                fields = find_fields(columns, map_of_columns(mapping, columns))
                if any(names[1:] for names in fields.values()):  # Only then is another split's file worth fetching.
                    columns = {name: columns[name] for name in order() if name in columns} | columns
                for row in range(len(record)):
                    name = f"{part.label}, row {done + row + 1}"
                    with conversion.episode(name):
                        arrays = _arrays(columns, row, fields, conversion)
                        if record.schema.metadata == FROM_TEXT:
                            arrays |= _as_floats(arrays, fields)
                        yield name, _with_infos_decoded(labels.numbered(arrays, fields, declared), conversion)
                done += len(record)
            if done is None:
                conversion.warn(f"Left out {part.label}: it has no rows that are episodes.")

    return read_trajectories(trajectories(), conversion)


def _as_floats(arrays: dict[str, Tree], fields: Fields) -> dict[str, Tree]:
    """Rewards and vectors as float64. In text, some episodes may have only whole numbers by chance."""
    leaves = {}
    for field in ("observation", "next_observation", "action", "reward"):
        for key, values in flatten({name: arrays[name] for name in fields.get(field, ())}, ()).items():
            is_measured = np.ndim(values) > (field != "reward") and values.dtype.kind == "i"
            floats = cast_exactly(values, np.float64) if is_measured else None
            leaves[key] = values if floats is None else floats
    return nest(leaves)


def _first_names(part: Part, mapping: Mapping[str, Any]) -> list[str]:
    """The columns of the source's first part, whose order all splits take."""
    record = next(part.records(), None) if part.records else None
    return [] if record is None else list(episode_columns(record, mapping))


def _arrays(columns: Mapping[str, Any], row: int, fields: Fields, conversion: Conversion) -> dict[str, Tree]:
    arrays = {}
    for name, column in columns.items():
        try:
            arrays[name] = _cell(column, row, name)
        except FormatError as error:
            if any(name in names for field, names in fields.items() if field not in ("episode", "step")):
                raise
            conversion.warn(f"Skipped info.{name}: {error}.")
    return arrays
