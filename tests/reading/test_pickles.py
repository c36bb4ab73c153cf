import collections
import pickle

import numpy as np
import pytest

from rlhub.core.pickles import load_pickle
from rlhub.errors import DamagedFileError, FormatError

ARRAYS = [
    np.arange(6, dtype=">f4").reshape(2, 3),
    np.asfortranarray(np.arange(6).reshape(2, 3)),
    np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
    np.array(["é", "bc"]),
    np.array(True),
    np.arange(1001.0),
    np.asfortranarray(np.arange(90_000).reshape(300, 300)),
    np.array([b"x" * 5000, None], object),
    np.empty((0, 3), np.float16),
    np.float32(1.5),
    np.array([[1, "a"], [None, 2.0]], object),
    np.asfortranarray(np.array([[1, "a"], [None, 2.0]], object)),
]


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_and_containers_come_back_as_pickle_gives_them(protocol):
    data = pickle.dumps(collections.OrderedDict(arrays=ARRAYS, more=({1}, collections.deque([b"x"]))), protocol)
    ours, theirs = load_pickle(data), pickle.loads(data)
    for found, expected in zip(ours["arrays"], theirs["arrays"], strict=True):
        assert np.array_equal(found, expected)
        assert found.dtype.name == expected.dtype.name
    assert ours["more"] == ({1}, [b"x"])


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize(
    "value",
    [Calls(print, ("ran",)), Calls(np.ndarray, ((1,), "O", bytes(8))), np.zeros(1, "i4,O"), Calls(np.load, ("x",))],
    ids=["builtin", "bytes as objects", "structured", "numpy function"],
)
def test_anything_else_is_refused(value, capsys):
    with pytest.raises(FormatError, match="its pickle"):
        load_pickle(pickle.dumps(value))
    assert not capsys.readouterr().out


def test_a_cut_pickle_a_cycle_and_a_wrong_shape_are_errors():
    cycle = []
    cycle.append(cycle)
    rebuild, arguments, state = np.zeros(2).__reduce__()
    too_large = Calls(rebuild, arguments, (state[0], (10**12,), *state[2:]))
    for data in (pickle.dumps(ARRAYS)[:-20], pickle.dumps(cycle), pickle.dumps(too_large)):
        with pytest.raises(DamagedFileError):
            load_pickle(data)


def test_shared_parts_stay_shared():
    tree = [0]
    for _ in range(10):
        tree = [tree, tree]
    loaded = load_pickle(pickle.dumps(tree))
    assert loaded[0] is loaded[1]


@pytest.mark.parametrize("protocol", range(3, 6))
def test_large_arrays_are_not_copied_and_large_bytes_stay_bytes(protocol):
    blob = b"\x97\x95" * 5000
    data = pickle.dumps({"frames": np.ones(100_000, np.uint8), blob: [blob, {blob}]}, protocol)
    loaded = load_pickle(data)
    assert np.shares_memory(loaded.pop("frames"), np.frombuffer(data, np.uint8))
    ((key, (value, (member,))),) = loaded.items()
    assert [(type(found), found) for found in (key, value, member)] == [(bytes, blob)] * 3


def test_arrays_out_of_band_are_refused():
    with pytest.raises(FormatError, match="out of band"):
        load_pickle(pickle.dumps([np.ones(3), bytes(5000)], 5, buffer_callback=lambda _: False))
