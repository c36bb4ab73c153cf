"""`.npy` and `.npz` from bytes, with object arrays read by the allow-list unpickler."""

import io
import math
import threading
import zipfile
from functools import lru_cache
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from rlhub.core.limits import check_expansion
from rlhub.core.pickles import load_pickle
from rlhub.core.trees import Array
from rlhub.errors import DamagedFileError

from .zips import ZIP_ERRORS, read_member

NPY_MAGIC = b"\x93NUMPY"
Header = tuple[tuple[int, ...], bool, np.dtype[Any]]

_LONGEST_HEADER = 1 << 16
# NumPy reads a header with `ast`, which in Python 3.11 fails now and then if two threads are in it.
_PARSING = threading.Lock()


@lru_cache(maxsize=256)
def _parsed(header: bytes, major: int) -> Header:
    parse = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    with _PARSING:
        return parse(io.BytesIO(header))


def read_header(stream: IO[bytes]) -> Header:
    """The shape, Fortran order and dtype of the `.npy` that starts here."""
    try:
        major, _ = npy_format.read_magic(stream)
        length = stream.read(2 if major == 1 else 4)
        return _parsed(length + stream.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER)), major)
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        raise DamagedFileError(f"it is not a whole .npy file ({error})") from error


def load_npy(data: bytes) -> Array:
    """The array in a `.npy` file, read-only and without a copy."""
    stream = io.BytesIO(data)
    shape, fortran, dtype = read_header(stream)
    if dtype.hasobject:
        array = load_pickle(data, offset=stream.tell())
        if not isinstance(array, np.ndarray):
            raise DamagedFileError(f"its pickle holds a {type(array).__name__} where an array should be")
        return array
    try:
        flat = np.frombuffer(data, dtype, math.prod(shape), stream.tell())
        return flat.reshape(shape, order="F" if fortran else "C")
    except (ValueError, OverflowError) as error:
        raise DamagedFileError(f"it is too short for an array of {dtype} {shape}") from error


def load_npz(data: bytes) -> dict[str, Array]:
    """Every array in a `.npz` file."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_expansion("it", sum(entry.file_size for entry in archive.infolist()), len(data))
            return {name.removesuffix(".npy"): load_npy(read_member(archive, name)) for name in archive.namelist()}
    except (*ZIP_ERRORS, ValueError, OSError) as error:
        raise DamagedFileError(f"it is not a whole .npz file ({error})") from error
