"""Where an export's files go, and writing its Parquet tables."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rlhub.core.trees import Array
from rlhub.errors import import_extra

CHUNK_SIZE, DATA_MEGABYTES, VIDEO_MEGABYTES = 1000, 100, 200
_PLACE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
PATHS = {
    "data": f"data/{_PLACE}.parquet",
    "video": f"videos/{{video_key}}/{_PLACE}.mp4",
    "episodes": f"meta/episodes/{_PLACE}.parquet",
    "tasks": "meta/tasks.parquet",
    "rest": f"rlhub-export/{_PLACE}.parquet",
}


def arrow(module: str = "pyarrow") -> Any:
    return import_extra(module, extra="arrow", purpose="Writing a LeRobot dataset")


def path_of(kind: str, number: int, video_key: str = "") -> str:
    return PATHS[kind].format(chunk_index=number // CHUNK_SIZE, file_index=number % CHUNK_SIZE, video_key=video_key)


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """A file that is on the disk once the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def as_arrow(values: Array) -> Any:
    """Rows of numbers or text, as Hugging Face's `datasets` stores them: only a vector's length is in its type."""
    pyarrow = arrow()
    items = pyarrow.array(values.reshape(-1), pyarrow.string() if values.dtype.hasobject else None)
    if values.ndim == 2:
        return pyarrow.FixedSizeListArray.from_arrays(items, values.shape[1])
    for size in reversed(values.shape[1:]):
        items = pyarrow.ListArray.from_arrays(np.arange(0, len(items) + 1, size, dtype=np.int32), items)
    return items


def typed(columns: Mapping[str, Any], features: Mapping[str, Mapping[str, Any]]) -> Any:
    """The rows, marked so that `datasets` knows the images and the arrays of several axes among them.

    LeRobotDataset goes by `info.json`, but LeRobot's tools for editing and the Hub's viewer go by these marks.
    """
    table, fields, images = arrow().table(columns), [], {}
    for field in table.schema:
        dtype, shape = features[field.name]["dtype"], features[field.name]["shape"]
        if dtype == "image":
            images[field.name] = {"_type": "Image"}
        name = f"datasets.features.features.Array{len(shape)}DExtensionType"
        marks = {"ARROW:extension:name": name, "ARROW:extension:metadata": json.dumps([shape, dtype])}
        fields.append(field.with_metadata(marks) if dtype != "image" and len(shape) > 1 else field)
    schema = arrow().schema(fields, {"huggingface": json.dumps({"info": {"features": images}})})
    return arrow().table(table.columns, schema=schema)


class Tables(ExitStack):
    """The tables that are being written, which go on to their next files together."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self.number = 0
        self._open: dict[str, tuple[BinaryIO, Any]] = {}

    def append(self, kind: str, table: Any) -> None:
        if kind not in self._open:
            file = self.enter_context(new_file(self._folder / path_of(kind, self.number)))
            writer = arrow("pyarrow.parquet").ParquetWriter(file, table.schema, write_page_checksum=True)
            self._open[kind] = file, self.enter_context(writer)
        self._open[kind][1].write_table(table)

    def go_on_if_full(self) -> None:
        if any(file.tell() >= DATA_MEGABYTES * 2**20 for file, _ in self._open.values()):
            self.close()
            self._open, self.number = {}, self.number + 1
