"""Where episodes end in flat arrays: by the most explicit thing that the file has."""

import re

import numpy as np

from rlhub.core.episode import as_flags
from rlhub.core.flat_rows import Rows
from rlhub.core.format import Conversion
from rlhub.core.goal_flags import ends_of_goal_data
from rlhub.core.trees import Array, as_leaf, cast_exactly
from rlhub.core.wording import counted
from rlhub.errors import FormatError

from .fields import FLAGS, Sorted, loaded, shape_of

_LENGTHS = re.compile(r"(episode|ep|traj|trajectory|path)_?len(gth)?s?", re.IGNORECASE)


def _column(arrays: Sorted, field: str, count: int) -> Array | None:
    """A field's values, if it has one for each row."""
    if field not in arrays.fields or shape_of(arrays.fields[field]) not in ((count,), (count, 1)):
        return None
    return as_leaf(loaded(arrays.fields[field]), (arrays.called(field),)).reshape(count)


def grouping_order(arrays: Sorted, count: int) -> Array | None:
    """The order that brings each episode's rows together, or None if they are together already."""
    if (ids := _column(arrays, "episode", count)) is None:
        return None
    starts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
    _, first, inverse = np.unique(ids[starts], return_index=True, return_inverse=True)
    if len(first) == len(starts):
        return None
    owners = np.repeat(first[inverse], np.diff(starts, append=count))
    steps = _column(arrays, "step", count)
    if steps is not None and steps.dtype.kind in "iuf":
        order = np.lexsort((steps, owners))
        is_reused = ((np.diff(owners[order]) == 0) & (steps[order][1:] == steps[order][:-1])).any()
        return None if is_reused else order
    order = np.argsort(owners, kind="stable")
    # An id that comes back after its episode has ended names another episode.
    goes_on = np.append(np.diff(owners[order]) == 0, False) & np.append(np.diff(order) > 1, False)
    flags = [_column(arrays, field, count) for field in FLAGS]
    return None if any(flag is not None and (flag[order] != 0)[goes_on].any() for flag in flags) else order


def _ends_at(stops: Array, count: int, name: str) -> Array:
    """Flags from each episode's exclusive end."""
    whole = cast_exactly(stops, np.int64)
    if whole is None or whole[-1] != count or (np.diff(whole, prepend=0) <= 0).any():
        raise FormatError(
            f"{name} should divide the {counted(count, 'row')} into episodes, but leads to ends at {stops[-3:]}"
        )
    ends = np.zeros(count, bool)
    ends[whole - 1] = True
    return ends


def _stated_ends(arrays: Sorted, count: int) -> tuple[Array, str] | None:
    """The ends that an array is there to mark, and its name."""
    if (ids := _column(arrays, "episode", count)) is not None:
        return np.append(ids[1:] != ids[:-1], True), arrays.called("episode")
    for field in ("end", "start"):
        if field not in arrays.fields or not shape_of(arrays.fields[field]):
            continue
        name = arrays.called(field)
        marks = as_leaf(loaded(arrays.fields[field]), (name,)).reshape(-1)
        if len(marks) == count and np.isin(marks, (0, 1)).all():
            flags = as_flags(marks, (name,))
            return np.append(flags[:-1] if field == "end" else flags[1:], True), name
        if field == "start":
            return _ends_at(np.append(marks[(marks != 0) & (marks != count)], count), count, name), name
        # The last value tells exclusive ends from last rows.
        return _ends_at(marks + (marks[-1] == count - 1), count, name), name
    for name, lengths in arrays.others.items():
        if _LENGTHS.fullmatch(name) and len(shape := shape_of(lengths)) == 1 and shape[0] < count:
            return _ends_at(np.cumsum(as_leaf(loaded(lengths), (name,))), count, name), name
    return None


def find_ends(arrays: Sorted, rows: Rows, count: int, conversion: Conversion) -> Array | None:
    """Flags on each episode's last row, or None to leave it to the end flags and `time_limit`."""
    if stated := _stated_ends(arrays, count):
        conversion.note(f"Episode boundaries come from {stated[1]}.")
        return stated[0]
    if (goal_ends := ends_of_goal_data(rows, conversion)) is not None:
        return np.append(goal_ends[:-1], True)
    flags = [flag for flag in (rows.terminations, rows.truncations) if flag is not None]
    sources = [arrays.called(field) for field in FLAGS if field in arrays.fields]
    steps = _column(arrays, "step", count)
    if steps is not None and steps.dtype.kind in "iuf" and (restarts := steps[1:] < steps[:-1]).any():
        conversion.note(f"Episode boundaries come from {' and '.join([*sources, arrays.called('step')])}.")
        ends: Array = np.logical_or.reduce([np.append(restarts, True), *flags])
        return ends
    if any(flag.any() for flag in flags):
        conversion.note(f"Episode boundaries come from {' and '.join(sources)}.")
    elif "time_limit" in conversion.options:
        conversion.note("Episode boundaries come from time_limit.")
    elif rows.next_observations is not None:
        conversion.note("Episode boundaries come from breaks between next and following observations.")
    else:
        conversion.warn(
            "Nothing marks where episodes end, so all rows were taken as one episode. If there are several, "
            "name the array that marks them with map=, or give their length with time_limit=."
        )
    return None
