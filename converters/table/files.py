"""Which of a source's files are parts of its table, and what reads each."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import unquote

from rlhub.core.format import Conversion
from rlhub.core.source import Source, TableSource
from rlhub.core.wording import listed
from rlhub.errors import DownloadError, FormatError, UsageError

from .._common.episode_files import in_part_order
from .cells import Cells, Notation, narrowed, parsed
from .columns import Batch
from .csv import csv_batches, find_header, is_numbers_alone
from .json import is_json, is_json_table, json_batches
from .parquet import arrow_batches, arrow_records, is_arrow, memory_records
from .parts import Part, has_steps
from .text import text_head
from .text_episodes import csv_records, json_records
from .workbooks import WORKBOOK_NAME, is_workbook, sheets

_TABLE_NAME = re.compile(r"\.(csv|tsv|tab|jsonl|ndjson|parquet|pq)(\.(gz|bz2|xz))?$", re.IGNORECASE)
_LOOSE_NAME = re.compile(r"(\.(json|txt|dat|arrow|feather)|(^|/)part-[^./]*)(\.(gz|bz2|xz))?$", re.IGNORECASE)


def _is_table(source: Source, name: str) -> bool:
    if is_arrow(source, name) or is_workbook(source, name):
        return True
    head = text_head(source, name)
    if head.lstrip().startswith("{") or is_json(head):
        names, has_rows = re.findall(r'"([^"]+)"\s*:', head), is_json_table(head)
    else:
        header = find_header(head.splitlines())
        names, has_rows = header.cells if header else [], bool(header) or is_numbers_alone(head.splitlines())
    # Prose and settings have commas and numbers too, so a table of unknown names needs its suffix.
    return has_rows and (bool(_TABLE_NAME.search(name or source.name)) or has_steps(names, None))


def _visible(source: Source) -> list[str]:
    return [name for name in source.names() if not re.search(r"(^|/)([._]|~\$)", name)]


def _files(source: Source) -> list[str]:
    """The files that are named as tables, with part-2 before part-10."""
    if not source.is_folder:
        return [""]
    names = _visible(source)
    files = [name for name in names if _TABLE_NAME.search(name)]
    files = files or [name for name in names if _LOOSE_NAME.search(name) and _is_table(source, name)]
    return in_part_order(files or filter(WORKBOOK_NAME.search, names))


def holds_table(source: Source) -> bool:
    try:
        files = _files(source)
    except DownloadError:  # A plain web server cannot list a folder.
        return False
    return any(_is_table(source, name) for name in files[:4])


def _batches(source: Source, name: str, conversion: Conversion) -> Iterator[Batch]:
    """A file's rows, with a column for each folder such as `episode=3` that it lies in."""
    if not source.head(name):
        conversion.warn(f"Left out {name}, of zero bytes. If that is a failed copy, copy it again.")
        return
    if is_arrow(source, name):
        batches = arrow_batches(arrow_records(source, name), source.label(name))
    else:
        batches = (json_batches if is_json(text_head(source, name)) else csv_batches)(source, name, conversion)
    folders = {key: parsed([unquote(value)], Notation()) for key, value in re.findall(r"([^/=]+)=([^/]*)/", name)}
    for batch in batches:
        rows = len(batch.lines)
        constant = {key: Cells(narrowed(c.values).repeat(rows, 0), c.gaps.repeat(rows)) for key, c in folders.items()}
        yield replace(batch, columns=constant | batch.columns)


def _records(source: Source, name: str, conversion: Conversion) -> Iterator[Any]:
    if is_arrow(source, name) or not source.head(name):
        return arrow_records(source, name)
    return (json_records if is_json(text_head(source, name)) else csv_records)(source, name, conversion)


def file_part(source: Source, name: str, conversion: Conversion) -> Part:
    return Part(
        name=name or source.name,
        label=source.label(name),
        batches=partial(_batches, source, name, conversion),
        records=partial(_records, source, name, conversion),
    )


def table_parts(source: Source, conversion: Conversion) -> list[Part]:
    """The source's files, or the sheets of its workbooks."""
    if isinstance(source, TableSource):
        name, records = source.name, partial(memory_records, source)
        return [
            Part(name=name, label=name, batches=lambda: arrow_batches(records(), name, is_frame=True), records=records)
        ]
    files = _files(source)
    if not files:
        raise FormatError(f"{source.name} has no CSV, TSV, JSON Lines, parquet or .xlsx file. Check the path.")
    if WORKBOOK_NAME.search(files[0]) or (files == [""] and is_workbook(source, "")):
        return sheets(source, files, conversion)
    if "sheet" in conversion.options:
        raise UsageError(f"{source.name} is no workbook. Leave the option sheet out.")
    if source.is_folder and (workbooks := list(filter(WORKBOOK_NAME.search, _visible(source)))):
        conversion.warn(
            f"Left out {listed(workbooks)}, since a workbook beside other tables is often a copy of them. "
            "To read it, give its own path."
        )
    return [file_part(source, name, conversion) for name in files]
