"""The `tf.train.Example` message, read straight from protobuf's wire format."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from rlhub.core.trees import Array
from rlhub.errors import FormatError

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3
_LONGEST_VARINT = 10


def _malformed() -> FormatError:
    return FormatError("the record is not a tf.train.Example")


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """The number that starts here, and the position after it."""
    if position < len(data) and data[position] < 0x80:
        return data[position], position + 1
    value = 0
    for count, byte in enumerate(data[position : position + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise _malformed()


def _fields(data: bytes, position: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each field of the message between two positions: its number, and where its value starts and stops."""
    while position < end:
        tag, start = _varint(data, position)
        if tag & 7 == _DELIMITED:
            size, start = _varint(data, start)
            position = start + size
        elif tag & 7 == _VARINT:
            position = _varint(data, start)[1]
        elif tag & 7 in _FIXED_SIZES:
            position = start + _FIXED_SIZES[tag & 7]
        else:
            raise _malformed()
        if position > end:
            raise _malformed()
        yield tag >> 3, start, position


def decode_varints(data: bytes) -> Array:
    """Varints laid end to end, as int64."""
    octets = np.frombuffer(data, np.uint8)
    if data.isascii():  # No byte has its top bit set, so each is a whole number.
        return octets.astype(np.int64)
    is_last = octets < 0x80
    if not is_last[-1]:
        raise _malformed()
    # From each number's last and most significant byte backwards, with fewer numbers left in each round.
    positions = np.flatnonzero(is_last)
    values = octets[positions].astype(np.uint64)
    longer = np.flatnonzero(~is_last[positions - 1])
    positions = positions[longer] - 1
    for _ in range(_LONGEST_VARINT - 1):
        values[longer] = values[longer] << np.uint64(7) | octets[positions] & 0x7F
        goes_on = ~is_last[positions - 1]
        longer, positions = longer[goes_on], positions[goes_on] - 1
        if not len(longer):
            return values.view(np.int64)
    raise _malformed()


class Example(Mapping[str, Array]):
    """Flat arrays by key: float32, int64 or objects of bytes. A list is decoded only when it is asked for."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._spans: dict[str, tuple[int, int]] = {}
        for features in self._values(0, len(data)):
            for entry in self._values(*features):
                parts = {number: (start, stop) for number, start, stop in _fields(data, *entry)}
                key = data[slice(*parts.get(1, (0, 0)))].decode(errors="replace")
                self._spans[key] = parts.get(2, (0, 0))

    def _values(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Where a message has its field 1, in which all of these messages keep what they repeat."""
        return [(first, last) for number, first, last in _fields(self._data, start, stop) if number == 1]

    def __getitem__(self, key: str) -> Array:
        for kind, start, stop in _fields(self._data, *self._spans[key]):
            # Numbers are the same bytes whether they are packed into one value or each in its own.
            values = [self._data[first:last] for first, last in self._values(start, stop)]
            if kind == _BYTES_LIST:
                return np.fromiter(values, object, len(values))
            if kind == _INT64_LIST:
                return decode_varints(b"".join(values))
            if kind == _FLOAT_LIST and sum(map(len, values)) % 4 == 0:
                return np.frombuffer(b"".join(values), "<f4")
            raise _malformed()
        return np.empty(0, np.float32)

    def __contains__(self, key: object) -> bool:
        return key in self._spans

    def __iter__(self) -> Iterator[str]:
        return iter(self._spans)

    def __len__(self) -> int:
        return len(self._spans)


def first_key(start: bytes) -> str | None:
    """The first key of an Example of which only the start is at hand."""
    position = size = 0
    with suppress(FormatError):
        for _ in ("features", "entry", "key"):
            if start[position : position + 1] != b"\n":
                return None
            size, position = _varint(start, position + 1)
        return start[position : position + size].decode(errors="replace")
    return None
