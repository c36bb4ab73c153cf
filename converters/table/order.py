"""Grouping a table's rows by episode, and ordering them in time."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from rlhub.core.format import Conversion
from rlhub.core.guesses import GAPS, setting, with_map, with_option
from rlhub.core.trees import Array, cast_exactly
from rlhub.errors import FormatError, unknown_choice

from .cells import Cells
from .columns import Table
from .fields import Transitions
from .unordered import warn_of_unordered

_ENVIRONMENT = re.compile(r"(env|environment|worker)[\W_]*(id|idx|index|num|number)|env", re.IGNORECASE)
_SHARD = re.compile(r"(?<![a-z])(part|shard|chunk)s?(?![a-z])|\d-of-\d", re.IGNORECASE)


@dataclass(frozen=True)
class Order:
    rows: Array
    """The table's rows, group by group and in time."""
    breaks: dict[str, Array]
    """By cause, flags along `rows` on those that the following row does not continue."""
    jumps: Array
    """Flags on the rows after which the step counter skips."""
    are_jumps_rare: bool
    """Whether it mostly goes up by one. If not, it may count something else than steps."""
    slips: Array
    """Flags on the rows after which the clock goes back, but not to a start."""
    is_interleaved: bool
    recordings: Array
    """For each of the table's rows, a number for its environment and its run of files."""
    disorder: int | None = None
    """A row that shows the step counter to make no sense."""


@dataclass(frozen=True)
class _Clock:
    name: str
    values: Array
    gaps: Array
    counts: bool
    """Whether the column counts steps, so that no value may come twice. Times may."""
    is_date: bool = False


def ordered(data: Transitions, conversion: Conversion) -> Order:
    """Rows by episode and environment, and within those by the step or time column."""
    table, ids = data.table, data.fields.get("episode", [])
    clock = _clock(table, data.fields["step"][0], conversion) if "step" in data.fields else None
    keys = {f"the column {name!r}": _codes(table, name) for name in ids}
    keys |= _environments(data, _groups(table, keys.values()), clock, conversion)
    groups = _groups(table, keys.values())
    if (files := _separate_files(data, groups, clock, conversion)) is not None:
        keys["the ends of files"] = files
        groups = _groups(table, (files, groups))
    is_interleaved = _is_interleaved(groups)
    if not is_interleaved:
        groups = np.cumsum(np.diff(groups, prepend=groups[0]) != 0)
    rows = np.argsort(groups, kind="stable")

    restarts = jumps = slips = np.zeros(table.rows - 1, bool)
    disorder, are_jumps_rare = None, False
    if clock:
        rows, restarts = _in_time(data, clock, groups, rows, conversion)
        slips = _slips(clock, rows, restarts, groups)
        # A counter that interleaved episodes share skips within each.
        if clock.counts and not (is_interleaved and len(np.unique(clock.values)) == table.rows):
            jumps, are_jumps_rare = _jumps(clock, rows, (np.diff(groups[rows]) == 0) & ~restarts)
        if clock.counts and restarts.sum() * 4 > table.rows and np.ptp(clock.values[rows[1:][restarts]]):
            disorder = int(rows[restarts.argmax() + 1])
    elif ids and "step" not in data.fields:
        warn_of_unordered(table, rows, groups, conversion)
    if setting(conversion, "gaps", GAPS) == "join":
        restarts, jumps, slips = restarts & ~slips, np.zeros_like(jumps), np.zeros_like(slips)
    breaks = {cause: np.diff(codes[rows]) != 0 for cause, codes in keys.items()}
    breaks |= {f"restarts of {clock.name!r}": restarts} if clock and restarts.any() else {}
    padded = {cause: np.append(flags, False) for cause, flags in breaks.items()}
    jumps, slips = np.append(jumps, False), np.append(slips, False)
    recordings = _groups(table, list(keys.values())[len(ids) :])
    return Order(rows, padded, jumps, are_jumps_rare, slips, is_interleaved, recordings, disorder)


def _groups(table: Table, keys: Iterable[Array]) -> Array:
    """A number from 0 for each combination of these codes."""
    groups = np.zeros(table.rows, np.int64)
    for codes in keys:
        groups = np.unique(groups * (codes.max() + 1) + codes, return_inverse=True)[1] if groups.any() else codes
    return groups


def _is_interleaved(groups: Array) -> bool:
    return bool(np.count_nonzero(np.diff(groups)) > groups.max())


def _environments(data: Transitions, episodes: Array, clock: _Clock | None, conversion: Conversion) -> dict[str, Array]:
    """The columns that tell environments apart which ran side by side."""
    table, ids = data.table, data.fields.get("episode", [])
    if (stated := conversion.options.get("environment")) is not None:
        if stated and stated not in list(table.names):
            raise unknown_choice("column for environment", stated, table.names)
        return {f"the column {stated!r}": _codes(table, stated)} if stated else {}
    found = {}
    for name in table.names:
        if name in ids or not _ENVIRONMENT.fullmatch(name) or table.gaps(name).any():
            continue
        codes = _codes(table, name)
        both = _groups(table, (episodes, codes))
        if not 0 < codes.max() < table.rows / 2 or (ids and both.max() == episodes.max()):
            continue
        if clock and clock.counts and not clock.gaps.any():
            together = _counted_on(episodes, clock.values)
            is_shown = _counted_on(both, clock.values) >= together
            # A counter that starts again for each episode, and runs on across the values, shows a plain feature.
            if not is_shown and 1 < table.rows - together == (clock.values == clock.values.min()).sum():
                continue
        else:
            is_shown = not ids and (not _is_interleaved(codes) or data.flagged[:-1][np.diff(codes) != 0].all())
        found[f"the column {name!r}"] = codes
        if not is_shown:
            conversion.warn(
                f"The column {name!r} was taken to tell apart environments that ran side by side. "
                f"{with_option('environment', name)} confirms that, and {with_option('environment', '')} keeps the "
                "rows together."
            )
    return found


def _counted_on(groups: Array, counter: Array) -> int:
    """In how many rows a counter is one more than in the row before of the same group."""
    rows = np.argsort(groups, kind="stable")
    return int(((np.diff(counter[rows]) == 1) & (np.diff(groups[rows]) == 0)).sum())


def _separate_files(data: Transitions, groups: Array, clock: _Clock | None, conversion: Conversion) -> Array | None:
    """A number for each row's run, if files are separate runs and not parts that continue each other."""
    files, file_of = data.table.files()
    stated, has_ids = setting(conversion, "files", ("parts", "runs")), "episode" in data.fields
    if len(files) == 1:
        return None
    if stated == "runs" or data.table.is_sharded:
        return file_of.astype(np.int64)
    if stated or (has_ids and clock and (clock.counts or clock.is_date)):
        return None

    # A seam is a pair of rows that would follow each other in an episode, but are in two files.
    rows = np.argsort(groups, kind="stable")
    at_seam = (np.diff(groups[rows]) == 0) & (np.diff(file_of[rows]) != 0)
    before, after = rows[:-1][at_seam], rows[1:][at_seam]
    is_open = ~(data.flagged[before] | data.blank[before] | data.blank[after])
    if has_ids and groups.any() and not _is_interleaved(groups):
        # One id may end a file and start the next by chance, which its flag then shows.
        goes_on = ~data.flagged[before] | data.flagged[after] | data.blank[after]
    elif data.following:
        goes_on = is_open & ~data.is_broken(before, after)
    elif clock and clock.counts:
        goes_on = is_open & (clock.values[after] == clock.values[before] + 1)
    else:
        goes_on = np.zeros(len(before), bool)
        if is_open.any() and _may_be_one_log(data, groups, before[is_open], after[is_open], conversion):
            conversion.warn(
                "Nothing shows that a file goes on where the one before it stops, so each ends its episodes. "
                f"{with_option('files', 'parts')} joins them, and {with_option('files', 'runs')} confirms that they "
                "are separate."
            )

    def in_each_file(flags: Array) -> Array:
        return np.bincount(file_of[after[flags]], minlength=len(files))

    seams, joined = in_each_file(np.ones(len(after), bool)), in_each_file(goes_on)
    starts_run = (seams > 0) & (2 * joined <= in_each_file(is_open))
    return np.cumsum(starts_run)[file_of] if starts_run.any() else None


def _may_be_one_log(data: Transitions, groups: Array, before: Array, after: Array, conversion: Conversion) -> bool:
    """Whether files that stop without an ending, at these seams, may be pieces of one log."""
    files, file_of = data.table.files()
    if "episode" in data.fields and groups.any():  # Ids that come back in turn are those of another run.
        return _is_interleaved(_groups(data.table, (file_of.astype(np.int64), groups)))
    if "start" in data.flags:
        return not data.flags["start"].values[after].all()
    if "end" in data.flags:
        return not data.flags["end"].values[before].all()
    # A file with an ending inside is no single episode. A name decides nothing, but is a reason to ask.
    has_inner_ending = (data.flagged[:-1] & ~data.flagged[1:] & (np.diff(file_of) == 0)).any()
    is_named_so = all(_SHARD.search(file.partition("/")[2]) for file in files)
    return bool(has_inner_ending) or is_named_so or "time_limit" in conversion.options


def _codes(table: Table, name: str) -> Array:
    """A number for each distinct value, from 0: in the order of numbers, or as words first appear."""
    cells = table.anything(name)
    values = cells.values.reshape(-1) if cells.values.size == table.rows else table.text(name).values
    gaps = cells.gaps | (values != values)
    if gaps.any():
        # A spreadsheet's merged cells leave each id on its first row only. A few empty cells are lost ids.
        given = values[~gaps].tolist()
        if gaps[0] or len(set(given)) < len(given) or 4 * gaps.sum() < len(given):
            raise FormatError(
                f"{table.place(int(gaps.argmax()), name)} is empty, so the row is in no episode. "
                f"Fill it in, or name another column with {with_map('episode', 'COLUMN')}."
            )
        values = _carried_down(values, gaps)
    if not values.dtype.hasobject:
        return np.unique(values, return_inverse=True)[1]
    numbers = {text: number for number, text in enumerate(dict.fromkeys(values.tolist()))}
    return np.fromiter(map(numbers.__getitem__, values.tolist()), np.int64, table.rows)


def _carried_down(values: Array, gaps: Array) -> Array:
    return values[np.maximum.accumulate(np.where(gaps, 0, np.arange(len(gaps))))]


def _clock(table: Table, name: str, conversion: Conversion) -> _Clock | None:
    is_time = bool(re.search(r"time(?![\W_]*step)|date", name, re.IGNORECASE))
    try:
        cells = table.numbers([name])
    except FormatError:
        if not is_time and not _is_date(table.text(name)):
            raise
        return _dates(table, name, conversion)
    if cells.values.size != table.rows or cells.gaps.all():
        return None
    values = cells.values.reshape(-1)
    gaps = cells.gaps | (values != values)
    whole = cast_exactly(np.where(gaps, 0, values), np.int64)
    return _Clock(name, values if whole is None else whole, gaps, counts=whole is not None and not is_time)


def _is_date(cells: Cells) -> bool:
    return bool(re.match(r"\d+[-/.:]\w+[-/.:]\d", str(cells.values[cells.gaps.argmin()])))


def _dates(table: Table, name: str, conversion: Conversion) -> _Clock | None:
    cells = table.text(name)
    seconds = np.zeros(table.rows)
    for row, text in enumerate(cells.values.tolist()):
        try:
            moment = datetime.fromisoformat(re.sub(r"^(\d{4})/(\d\d)/", r"\1-\2-", text) if text else "1970-01-01")
        except ValueError:
            conversion.warn(
                f"{table.place(row, name)}: {text!r} is neither a number nor a date like 2024-01-31 12:00, so rows "
                "stay in the file's order. If that is not their order in time, name a column with "
                f"{with_map('step', 'COLUMN')}."
            )
            return None
        seconds[row] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return _Clock(name, seconds, cells.gaps, counts=False, is_date=True)


def _in_time(
    data: Transitions, clock: _Clock, groups: Array, rows: Array, conversion: Conversion
) -> tuple[Array, Array]:
    """The rows sorted by the clock, or else as they are, with flags on those after which it starts again."""
    table, blank, has_ids = data.table, data.blank, "episode" in data.fields
    same = groups[rows[1:]] == groups[rows[:-1]]
    times, timed = _carried_down(clock.values[rows], clock.gaps[rows]), ~clock.gaps[rows[1:]]
    stands = (times[1:] == times[:-1]) & ~blank[rows[1:]] & clock.counts
    back = same & timed & ((times[1:] < times[:-1]) | stands)
    early_final = has_ids and (same & (clock.gaps & blank)[rows[:-1]]).any()
    if not back.any() and not early_final:
        return rows, back

    by_time = np.lexsort((blank, clock.values, clock.gaps, groups))
    later = by_time[1:]
    repeats = same & (clock.values[later] == clock.values[by_time[:-1]]) & ~(clock.gaps | blank)[later]
    starts_anew = (times[1:][back] == clock.values[~clock.gaps].min()).all()
    if has_ids:
        is_sortable = not (repeats.any() and starts_anew)
    else:  # Elapsed times of several episodes need not repeat, and sorting would shuffle them together.
        is_unique = not repeats.any() and not clock.gaps.any()
        is_sortable = is_unique and (clock.counts or clock.is_date or bool((back == same).all()))
    if not is_sortable:
        return rows, back
    if clock.counts and repeats.any():
        raise FormatError(
            f"{table.place(int(later[repeats.argmax()]), clock.name)}: the episode already has this step. Delete the "
            f"row, name all columns that tell episodes apart with {with_map('episode', 'FIRST,SECOND')}, or keep the "
            f"file's order with {with_map('step', '')}."
        )
    if (untimed := clock.gaps & ~blank).any():
        raise FormatError(
            f"{table.place(int(untimed.argmax()), clock.name)} is empty, and the rows are out of order. "
            f"Fill it in, or keep the file's order with {with_map('step', '')}."
        )

    def inner_flags(order: Array) -> Array:
        return np.asarray(data.flagged[order[:-1]] & same & ~blank[order[1:]])

    # A column called time may hold each step's duration, or start again under an id that is used twice.
    if has_ids and inner_flags(by_time).any() and not (inner_flags(rows) & ~back).any() and not clock.counts:
        conversion.warn(f"Rows stay in the file's order, since {clock.name!r} would put endings inside episodes.")
        return rows, inner_flags(rows)
    is_counter = clock.counts and (np.diff(np.unique(clock.values)) == 1).sum() * 2 >= len(np.unique(clock.values)) - 1
    is_surely_time = is_counter or clock.is_date or "stamp" in clock.name.lower()
    if is_surely_time or _is_interleaved(groups) or (back == same).all():
        conversion.note(f"Rows were ordered by {clock.name!r}.")
    else:
        conversion.warn(
            f"Rows were ordered by {clock.name!r}. If that is no clock, {with_map('step', '')} keeps their order."
        )
    return by_time, np.zeros_like(back)


def _slips(clock: _Clock, rows: Array, restarts: Array, groups: Array) -> Array:
    """The restarts that stay in the later half of the run before them, as a doubled row or a corrected clock does."""
    slips = np.zeros_like(restarts)
    if len(lasts := np.flatnonzero(restarts)):
        times = _carried_down(clock.values[rows], clock.gaps[rows]).astype(np.float64)
        starts = np.flatnonzero(np.append(True, restarts | (np.diff(groups[rows]) != 0)))
        firsts = starts[np.searchsorted(starts, lasts, "right") - 1]
        slips[lasts] = (times[lasts + 1] > (times[firsts] + times[lasts]) / 2) & (firsts < lasts)
    return slips


def _jumps(clock: _Clock, rows: Array, joined: Array) -> tuple[Array, bool]:
    """Where a counter goes up by several times its least stride, and whether it mostly goes up by one."""
    strides = np.diff(clock.values[rows])
    joined = joined & ~clock.gaps[rows[1:]] & ~clock.gaps[rows[:-1]]
    taken = strides[joined & (strides > 0)]
    if not len(taken) or (taken % taken.min()).any():
        return np.zeros_like(joined), False
    return joined & (strides > taken.min()), bool((taken == 1).sum() * 2 > joined.sum())
