"""Copying rows out of a buffer, against NumPy and h5py."""

import h5py
import numpy as np
import pytest
from helpers import assert_same, numbered, shuffled, write

from keras_h5seq import H5Sequence
from keras_h5seq.io.ranges import take_rows


@pytest.mark.parametrize("row_bytes", [1, 1023, 1024, 2501])
@pytest.mark.parametrize("count", [0, 1, 383, 384, 385, 768, 2000])
def test_rows_are_taken_as_numpy_takes_them(row_bytes, count):
    rng = np.random.default_rng(0)
    table = rng.integers(256, size=(500, row_bytes), dtype="u1")
    rows = rng.integers(-500, 500, size=count)
    assert_same(take_rows(table, rows), table[rows])


def test_wide_rows_land_where_tensorflow_need_not_copy_them():
    table = np.zeros((20, 2500), "u1")
    taken = [take_rows(table, shuffled(count)) for count in range(1, 20)]
    assert {rows.ctypes.data % 64 for rows in taken} == {0}


@pytest.mark.parametrize("row_bytes", [8, 1024])
@pytest.mark.parametrize("row", [500, -501])
def test_a_row_outside_the_table_does_not_wrap_around(row_bytes, row):
    table = np.zeros((500, row_bytes), "u1")
    rows = np.append(shuffled(500), row)
    with pytest.raises(IndexError):
        take_rows(table, rows)


def test_large_shuffled_batches_of_wide_rows_are_those_of_h5py(tmp_path):
    path = write(tmp_path / "a.h5", x=numbered(9000, 300), y=np.arange(9000))
    with h5py.File(path) as file:
        expected = file["x"][:]
    with H5Sequence(path, "x", "y", batch_size=1000) as loader:
        batches = list(loader)
    assert len(batches) == 9
    for x, y in batches:
        assert_same(x, expected[y])
