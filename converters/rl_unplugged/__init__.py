"""RL Unplugged as it is hosted: gzipped TFRecord shards without metadata, one record for each episode."""

import re
from collections.abc import Iterator

from rlhub.core.episode import Episode
from rlhub.core.format import Conversion, Format
from rlhub.core.source import Source
from rlhub.core.wording import counted
from rlhub.errors import FormatError, UsageError, unknown_choice

from .._common.episode_files import chosen_numbers, fetched_ahead
from .._common.tfrecord import leading_key, records
from .layouts import episode_of

_SHARD = re.compile(r"(?P<prefix>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})")
_EMPTY_SHARD_BYTES = 64
# A record's keys come in any order, and its first may fill a file's whole head.
_KEY = re.compile(
    r"observation(s|s_\w+|/.+)|actions?|(\w+ed_)?rewards?|discounts?|step_type|timestamp"
    r"|(checkpoint|episode|start)_idx?|(clipped_)?episode_return|[oard]_t(p1)?"
)


def _detect(source: Source) -> bool:
    names = filter(_SHARD.fullmatch, source.listing()) if source.is_folder else [""]
    # Small sets have empty shards, so the first one may not tell.
    head = next((head for head in map(source.head, names) if len(head) > _EMPTY_SHARD_BYTES), b"")
    return _KEY.fullmatch(leading_key(head) or "") is not None


def _series(source: Source, conversion: Conversion) -> dict[tuple[str, int], list[int]]:
    """The numbers of the shards at hand, by their names' prefix and the count that the names give."""
    if conversion.is_registered:
        count = conversion.options["shard_count"]
        return {(conversion.options["prefix"], count): list(range(count))}
    series: dict[tuple[str, int], list[int]] = {}
    for match in filter(None, map(_SHARD.fullmatch, source.names())):
        series.setdefault((match["prefix"], int(match["count"])), []).append(int(match["number"]))
    if not series:
        raise FormatError(f"{source.name} has no file named like train-00000-of-00100. Check the folder.")
    return series


def _shards(source: Source, conversion: Conversion) -> list[str]:
    if not source.is_folder:
        if given := conversion.options.keys() & {"split", "shards"}:
            raise UsageError(f"{source.name} is one shard, so {min(given)} cannot apply. Give its folder.")
        return [""]
    series, split = _series(source, conversion), conversion.options.get("split")
    matching = [key for key in series if split is None or f"/{split}/" in f"/{key[0]}/"]
    if not matching and split == "train" and len(series) == 1:
        matching = list(series)
    if not matching:
        raise unknown_choice("split", split, (prefix for prefix, _ in series))
    if len(matching) > 1:
        listed = ", ".join(f"{prefix} ({counted(count, 'shard')})" for prefix, count in matching[:12])
        raise UsageError(f"{source.name} holds several datasets: {listed}. Choose one with split=.")
    prefix, count = matching[0]
    numbers = series[prefix, count]
    if len(numbers) < count and "shards" not in conversion.options:
        conversion.warn(f"Only {len(numbers)} of the {count} shards of {prefix} are in the folder.")
    return [f"{prefix}-{number:05}-of-{count:05}" for number in chosen_numbers("shards", numbers, conversion)]


def _read(source: Source, conversion: Conversion) -> Iterator[Episode]:
    for shard in fetched_ahead(_shards(source, conversion), source, conversion):
        number = None
        for number, record in enumerate(records(source.chunks(shard), source.label(shard))):
            with conversion.episode(f"{source.label(shard)}, record {number}"):
                yield episode_of(record.example(), f"{shard or source.name}, record {number}", conversion)
        if number is None and not source.head(shard):  # A shard without records still has gzip's header.
            conversion.warn(f"{source.label(shard)} has no bytes. If that is a failed copy, copy it again.")


# After RLDS, whose shards can start with the same keys.
FORMAT = Format(name="rl_unplugged", version=1, detect=_detect, read=_read, options=("split", "shards"), priority=-1)
