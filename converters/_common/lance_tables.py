"""Lance tables as Arrow tables, and where their blobs lie.

Lance runs in a process of its own. Once it is imported, it warns at every fork, and a DataLoader's workers are forks.
"""

import mmap
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, NamedTuple

from rlhub.core.limits import ARRAY, check_expansion
from rlhub.core.source import CHUNK_BYTES, Source, check_name
from rlhub.errors import FormatError, MissingExtraError, import_extra

_NEEDED = re.compile(r"_versions/[^/]+|_deletions/[^/]+|data/[^/]+\.lance")
_INLINE, _PACKED, _DEDICATED = range(3)
_EXTRA = {"extra": "lance", "purpose": "Reading Lance tables"}


class Blob(NamedTuple):
    """A range of one of the source's files."""

    file: str
    start: int
    size: int


def read_lance(source: Source, name: str, scratch: Path | None, left_out: Collection[str], blobs: str = "") -> Any:
    """The newest version of the table in the folder `name`. Its rows are mapped from a file in `scratch`.

    The column `blobs` only describes its values, which are not fetched. `blob_of` says where each is.
    """
    arrow, label = import_extra("pyarrow", **_EXTRA), source.label(name)
    if not find_spec("lance"):
        import_extra("lance", **_EXTRA)
    names = [file.removeprefix(f"{name}/") for file in source.names() if file.startswith(f"{name}/")]
    if not any(file.endswith(".manifest") for file in names):
        raise FormatError(f"{label} is missing, or has no manifest in _versions. Get a complete copy.")
    with tempfile.TemporaryDirectory(dir=scratch) as folder, tempfile.TemporaryFile(dir=scratch) as rows:
        stored = 0
        for file in filter(_NEEDED.fullmatch, names):  # A remote source's files have other names on disk.
            (link := Path(folder, file)).parent.mkdir(exist_ok=True)
            link.symlink_to(source.path(f"{name}/{file}").absolute())
            stored += link.stat().st_size
        problem = _run([folder, blobs, *left_out], rows, label, stored)
        if problem.startswith(("ImportError", "ModuleNotFoundError")):
            raise MissingExtraError(
                f"Reading Lance tables needs pylance, which is broken ({problem}). Install it again."
            )
        if problem:
            raise FormatError(
                f"{label} cannot be read ({problem.replace(folder.lstrip('/'), name)}). "
                "If the copy is complete, a newer pylance may read it."
            )
        rows.flush()
        return arrow.ipc.open_stream(arrow.py_buffer(mmap.mmap(rows.fileno(), 0, access=mmap.ACCESS_READ))).read_all()


def _run(arguments: list[str], rows: IO[bytes], label: str, stored: int) -> str:
    """Returns what went wrong, if anything did."""
    words = [sys.executable, "-P", str(Path(__file__).with_name("lance_process.py")), *arguments]
    with tempfile.TemporaryFile() as errors, subprocess.Popen(words, stdout=subprocess.PIPE, stderr=errors) as process:
        try:
            while process.stdout and (chunk := process.stdout.read(CHUNK_BYTES)):
                rows.write(chunk)
                check_expansion(label, rows.tell(), stored, ARRAY)
            if not process.wait():
                return ""
        finally:
            process.kill()
        errors.seek(0)
        last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        return re.sub(r",? (location: )?/\S+\.rs:\d+:\d+", "", last_line) or f"Lance ended with {process.returncode}"


def blob_of(table_name: str, row: Mapping[str, Any], column: str) -> Blob:
    """Where a row's blob is: in its data file, or in a file beside it that is named by its number, bits reversed."""
    blob, file = row[column], f"{table_name}/data/{check_name(row['data_file'])}"
    if not isinstance(blob, dict) or (kind := blob.get("kind", _INLINE)) not in (_INLINE, _PACKED, _DEDICATED):
        raise FormatError(
            f"{table_name} does not hold the bytes of {column} as lerobot-lance-convert writes them. "
            "Load the dataset that this one was converted from."
        )
    if kind != _INLINE:
        file = f"{file.removesuffix('.lance')}/{format(blob['blob_id'], '032b')[::-1]}.blob"
    return Blob(file, 0 if kind == _DEDICATED else blob["position"], blob["size"])
