"""d3rlpy's HDF5 dumps, in all four of its layouts. From 1.1 on, none stores a final observation."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rlhub.core.episode import REWARD, TERMINATED, Block, Episode, take
from rlhub.core.flat_rows import Rows, in_pieces, split_episodes
from rlhub.core.format import Conversion, Format
from rlhub.core.hdf5 import has_members, lazy_tree, member, open_hdf5, read_tree
from rlhub.core.source import Source
from rlhub.core.trees import starts_of
from rlhub.errors import FormatError

_COLUMNS = ("observations", "actions", "rewards", "terminated")


def _detect(source: Source) -> bool:
    marks = (("columns", "num_episodes"), ("columns", "total_size"), ("observations", "discrete_action"))
    return any(has_members(source, *names) for names in (*marks, ("observations", "episode_terminals")))


def _read(source: Source, conversion: Conversion) -> Iterator[Episode | Block]:
    with open_hdf5(source) as file:
        version = str(read_tree(file, "version")) if "version" in file else None
        if version not in (None, "1.0", "2.0", "2.1"):
            raise FormatError(f"it has d3rlpy's layout {version}, and rlhub reads up to 2.1. Upgrade rlhub")
        yield from _episodes(file, conversion) if "columns" in file else _flat(file, version, conversion)


def _flat(file: Any, version: str | None, conversion: Conversion) -> Iterator[Block]:
    if "discrete_action" in file:
        conversion.options.setdefault("discrete", bool(read_tree(file, "discrete_action")))
    # A terminated episode may have `terminals` on its last two rows, so that is no boundary.
    ends = "episode_terminals" if "episode_terminals" in file else "terminals"
    names = {"observations": "observations", "actions": "actions", "rewards": "rewards"}
    names |= {"terminations": "terminals", "ends": ends}
    rows = Rows(**{field: lazy_tree(member(file, name)) for field, name in names.items()})
    blocks = split_episodes(in_pieces(rows, conversion), conversion)
    if version is not None:
        yield from blocks
        return
    conversion.warn(
        "The file has no version, so it was read as d3rlpy wrote before 1.1: each reward stands one row after "
        "its action, and an episode's last row is its final observation."
    )
    yield from (moved for block in blocks if len((moved := _with_results_moved(block)).lengths))


def _with_results_moved(block: Block) -> Block:
    """Rewards and flags one row earlier, and each last row as the final observation."""
    acted = np.ones(block.lengths.sum(), bool)
    acted[starts_of(block.lengths) + block.lengths - 1] = False
    rows, has_steps = np.flatnonzero(acted), block.lengths > 1
    return replace(
        block,
        lengths=block.lengths[has_steps] - 1,
        observations=take(block.observations, rows),
        finals=take(block.finals, has_steps),
        final_known=np.ones(has_steps.sum(), bool),
        steps={key: values[rows + (key in (REWARD, TERMINATED))] for key, values in block.steps.items()},
    )


def _stacked_count(file: Any) -> int:
    """Layout 2.0 stacks its episodes on a first axis."""
    count = len(lazy_tree(member(file, "rewards")))
    for name in file:
        if name.partition("_")[0] in _COLUMNS and (found := len(lazy_tree(member(file, name)))) != count:
            raise FormatError(f"{name} has {found} episodes, but rewards has {count}. Get a fresh copy of the file")
    return count


def _declared_count(file: Any, conversion: Conversion) -> int:
    count = int(read_tree(file, "num_episodes"))
    if f"rewards_{count}" in file:
        conversion.warn(f"num_episodes is {count}, but the file holds more. As in d3rlpy, the others were left out.")
    return count


def _episodes(file: Any, conversion: Conversion) -> Iterator[Episode]:
    columns = read_tree(file, "columns").tolist()
    is_stacked = "num_episodes" not in file
    names = set(file)

    def column(name: str, number: int) -> Any:
        stem, rows = (name, number) if is_stacked else (f"{name}_{number}", ())
        parts = list(itertools.takewhile(names.__contains__, (f"{stem}_{n}" for n in itertools.count())))
        if stem in names or not parts:
            return lazy_tree(member(file, stem))[rows]
        return tuple(lazy_tree(member(file, part))[rows] for part in parts)

    for number in range(_stacked_count(file) if is_stacked else _declared_count(file, conversion)):
        with conversion.episode(f"episode {number}"):
            observations, actions, rewards, terminated = (column(name, number) for name in _COLUMNS)
            extras = {name: column(name, number) for name in columns if name not in _COLUMNS}
            facts = {name: extras.pop(name) for name in list(extras) if np.ndim(extras[name]) == 0}
            yield Episode(
                observations=observations,
                actions=actions,
                rewards=rewards,
                terminations=(np.arange(len(rewards)) == len(rewards) - 1) & bool(terminated),
                infos=extras,
                facts=facts,
                name=f"episode {number}",
            )


FORMAT = Format(name="d3rlpy", version=1, detect=_detect, read=_read)
