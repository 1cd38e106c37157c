"""Compound records, with NumPy as the oracle."""

import h5py
import numpy as np
import pytest
from helpers import assert_same, is_read_directly, numbered, shuffled, write

from keras_h5seq import H5Array

RECORDS = np.zeros(30, [("id", ">i2"), ("pos", "f4", 3), ("tag", "S2"), ("in", [("deep", "f8")])])
RECORDS["id"], RECORDS["pos"], RECORDS["tag"] = np.arange(30), numbered(30, 3), b"ab"
RECORDS["in"]["deep"] = -np.arange(30)
ROWS = shuffled(30)


@pytest.mark.parametrize(
    "options", [None, {"chunks": (7,)}, {"compression": 1}, {"compression": "lzf"}]
)
@pytest.mark.parametrize("copies", [1, 2])
def test_one_name_or_a_list(tmp_path, options, copies):
    files = [write(tmp_path / "a.h5", options, x=RECORDS)] * copies
    assert_same(H5Array(files)[ROWS], RECORDS[ROWS])
    assert_same(H5Array(files, fields="id")[ROWS], RECORDS["id"][ROWS])
    assert_same(H5Array(files, fields="pos", select=-1)[ROWS], RECORDS["pos"][ROWS, -1])
    assert_same(H5Array(files, fields="in/deep")[ROWS], RECORDS["in"]["deep"][ROWS])
    assert_same(H5Array(files, fields=["id"])[ROWS], RECORDS["id"][ROWS, None])
    table = np.column_stack([RECORDS["pos"], RECORDS["id"]])
    assert_same(H5Array(files, fields=["pos", "id"]).windows(3)[4], table[4:7])
    assert_same(H5Array(files, fields=["pos", "id"], stack=True)[-1], table)
    assert H5Array(files, fields=["id", "tag"])[1].tolist() == [1, b"ab"]


def test_fields_come_before_axis(tmp_path):
    grid = RECORDS.reshape(5, 6)
    path = write(tmp_path / "a.h5", x=grid)
    assert_same(H5Array(path, fields="id", axis=-1)[:], grid["id"].T)
    assert_same(H5Array(path, fields="pos", axis=-2)[:], grid["pos"].swapaxes(0, 1))
    with pytest.raises(ValueError, match="`axis` must be one of the 2 axes"):
        H5Array(path, fields="pos", axis=-1)


def test_numbers_beside_variable_length_text(tmp_path):
    records = np.array([("a", 1.5), ("bc", 2.5)], [("name", h5py.string_dtype()), ("v", "f4")])
    path = write(tmp_path / "a.h5", x=records)
    assert not is_read_directly(H5Array(path))
    assert_same(H5Array(path, fields="v")[::-1], records["v"][::-1])
    assert H5Array(path, fields="name")[:].tolist() == [b"a", b"bc"]


@pytest.mark.parametrize(
    ("name", "message"), [("POS", "Did you mean 'pos'"), (0, "never positions")]
)
def test_a_missing_field(tmp_path, name, message):
    with pytest.raises(KeyError, match=f"a.h5 has no field.*{message}"):
        H5Array(write(tmp_path / "a.h5", x=RECORDS), fields=name)
