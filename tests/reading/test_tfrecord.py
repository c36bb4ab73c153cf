import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rlhub.converters._common.tf_example import Example
from rlhub.converters._common.tfrecord import leading_key, records

from benchmarks.writers.tfrecords import example_bytes, framed
from rlhub.errors import DamagedFileError, FormatError

ABC = bytes.fromhex("0300000000000000 b099490e 616263 6e57f121")


def read(data, size=7):
    return list(records((data[start : start + size] for start in range(0, len(data), size)), "shard"))


def nested(*tags, value):
    for tag in reversed(tags):
        value = bytes([tag, len(value)]) + value
    return value


def test_the_known_record():
    assert framed(b"abc") == ABC
    assert read(ABC * 2) == [(b"abc", 0x21F1576E)] * 2


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_plain_and_gzip_streams(pack):
    payloads = [example_bytes({"n": np.arange(count)}) for count in (1, 300, 2)]
    data = pack(b"".join(map(framed, payloads)))
    assert [len(record.example()["n"]) for record in read(data)] == [1, 300, 2]
    assert leading_key(data) == "n"
    assert read(pack(b"")) == []


@pytest.mark.parametrize("mark", [b"\x1f\x8b\x08", b"BZh"])
def test_a_length_that_looks_like_a_compressors_mark(mark):
    data = framed(bytes(int.from_bytes(mark, "little")))
    assert data.startswith(mark)
    assert [len(record.payload) + 16 for record in read(data, 1 << 18)] == [len(data)]


def test_every_cut_and_every_changed_byte_is_found():
    data = framed(example_bytes({"a": np.arange(3), "b": [b"text"]}))
    for position in range(1, len(data)):
        with pytest.raises(DamagedFileError, match="shard is cut short in record 1"):
            read(data + data[:position])
    for position in range(len(data)):
        changed = data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]
        with pytest.raises(DamagedFileError, match="corrupt"):
            read(changed)[0].example()


def test_a_huge_declared_length_allocates_nothing():
    length = framed(struct.pack("<Q", 2**62))[12:]
    with pytest.raises(DamagedFileError, match="cut short"):
        read(length + b"little")


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300), min_size=1),
    st.lists(st.floats(width=32), min_size=1),
    st.lists(st.binary(max_size=200), min_size=1),
)
def test_lists_are_what_protobuf_wrote(integers, floats, strings):
    example = Example(example_bytes({"i": np.array(integers), "f": np.array(floats), "é/s": strings}))
    assert list(example) == ["i", "f", "é/s"]
    assert example["i"].tolist() == integers
    np.testing.assert_array_equal(example["f"], np.array(floats, np.float32), strict=True)
    assert example["é/s"].tolist() == strings


def test_unpacked_numbers_unknown_fields_and_empty_features():
    key = nested(0x0A, value=b"k")
    integers = nested(0x12, 0x1A, value=b"\x08\x01\x08\xac\x02\x0a\x02\x03\x04\x10\x09")
    floats = nested(0x12, 0x12, value=b"\x0d" + struct.pack("<f", 1.5))
    assert Example(nested(0x0A, 0x0A, value=integers + key))["k"].tolist() == [1, 300, 3, 4]
    assert Example(nested(0x0A, 0x0A, value=key + floats))["k"].tolist() == [1.5]
    assert Example(nested(0x0A, 0x0A, value=key))["k"].size == 0


def test_floats_keep_every_bit_and_a_long_key_is_found():
    bits = struct.pack("<3I", 0x7FA00001, 0x80000000, 1)  # A signalling NaN, -0.0 and the smallest number.
    floats = nested(0x12, 0x12, value=nested(0x0A, value=bits) + b"\x10\x09")
    assert Example(nested(0x0A, 0x0A, value=nested(0x0A, value=b"k") + floats))["k"].tobytes() == bits
    assert leading_key(framed(example_bytes({"k" * 200: np.arange(999)}))[:300]) == "k" * 200


@pytest.mark.parametrize("data", [b"\x01\x80", b"\x80" * 10 + b"\x01"])
def test_broken_varints(data):
    with pytest.raises(FormatError, match=r"not a tf\.train\.Example"):
        Example(nested(0x0A, 0x0A, value=nested(0x0A, value=b"k") + nested(0x12, 0x1A, 0x0A, value=data)))["k"]


@pytest.mark.parametrize("data", [b"\x0a\x05\x0a", b"\x0a", b"\x0f", b"\x0a\x02\x0a\x7f"])
def test_other_messages_are_refused(data):
    with pytest.raises(FormatError, match=r"not a tf\.train\.Example"):
        Example(data)


@pytest.mark.parametrize("head", [b"", b"a,b\n1,2\n" * 9, gzip.compress(b"x" * 99, mtime=0), ABC, bytes(99)])
def test_other_files_have_no_leading_key(head):
    assert leading_key(head) is None
