"""Whether windows may run from one file into the next, going by their time coordinates."""

import netCDF4
import numpy as np
import pytest

from keras_h5seq import H5Array

HOURS = np.arange(4)
# The hours from the start of year 1 to that of 2020, as netCDF4 counts them.
SINCE_YEAR_1 = int(
    netCDF4.date2num(netCDF4.num2date(0, "hours since 2020-01-01"), "hours since 1-1-1")
)


def windows_over(folder, *coordinates):
    for number, (units, times) in enumerate(coordinates):
        with netCDF4.Dataset(folder / f"{number}.nc", "w") as file:
            file.createDimension("time", len(times))
            time = file.createVariable("time", times.dtype, ("time",))
            time.units = units
            time[:] = times
            file.createVariable("a", "f4", ("time",))[:] = 1
    return H5Array(folder / "*.nc", "a", cache=folder / "kept").windows(2, across=True)


@pytest.mark.parametrize(
    ("units", "times"),
    [
        ("hours since 2020-01-01 06:00:00 +02:00", HOURS),
        ("hours since 2019-12-31T22:00-0600", HOURS),
        ("hours since 2020-01-01T04:00:00Z", HOURS),
        ("hours since 1-1-1 00:00:0.0", SINCE_YEAR_1 + 4 + HOURS),
        ("hr since 2020-01-01", 4 + HOURS),
        ("h since 2020-01-01", 4 + HOURS),
        ("hours since 2020-01-01", (4 + HOURS).astype("f4")),
        ("hours since 1900-01-01", (1_051_896 + 4 + HOURS).astype("f4")),
    ],
)
def test_times_are_read_as_netcdf4_reads_them(tmp_path_factory, units, times):
    assert str(netCDF4.num2date(times[0], units)) == "2020-01-01 04:00:00"
    first = ("hours since 2020-01-01", HOURS)
    assert len(windows_over(tmp_path_factory.mktemp("on"), first, (units, times))) == 7
    assert len(windows_over(tmp_path_factory.mktemp("gap"), first, (units, times + 5))) == 6


@pytest.mark.parametrize(
    ("first", "second", "start"),
    [
        ("months since 2020-01-01", "months since 2020-01-01", 4),
        ("months since 2020-01-01", "months since 2020-05-01", 0),
        ("years since 1990-1-1", "years since 1994-1-1", 0),
        ("hours since 2020-01-01 00:00:00 0:00", "hours since 2020-01-01 04:00:00 0:00", 0),
        ("hours since 2020-01-01", "hours since 2019-12-31 22:00:00 -6:00", 0),
        ("fortnights since the flood", "fortnights since the flood", 4),
        ("seconds", "seconds", 4),
    ],
)
def test_no_window_crosses_a_break_whatever_the_units(tmp_path_factory, first, second, start):
    def count_after(shift):
        folder = tmp_path_factory.mktemp("times")
        return len(windows_over(folder, (first, HOURS), (second, start + shift + HOURS)))

    assert count_after(0) == 7
    assert count_after(1) == 6
    with pytest.raises(ValueError, match="0.nc into .*1.nc.* back in time"):
        count_after(-8)


@pytest.mark.parametrize(
    "second",
    [
        ("hours since 2020-01-01 04", HOURS),  # cftime would drop the hour
        ("hours since 2020-01-01 05:00 CET", HOURS),  # and the zone
        ("fortnights since 2020-01-01", HOURS),
        ("hours since 2020-13-45", HOURS),
        ("hours since 2020-01-01", np.array([4, np.nan, 6])),
    ],
)
def test_nothing_is_said_of_times_that_cannot_be_read(tmp_path, second):
    windows = windows_over(tmp_path, ("hours since 2020-01-01", HOURS), second)
    assert len(windows) == 3 + len(second[1])


def test_nothing_is_said_of_steps_that_single_precision_cannot_hold(tmp_path):
    seconds = (1.6e9 + np.arange(8) * 30).astype("f4")  # which come in steps of 128
    halves = [("seconds since 1970-01-01", half) for half in np.split(seconds, 2)]
    assert len(windows_over(tmp_path, *halves)) == 7


@pytest.mark.parametrize(
    ("units", "first", "second"),
    [("s", HOURS, HOURS), ("yyyymmdd", 20200128 + HOURS, 20200201 + HOURS)],
)
def test_clocks_that_start_again_and_dates_as_numbers_are_not_compared(
    tmp_path, units, first, second
):
    assert len(windows_over(tmp_path, (units, first), (units, second))) == 7
