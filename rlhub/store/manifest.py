"""`rlhub.json`: writing it, and reading it with every check that the reader relies on."""

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from rlhub.core import spaces
from rlhub.core.blame import refusal
from rlhub.core.home import home
from rlhub.core.limits import check_expansion
from rlhub.core.source import check_name
from rlhub.core.spaces import Space
from rlhub.core.spec import Description
from rlhub.core.video.packets import Codec, frame_layout
from rlhub.errors import FormatError, LimitError, StoreError
from rlhub.store.packing import PACKINGS
from rlhub.store.tables import row_counts

MANIFEST = "rlhub.json"
JOURNAL = "recording.journal"
ENCODINGS = {"raw": 1, "text": 1, "bytes": 1, "image": 1, "xor-zstd": 1, "video": 2, "pixel-lz": 2}
"""The format version that brought each. A store has the highest among its leaves, so older releases open the rest."""
FORMAT_VERSION = max(ENCODINGS.values())


class EnvironmentEntry(TypedDict):
    """An `Environment` as JSON."""

    id: str
    library: str
    kwargs: dict[str, Any]
    max_episode_steps: int | None
    splits: dict[str, dict[str, Any]]
    wrappers: list[str]
    stand_in_for: str | None


class ConverterEntry(TypedDict):
    name: str
    version: int


class Provenance(TypedDict, total=False):
    """Where the data came from. A converted source has the keys up to `verified`, and other data has `made_by`."""

    name: str
    family: str
    revision: str
    source: dict[str, Any] | None
    """What `Source.provenance` gives, which differs between kinds of source."""
    stamp: Any
    """Changes when a local source does."""
    converter: ConverterEntry
    options: dict[str, Any]
    verified: bool
    """Whether the source was read to its end, and its bytes were proved to be whole and of one version."""
    frame_bytes: dict[str, dict[str, int]]
    """For each field of encoded frames in the source, what one takes under each choice of `images` that keeps it."""
    made_by: str
    synthetic: bool
    seed: int
    view: str
    """The digest of the view that was saved."""
    view_of: "Provenance"
    concatenation_of: list["Provenance"]


class ArrayLayout(TypedDict):
    dtype: str
    shape: list[int]


class LeafEntry(ArrayLayout):
    """One stored array."""

    key: list[str]
    file: str
    encoding: str
    decoded: NotRequired[ArrayLayout]
    """The layout of one frame, where frames are compressed."""
    codecs: NotRequired[list[dict[str, Any]]]
    """What the decoders of a video are opened with."""
    linked: NotRequired[list[list[Any]]]
    """Only in a stream's tables: the files of another format that hold the frames."""


class FileEntry(TypedDict):
    size: int
    sha256: str


class About(TypedDict):
    """The part of a manifest that describes the data, and so also holds for a view of it."""

    description: str | None
    licence: str | None
    citation: str | None
    environment: EnvironmentEntry | None
    reference_scores: Any
    """Two returns, or None. The pair is a tuple as it is written, and a list as it is read."""
    observation_space: Space
    action_space: Space | None
    fps: NotRequired[float | None]
    """Absent where the source states none."""
    provenance: Provenance
    notes: list[str]
    skipped_episodes: list[str]


class Manifest(About):
    """All of `rlhub.json`. docs/store-format.md describes each key."""

    format_version: int
    steps: int
    episodes: int
    leaves: list[LeafEntry]
    files: dict[str, FileEntry]
    digest: str
    checksum: str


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
    """The digest of every stored value and its name, and of nothing about where it came from."""
    digests = {name: file["sha256"] for name, file in manifest["files"].items()}
    leaves = sorted(manifest["leaves"], key=lambda leaf: leaf["key"])
    return digest_of([{**leaf, "file": digests.get(leaf["file"])} for leaf in leaves])


def checksum(manifest: Manifest) -> str:
    """The digest of the whole manifest, with the spaces and the provenance, which `verify` checks."""
    return digest_of({name: value for name, value in manifest.items() if name != "checksum"})


def write_json(path: Path, value: Any) -> FileEntry:
    """Write and flush a JSON file, and return its size and digest."""
    data = json.dumps(value, indent=1).encode() + b"\n"
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def has_links(manifest: Manifest) -> bool:
    """Whether these are a stream's tables, whose frames are in the files of another format."""
    return any("linked" in leaf for leaf in manifest["leaves"])


def is_store(path: Path) -> bool:
    """Whether a folder is a finished store. One with a journal is not: a recording has more episodes for it."""
    return os.path.isfile(path / MANIFEST) and not os.path.exists(path / JOURNAL)


def how_to_mend(folder: Path) -> str:
    """The remedy for a damaged store. Only one in the cache has a source that rlhub can go back to."""
    if any(folder.resolve().is_relative_to((home() / kind).resolve()) for kind in ("datasets", "streams")):
        return "Build it again by loading its source with refresh=True, or restore it from a copy."
    return "Restore it from a copy, or write it again."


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
    except LimitError as error:
        raise StoreError(f"The store {folder} was not opened. {error}") from error
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, FormatError) as error:
        unreadable = StoreError(f"{folder / MANIFEST} cannot be read ({error!r}). {how_to_mend(folder)}")
        raise refusal(folder, error) or unreadable from error
    return manifest


def _is_frame(layout: ArrayLayout) -> bool:
    return layout["dtype"] == "uint8" and len(layout["shape"]) in (2, 3) and min(layout["shape"]) >= 0


def _check_video(leaf: LeafEntry) -> None:
    stated = np.dtype(leaf["decoded"]["dtype"]), tuple(leaf["decoded"]["shape"])
    codecs = list(map(Codec.from_json, leaf["codecs"]))
    for codec in codecs:
        check_expansion(f"A frame of {leaf['file']}", 3 * codec.height * codec.width, 0)
    if {frame_layout(codec.pix_fmt, *stated[1][:2]) for codec in codecs} != {stated} or len(leaf["shape"]) != 1:
        raise ValueError(f"{leaf['file']} does not hold the frames of its codecs")


def _check(manifest: Manifest, folder: Path) -> None:
    rows = row_counts(manifest["steps"], manifest["episodes"])
    values = dict(manifest)
    for name, kind in _KINDS.items():
        if not isinstance(values[name], kind):
            raise ValueError(f"{name} is {values[name]!r:.40}")
    Description.from_json(manifest)
    for space in (manifest["observation_space"], manifest["action_space"]):
        spaces.summary(space)  # It fails on a malformed space.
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
        size = manifest["files"][leaf["file"]]["size"] if leaf["file"] in manifest["files"] else 0
        fits = size == math.prod(shape) * dtype.itemsize and shape[0] == rows.get(leaf["key"][0], shape[0])
        if "decoded" in leaf:
            frame_bytes = math.prod(leaf["decoded"]["shape"]) * np.dtype(leaf["decoded"]["dtype"]).itemsize
            check_expansion(f"A frame of {leaf['file']}", frame_bytes, 0)
        if leaf["encoding"] in PACKINGS and not (len(shape) == 1 and dtype == np.int64 and _is_frame(leaf["decoded"])):
            raise ValueError(f"{leaf['file']} does not hold frames")
        if leaf["encoding"] == "video":
            _check_video(leaf)
        if dtype.kind not in "biufc" or not fits or min(shape) < 0:
            raise ValueError(f"the shape of {leaf['file']} does not fit its size")
    if content_digest(manifest) != manifest["digest"]:
        raise ValueError("its list of fields does not match its digest")
