"""Episodes from one dict of named arrays each."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rlhub.core.episode import Block, Episode, check_rows, row_leaves, to_block
from rlhub.core.flat_rows import Rows, split_episodes
from rlhub.core.format import Conversion
from rlhub.core.trees import Tree, flatten, nest
from rlhub.errors import FormatError

from ..field_names import endings
from .fields import FLAGS, Sorted, loaded, shape_of, sort_arrays


def read_trajectories(
    trajectories: Iterable[tuple[str, Any]], conversion: Conversion, mapping: Mapping[str, Any] | None = None
) -> Iterator[Episode | Block]:
    """One episode for each dict of arrays."""

    def each() -> Iterator[tuple[str, Sorted]]:
        for number, (name, arrays) in enumerate(trajectories):
            # Names that the first lacks are no flaw of that one episode.
            with conversion.episode(name, may_skip=number > 0):
                if not isinstance(arrays, Mapping):
                    raise FormatError(f"it is a {type(arrays).__name__} where a dict of arrays should be")
                yield name, sort_arrays(loaded(arrays), conversion.options.get("map", mapping or {}), conversion)

    return as_episodes(each(), conversion)


def as_episodes(trajectories: Iterator[tuple[str, Sorted]], conversion: Conversion) -> Iterator[Episode | Block]:
    # Next observations go through the cutter, which checks each against the following row.
    for has_next, run in itertools.groupby(trajectories, lambda item: "next_observation" in item[1].fields):
        checked = _checked(run, conversion)
        yield from split_episodes(checked, conversion) if has_next else checked


def _checked(trajectories: Iterable[tuple[str, Sorted]], conversion: Conversion) -> Iterator[Any]:
    for name, found in trajectories:
        with conversion.episode(name):
            episode = _episode(found, name)
            following = found.fields.get("next_observation")
            yield episode if following is None else _as_rows(episode, following, conversion)


def _episode(found: Sorted, name: str) -> Episode:
    fields = found.fields
    count = (*shape_of(fields.get("action", fields.get("reward", fields["observation"]))), 0)[0]
    flags = [fields.get(field) for field in FLAGS]
    # A single flag says how the episode ended.
    flags = [flag if flag is None or shape_of(flag) else (np.arange(count) == count - 1) * flag for flag in flags]
    terminations, truncations = endings(*flags)
    extras = flatten(found.others | found.marks(), ())
    return Episode(
        observations=fields["observation"],
        actions=fields.get("action"),
        rewards=fields.get("reward"),
        terminations=terminations,
        truncations=truncations,
        infos=nest({key: values for key, values in extras.items() if shape_of(values)}),
        facts=nest({key: values for key, values in extras.items() if not shape_of(values)}),
        name=name,
    )


def _as_rows(episode: Episode, following: Tree, conversion: Conversion) -> Rows:
    block = to_block(episode, conversion.warn)
    count = int(block.lengths[0])
    following = row_leaves(following, ("next_observation",))
    check_rows(following, count, "the episode")
    metadata = {key: np.broadcast_to(value, (count, *value.shape[1:])) for key, value in block.facts.items()}
    steps = nest(block.steps)
    return Rows(
        observations=nest(block.observations)["observation"],
        next_observations=nest(following)["next_observation"],
        actions=steps.get("action"),
        rewards=steps.get("reward"),
        terminations=steps.get("terminated"),
        truncations=steps.get("truncated"),
        ends=np.arange(count) == count - 1,
        infos=steps.get("info", {}),
        facts=nest(metadata).get("info", {}),
    )
