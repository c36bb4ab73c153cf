import gc
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rlhub.converters._common.npy import lazy_npz, load_npy

from rlhub.core.source import LocalSource
from rlhub.errors import DamagedFileError

from support.files import npy_bytes, written, zip_bytes

ROWS = np.arange(6000.0).reshape(1000, 3, 2)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_slices_equal_numpys_in_any_order(tmp_path, save):
    arrays = {"plain": ROWS, "fortran": np.asfortranarray(ROWS), "objects": np.array([{"n": n} for n in range(1000)])}
    save(tmp_path / "a.npz", scalar=3, **arrays)
    with lazy_npz(LocalSource(tmp_path / "a.npz")) as members:
        assert members["scalar"][()] == 3
        for name, values in arrays.items():
            assert (len(members[name]), members[name].shape) == (1000, values.shape)
            for rows in (slice(10), slice(10, 500), slice(3, 7), slice(5, 5), slice(900, 2000), slice(0, 9, 2), ()):
                np.testing.assert_array_equal(members[name][rows], values[rows], strict=True)


def test_a_member_shorter_than_its_header_says_is_refused(tmp_path):
    source = LocalSource(written(tmp_path / "a.npz", zip_bytes({"rows.npy": npy_bytes(ROWS)[:-8]})))
    with pytest.raises(DamagedFileError, match=r"rows\.npy in a\.npz"), lazy_npz(source):
        pass


def test_headers_are_read_on_many_threads_while_garbage_is_collected():
    files = [npy_bytes(np.zeros((rows, 2), "u1")) for rows in range(600)]

    def nested(depth, data):
        return nested(depth - 1, data) if depth else len(load_npy(data))

    def let_others_run(*_):
        time.sleep(0)

    thresholds = gc.get_threshold()
    gc.callbacks.append(let_others_run)
    gc.set_threshold(5, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(nested, itertools.cycle(range(7)), files)) == list(range(600))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(let_others_run)
