"""rlhub's own exports in the forms of D4RL and TorchRL. Their label says what each array is, so nothing is guessed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rlhub.core.episode import ACTION, FINAL_INFO, INFO, NEXT, OBSERVATION, Block, take
from rlhub.core.flat_rows import Rows, in_pieces, split_episodes
from rlhub.core.format import Conversion
from rlhub.core.hdf5 import lazy_tree
from rlhub.core.metadata import parse_json
from rlhub.core.source import Source
from rlhub.core.trees import Key, flatten, nest

from .field_names import endings
from .layouts import read_json
from .named_arrays import OPTIONS

LABEL = "rlhub-export.json"
VERSION = 1


def d4rl_export(file: Any, conversion: Conversion) -> Iterator[Block] | None:
    """The episodes of an open HDF5 file, if it is an export."""
    if not isinstance(label := file.attrs.get("rlhub"), str):
        return None
    return _episodes(parse_json(label, "The attribute rlhub"), flatten(lazy_tree(file), ()), conversion)


def torchrl_export(source: Source, arrays: Mapping[Key, Any], conversion: Conversion) -> Iterator[Block] | None:
    """The episodes of a tensordict's arrays, if its folder is an export."""
    return _episodes(read_json(source, LABEL), arrays, conversion) if source.has(LABEL) else None


def _episodes(label: Mapping[str, Any], arrays: Mapping[Key, Any], conversion: Conversion) -> Iterator[Block] | None:
    """The episodes, or None if the arrays are no longer those of the label, or the user reads them in another way."""
    if label.get("version") != VERSION or conversion.options.keys() & set(OPTIONS):
        return None
    keys = {tuple(leaf["path"]): tuple(leaf["key"]) for leaf in label["leaves"]}
    if keys.keys() != arrays.keys() or any(len(values) != label["steps"] for values in arrays.values()):
        return None
    conversion.inherit(label)
    fields = nest({key: arrays[path] for path, key in keys.items()})
    following = fields.get(NEXT[0], {})

    def whole(name: str) -> Any:
        return following.pop(name)[:] if name in following else None

    terminations, truncations = endings(whole("terminated"), whole("truncated"), whole("done"))
    ends = whole("last")
    if "episode" in fields:
        ends = np.diff(fields.pop("episode")[:], append=-1) != 0
    rows = Rows(
        observations=fields.pop(OBSERVATION[0]),
        next_observations=following.pop(OBSERVATION[0], None),
        actions=fields.pop(ACTION[0], None),
        rewards=following.pop("reward", None),
        terminations=terminations,
        truncations=truncations,
        ends=ends,
        infos=fields,  # All other batch keys go through the cutting as infos.
    )
    return map(_with_own_keys, split_episodes(in_pieces(rows, conversion), conversion))


def _with_own_keys(block: Block) -> Block:
    steps = {key[1:] if key[:1] == INFO else key: values for key, values in block.steps.items()}
    last_rows = np.cumsum(block.lengths) - 1
    after = {key[1:]: steps.pop(key)[last_rows] for key in list(steps) if key[:1] == NEXT}
    final_known = block.final_known & np.ravel(after.pop(("valid",), True))
    finals = take(block.observations, last_rows)
    for key, values in finals.items():
        values[final_known] = block.finals[key][final_known]
    metadata = block.facts | {FINAL_INFO + key[1:]: values for key, values in after.items()}
    return replace(block, steps=steps, finals=finals, final_known=final_known, facts=metadata)
