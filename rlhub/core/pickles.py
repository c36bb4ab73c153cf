"""An unpickler that can build only NumPy arrays and plain containers.

NumPy's own constructors are never handed to the pickle: `ndarray` and `dtype.__setstate__` can be made to
treat raw bytes as object pointers. The pickle builds inert records, and they become arrays afterwards.
"""

import io
import pickle
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rlhub.core.limits import check_expansion
from rlhub.core.pickle_opcodes import checked_program
from rlhub.errors import DamagedFileError, FormatError

_PLAIN_DTYPE = re.compile(r"[<>|=]?[biufcSUO]\d*")


class _Record:
    """A NumPy object as the pickle describes it: constructor arguments, then perhaps a state."""

    __slots__ = ("arguments", "build", "state")

    def __init__(self, build: Callable[..., Any], *arguments: Any) -> None:
        self.build, self.arguments, self.state = build, arguments, None

    def __setstate__(self, state: Any) -> None:
        self.state = state


_CONTAINERS = (dict, list, tuple, set, frozenset)
_NESTED = (_Record, memoryview, *_CONTAINERS)


def _dtype(state: Any, code: str, *_flags: Any) -> np.dtype[Any]:
    if not _PLAIN_DTYPE.fullmatch(code):
        raise FormatError(f"its pickle holds arrays of dtype {code!r}, which rlhub does not read")
    return np.dtype(code).newbyteorder(state[1]) if state else np.dtype(code)


def _from_buffer(_state: Any, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    # frombuffer refuses object dtypes, and reshape refuses a shape that the bytes do not fill.
    flat = np.frombuffer(data, dtype) if len(data) else np.empty(0, dtype)
    return flat.reshape(shape).transpose(axes) if axes else flat.reshape(shape, order=order)


def _array(state: Any, *_placeholder: Any) -> Any:
    shape, dtype, fortran, data = state[-4:]
    if not dtype.hasobject:
        return _from_buffer(None, _bytes(data), dtype, shape, "F" if fortran else "C")
    return np.fromiter(data, object, len(data)).reshape(shape)


def _scalar(_state: Any, dtype: Any, data: Any) -> Any:
    return np.frombuffer(_bytes(data), dtype)[0] if dtype.itemsize else dtype.type()


def _bytes(data: Any = b"", _encoding: Any = None) -> bytes | bytearray | memoryview:
    # Pickles of protocol 2 and below spell bytes as Latin-1 text.
    if isinstance(data, str):
        return data.encode("latin1")
    if isinstance(data, bytes | bytearray | memoryview):
        return data
    raise TypeError(f"expected bytes, not {type(data).__name__}")


def _not_callable(*_arguments: Any) -> None:
    raise FormatError("its pickle calls numpy.ndarray directly, which no saved array does")


_ALLOWED: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "ndarray"): _not_callable,
    ("numpy", "dtype"): partial(_Record, _dtype),
    ("numpy.core.multiarray", "_reconstruct"): partial(_Record, _array),
    ("numpy.core.multiarray", "scalar"): partial(_Record, _scalar),
    ("numpy.core.numeric", "_frombuffer"): partial(_Record, _from_buffer),
    ("_codecs", "encode"): _bytes,
    ("builtins", "bytes"): _bytes,
    ("builtins", "bytearray"): _bytes,
    ("builtins", "set"): set,
    ("builtins", "frozenset"): frozenset,
    ("builtins", "list"): list,
    ("builtins", "dict"): dict,
    ("collections", "OrderedDict"): dict,
    ("collections", "deque"): lambda items=(), _longest=None: list(items),
    ("collections", "defaultdict"): lambda _factory=None: {},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        spelling = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if (spelling, name) not in _ALLOWED:
            raise FormatError(
                f"its pickle asks for {module}.{name}, which could run code, so it was refused. "
                "rlhub reads only arrays and plain containers from pickles"
            )
        allowed = _ALLOWED[spelling, name]
        # A fresh function, because a pickle can set attributes on whatever it is given.
        return lambda *arguments: allowed(*arguments)


class _Resolver:
    """Turns records into arrays. Shared parts stay shared, and are weighed, since reading will repeat them."""

    def __init__(self, pickle_bytes: int) -> None:
        self._pickle_bytes, self._repeated_bytes = pickle_bytes, 0
        self._done: dict[int, Any] = {}
        self._weights: dict[int, int] = {}
        self._viewed: set[int] = set()

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, _NESTED):
            return value
        if id(value) in self._done:
            built = self._done[id(value)]
            self._repeat(self._weight(built))
            return built
        if isinstance(value, _Record):
            built = value.build(self._parts(value.state), *self._parts(value.arguments))
        elif isinstance(value, memoryview):
            built = bytes(value)
        elif isinstance(value, dict):
            built = {self(name): self(item) for name, item in value.items()}
        else:
            built = type(value)(map(self, value))
        self._done[id(value)] = built
        return built

    def _parts(self, parts: Any) -> Any:
        """A record's arguments or state. An array's bytes stay a view of the pickle."""
        if not isinstance(parts, tuple):
            return self(parts)
        return [self._weighed(part) if isinstance(part, memoryview) else self(part) for part in parts]

    def _weighed(self, view: memoryview) -> Any:
        if id(view) in self._viewed:
            self._repeat(len(view))
        self._viewed.add(id(view))
        return view

    def _repeat(self, size: int) -> None:
        self._repeated_bytes += size
        check_expansion("its pickle", self._repeated_bytes, self._pickle_bytes)

    def _weight(self, built: Any) -> int:
        if isinstance(built, np.ndarray):
            return sum(map(self._weight, built.flat)) if built.dtype.hasobject else built.nbytes
        if not isinstance(built, _CONTAINERS):
            return len(built) if isinstance(built, bytes) else 8
        if id(built) not in self._weights:
            self._weights[id(built)] = 8 + sum(map(self._weight, built.values() if isinstance(built, dict) else built))
        return self._weights[id(built)]


def load_pickle(data: bytes, *, offset: int = 0) -> Any:
    """Read a pickle of NumPy arrays and plain containers, and run no code from it.

    Args:
        data: The bytes of a pickle of any protocol.
        offset: Where in `data` the pickle starts.

    Returns:
        The pickled value. Treat its arrays as read-only, since they may be views of `data`. An `OrderedDict` or a
        `defaultdict` comes as a dict, and a `deque` as a list.

    Raises:
        FormatError: The pickle names any other class or function.
        DamagedFileError: It is cut short or corrupt.
        LimitError: It repeats its parts beyond the limit on expansion.

    Example:
        >>> import pickle
        >>> import numpy as np
        >>> from rlhub.plugin import load_pickle
        >>> load_pickle(pickle.dumps({"rewards": np.ones(2)}))
        {'rewards': array([1., 1.])}
    """
    try:
        program, buffers = checked_program(data, offset)
        stream = io.BufferedReader(io.BytesIO(program), 1 << 16)  # Without `peek`, each opcode would be a call.
        return _Resolver(len(data))(_Unpickler(stream, encoding="latin1", buffers=buffers).load())
    except FormatError:
        raise
    except Exception as error:  # A broken pickle can raise almost anything.
        raise DamagedFileError(f"its pickle is cut short or corrupt ({error!r})") from error
