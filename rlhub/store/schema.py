"""The spaces that a manifest records: the declared ones where they fit the data, else inferred ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlhub.core import spaces
from rlhub.core.format import Conversion
from rlhub.core.images import is_image
from rlhub.core.spaces import Space
from rlhub.core.trees import Key, dotted, nest
from rlhub.store.column_writers import Column


def fitted_space(
    field: Key, columns: Mapping[Key, Column], ranges: Mapping[Key, tuple[int, int]], conversion: Conversion
) -> Space | None:
    """The space of `field`, given the stored columns and the range of each scalar integer action."""

    def fit(node: Any, key: Key, declared: Space | None) -> Space:
        if isinstance(node, dict):
            members = {name: fit(sub, (*key, name), spaces.member(declared, name)) for name, sub in node.items()}
            return spaces.group(members, declared)
        return _leaf_space(key, node, declared, ranges.get(key), conversion)

    stored = nest(columns).get(field[0])
    return None if stored is None else fit(stored, field, getattr(conversion.about, f"{field[0]}_space"))


def _leaf_space(
    key: Key, column: Column, declared: Space | None, seen: tuple[int, int] | None, conversion: Conversion
) -> Space:
    shape, dtype = column.values.row_shape, column.values.dtype.name
    if column.decoded:
        shape, dtype = tuple(column.decoded["shape"]), column.decoded["dtype"]
    elif column.encoding == "text" and not shape and declared and declared.keys() & {"max_length", "names"}:
        return declared
    elif column.encoding != "raw":
        return {"type": column.encoding.capitalize(), "shape": list(shape)}
    if "image_size" in conversion.options and is_image(np.dtype(dtype), shape, least=1):
        return spaces.box(shape, dtype, low=0, high=255)
    if conversion.options.get("discrete") is False and seen:
        seen, declared = None, declared if declared and declared["type"] == "Box" else None
    if declared is not None and (declared["type"] != "Box" or not conversion.options.get("discrete") or not seen):
        if _fits(declared, shape, seen):
            return {**declared, "dtype": dtype} if declared["type"] == "Box" else declared
        conversion.warn(
            f"{dotted(key)} is declared as {spaces.summary(declared)}, which the data does not fit. "
            "Its space was taken from the data."
        )
    if seen is None:
        return spaces.box(shape, dtype)
    start = min(0, seen[0])
    conversion.note(f"{dotted(key)} was taken to be discrete, with the values {start} to {seen[1]}.")
    return {**spaces.discrete(seen[1] - start + 1, start=start), "inferred": True}


def _fits(declared: Space, shape: tuple[int, ...], seen: tuple[int, int] | None) -> bool:
    if declared["type"] in ("Dict", "Tuple", "Text") or spaces.shape_of(declared) != shape:
        return False
    if declared["type"] == "Discrete" and seen:
        return bool(declared["start"] <= seen[0] and seen[1] < declared["start"] + declared["n"])
    return True
