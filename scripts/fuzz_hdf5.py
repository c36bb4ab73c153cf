"""A fuzzer's input as edits to an HDF5 file's tree. Changed bytes would only try the HDF5 library."""

import io
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

MAGIC = b"\x89HDF"
_MOST_EDITS = 8
_DTYPES = ("?", "u1", "i1", ">i4", "u8", "f2", ">f8", "c8", "S3", "V2", "i4,f4")
_ODD_VALUES = (0, 1, -1, 2, 0.5, 2**31, 2**62, np.nan, np.inf, "", "{}", "[1]", '{"a": null}', "../x", [], [1, 2])

_ARRAY_EDITS: tuple[Callable[[np.ndarray, int], Any], ...] = (
    lambda values, number: values[:number],
    lambda values, number: values[..., :number],
    lambda values, number: np.repeat(values, number % 4, axis=0),
    lambda values, number: np.roll(values, number),
    lambda values, number: np.expand_dims(values, number % (values.ndim + 1)),
    lambda values, number: values.flat[number],
    lambda values, number: values.astype(_DTYPES[number % len(_DTYPES)]),
    lambda values, number: np.full(values.shape, _odd(number)),
    lambda values, number: np.where(np.arange(values.size).reshape(values.shape) == number >> 4, _odd(number), values),
    lambda values, _: h5py.Empty(values.dtype),
    lambda _, number: _odd(number),
)


def _odd(number: int) -> Any:
    return _ODD_VALUES[number % len(_ODD_VALUES)]


def edited(original: bytes, edits: bytes) -> bytes:
    """Each three bytes pick a node, what to do to it, and a number to do it with."""
    content = io.BytesIO(original)
    with h5py.File(content, "r+") as file:
        names = ["/"]
        file.visit(names.append)
        for node, kind, number in itertools.islice(zip(*[iter(edits)] * 3, strict=False), _MOST_EDITS):
            with suppress(Exception):  # Many edits do not fit their node, or find it gone.
                _edit(file, names[node % len(names)], kind, number, names[number % len(names)])
    return content.getvalue()


def _edit(file: h5py.File, name: str, kind: int, number: int, other: str) -> None:
    node = file[name]
    match kind % (7 + len(_ARRAY_EDITS)):
        case 0:
            del file[name]
        case 1:
            del node.attrs[list(node.attrs)[number % len(node.attrs)]]
        case 2:
            node.attrs[list(node.attrs)[(number >> 4) % len(node.attrs)]] = _odd(number)
        case 3:  # A hard link, which may make a cycle.
            del file[name]
            file[name] = file[other]
        case 4:
            del file[name]
            file.create_group(name)
        case 5:
            file.move(name, f"{other}_{number}")
        case 6:  # A size that is only declared.
            shape, dtype = list(node.shape), node.dtype
            shape[number % len(shape)] = 2**40
            del file[name]
            file.create_dataset(name, shape, dtype, chunks=True)
        case edit:
            values = _ARRAY_EDITS[edit - 7](np.asarray(node[()]), number)
            del file[name]
            file[name] = values
