"""Text that is not UTF-8 stays distinct, in every format's columns."""

import h5py
import numpy as np
import pandas as pd
import pytest

from keras_h5seq import H5Array, write_h5

WORDS = [b"caf\xe9", b"caf\xe8", b"caf\xe9", "café".encode()]


def anndata_column(path):
    with h5py.File(path, "w") as file:
        file.create_group("obs").attrs["encoding-type"] = "dataframe"
        column = file.create_group("obs/word")
        column.attrs["encoding-type"] = "categorical"
        column["codes"] = np.array([0, 1, 0, 2], "i1")
        column["categories"] = np.array([*WORDS[:2], WORDS[3]], h5py.string_dtype())
    return H5Array(path, "obs", fields="word")


def vaex_column(path):
    with h5py.File(path, "w") as file:
        file["table/columns/word/data"] = np.frombuffer(b"".join(WORDS), "u1")
        file["table/columns/word/data"].attrs["dtype"] = "str"
        file["table/columns/word/indices"] = np.cumsum([0, *map(len, WORDS)], dtype="i4")
    return H5Array(path, "table/columns", fields="word")


def pandas_column(path):
    words = [word.decode(errors="surrogateescape") for word in WORDS]
    frame = pd.DataFrame({"word": np.array(words, object)}, dtype=object)
    frame.to_hdf(path, key="frame", format="table", errors="surrogateescape")
    return H5Array(path, fields="word")


@pytest.mark.parametrize("make", [anndata_column, vaex_column, pandas_column])
def test_bytes_that_differ_are_different_classes(tmp_path, make):
    column = make(tmp_path / "a.h5")
    assert [word.encode(errors="surrogateescape") for word in column[:]] == WORDS
    assert len(column.encode().classes) == 3
    assert column.lookup(dict(zip(WORDS[1:], "abc", strict=True)))[:].tolist() == list("babc")
    with h5py.File(write_h5(tmp_path / "b.h5", {"word": column})) as file:
        assert file["word"][:].tolist() == WORDS
