"""Which of a source's files are parts of its table, and reading them into one."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import numpy as np

from rlhub.core.format import Conversion
from rlhub.core.source import Source
from rlhub.core.trees import Array
from rlhub.core.wording import listed
from rlhub.errors import DownloadError, FormatError, UsageError

from .._common.episode_files import in_part_order
from .._common.field_names import find_fields
from .cells import Cells, Notation, parsed
from .columns import Batch, Table
from .csv import csv_batches, find_header, is_numbers_alone
from .json import is_json, is_json_table, json_batches
from .parquet import is_parquet, parquet_batches
from .text import text_head

_TABLE_NAME = re.compile(r"\.(csv|tsv|tab|jsonl|ndjson|parquet|pq)(\.(gz|bz2|xz))?$", re.IGNORECASE)
_LOOSE_NAME = re.compile(r"(\.(json|txt|dat)|(^|/)part-[^./]*)(\.(gz|bz2|xz))?$", re.IGNORECASE)


def _is_table(source: Source, name: str) -> bool:
    if is_parquet(source, name):
        return True
    head = text_head(source, name)
    if head.lstrip().startswith("{") or is_json(head):
        names, has_rows = re.findall(r'"([^"]+)"\s*:', head), is_json_table(head)
    else:
        header = find_header(head.splitlines())
        names, has_rows = header.cells if header else [], bool(header) or is_numbers_alone(head.splitlines())
    # Prose and settings have commas and numbers too, so a table of unknown names needs its suffix.
    return has_rows and (bool(_TABLE_NAME.search(name or source.name)) or _has_steps(names, None))


def _parts(source: Source) -> list[str]:
    """The files that are named as tables, with part-2 before part-10."""
    if not source.is_folder:
        return [""]
    names = [name for name in source.names() if not re.search(r"(^|/)([._]|~\$)", name)]
    parts = [name for name in names if _TABLE_NAME.search(name)]
    parts = parts or [name for name in names if _LOOSE_NAME.search(name) and _is_table(source, name)]
    return in_part_order(parts)


def holds_table(source: Source) -> bool:
    try:
        parts = _parts(source)
    except DownloadError:  # A plain web server cannot list a folder.
        return False
    return any(_is_table(source, name) for name in parts[:4])


def _of_split(parts: list[str], source: Source, split: str) -> list[str]:
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(split)}(?![a-z0-9])", re.IGNORECASE)
    if chosen := [name for name in parts if pattern.search(name or source.name)]:
        return chosen
    raise UsageError(f"No file has the split {split!r} in its name. There are: {listed(map(source.label, parts))}.")


def _batches(source: Source, name: str, conversion: Conversion) -> Iterator[Batch]:
    """A file's rows, with a column for each folder such as `episode=3` that it lies in."""
    if is_parquet(source, name):
        batches = parquet_batches(source, name)
    else:
        batches = (json_batches if is_json(text_head(source, name)) else csv_batches)(source, name, conversion)
    folders = {key: parsed([unquote(value)], Notation()) for key, value in re.findall(r"([^/=]+)=([^/]*)/", name)}
    for batch in batches:
        rows = len(batch.lines)
        constant = {key: Cells(_narrowed(c).repeat(rows, 0), c.gaps.repeat(rows)) for key, c in folders.items()}
        yield replace(batch, columns=constant | batch.columns)


def _narrowed(cell: Cells) -> Array:
    is_whole = cell.values.dtype.kind == "f" and (np.abs(cell.values) < 2**53).all() and not (cell.values % 1).any()
    return cell.values.astype(np.int64) if is_whole else cell.values


def _has_steps(names: Iterable[str], mapping: Mapping[str, Any] | None) -> bool:
    try:
        return bool(find_fields(names, mapping).keys() & {"observation", "action"})
    except FormatError:
        return False


def read_table(source: Source, conversion: Conversion) -> Table:
    """All parts end to end. Other tables in the folder, such as a summary, are left out."""
    parts = _parts(source)
    if not parts:
        raise FormatError(f"{source.name} has no CSV, TSV, JSON Lines or parquet file. Check the path.")
    if "split" in conversion.options:
        parts = _of_split(parts, source, conversion.options["split"])
    table, unrecognised, others, blank = Table(conversion.scratch), None, [], []
    for name in parts:
        if not source.head(name):
            blank.append(name)
            continue
        batches = _batches(source, name, conversion)
        first = next(batches, None)
        if first is None:
            continue
        if len(parts) > 1 and not _has_steps(first.columns, conversion.options.get("map")):
            unrecognised = unrecognised or first
            others.append(name)
            continue
        for batch in itertools.chain([first], batches):
            table.append(batch)
    if blank and table.rows:
        conversion.warn(f"Left out {listed(blank)}, of zero bytes. If that is a failed copy, copy it again.")
    if others and table.rows:
        conversion.warn(f"Left out {listed(others)}: no column there is an observation or an action.")
    elif unrecognised:
        table.append(unrecognised)  # The error can then list its columns.
    return table
