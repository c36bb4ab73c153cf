"""The `tf.train.Example` message, parsed by protobuf and given as NumPy arrays."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from rlhub.core.trees import Array
from rlhub.errors import FormatError

_MALFORMED = "the record is not a tf.train.Example"
# Each message's fields, numbered from 1. A type in capitals is a scalar. Unlike in TensorFlow's schema, an entry's
# value is bytes, so that a feature which is not wanted is never parsed.
_SCHEMA = {
    "Example": ["optional Features features"],
    "Features": ["repeated Entry entries"],
    "Entry": ["optional BYTES key", "optional BYTES value"],
    "Feature": ["optional BytesList bytes_list", "optional FloatList float_list", "optional Int64List int64_list"],
    "BytesList": ["repeated BYTES value"],
    "FloatList": ["repeated FLOAT value"],
    "Int64List": ["repeated INT64 value"],
}
# The tag and the length of `features`, of its first entry, and of that entry's key.
_OPENING = re.compile(rb"(?:\n([\x80-\xff]{0,9}[\0-\x7f])){3}")


@cache
def _message_classes() -> dict[str, Any]:
    """The classes, in a pool of their own, which cannot clash with TensorFlow's."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file: Any = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, (label, kind, field) in enumerate(map(str.split, fields), start=1):
            typed = {"type": f"TYPE_{kind}"} if kind.isupper() else {"type_name": kind}
            message.field.add(name=field, number=number, label=f"LABEL_{label.upper()}", **typed)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


def _parse(message: str, data: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return _message_classes()[message].FromString(data)
    except DecodeError as error:
        raise FormatError(_MALFORMED) from error


def _floats(float_list: Any) -> Array:
    # Packed, the floats are the message's last bytes. That keeps every bit, and makes no Python object for each.
    float_list.DiscardUnknownFields()
    packed = float_list.SerializeToString()
    return np.frombuffer(packed, "<f4", offset=len(packed) - 4 * len(float_list.value))


class Example(Mapping[str, Array]):
    """Flat arrays by key: float32, int64 or objects of bytes. A list is decoded only when it is asked for."""

    def __init__(self, data: bytes) -> None:
        entries = _parse("Example", data).features.entries
        self._entries = {entry.key.decode(errors="replace"): entry for entry in entries}

    def __getitem__(self, key: str) -> Array:
        data = self._entries[key].value
        if not data:
            return np.empty(0, np.float32)
        feature = _parse("Feature", data)
        if feature.HasField("bytes_list"):
            return np.fromiter(feature.bytes_list.value, object)
        if feature.HasField("float_list"):
            return _floats(feature.float_list)
        if feature.HasField("int64_list"):
            return np.array(feature.int64_list.value, np.int64)
        raise FormatError(_MALFORMED)

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def first_key(start: bytes) -> str | None:
    """The first key of an Example of which only the start is at hand. protobuf parses only whole messages."""
    if (opening := _OPENING.match(start)) is None:
        return None
    length = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(opening[1]))
    return start[opening.end() : opening.end() + length].decode(errors="replace")
