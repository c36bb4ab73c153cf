"""Nested fields: flattening them to leaves, and naming the leaves."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rlhub.core.limits import check_nesting
from rlhub.errors import ArgumentTypeError, FormatError

Array: TypeAlias = NDArray[Any]
Key: TypeAlias = tuple[str, ...]
KeyLike: TypeAlias = str | tuple[str, ...]
Leaves: TypeAlias = dict[Key, Array]
Tree: TypeAlias = Any
"""An array, or a dict or tuple of trees."""


class Deferred:
    """The base of objects that stand for a row of a field, until the writer resolves them."""

    __slots__ = ()


def dotted(key: KeyLike) -> str:
    return key if isinstance(key, str) else ".".join(key)


def covers(name: KeyLike, key: Key) -> bool:
    """Whether `name` is `key` or a group above it. Dots mean nesting, and also match dots in a name."""
    if isinstance(name, str):
        return f"{dotted(key)}.".startswith(f"{name}.")
    return key[: len(name)] == name


def names_of(key: Key) -> set[KeyLike]:
    """Every name that covers `key`. Looking these up spares trying each of many names on each of many keys."""
    words = dotted(key).split(".")
    groups: set[KeyLike] = {key[:depth] for depth in range(len(key) + 1)}
    return groups | {".".join(words[:depth]) for depth in range(1, len(words) + 1)}


def keys_by_name(keys: Iterable[Key]) -> dict[KeyLike, list[Key]]:
    """For each name that covers any of these keys, those that it covers, in their order."""
    found: dict[KeyLike, list[Key]] = {}
    for key in keys:
        for name in names_of(key):
            found.setdefault(name, []).append(key)
    return found


def is_key(name: object) -> bool:
    """Whether a user's value has the type of a field's name."""
    return isinstance(name, str) or (isinstance(name, tuple | list) and all(isinstance(part, str) for part in name))


def key_list(keys: str | Iterable[KeyLike]) -> list[KeyLike]:
    """What a user passed as `keys=`, as a list."""
    names: list[Any] = list(keys) if np.iterable(keys) and not isinstance(keys, str) else [keys]
    if not names or not all(is_key(name) and name for name in names):
        raise ArgumentTypeError(f'keys must name one or more fields, such as ["observation"], not {keys!r:.200}.')
    return [name if isinstance(name, str) else tuple(name) for name in names]


def flatten(tree: Tree, prefix: Key) -> dict[Key, Any]:
    """The leaves of `tree`, untouched. Tuple members are named 0, 1 and so on."""
    if isinstance(tree, np.ndarray) and tree.dtype.kind not in "OV":
        return {prefix: tree}
    leaves: dict[Key, Any] = {}
    waiting, visited = [(prefix, tree)], 0
    while waiting:
        key, node = waiting.pop()
        check_nesting(dotted(key[:3]), len(key), visited := visited + 1)
        children = _children(node, key)
        if children is None:
            leaves |= {} if node is None else {key: node}
        elif len({str(name) for name in children}) < len(children):
            raise FormatError(f"{dotted(key)} has two fields whose names read the same. Rename one.")
        else:
            waiting += reversed([((*key, str(name)), child) for name, child in children.items()])
    return leaves


def _children(tree: Tree, prefix: Key) -> Mapping[Any, Tree] | None:
    if isinstance(tree, Mapping):
        return dict(tree.items())
    if isinstance(tree, tuple):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if isinstance(tree, np.ndarray) and tree.dtype.names:
        return {name: tree[name] for name in tree.dtype.names}
    is_rows = isinstance(tree, list) or (isinstance(tree, np.ndarray) and tree.ndim == 1)
    if is_rows and len(tree) and all(isinstance(row, Mapping) for row in tree):
        # One dict for each step, as an environment returns them. A gap becomes None, which no leaf takes.
        names = dict.fromkeys(name for row in tree for name in row)
        return {name: [row.get(name) for row in tree] for name in names}
    return None


def nest(leaves: Mapping[Key, Any]) -> dict[str, Any]:
    """The inverse of `flatten`, with dicts throughout."""
    root: dict[str, Any] = {}
    for (*groups, name), value in leaves.items():
        node = root
        for group in groups:
            node = node.setdefault(group, {})
        node[name] = value
    return root


def as_leaf(value: Any, key: Key) -> Array:
    """`value` as an array that a store can hold: numbers in native byte order, or objects of str or bytes."""
    if hasattr(value, "detach"):
        # NumPy has no bfloat16.
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)
    if hasattr(value, "filled") and np.ma.is_masked(value):
        raise FormatError(f"{dotted(key)} has masked values, which are no data. Replace them with .filled(VALUE)")
    try:
        array = np.asarray(value)
        if array.dtype.kind in "OUST":
            # Straight from the value: NumPy's own strings drop trailing NULs and turn numbers into text.
            array = np.array(value, dtype=object)
            found_types = set(map(type, array.flat))
            if any(all(issubclass(own, kind) for own in found_types) for kind in (str, bytes, Deferred)):
                return array
            array = np.array(array.tolist())
    except (ValueError, TypeError) as error:
        raise FormatError(f"{dotted(key)} is not one array: its rows differ in shape or type") from error
    largest = 16 if array.dtype.kind == "c" else 8
    if array.dtype.kind not in "biufc" or array.dtype.itemsize > largest:
        found = "gaps or values of mixed types" if array.dtype.kind in "OUS" else f"dtype {array.dtype}"
        raise FormatError(f"{dotted(key)} has {found}; a field holds numbers, text or bytes")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def cast_exactly(values: Array, dtype: Any) -> Array | None:
    """`values` in another dtype, or None if that would change any of them."""
    if values.dtype == dtype:
        return values
    if values.dtype.kind not in "biuf":
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
        same = cast == values
        if not np.can_cast(dtype, values.dtype):
            # A comparison in float64 cannot tell large integers apart.
            same &= cast.astype(values.dtype) == values
    return cast if same.all() or (same | ((values != values) & (cast != cast))).all() else None


def starts_of(lengths: Array | Sequence[int]) -> Array:
    """The first row of each run, for runs of these lengths laid end to end."""
    return np.cumsum(lengths, dtype=np.int64) - lengths


def aligned_bytes(size: int) -> Array:
    """Memory on a cache line. Long copies into NumPy's own, 16 bytes past one, take 5 times as long on Zen 3."""
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]
