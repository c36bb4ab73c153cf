"""TFRecord files by way of protobuf."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

_LISTS = (("bytes_list", "BYTES"), ("float_list", "FLOAT"), ("int64_list", "INT64"))


def _example_class() -> Any:
    def message(name: str, *fields: tuple[str, str, str]) -> str:
        listed = (
            f'field {{ name: "{field}" number: {number} label: LABEL_{label} {kind} }}'
            for number, (field, label, kind) in enumerate(fields, 1)
        )
        return f'message_type {{ name: "{name}" {" ".join(listed)} }}'

    messages = [
        *(message(kind, ("value", "REPEATED", f"type: TYPE_{kind}")) for _, kind in _LISTS),
        message("Feature", *((name, "OPTIONAL", f'type_name: "{kind}"') for name, kind in _LISTS)),
        message("Entry", ("key", "OPTIONAL", "type: TYPE_STRING"), ("value", "OPTIONAL", 'type_name: "Feature"')),
        message("Features", ("feature", "REPEATED", 'type_name: "Entry"')),
        message("Example", ("features", "OPTIONAL", 'type_name: "Features"')),
    ]
    file = text_format.Parse(
        f'name: "example" syntax: "proto3" {" ".join(messages)}', descriptor_pb2.FileDescriptorProto()
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


_Example = _example_class()


def example_bytes(lists: Mapping[str, Any]) -> bytes:
    """Each value is a list of bytes, or an array of numbers."""
    example = _Example()
    for key, values in lists.items():
        feature = example.features.feature.add(key=key).value
        if isinstance(values, list) and all(isinstance(value, bytes) for value in values):
            feature.bytes_list.value.extend(values)
        elif (flat := np.ravel(values)).dtype.kind == "f":
            feature.float_list.value.extend(flat.tolist())
        else:
            feature.int64_list.value.extend(flat.astype(np.int64).tolist())
    serialised: bytes = example.SerializeToString()
    return serialised


def framed(payload: bytes) -> bytes:
    def checked(data: bytes) -> bytes:
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(payload))) + checked(payload)


def shard_bytes(examples: Iterable[Mapping[str, Any]]) -> bytes:
    return b"".join(framed(example_bytes(lists)) for lists in examples)


def read_shard(data: bytes) -> Iterator[dict[str, Any]]:
    """The inverse of `shard_bytes`, with flat arrays. It checks nothing."""
    position = 0
    while position < len(data):
        (size,) = struct.unpack_from("<Q", data, position)
        lists: dict[str, Any] = {}
        for entry in _Example.FromString(data[position + 12 : position + 12 + size]).features.feature:
            for (name, _), dtype in zip(_LISTS, (None, np.float32, np.int64), strict=True):
                if values := getattr(entry.value, name).value:
                    lists[entry.key] = np.array(values, dtype) if dtype else list(values)
        yield lists
        position += size + 16
