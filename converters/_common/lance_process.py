"""A program that writes a Lance table to its output, as an Arrow stream. It imports nothing of rlhub.

Its arguments are the table's folder, the column of blobs or "", and the columns to leave out. With blobs, each row also
gets the name of the `data_file` that describes its blob.
"""

import sqlite3  # noqa: F401 - Lance needs it, and conda's fails once pyarrow has loaded the system's C++ library
import sys
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import lance
import pyarrow as pa


def _check_is_self_contained(table: Any) -> None:
    """Lance would follow a table's description to any other folder or host."""
    fragments = [fragment.metadata for fragment in table.get_fragments()]
    names = [file.path for fragment in fragments for file in fragment.files]
    if table.base_paths() or any(PurePosixPath(name).name != name for name in names):
        raise ValueError("it names files outside its own folder")
    if any(getattr(fragment, "overlays", None) for fragment in fragments):
        raise ValueError("it has overlays, and must be compacted first")


def _with_data_files(table: Any, columns: list[str], blobs: str) -> Iterator[Any]:
    field = table.lance_schema.field(blobs)
    numbers = {field.id(), *(child.id() for child in field.children())}
    for fragment in table.get_fragments():
        [name] = (file.path for file in fragment.metadata.files if numbers.intersection(file.fields))
        rows = fragment.to_table(columns=columns)
        yield from rows.append_column("data_file", pa.repeat(name, len(rows))).to_batches()


def main(folder: str, blobs: str, *left_out: str) -> None:
    table = lance.dataset(folder)
    _check_is_self_contained(table)
    columns = [name for name in table.schema.names if name not in left_out]
    scanner = table.scanner(columns=columns, scan_in_order=True, batch_readahead=2, fragment_readahead=1)
    schema = scanner.projected_schema
    schema = schema.append(pa.field("data_file", pa.string())) if blobs else schema
    with pa.ipc.new_stream(sys.stdout.buffer, schema) as stream:
        for batch in _with_data_files(table, columns, blobs) if blobs else scanner.to_batches():
            stream.write_batch(batch)


if __name__ == "__main__":
    main(*sys.argv[1:])
