"""Packed netCDF4, with xarray as the oracle."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray
from helpers import assert_same

from keras_h5seq import H5Array, H5Sequence

F4 = np.float32
STORED = np.array([[-1, 0, 5], [-100, 99, 7], [1, 2, 3]])


def write_netcdf(path, dtype, **attributes):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", 3)
        file.createDimension("place", 3)
        fill = attributes.pop("_FillValue", None)
        variable = file.createVariable("v", dtype, ("time", "place"), zlib=True, fill_value=fill)
        variable.set_auto_maskandscale(False)
        variable.setncatts(attributes)
        variable[:] = STORED.astype(dtype)
    return path


def xarrays(path):
    with xarray.open_dataset(path) as file:
        return file["v"].values


@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "f4", "f8"])
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"scale_factor": 0.1, "add_offset": 3.3},
        {"scale_factor": F4(0.1), "add_offset": F4(3.3)},
        {"scale_factor": F4(0.1), "add_offset": F4(3.3), "_FillValue": -1, "_Unsigned": "true"},
        {"scale_factor": F4(0.1)},
        {"add_offset": F4(0.1), "_FillValue": 5},
        {"_FillValue": -1, "missing_value": 99},
        {"_Unsigned": "true"},
    ],
    ids=str,
)
def test_values_and_dtype_are_xarrays(tmp_path, dtype, attributes):
    path = write_netcdf(tmp_path / "a.nc", dtype, **attributes)
    assert_same(H5Array(path)[[2, 0, 1]], xarrays(path)[[2, 0, 1]])


def test_each_file_has_its_own_scale(tmp_path):
    paths = [write_netcdf(tmp_path / f"{k}.nc", "i2", scale_factor=k / 10) for k in (1, 2)]
    expected = np.concatenate([xarrays(path).T for path in paths])
    assert_same(H5Array(tmp_path, "v", axis=1, select=0)[:], expected[:, 0])


def test_a_loader_unpacks_and_the_stored_values_can_be_had(tmp_path):
    path = write_netcdf(tmp_path / "a.nc", "i2", scale_factor=F4(0.1), _FillValue=-100)
    assert_same(H5Sequence(path, "v", shuffle=False)[0][0], xarrays(path))
    assert_same(H5Array(path, unpack=False)[:], STORED.astype("i2"))
    with h5py.File(path) as file:
        assert_same(H5Sequence(x=file["v"], shuffle=False)[0][0], file["v"][:])


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_a_byte_has_no_default_fill(tmp_path, dtype):
    path = write_netcdf(tmp_path / "a.nc", dtype, scale_factor=0.5)
    with netCDF4.Dataset(path, "a") as file:
        file["v"].set_auto_maskandscale(False)
        file["v"][0, 0] = netCDF4.default_fillvals[dtype]
    assert_same(H5Array(path)[:], xarrays(path))
