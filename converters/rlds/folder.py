"""A TensorFlow Datasets folder: where its version is, and the shards that its metadata names."""

import re
from typing import Any, NamedTuple

from rlhub.core.format import Conversion
from rlhub.core.metadata import parse_json
from rlhub.core.source import Source
from rlhub.errors import FormatError, UsageError, unknown_choice

from .._common.layouts import read_json

FEATURES = "features.json"
_INFO = "dataset_info.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_USUAL_VERSIONS = ("1.0.1/", "1.0.0/", "0.1.0/", "0.0.1/")
_VERSION_FOLDER = re.compile(r"(.*/|)(\d+)\.(\d+)\.(\d+)/")


class Prepared(NamedTuple):
    """One split of a dataset."""

    features: dict[str, Any]
    info: dict[str, Any]
    shards: dict[str, int | None]
    """Each file's name in the source, and how many episodes it should hold."""


def version_folders(source: Source) -> list[str]:
    """The folders with a `features.json`, each as a prefix for names."""
    if source.has(FEATURES):
        return [""]
    if not (names := source.listing()):
        return [folder for folder in _USUAL_VERSIONS if source.has(folder + FEATURES)]
    return [name.removesuffix(FEATURES) for name in names if name.endswith(f"/{FEATURES}")]


def _newest(folders: list[str], source: Source, conversion: Conversion) -> str:
    if len(folders) < 2:
        return next(iter(folders), "")
    versions = [_VERSION_FOLDER.fullmatch(folder) for folder in folders]
    numbers = {match[0]: tuple(map(int, match.groups()[1:])) for match in versions if match}
    if len({match and match[1] for match in versions}) > 1 or not numbers:
        raise FormatError(f"{source.name} holds several datasets ({', '.join(folders[:8])}). Give the folder of one.")
    newest = max(numbers, key=numbers.__getitem__)
    conversion.note(f"Of the versions {', '.join(folders)} the newest was read: {newest}")
    return newest


def _lone_shard(source: Source, conversion: Conversion) -> Prepared:
    if "split" in conversion.options:
        raise UsageError(f"{source.name} is one shard, so split= cannot apply. Give its folder.")
    if (features := source.beside(FEATURES)) is None:
        raise FormatError(f"{source.name} cannot be read without its {FEATURES}. Give the folder that has both.")
    return Prepared(parse_json(features.read_bytes(), FEATURES), {}, {"": None})


def open_split(source: Source, conversion: Conversion) -> Prepared:
    if not source.is_folder:
        return _lone_shard(source, conversion)
    folder = "" if conversion.is_registered else _newest(version_folders(source), source, conversion)
    features, info = (read_json(source, folder + name) for name in (FEATURES, _INFO))
    if (container := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise FormatError(f"Its shards are {container} files. Prepare the dataset with file_format='tfrecord'.")
    splits = {split["name"]: split for split in info.get("splits", ())}
    if not splits:
        raise FormatError(f"{source.label(folder + _INFO)} lists no splits. Check that its build was finished.")
    name = conversion.options.get("split", next(iter(splits)) if len(splits) == 1 else "train")
    if name not in splits:
        raise unknown_choice("split", name, splits)
    if len(splits) > 1 or name != "train":
        conversion.note(f"The split {name} was read. The source has: {', '.join(splits)}.")
    shards = _shards(info["name"], splits[name])
    # An empty shard is an empty file, which would look like a failed download.
    return Prepared(features, info, {folder + shard: episodes for shard, episodes in shards.items() if episodes})


def _shards(dataset: str, split: dict[str, Any]) -> dict[str, int]:
    """Never by listing: folders can hold stray shards, and be named unlike their dataset."""
    lengths = split.get("shardLengths", ())
    digits = max(5, len(str(len(lengths))))
    count = f"{len(lengths):0{digits}}"

    def name(number: int) -> str:
        index = f"{number:0{digits}}"
        parts = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": "tfrecord", "SHARD_INDEX": index}
        parts |= {"NUM_SHARDS": count, "SHARD_X_OF_Y": f"{index}-of-{count}"}
        return re.sub(r"\{(\w+)\}", lambda field: str(parts[field[1]]), split.get("filepathTemplate") or _TEMPLATE)

    return {name(number): int(length) for number, length in enumerate(lengths)}
