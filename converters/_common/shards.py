"""What formats in numbered files share: choosing among the files, and fetching them ahead."""

import re
from collections.abc import Collection, Iterable, Iterator

from rlhub.core.format import Conversion
from rlhub.core.source import Source
from rlhub.errors import UsageError

_RANGE = re.compile(r"\s*(\d+)(?:-(\d+))?\s*")


def fetched_ahead(names: Iterable[str], source: Source, conversion: Conversion) -> Iterator[str]:
    """Each name once its file has arrived. Under a limit files are left to stream, so that a transfer can stop."""
    if conversion.is_limited:
        return iter(names)

    def fetch(name: str) -> str:
        source.path(name)
        return name

    return conversion.parallel(fetch, names)


def chosen_numbers(option: str, available: Collection[int], conversion: Conversion) -> list[int]:
    """The numbers that an option such as `0-4,49` names, in order. Without the option, all of them."""
    if (given := conversion.options.get(option)) is None:
        return sorted(available)
    chosen: set[int] = set()
    for part in given if isinstance(given, list) and given else str(given).split(","):
        match = _RANGE.fullmatch(str(part))
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not numbers:
            raise UsageError(f"{option} takes numbers and ranges, such as 10 or 0-4,49, not {given!r}.")
        if (absent := next((number for number in numbers if number not in available), None)) is not None:
            has = f"{len(available)}, from {min(available)} to {max(available)}"
            raise UsageError(f"{option} names {absent}, which the source lacks. It has {has}.")
        chosen.update(numbers)
    return sorted(chosen)
