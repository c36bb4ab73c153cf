"""d3rlpy's HDF5 dumps, in all four of its layouts. From 1.1 on, none stores a final observation."""

import itertools
from typing import Any

import numpy as np

from rlhub.errors import FormatError
from rlhub.plugin import Conversion, Episode, Episodes, Format, Source, cut_episodes, hdf5_arrays, hdf5_has, open_hdf5

_COLUMNS = ("observations", "actions", "rewards", "terminated")


def _detect(source: Source) -> bool:
    marks = (("columns", "num_episodes"), ("columns", "total_size"), ("observations", "discrete_action"))
    return any(hdf5_has(source, *names) for names in (*marks, ("observations", "episode_terminals")))


def _read(source: Source, conversion: Conversion) -> Episodes:
    with open_hdf5(source) as file:
        version = str(hdf5_arrays(file, "version")[()]) if "version" in file else None
        if version not in (None, "1.0", "2.0", "2.1"):
            raise FormatError(f"it has d3rlpy's layout {version}, and rlhub reads up to 2.1. Upgrade rlhub")
        yield from _episodes(file, conversion) if "columns" in file else _flat(file, version, conversion)


def _flat(file: Any, version: str | None, conversion: Conversion) -> Episodes:
    if "discrete_action" in file:
        conversion.options.setdefault("discrete", bool(hdf5_arrays(file, "discrete_action")[()]))
    # A terminated episode may have `terminals` on its last two rows, so that is no boundary.
    ends = "episode_terminals" if "episode_terminals" in file else "terminals"
    names = {"observations": "observations", "actions": "actions", "rewards": "rewards"}
    names |= {"terminations": "terminals", "episode_ends": ends}
    arrays = {field: hdf5_arrays(file, name) for field, name in names.items()}
    return _unversioned(arrays, conversion) if version is None else cut_episodes(conversion, **arrays)


def _unversioned(arrays: dict[str, Any], conversion: Conversion) -> Episodes:
    """The episodes of a file from before 1.1, in which T steps take T + 1 rows."""
    conversion.warn(
        "The file has no version, so it was read as d3rlpy wrote before 1.1: each reward stands one row after "
        "its action, and an episode's last row is its final observation."
    )
    rows = len(arrays["observations"])
    for field, values in arrays.items():
        if len(values) != rows:
            raise FormatError(f"{field} and observations differ in their numbers of rows: {len(values)} and {rows}")
    rewards, terminations, ends = (arrays[field][()] for field in ("rewards", "terminations", "episode_ends"))
    if ends.size != rows or not np.isin(ends, (0, 1)).all():
        raise FormatError("the flags that end episodes should be one 0 or 1 for each row")
    bounds = [0, *(np.flatnonzero(ends) + 1).tolist()]
    if bounds[-1] < rows:
        conversion.note(f"No flag ends the rows from {bounds[-1]} on. They are kept as a truncated episode.")
        bounds.append(rows)
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        if stop - start > 1:  # A single row holds no step.
            yield Episode(
                observations=arrays["observations"][start:stop],
                actions=arrays["actions"][start : stop - 1],
                rewards=rewards[start + 1 : stop],
                terminations=terminations[start + 1 : stop],
                name=f"episode {number}",
            )


def _stacked_count(file: Any) -> int:
    """Layout 2.0 stacks its episodes on a first axis."""
    count = len(hdf5_arrays(file, "rewards"))
    for name in file:
        if name.partition("_")[0] in _COLUMNS and (found := len(hdf5_arrays(file, name))) != count:
            raise FormatError(
                f"{name} and rewards differ in their numbers of episodes: {found} and {count}. Get a fresh copy"
            )
    return count


def _declared_count(file: Any, conversion: Conversion) -> int:
    count = int(hdf5_arrays(file, "num_episodes")[()])
    if f"rewards_{count}" in file:
        conversion.warn(f"num_episodes is {count}, but the file holds more. As in d3rlpy, the others were left out.")
    return count


def _episodes(file: Any, conversion: Conversion) -> Episodes:
    columns = hdf5_arrays(file, "columns")[()].tolist()
    is_stacked = "num_episodes" not in file
    names = set(file)

    def column(name: str, number: int) -> Any:
        stem, rows = (name, number) if is_stacked else (f"{name}_{number}", ())
        parts = list(itertools.takewhile(names.__contains__, (f"{stem}_{n}" for n in itertools.count())))
        if stem in names or not parts:
            return hdf5_arrays(file, stem)[rows]
        return tuple(hdf5_arrays(file, part)[rows] for part in parts)

    for number in range(_stacked_count(file) if is_stacked else _declared_count(file, conversion)):
        with conversion.episode(f"episode {number}"):
            observations, actions, rewards, terminated = (column(name, number) for name in _COLUMNS)
            extras = {name: column(name, number) for name in columns if name not in _COLUMNS}
            metadata = {name: extras.pop(name) for name in list(extras) if np.ndim(extras[name]) == 0}
            terminations = np.zeros(len(rewards), bool)
            terminations[-1:] = bool(terminated)
            yield Episode(
                observations=observations,
                actions=actions,
                rewards=rewards,
                terminations=terminations,
                infos=extras,
                facts=metadata,
                name=f"episode {number}",
            )


FORMAT = Format(name="d3rlpy", version=1, detect=_detect, read=_read)
