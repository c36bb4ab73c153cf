"""Which fields a stream leaves on its host, and the statistics that a store keeps so that nobody has to fetch them."""

import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core.images import is_image
from rlhub.core.trees import Array, Key
from rlhub.store.manifest import MANIFEST, Manifest, checksum, write_json
from rlhub.store.reader import WIDE_ROW_BYTES

STATISTICS = "statistics.safetensors"

Statistics = dict[str, Array]
"""A field's `mean`, `std`, `min` and `max` over all steps."""


def is_bulky(dtype: np.dtype[Any], row_shape: Sequence[int]) -> bool:
    """Whether rows of numbers are large enough to be worth a request each."""
    return math.prod(row_shape) * dtype.itemsize >= WIDE_ROW_BYTES or is_image(dtype, row_shape)


def write_with_statistics(folder: Path, manifest: Manifest, fields: Mapping[Key, Statistics]) -> None:
    """Write a store's manifest again, with these statistics in a file that it lists."""
    manifest = manifest.copy()
    if fields:
        from safetensors.numpy import save

        data = save({json.dumps([*key, name]): values for key, own in fields.items() for name, values in own.items()})
        with (folder / STATISTICS).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        listed = manifest["files"] = manifest["files"].copy()
        listed[STATISTICS] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    manifest["checksum"] = checksum(manifest)
    write_json(folder / MANIFEST, manifest)


def read_statistics(folder: Path, manifest: Manifest, field: Key) -> Statistics | None:
    if STATISTICS not in manifest["files"]:
        return None
    from safetensors.numpy import load_file

    stored = load_file(folder / STATISTICS)
    names = {name: json.dumps([*field, name]) for name in ("mean", "std", "min", "max")}
    return {name: stored[at] for name, at in names.items()} if stored.keys() >= set(names.values()) else None
