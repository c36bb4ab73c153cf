"""The folders of Hugging Face's datasets: what `save_to_disk` writes, and the parquet shards of `push_to_hub`."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from rlhub.core.episode import Block, Episode
from rlhub.core.format import Conversion, Format
from rlhub.core.source import Source, check_name
from rlhub.core.wording import listed
from rlhub.errors import FormatError, unknown_choice

from ._common.layouts import only_root, read_json, roots
from .table.options import LAYOUT_OPTIONS

_STATE, _SPLITS = "state.json", "dataset_dict.json"
_SHARD = re.compile(r"(?P<folder>[^=]*/)?(?P<split>[^/]+)-(?P<number>\d{5})-of-(?P<count>\d{5})(-\w+)?\.parquet")
_MOST_SHARDS = 200

Splits = dict[str, list[str]]
"""Each split's files, in order."""
Shards = dict[tuple[str, str], list[re.Match[str]]]


def _saved_roots(source: Source) -> list[str]:
    for marker, key in ((_SPLITS, b'"splits"'), (_STATE, b'"_data_files"')):
        if found := [root for root in roots(source, [marker]) if key in source.head(root + marker)]:
            return found
    return []


def _shards(names: Iterable[str]) -> Shards:
    """The shards by their folder and split. Hidden folders hold a download's leftovers."""
    groups: Shards = {}
    for name in names:
        if (shard := _SHARD.fullmatch(name)) and not re.search(r"(^|/)\.", name):
            groups.setdefault((shard["folder"] or "", shard["split"]), []).append(shard)
    return groups


def _has_several_configs(groups: Shards) -> bool:
    return len({split for _, split in groups}) < len(groups)


def _detect(source: Source) -> bool:
    if _saved_roots(source):
        return True
    # Other programs name their shards in this way too. Without a card, only one plain set of them is taken.
    if not (groups := _shards(source.listing() if source.is_folder else ())):
        return False
    tables = [name for name in source.listing() if name.endswith((".parquet", ".csv", ".jsonl"))]
    is_plain = not _has_several_configs(groups) and len(tables) == sum(map(len, groups.values()))
    return is_plain or (source.has("README.md") and source.head("README.md").startswith(b"---"))


def _saved(source: Source, root: str) -> Splits:
    def files(folder: str) -> list[str]:
        listing = read_json(source, folder + _STATE)["_data_files"]
        return [folder + check_name(file["filename"]) for file in listing]

    if source.has(root + _SPLITS):
        return {split: files(f"{root}{check_name(split)}/") for split in read_json(source, root + _SPLITS)["splits"]}
    return {read_json(source, root + _STATE).get("_split") or "train": files(root)}


def _asked_for(source: Source, split: str) -> list[str]:
    """A split's shards on a server that cannot list. The name of the first tells how many there are."""
    for count in range(1, _MOST_SHARDS):
        if source.has(f"{split}-00000-of-{count:05d}.parquet"):
            return [f"{split}-{number:05d}-of-{count:05d}.parquet" for number in range(count)]
    return source.names()  # This raises the error that says so.


def _is_chosen(split: str, wanted: str | None, splits: Collection[str]) -> bool:
    """Unless a split has the very name, a word of it will do, as `train` does for `maze_train`."""
    if wanted is None or wanted in splits:
        return wanted in (None, split)
    return wanted.lower() in re.split(r"[\W_]+", split.lower())


def _pushed(source: Source, wanted: str | None) -> Splits:
    groups = _shards(source.listing() or _asked_for(source, wanted or "train"))
    if not groups:
        raise FormatError(f"{source.name} has no {_STATE}, and no file named like train-00000-of-00001.parquet.")
    if _has_several_configs(groups):
        folders = list(dict.fromkeys(folder.rstrip("/") or "." for folder, _ in groups))
        raise FormatError(f"{source.name} holds {len(folders)} datasets ({listed(folders)}). Give the folder of one.")
    for (_, split), shards in groups.items():
        count, numbers = int(shards[0]["count"]), [int(shard["number"]) for shard in shards]
        is_whole = numbers in (list(range(count)), list(range(1, count + 1))) and len({s["count"] for s in shards}) == 1
        if not is_whole and _is_chosen(split, wanted, [name for _, name in groups]):
            raise FormatError(
                f"{source.name} has {len(shards)} files of the split {split}, but {shards[0][0]} counts {count}. "
                'Get a complete copy without stale files, or read those that are there with format="table".'
            )
    return {split: [shard[0] for shard in shards] for (_, split), shards in groups.items()}


def _read(source: Source, conversion: Conversion) -> Iterator[Episode | Block]:
    from .table.episode_columns import holds_episodes
    from .table.episodes import read_parts
    from .table.files import file_part

    wanted = conversion.options.get("split")
    saved = [] if conversion.is_registered else _saved_roots(source)
    splits = _saved(source, only_root(source, saved, "saved")) if saved else _pushed(source, wanted)
    chosen = [split for split in splits if _is_chosen(split, wanted, splits)]
    if not chosen and wanted is not None:
        raise unknown_choice("split", wanted, splits)
    if wanted is None and len(splits) > 1:
        conversion.warn(f"The splits {listed(splits)} were all read. To keep them apart, choose one with split=.")
    # The training split comes first, so that its order of columns and labels is that of the others.
    parts = [
        replace(file_part(source, name, conversion), shard_of=split)
        for split in sorted(splits, key=lambda split: split != "train")
        for name in splits[split]
    ]
    to_read = [part for part in parts if part.shard_of in chosen]
    if to_read and source.head(to_read[0].name).startswith(b"PAR1") and holds_episodes(to_read[0], conversion):
        from pyarrow import parquet

        # A split's shards have equally many rows, give or take one.
        shards = sum(part.shard_of == to_read[0].shard_of for part in to_read)
        conversion.expected_episodes = shards * parquet.read_metadata(source.path(to_read[0].name)).num_rows
    return read_parts(parts, to_read, source.name, conversion)


# After RLlib's, whose columns say more than the names of its files.
FORMAT = Format(name="huggingface", version=2, detect=_detect, read=_read, options=LAYOUT_OPTIONS, priority=-3)
