import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rlhub.converters._common.arrow import list_items, to_numpy

from rlhub.errors import FormatError

numbers = st.integers(-100, 100)
KINDS = {
    pa.list_(pa.int8()): st.lists(numbers, max_size=3),
    pa.large_list(pa.int8()): st.lists(numbers, max_size=3),
    pa.list_(pa.int8(), 2): st.lists(numbers, min_size=2, max_size=2),
}


@pytest.mark.parametrize("kind", KINDS, ids=str)
@given(data=st.data())
def test_any_slice_has_only_its_own_items(kind, data):
    rows = data.draw(st.lists(st.none() | KINDS[kind], max_size=8))
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, len(rows))] * 2)))
    items, lengths = list_items(pa.array(rows, kind)[start:stop])
    assert items.to_pylist() == [item for row in rows[start:stop] for item in row or ()]
    assert lengths.tolist() == [len(row or ()) for row in rows[start:stop]]


def test_each_level_of_lists_is_an_axis():
    rows = [[[1]], [[1, 2], [3, 4], [5, 6]], [[7, 8], [9, 10], [11, 12]], [[1, 2], [3, 4], [5]], [[1, None]]]
    column = pa.array(rows, pa.large_list(pa.list_(pa.int8())))
    values = to_numpy(column[1:3], "grid")
    assert (values.dtype, values.tolist()) == ("int8", rows[1:3])
    with pytest.raises(FormatError, match="grid has lists of 1 to 2 values"):
        to_numpy(column[1:4], "grid")
    with pytest.raises(FormatError, match="grid has gaps"):
        to_numpy(column[4:], "grid")
