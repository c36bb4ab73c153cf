"""The one writer: blocks of episodes in, a store's files out."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core.episode import ACTION, FINAL_INFO, INFO, OBSERVATION, Block
from rlhub.core.format import Conversion
from rlhub.core.trees import Array, Key, Leaves, cast_exactly, dotted, nest
from rlhub.core.wording import keep_by_filling
from rlhub.errors import FormatError
from rlhub.store.column_writers import Column, decoded_layout, encoding_of
from rlhub.store.file_writer import Output
from rlhub.store.linked_columns import column_kind
from rlhub.store.manifest import (
    ENCODINGS,
    MANIFEST,
    FileEntry,
    LeafEntry,
    Manifest,
    Provenance,
    checksum,
    content_digest,
    write_json,
)
from rlhub.store.names import Paths
from rlhub.store.schema import fitted_space
from rlhub.store.tables import row_counts, table_rows

_ABSENT_BEFORE, _ABSENT_NOW = "is absent from earlier episodes", "is in earlier episodes, but missing from a later one"


def _is_extra(key: Key) -> bool:
    return key[1:2] in (INFO, FINAL_INFO)


class StoreWriter:
    """Appends to an empty folder. The first block fixes the fields; `finish` makes the folder a store."""

    def __init__(self, folder: Path, conversion: Conversion) -> None:
        self.folder = folder
        self.conversion = conversion
        self.steps = self.episodes = 0
        self._columns: dict[Key, Column] = {}
        self._paths = Paths()
        self._action_ranges: dict[Key, tuple[int, int]] = {}
        self._output = Output()

    @property
    def size(self) -> int:
        """The bytes appended so far."""
        return sum(file.size for column in self._columns.values() for file in column.files)

    def append(self, block: Block) -> None:
        """Add whole episodes. A block that does not fit raises `FormatError` before anything is written."""
        leaves = table_rows(block, self.steps)
        if not self.episodes:
            for key, values in leaves.items():
                self._columns[key] = column_kind(values)(self.folder, key, self._paths.of(key), values, self._output)
        if not self._is_like_before(leaves):
            self._fit(leaves)
        for key, column in self._columns.items():
            values = leaves[key]
            for part in block.observation_parts(key[1:]) if key[0] == "observations" else (values,):
                column.append(part)
            if key[1:2] == ACTION and values.ndim == 1 and values.dtype == np.int64:
                low, high = self._action_ranges.get(key[1:], (values[0], values[0]))
                self._action_ranges[key[1:]] = int(min(low, values.min())), int(max(high, values.max()))
        self.steps += int(block.lengths.sum())
        self.episodes += len(block.lengths)

    def _is_like_before(self, leaves: Leaves) -> bool:
        """Whether a block has the same fields of numbers as before, in the same dtypes and shapes, as most do."""
        if len(leaves) != len(self._columns):
            return False
        for key, column in self._columns.items():
            values, file = leaves.get(key), column.values
            if values is None or column.encoding != "raw":
                return False
            if values.dtype != file.dtype or values.shape[1:] != file.row_shape:
                return False
        return True

    def _fit(self, leaves: Leaves) -> None:
        """Make the columns ready for these rows. A core field that does not fit is an error; an extra goes."""
        problems = {
            key: problem
            for key in {**self._columns, **leaves}
            if (problem := _mismatch(key, self._columns.get(key), leaves.get(key)))
        }
        for key, problem in problems.items():
            if not _is_extra(key):
                raise FormatError(f"{dotted(key[1:])} {problem}")
        for key, column in self._columns.items():
            if key not in problems and column.encoding == "raw" and not self._widen(key, column, leaves[key]):
                problems[key] = "has values that no one dtype holds exactly"
        told = {note.partition(": ")[0] for note in self.conversion.notes} if problems else set()
        for key, problem in problems.items():
            self._skip(key, problem, told)

    def _widen(self, key: Key, column: Column, values: Array) -> bool:
        file = column.values
        if values.dtype == file.dtype:
            return True
        if {values.dtype.kind, file.dtype.kind} == {"i", "u"}:  # Seeds: NumPy would promote these to floats.
            if cast_exactly(values, file.dtype) is not None:
                return True
            wider = np.dtype(f"{values.dtype.kind}8")
        else:
            wider = np.promote_types(values.dtype, file.dtype)
        if cast_exactly(values, wider) is None or (wider != file.dtype and not file.widen(wider)):
            return False
        self.conversion.note(f"The dtype of {dotted(key[1:])} varies between episodes; {wider} holds it all.")
        return True

    def _skip(self, key: Key, problem: str, told: set[str]) -> None:
        """Drop an extra. `told` has the beginnings of the notes so far, so that each field gets one."""
        table, group, *name = key
        if column := self._columns.pop(key, None):
            for file in column.files:
                file.discard()
        if group == FINAL_INFO[0]:
            if ("steps", *INFO, *name) in self._columns:
                self.conversion.warn(f"Skipped the row after the last step of {dotted((*INFO, *name))}.")
            return
        if table == "steps":
            self._skip(("episodes", *FINAL_INFO, *name), problem, told)
        if (subject := f"Skipped {dotted(key[1:])}") not in told:
            told.add(subject)
            text = f"{subject}: it {problem}."
            if problem in (_ABSENT_BEFORE, _ABSENT_NOW) and not self.conversion.is_registered:
                text += " " + keep_by_filling(
                    "at every step of every episode" if table == "steps" else "for every episode"
                )
            self.conversion.warn(text)

    def finish(self, provenance: Provenance) -> Manifest:
        """Flush every file, then write tensordict's metadata and, last, the manifest."""
        observation_space, action_space = (
            fitted_space(field, self._fields(table), self._action_ranges, self.conversion)
            for table, field in (("observations", OBSERVATION), ("steps", ACTION))
        )
        assert observation_space is not None  # Every block has observations.
        arrays = {file.path: file for column in self._columns.values() for file in column.files}
        for file in sorted(arrays.values(), key=lambda file: file.size):
            file.seal()
        files: dict[str, FileEntry] = {}
        leaves = []
        for column in self._columns.values():
            for file in column.files:
                files |= file.finish()
                leaf = LeafEntry(
                    key=list(file.key),
                    file=file.name,
                    encoding="raw",
                    dtype=file.dtype.name,
                    shape=[file.rows, *file.row_shape],
                )
                if file is column.values:
                    column.describe(leaf)
                leaves.append(leaf)
        self._write_metadata(nest(arrays), (), files)
        about = self.conversion.about.as_json()
        manifest: Manifest = {
            "format_version": max(ENCODINGS[leaf["encoding"]] for leaf in leaves),
            "steps": self.steps,
            "episodes": self.episodes,
            "description": about["description"],
            "licence": about["licence"],
            "citation": about["citation"],
            "environment": about["environment"],
            "reference_scores": about["reference_scores"],
            "observation_space": observation_space,
            "action_space": action_space,
            "provenance": provenance,
            "notes": self.conversion.notes,
            "skipped_episodes": self.conversion.skipped,
            "leaves": leaves,
            "files": files,
            "digest": "",
            "checksum": "",
        }
        if about["fps"] is not None:
            manifest["fps"] = float(about["fps"])
        manifest["digest"] = content_digest(manifest)
        manifest["checksum"] = checksum(manifest)
        write_json(self.folder / MANIFEST, manifest)
        return manifest

    def _fields(self, table: str) -> dict[Key, Column]:
        return {key[1:]: column for key, column in self._columns.items() if key[0] == table}

    def _write_metadata(self, group: dict[str, Any], path: Key, files: dict[str, FileEntry]) -> None:
        """One `meta.json` for each folder, as `TensorDict.load_memmap` reads them."""
        rows = row_counts(self.steps, self.episodes)
        metadata: dict[str, Any] = {}
        for name, child in group.items():
            if isinstance(child, dict):
                metadata[name] = {"type": "TensorDict"}
                self._write_metadata(child, (*path, name), files)
            else:
                dtype, shape = f"torch.{child.dtype.name}", [child.rows, *child.row_shape]
                metadata[name] = {"dtype": dtype, "shape": shape, "device": "cpu", "is_nested": False}
        metadata["shape"] = [rows[path[0]]] if path and path[0] in rows else []
        metadata |= {"device": "cpu", "_type": "<class 'tensordict._td.TensorDict'>"}
        name = "/".join((*path, "meta.json"))
        files[name] = write_json(self.folder / name, metadata)

    def close(self) -> None:
        """Let go of every file, finished or not."""
        for column in self._columns.values():
            for file in column.files:
                with suppress(OSError):  # A full disk fails again here, and would hide the first error.
                    file.close()
        self._output.close()


def _mismatch(key: Key, column: Column | None, values: Array | None) -> str | None:
    if column is None:
        return _ABSENT_BEFORE
    if values is None:
        return _ABSENT_NOW
    if values.shape[1:] != column.values.row_shape:
        return f"has rows of shape {values.shape[1:]}, but {column.values.row_shape} in earlier episodes"
    if decoded_layout(values) != column.decoded:
        return f"has frames of {decoded_layout(values)}, but {column.decoded} in earlier episodes"
    before, now = column.encoding, encoding_of(values)
    if before != now and "video" in (before, now) and column.decoded:
        return 'is AV1, H.264 or HEVC video in only some episodes. Load it with images="compressed" or images="raw"'
    if before == now == "raw" and not _is_extra(key) and values.dtype.kind != column.values.dtype.kind:
        before, now = column.values.dtype.name, values.dtype.name
    return f"is {now}, but {before} in earlier episodes" if before != now else None
