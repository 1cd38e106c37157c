"""`check` on rows that cannot be read."""

import h5py
import imagecodecs
import numpy as np
import pytest
from helpers import THROUGH_H5PY, write

from keras_h5seq import H5Array, H5Sequence, check
from keras_h5seq.cli.main import main

X = np.random.default_rng(0).normal(size=(400, 16)).astype("f4")


@pytest.mark.parametrize("height", [1, 20])
def test_a_full_check_lists_every_bad_row_and_the_rest_can_be_read(tmp_path, capsys, height):
    path = write(tmp_path / "a.h5", {"chunks": (height, 16), "compression": 1}, x=X)
    with h5py.File(path, "a") as file:
        for row in (40, 380):
            file["x"].id.write_direct_chunk((row, 0), b"damaged")
    view = H5Sequence(path).subset(slice(20, None))
    report = check(view, full=True)
    assert report.bad_rows.tolist() == [at + n for at in (20, 360) for n in range(height)]
    assert f"{2 * height} of all 380 rows cannot be read" in report.problems[0]
    assert "Row 40 of 'x'" in report.problems[0]
    assert "full=True" in check(view).problems[0]
    good = view.subset(np.setdiff1d(np.arange(380), report.bad_rows))
    for index, (x,) in enumerate(next(good.epochs(1))):
        np.testing.assert_array_equal(x, X[good.rows(index)])
    assert len(check(good, full=True).bad_rows) == 0
    assert main(["check", str(path), "-x", "x", "--full"]) == 1
    assert "Bad rows: [40, " in capsys.readouterr().out


def test_groups_that_leave_a_class_on_one_side_are_named():
    y = np.array([0, 1] * 8 + [2] * 4)
    with pytest.warns(UserWarning, match="leaves no validation rows of the classes 2"):
        H5Sequence(x=y, y=y).split(0.25, stratify=True, groups=np.arange(20) // 4)


def test_inspect_does_not_call_a_label_no_label(tmp_path, capsys):
    main(["inspect", str(write(tmp_path / "a.h5", label=np.arange(9)))])
    printed = capsys.readouterr().out
    assert "'label' is the only candidate, but its name does not suggest an input" in printed


@pytest.mark.filterwarnings("ignore:Each shuffled row")
@pytest.mark.parametrize("cache", ["auto", False])
def test_a_damaged_chunk_is_decoded_once(tmp_path, monkeypatch, cache):
    path = write(tmp_path / "a.h5", {"chunks": (100, 16), "compression": 1}, x=X)
    with h5py.File(path, "a") as file:
        file["x"].id.write_direct_chunk((100, 0), b"damaged")
    tries = []
    decode = imagecodecs.deflate_decode

    def counted(data, **options):
        tries.append(bytes(data) == b"damaged")
        return decode(data, **options)

    monkeypatch.setattr(imagecodecs, "deflate_decode", counted)
    report = check(H5Sequence(path, cache=cache), full=True)
    assert report.bad_rows.tolist() == list(range(100, 200))
    assert sum(tries) <= 2  # the second try, step by step, finds the cause


def test_a_damaged_chunk_is_not_given_to_h5py_for_each_row(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", {"chunks": (100, 16), **THROUGH_H5PY}, x=X)
    with h5py.File(path, "a") as file:
        file["x"].id.write_direct_chunk((100, 0), b"damaged" * 9)
    failures = []
    read = h5py.Dataset.__getitem__

    def counted(self, *arguments, **options):
        failures.append(1)
        values = read(self, *arguments, **options)
        failures.pop()
        return values

    monkeypatch.setattr(h5py.Dataset, "__getitem__", counted)
    assert check(H5Sequence(path), full=True).bad_rows.tolist() == list(range(100, 200))
    assert len(failures) <= 2  # HDF5 does not say which chunk failed, so a second try finds it


@pytest.mark.parametrize("filters", [{"compression": 1}, THROUGH_H5PY])
def test_a_long_read_names_the_first_row_of_the_damaged_chunk(tmp_path, filters):
    path = write(tmp_path / "a.h5", {"chunks": (50, 16), **filters}, x=X)
    with h5py.File(path, "a") as file:
        file["x"].id.write_direct_chunk((150, 0), b"damaged" * 9)
    with pytest.raises(OSError, match="Row 150 of"):
        H5Array(path, cache=False)[:]


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_a_full_check_finds_one_bad_value_among_many_rows(tmp_path, value):
    x = np.random.default_rng(0).normal(size=(400_000, 2))
    x[[123_456, 7], 1] = value
    loader = H5Sequence(write(tmp_path / "a.h5", x=x)).subset(slice(10, None))
    assert check(loader).problems == []
    report = check(loader, full=True)
    assert report.bad_rows.tolist() == [123_446]
    (problem,) = report.problems
    assert "in 1 of 399,990 rows, first in row 123,456 of 'x'" in problem


def test_a_full_check_goes_by_what_preprocess_returns(monkeypatch):
    monkeypatch.setattr("keras_h5seq.diagnosis.sample._MOST_ROWS", 20)
    x = np.abs(X)
    x[100, 0] = np.nan
    x[200, 0] = 0
    loader = H5Sequence(x=x)
    loader.preprocess = lambda batch, rng, training: (np.log(np.nan_to_num(batch[0], nan=1)),)
    assert check(loader, full=True).bad_rows.tolist() == [200]
