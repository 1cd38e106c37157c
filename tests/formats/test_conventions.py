"""Datasets that hold something else than they seem to, against the libraries that wrote them."""

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import assert_same, numbered
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from keras_h5seq import H5Array

LABELS = [
    pd.Index([3, 1, 2]),
    pd.CategoricalIndex([1, 2, 3]),
    pd.CategoricalIndex(["c", "a", "b"]),
    pd.Index([1.5, np.nan, 0.0]),
    pd.MultiIndex.from_tuples([("a", "x"), ("a", None), ("a", "y")]),
]


@pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")
@settings(max_examples=40)
@given(
    labels=st.sampled_from(LABELS),
    dtypes=st.lists(st.sampled_from(["f4", "f8", "i2"]), min_size=3, max_size=3),
)
def test_column_labels_of_any_kind(tmp_path_factory, labels, dtypes):
    frame = pd.DataFrame({k: numbered(5, dtype=t, start=9 * k) for k, t in enumerate(dtypes)})
    frame.columns = labels
    path = tmp_path_factory.mktemp("frame") / "a.h5"
    try:
        frame.to_hdf(path, key="df")
    except AssertionError:  # older versions of pandas cannot write categorical labels
        assume(False)
    np.testing.assert_array_equal(H5Array(path)[:], frame.to_numpy())
    for place, label in enumerate(labels):
        np.testing.assert_array_equal(H5Array(path, fields=label)[:], frame.iloc[:, place])


def test_a_transposed_table_is_refused(tmp_path):
    with pd.HDFStore(tmp_path / "a.h5") as store:
        store.append("df", pd.DataFrame(numbered(4, 3)), axes=[1])
    with pytest.raises(ValueError, match=r"a.h5 was saved with axes=\[1\]"):
        H5Array(tmp_path / "a.h5")


def test_netcdf_dimensions_are_not_variables(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("t", 4)
        file.createDimension("x", 3)
        file.createVariable("x", "f4", ("t", "x"))[:] = numbered(4, 3, start=1)
    assert_same(H5Array(tmp_path / "a.nc", "x")[:], numbered(4, 3, start=1))
    with pytest.raises(ValueError, match="'t' in .*a.nc is a netCDF dimension with no variable"):
        H5Array(tmp_path / "a.nc", "t")


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(0, 5), min_size=2, max_size=2).filter(any),
    dtype=st.sampled_from(["f4", "f8", "i2", "u1"]),
    fill=st.sampled_from([None, 99]),
)
def test_variables_shorter_than_their_dimension(tmp_path_factory, lengths, dtype, fill):
    path = tmp_path_factory.mktemp("short") / "a.nc"
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("t", None)
        file.createDimension("x", 2)
        for name, length in zip("ab", lengths, strict=True):
            variable = file.createVariable(name, dtype, ("t", "x"), fill_value=fill)
            variable[:length] = numbered(length, 2, dtype=dtype)
        file.set_auto_mask(False)
        expected = {name: file[name][:] for name in "ab"}
    for name in "ab":
        assert_same(H5Array(path, name, unpack=False)[:], expected[name])
    if fill:
        with xr.open_dataset(path) as dataset:
            channels = np.stack([dataset.a, dataset.b], axis=-1)
        assert_same(H5Array(path, fields=["a", "b"], unpack=True)[:], channels)


def test_matlab_empties_and_objects(tmp_path):
    with h5py.File(tmp_path / "a.mat", "w") as file:
        file["empty"] = np.array([0, 3], "u8")
        file["empty"].attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_empty=np.uint8(1))
        for kind in ("string", "categorical", "table"):
            file[kind] = np.array([[0xDD000000, 2, 1, 1, 1, 1]], "u4")
            file[kind].attrs.update(MATLAB_class=np.bytes_(kind), MATLAB_object_decode=3)
    with pytest.raises(ValueError, match="a.mat has no rows"):
        H5Array(tmp_path / "a.mat", "empty")
    for kind in ("string", "categorical", "table"):
        with pytest.raises(TypeError, match=f"a.mat is a MATLAB '{kind}' object"):
            H5Array(tmp_path / "a.mat", kind)


def test_the_last_axis_with_a_list_of_fields(tmp_path):
    records = numbered(3, 5, 2).view([("a", "f4"), ("b", "f4")])[..., 0]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = records
    array = H5Array(tmp_path / "a.h5", fields=["b", "a"], axis=-1)
    assert_same(array[:], np.stack([records["b"].T, records["a"].T], axis=-1))


def cells(path, samples):
    with h5py.File(path, "w") as file:
        made = [file.create_dataset(f"#refs#/{k}", data=each) for k, each in enumerate(samples)]
        file.create_dataset("c", data=[[each.ref for each in made]], dtype=h5py.ref_dtype)
    return path


def test_references_are_dense_if_alike_and_else_ragged(tmp_path):
    samples = [numbered(k + 1, 2, start=k) for k in range(12)]
    with pytest.raises(ValueError, match="ragged=True"):
        H5Array(cells(tmp_path / "a.mat", samples), "c")
    for row, sample in zip(H5Array(tmp_path / "a.mat", "c", ragged=True), samples, strict=True):
        assert_same(row, sample)
    assert_same(H5Array(cells(tmp_path / "b.mat", numbered(5, 3)), "c")[:], numbered(5, 3))
    with h5py.File(tmp_path / "b.mat", "a") as file:
        del file["#refs#/3"]
    with pytest.raises(ValueError, match="Row 3 of 'c' in .*b.mat is a null or dangling"):
        H5Array(tmp_path / "b.mat", "c")
