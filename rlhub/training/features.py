"""Which fields of an observation the networks see, and what the user is told about the others."""

import math
import warnings
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from rlhub.core import spaces
from rlhub.core.episode import OBSERVATION
from rlhub.core.images import is_image
from rlhub.core.progress import logger
from rlhub.core.spaces import Space
from rlhub.core.trees import Key, dotted
from rlhub.dataset.scaling import finite_statistics
from rlhub.dataset.view import View
from rlhub.errors import DataWarning
from rlhub.training.categories import MISSING, label_counts
from rlhub.training.config import Config
from rlhub.training.info_inputs import is_named, other_names
from rlhub.training.tensor_spec import TensorSpec, as_filled_in, labelled, observation_spec

_MOST_LABELS = 1000
_FEW_LABELS = 100
_LARGEST_RAW_INPUT = 50


def _is_usable(view: View, key: Key) -> bool:
    """Whether a field is numbers, or text that varies. Without one, networks need a constant as their input."""
    return not view.columns[key].dtype.hasobject or len(label_counts(view, key)) > 1


def _obstacle(view: View, key: Key, space: Space) -> str | None:
    """Why a field is neither numbers nor categories, and what the user can do about it."""
    column, name = view.columns[key], dotted(key[1:])
    if not math.prod(column.row_shape):
        return "it has no values. keys= leaves it out of the dataset."
    if column.dtype.kind in "biuf":
        return None
    is_one_text = column.dtype.hasobject and math.prod(column.row_shape) == 1 and bool(name)
    remedy = f'To read it as a sentence, pass info_inputs=("{name}",).' if is_one_text else "Store it as real numbers."
    remedy += " keys= leaves it out of the dataset."
    if space["type"] != "Text":
        return f"it holds {'bytes' if column.dtype.hasobject else column.dtype}. {remedy}"
    counts = label_counts(view, key)
    if other_names(name) and (len(counts) == 1 or any(" " in label for label in counts)):
        return f"it is an instruction. {remedy}"
    if len(counts) == 1 and any(_is_usable(view, other) for other in view.keys_under(OBSERVATION)):
        return f"it is always {next(iter(counts))!r:.60}. keys= leaves it out of the dataset."
    if len(counts) > max(_FEW_LABELS, sum(counts.values()) / 2):
        return f"it has {len(counts):,} different texts in {view.size:,} steps, like an id or free text. {remedy}"
    return None


def _observed(view: View, config: Config) -> dict[Key, Space]:
    """The observation's fields, less the text that is one of the `info_inputs`."""
    leaves = sorted(spaces.leaf_spaces(view.about["observation_space"], OBSERVATION).items())
    return {
        key: space
        for key, space in leaves
        if not (view.columns[key].dtype.hasobject and is_named(dotted(key[1:]), config.info_inputs))
    }


def _warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=3)


def _category(view: View, key: Key, config: Config) -> TensorSpec:
    counts = label_counts(view, key)
    if len(counts) > _MOST_LABELS:
        _warn(
            f"{dotted(key)} has {len(counts):,} categories. The networks tell only the {_MOST_LABELS:,} most frequent "
            "apart. To choose for yourself, join rare ones in the data."
        )
    frequent = sorted(counts, key=counts.__getitem__, reverse=True)[:_MOST_LABELS]
    leaf = labelled(key, view.columns[key].row_shape, sorted(frequent))
    return replace(leaf, takes_missing=bool(config.impute) or MISSING in counts)


def observations_of(view: View, config: Config, known: Collection[TensorSpec] | None = None) -> list[TensorSpec]:
    """The fields that networks see. Those that exist already see text by the labels that they have, in `known`."""
    leaves, labels = [], {leaf.key: leaf.labels for leaf in known or ()}
    for key, space in _observed(view, config).items():
        if known is not None and space["type"] == "Text":
            leaves += [labelled(key, view.columns[key].row_shape, labels[key])] if labels.get(key) else []
        elif not _obstacle(view, key, space):
            is_text = space["type"] == "Text"
            leaves.append(_category(view, key, config) if is_text else observation_spec(view, key, space, config))
    return leaves


def warn_of_left_out(seen: Collection[TensorSpec], view: View, config: Config, *, for_new_data: bool = True) -> None:
    """Networks that only ever read this view lose nothing with a constant."""
    keys = {leaf.key for leaf in seen}
    for key, space in _observed(view, config).items():
        if key not in keys and (for_new_data or space["type"] != "Text" or len(label_counts(view, key)) > 1):
            reason = _obstacle(view, key, space) or "they began to learn without it. To use it, train new ones."
            _warn(f"The networks do not see {dotted(key)}, since {reason}")


def warn_of_large_inputs(seen: Collection[TensorSpec], view: View) -> None:
    """For networks that see raw numbers, where an age or a price drowns the other features."""
    for leaf in seen:
        if leaf.kind == "vector" and not is_image(np.dtype(leaf.dtype), leaf.shape):
            stats = finite_statistics(as_filled_in(view, leaf), leaf.key)
            if (largest := np.maximum(stats["max"], -stats["min"].astype(float)).max()) > _LARGEST_RAW_INPUT:
                logger.warning(
                    "%s reaches %.4g, and this algorithm's default leaves it unscaled, so it may learn nothing. "
                    "Pass normalize_observations=True.",
                    dotted(leaf.key),
                    largest,
                )
                return


def warn_of_new_labels(seen: Collection[TensorSpec], view: View, subject: str) -> None:
    for leaf in seen:
        if leaf.labels:
            leaf.vocabulary.warn_of_unknown(list(label_counts(view, leaf.key)), leaf.key, subject)
