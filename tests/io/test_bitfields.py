"""Booleans in one bit of a byte, as PyTables 3.12 writes them. h5py cannot convert those."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same

from keras_h5seq import H5Array
from keras_h5seq.cli.main import main

tables = pytest.importorskip("tables")

FLAGS = np.random.default_rng(0).random((50, 3)) < 0.5
ROWS = [49, 3, 4, 5, 0, 3]


def write_flags(path, **options):
    with tables.open_file(path, "w") as file:
        file.create_carray("/", "flags", obj=FLAGS, **options)
    return path


# bzip2 is left to HDF5, and the others are read without it.
@pytest.mark.filterwarnings("ignore:Each shuffled row")
@pytest.mark.parametrize("codec", [None, "zlib", "bzip2"])
@pytest.mark.parametrize("chunk", [(1, 3), (8, 2)])
def test_an_array_of_booleans(tmp_path, codec, chunk):
    filters = codec and tables.Filters(1, codec)
    path = write_flags(tmp_path / "a.h5", filters=filters, chunkshape=chunk)
    expected = FLAGS.astype("u1")
    assert_same(H5Array(path, "flags", cache=False)[ROWS], expected[ROWS])
    assert_same(H5Array(path, "flags", axis=1, cache=False)[[2, 0]], expected.T[[2, 0]])


def test_records_with_booleans_and_text(tmp_path):
    records = np.zeros(50, [("name", "S2"), ("flags", "?", 3), ("size", "f8")])
    records["name"] = "ab"
    records["flags"] = FLAGS
    records["size"] = np.arange(50)
    with tables.open_file(tmp_path / "a.h5", "w") as file:
        file.create_table("/", "records", records, filters=tables.Filters(1, "bzip2"))
    values = H5Array(tmp_path / "a.h5", "records")[ROWS]
    for name in records.dtype.names:
        np.testing.assert_array_equal(values[name], records[name][ROWS])


def test_booleans_as_categories(tmp_path):
    frame = pd.DataFrame({"flag": pd.Categorical(FLAGS[:, 0])})
    frame.to_hdf(tmp_path / "a.h5", key="df", format="table")
    assert_same(H5Array(tmp_path / "a.h5", "df", fields="flag")[:], FLAGS[:, 0])


def test_repack_of_booleans(tmp_path):
    for name in ("a.h5", "b.h5"):
        write_flags(tmp_path / name)
        with tables.open_file(tmp_path / name, "a") as file:
            file.create_array("/", "is_done", np.True_)
    sources = [str(tmp_path / "a.h5"), str(tmp_path / "b.h5")]
    assert main(["repack", *sources, "-o", str(tmp_path / "out.h5")]) == 0
    with tables.open_file(tmp_path / "out.h5") as file:
        np.testing.assert_array_equal(file.root.flags[:], np.concatenate([FLAGS, FLAGS]))
        assert file.root.is_done.read() == 1
