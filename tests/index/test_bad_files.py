"""Sets of files of which a few are bad."""

import h5py
import numpy as np
import pytest
from helpers import write

from keras_h5seq import H5Array, H5Sequence


@pytest.fixture
def paths(tmp_path):
    """Twenty files of one row. 3 is cut short, 7 lacks `y`, and 11 is missing."""
    paths = [write(tmp_path / f"{k}.h5", x=[k], y=[-k]) for k in range(20)]
    paths[3].write_bytes(paths[3].read_bytes()[:900])
    write(paths[7], x=[7])
    paths[11].unlink()
    return paths


def test_one_error_names_every_bad_file_with_its_cause(paths):
    with pytest.raises(OSError, match="3 of 20 files cannot be used") as raised:
        H5Sequence(paths, "x", "y")
    for cause in ("3.h5 is truncated", "7.h5 has no dataset 'y'", "11.h5 does not exist", "on_bad"):
        assert cause in str(raised.value)
    with pytest.raises(KeyError, match=r"(?s)18 of 18 files.*and 8 more$"):
        H5Array(paths[:3] + paths[4:11] + paths[12:], "z", on_bad_files="warn")


def test_a_loader_leaves_them_out_of_all_its_sources(paths):
    with pytest.warns(UserWarning, match="3 of 20 files cannot be used, and are left out") as said:
        x, y = H5Sequence(paths, "x", "y", shuffle=False, on_bad_files="warn")[0]
    assert len(said) == 1
    assert x.tolist() == (-y).tolist() == [k for k in range(20) if k not in (3, 7, 11)]


@pytest.mark.filterwarnings("ignore:.* left out")
def test_arrays_that_left_out_different_files_are_no_pair(paths):
    write(paths[8], y=[-8])  # so that the lengths agree
    x, y = (H5Array(paths, key, on_bad_files="warn") for key in "xy")
    with pytest.raises(ValueError, match="left out different bad files"):
        H5Sequence(x=x, y=y)
    assert H5Sequence(x=x, y=x.names(r"(\d+)\.h5").encode()).num_samples == 17


def test_missing_keys_are_counted(tmp_path):
    path = write(tmp_path / "a.h5", a=[1], c=[2])
    with pytest.raises(KeyError, match="3 of the 5 keys are missing: 'b', 'd', 'e'"):
        H5Array(path, list("abcde"))


def test_a_file_url(tmp_path):
    path = write(tmp_path / "c d.h5", x=[3])
    assert H5Array(path.as_uri())[:].tolist() == [3]


def test_select_on_variable_length_rows(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.array([np.arange(5), np.arange(1)], h5py.vlen_dtype(int))
    for files in ([tmp_path / "a.h5"], [tmp_path / "a.h5"] * 2):
        assert [row.tolist() for row in H5Array(files, select=np.s_[:2])[:2]] == [[0, 1], [0]]
