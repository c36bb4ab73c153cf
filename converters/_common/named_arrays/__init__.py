"""Episodes from arrays that go by their names: flat, stacked, or one dict for each trajectory."""

import itertools
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from rlhub.core.episode import (
    OBSERVATION,
    Block,
    Episode,
    apart_from_finals,
    check_rows,
    extra_leaves,
    row_leaves,
    step_leaves,
)
from rlhub.core.flat_rows import Rows, in_pieces, split_episodes
from rlhub.core.format import Conversion
from rlhub.core.threads import read_ahead
from rlhub.core.trees import Array, Tree, flatten, nest
from rlhub.core.wording import counted
from rlhub.errors import FormatError

from ..field_names import endings
from .boundaries import find_ends, grouping_order
from .fields import FLAGS, Sorted, has_observations, loaded, rows_at, shape_of, sort_arrays
from .trajectories import as_episodes, read_trajectories

_PIECE_BYTES = 4 << 20
_IMAGE_FILES = (".jpg", ".jpeg", ".png")

Names = Mapping[str, Any] | None


def read_arrays(arrays: Mapping[Any, Tree], conversion: Conversion, mapping: Names = None) -> Iterator[Episode | Block]:
    """The episodes in a dict of arrays, or in a dict that holds such dicts. `mapping` stands in for `map=`."""
    mapping = conversion.options.get("map", mapping or {})
    if not has_observations(arrays, mapping):
        groups = {
            str(name): group
            for name, group in arrays.items()
            if isinstance(group, Mapping) and has_observations(group, mapping)
        }
        if len(groups) == 1:
            return read_arrays(next(iter(groups.values())), conversion, mapping)
        if groups:
            conversion.note("Each group is an episode.")
            return read_trajectories(_in_numbered_order(groups), conversion)
    found = sort_arrays(arrays, mapping, conversion)
    if _is_stacked(found):
        return as_episodes(_unstacked(found, conversion), conversion)
    return _flat(found, conversion)


def _in_numbered_order(groups: dict[str, Any]) -> list[tuple[str, Any]]:
    """HDF5 lists `run_10` before `run_2`."""
    return sorted(groups.items(), key=lambda item: (item[0].rstrip("0123456789"), len(item[0]), item[0]))


def _is_stacked(found: Sorted) -> bool:
    """Whether the fields have an axis of episodes before that of steps."""
    seen = shape_of(found.fields["observation"])
    for field in ("reward", *FLAGS):
        if shape := shape_of(values := found.fields.get(field)):
            is_wide = len(shape) > 1 and shape[1] > 1 and len(seen) > 1 and seen[1] - shape[1] in (0, 1)
            return is_wide or _is_ragged(values)
    acted = shape_of(values := found.fields.get("action"))
    return _is_ragged(values) or (len(acted) > 2 and len(seen) > 2 and seen[1] - acted[1] in (0, 1))


def _is_ragged(values: Any) -> bool:
    is_list = isinstance(values, list) or (isinstance(values, np.ndarray) and values.dtype.hasobject)
    return is_list and len(shape_of(values)) > 1 and len({shape_of(row)[:1] for row in values}) > 1


def _unstacked(found: Sorted, conversion: Conversion) -> Iterator[tuple[str, Sorted]]:
    """One trajectory for each index of the first axis."""
    if not any(_is_ragged(found.fields.get(field)) for field in ("action", "reward", *FLAGS)):
        if _is_side_by_side(found):
            raise FormatError(
                "its arrays have two leading axes, but the first does not count whole episodes. It may hold "
                "several environments or agents side by side, or padding. Lay the real steps end to end, and "
                "pass them to rlhub.from_arrays"
            )
        conversion.warn("The arrays have two leading axes. The first was taken to count episodes, the second steps.")
    conversion.note("Each item along the first axis is an episode.")
    count = shape_of(found.fields["observation"])[0]
    fields = {field: values for field, values in found.fields.items() if shape_of(values)[:1] == (count,)}
    for field in found.fields.keys() - fields.keys() - {"step", "episode", "start", "end"}:
        raise FormatError(f"{found.called(field)} does not have an item for each of the {counted(count, 'episode')}")
    others = _with_rows(found.others, {count}, conversion)
    for number in range(count):
        rows_of_one = (rows_at(rows_at(tree, slice(number, number + 1)), 0) for tree in (fields, others))
        yield f"episode {number}", Sorted(found.names, *rows_of_one)


def _is_side_by_side(found: Sorted) -> bool:
    """Whether flags stand before the second axis ends, or next observations follow along the first."""
    flags = [np.asarray(loaded(found.fields[field])) for field in FLAGS if field in found.fields]
    if any(flag.ndim > 1 and flag[:, :-1].any() for flag in flags):
        return True
    if "next_observation" not in found.fields or shape_of(found.fields["observation"])[0] < 2:
        return False
    now, after = (
        next(iter(flatten(rows_at(found.fields[field], slice(2)), ()).values()))
        for field in ("observation", "next_observation")
    )
    return np.array_equal(after[0], now[1]) and not np.array_equal(after[0][:-1], now[0][1:])


def _with_rows(others: Tree, counts: set[int], conversion: Conversion) -> dict[str, Tree]:
    """The extras that have one of these lengths. Single values describe the file, and go without a word."""
    kept = {}
    for key, values in flatten(others, ()).items():
        if (shape := shape_of(values)) and shape[0] in counts:
            kept[key] = values
        elif shape and key[0] != "metadata":
            conversion.warn(f"Skipped {'.'.join(key)}: it has a row neither for each step nor for each episode.")
    return nest(kept)


def _row_count(found: Sorted) -> int:
    """The number of steps. Observations may have more rows, and are checked once the episodes are known."""
    stepwise = [field for field in ("action", "reward", *FLAGS, "next_observation") if field in found.fields]
    first = next(iter(stepwise), "observation")
    for field in (*stepwise, "observation"):
        if not shape_of(found.fields[field]):
            raise FormatError(f"{found.called(field)} is a single value, but needs one row for each step")
    count = shape_of(found.fields[first])[0]
    for field in stepwise:
        if (rows := shape_of(found.fields[field])[0]) != count:
            raise FormatError(
                f"{found.called(field)} has {counted(rows, 'row')}, but {found.called(first)} has {count}"
            )
    return count


def _flat(found: Sorted, conversion: Conversion) -> Iterator[Episode | Block]:
    if not (count := _row_count(found)):
        return
    _refuse_image_paths(found)
    if (order := grouping_order(found, count)) is not None:
        conversion.note(f"The rows were brought together by {found.called('episode')}.")
        found = Sorted(found.names, *(_reordered(tree, order) for tree in (found.fields, found.others)))

    terminations, truncations = endings(*(loaded(found.fields.get(field)) for field in FLAGS))
    rows = Rows(
        observations=found.fields["observation"],
        actions=found.fields.get("action"),
        rewards=found.fields.get("reward"),
        terminations=terminations,
        truncations=truncations,
        next_observations=found.fields.get("next_observation"),
    )
    ends = find_ends(found, rows, count, conversion)
    flags = [flag for flag in ((terminations, truncations) if ends is None else (ends,)) if flag is not None]
    stops = np.union1d(np.flatnonzero(np.logical_or.reduce(flags)) + 1, [count]).astype(np.int64)
    extras = flatten(_with_rows(found.others | found.marks(), {count, len(stops)}, conversion), ())
    infos = nest({key: values for key, values in extras.items() if shape_of(values)[0] == count})
    episode_metadata = loaded(nest({key: values for key, values in extras.items() if shape_of(values)[0] != count}))

    seen = shape_of(rows.observations)[0]
    if seen == count + len(stops) and rows.next_observations is None:
        conversion.note("The observations have one more row for each episode, which is its final one.")
        yield from read_ahead(
            with_final_observations(replace(rows, infos=infos, facts=episode_metadata), stops, conversion), 2
        )
        return
    if seen != count:
        raise FormatError(
            f"{found.called('observation')} has {counted(seen, 'row')}, "
            f"but there are {counted(count, 'step')} in {counted(len(stops), 'episode')}"
        )
    if rows.next_observations is None:
        conversion.note("There are no next observations, so each episode's final one is unknown.")
    spread = {
        key[1:]: _Spread(values, stops) for key, values in extra_leaves(episode_metadata, conversion.warn).items()
    }
    rows = replace(rows, ends=ends, infos=infos, facts=nest(spread))
    # Closed here, so that the reading thread stops before the file does.
    with closing(read_ahead((piece for piece in in_pieces(rows, conversion)), 2)) as pieces:
        yield from split_episodes(pieces, conversion)


class _Spread:
    """One value for each episode, seen as one for each step."""

    def __init__(self, values: Array, stops: Array) -> None:
        self._values, self._stops = values, stops
        self.shape, self.dtype = (int(stops[-1]), *values.shape[1:]), values.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        return self._values[np.searchsorted(self._stops, np.arange(*rows.indices(len(self))), side="right")]


def _reordered(tree: Tree, order: Array) -> Tree:
    if isinstance(tree, Mapping):
        return {name: _reordered(child, order) for name, child in tree.items()}
    if shape_of(tree)[:1] != (len(order),):
        return tree
    return [tree[row] for row in order] if isinstance(tree, list | tuple) else loaded(tree)[order]


def _refuse_image_paths(found: Sorted) -> None:
    """stable-baselines records frames as files, and keeps only their paths."""
    values = found.fields["observation"]
    is_text = hasattr(values, "dtype") and values.dtype.kind == "U"
    if is_text and all(path.endswith(_IMAGE_FILES) for path in values[:1].flat):
        raise FormatError(
            f"{found.called('observation')} holds the paths of image files, and rlhub opens no file outside a "
            "dataset. Load the images yourself, and pass them to rlhub.from_arrays"
        )


def with_final_observations(rows: Rows, stops: Array, conversion: Conversion) -> Generator[Block, None, None]:
    """Flat rows whose observations have one more for each episode. Episode metadata has a row for each."""
    starts = np.append(0, stops[:-1])
    first_row = row_leaves(rows_at(rows.observations, slice(1)), OBSERVATION)
    piece_rows = max(1, _PIECE_BYTES // max(1, sum(values.nbytes for values in first_row.values())))
    cuts = np.flatnonzero(np.diff(starts // piece_rows, prepend=-1)).tolist()
    for first, end in itertools.pairwise([*cuts, len(stops)]):
        span = slice(int(starts[first]), int(stops[end - 1]))
        lengths = stops[first:end] - starts[first:end]
        seen = row_leaves(rows_at(rows.observations, slice(span.start + first, span.stop + end)), OBSERVATION)
        check_rows(seen, span.stop + end - span.start - first, "the list of steps and final observations")
        observations, finals = apart_from_finals(seen, lengths)
        core = (rows.actions, rows.rewards, rows.terminations, rows.truncations)
        steps = step_leaves(*(None if tree is None else rows_at(tree, span) for tree in core))
        check_rows(steps, span.stop - span.start, "the list of steps")
        yield Block(
            lengths=lengths,
            observations=observations,
            finals=finals,
            final_known=np.ones(len(lengths), bool),
            steps=steps | extra_leaves(rows_at(rows.infos, span), conversion.warn),
            facts=extra_leaves(rows_at(rows.facts, slice(first, end)), conversion.warn),
            name=f"episode {first}",
        )
