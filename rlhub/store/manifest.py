"""`rlhub.json`: writing it, and reading it with every check that the reader relies on."""

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from rlhub.core import spaces
from rlhub.core.limits import check_expansion
from rlhub.core.source import check_name
from rlhub.core.spec import Description
from rlhub.errors import FormatError, StoreError
from rlhub.store.tables import row_counts

FORMAT_VERSION = 1
MANIFEST = "rlhub.json"
JOURNAL = "recording.journal"
ENCODINGS = ("raw", "text", "bytes", "image", "xor-zstd")
REBUILD = "Build it again with refresh=True (`rlhub download --refresh`), or restore it from a copy."

Manifest: TypeAlias = dict[str, Any]

_KINDS: dict[str, Any] = {
    **dict.fromkeys(("steps", "episodes"), int),
    **dict.fromkeys(("notes", "skipped_episodes"), list),
    **dict.fromkeys(("description", "licence", "citation"), str | None),
    "environment": dict | None,
    "reference_scores": list | None,
    "provenance": dict,
}


def digest_of(value: Any) -> str:
    """The SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def content_digest(manifest: Manifest) -> str:
    """Covers every stored value and its name, and nothing about where it came from."""
    described = [{**leaf, "file": manifest["files"].get(leaf["file"], {}).get("sha256")} for leaf in manifest["leaves"]]
    return digest_of(sorted(described, key=lambda leaf: leaf["key"]))


def checksum(manifest: Manifest) -> str:
    """Covers the rest of the manifest, such as the spaces, for `verify`."""
    return digest_of({name: value for name, value in manifest.items() if name != "checksum"})


def write_json(path: Path, value: Any) -> dict[str, Any]:
    """Write and flush a JSON file, and return its size and digest."""
    data = json.dumps(value, indent=1).encode() + b"\n"
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def is_store(path: Path) -> bool:
    """A store that a recording is adding to is not yet all of its folder's data."""
    return (path / MANIFEST).is_file() and not (path / JOURNAL).exists()


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest: Manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise StoreError(
                f"The store {folder} has format version {manifest['format_version']}, and this rlhub reads "
                f"up to {FORMAT_VERSION}. Upgrade rlhub."
            )
        _check(manifest, folder)
    except FileNotFoundError as error:
        raise StoreError(f"{folder} is not an rlhub store: it has no {MANIFEST}.") from error
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, FormatError) as error:
        raise StoreError(f"{folder / MANIFEST} cannot be read ({error!r}). {REBUILD}") from error
    return manifest


def _check(manifest: Manifest, folder: Path) -> None:
    rows = row_counts(manifest["steps"], manifest["episodes"])
    for name, kind in _KINDS.items():
        if not isinstance(manifest[name], kind):
            raise ValueError(f"{name} is {manifest[name]!r:.40}")
    Description.from_json(manifest)
    for name in ("observation_space", "action_space"):
        spaces.summary(manifest[name])
    for name, file in manifest["files"].items():
        if not (check_name(name) and isinstance(file["size"], int) and isinstance(file["sha256"], str)):
            raise ValueError(f"{name!r} has no size or digest")
    for leaf in manifest["leaves"]:
        if leaf["encoding"] not in ENCODINGS:
            raise StoreError(
                f"The store {folder} holds {leaf['file']} in the encoding {leaf['encoding']!r}, which this "
                "rlhub does not know. Upgrade rlhub."
            )
        dtype, shape = np.dtype(leaf["dtype"]), leaf["shape"]
        size = manifest["files"].get(leaf["file"], {"size": 0})["size"]
        fits = size == math.prod(shape) * dtype.itemsize and shape[0] == rows.get(leaf["key"][0], shape[0])
        if "decoded" in leaf:
            frame_bytes = math.prod(leaf["decoded"]["shape"]) * np.dtype(leaf["decoded"]["dtype"]).itemsize
            check_expansion(f"A frame of {leaf['file']}", frame_bytes, 0)
        if dtype.kind not in "biufc" or not fits or min(shape) < 0:
            raise ValueError(f"the shape of {leaf['file']} does not fit its size")
    if content_digest(manifest) != manifest["digest"]:
        raise ValueError("its list of fields does not match its digest")
