import numpy as np
import pytest
import xarray as xr
from helpers import assert_same, numbered, shuffled, write
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from keras_h5seq import H5Array, H5Sequence


@pytest.mark.filterwarnings("ignore:.* too short for a window")
@given(
    sizes=st.lists(st.integers(1, 15), min_size=1, max_size=4),
    length=st.integers(1, 6),
    stride=st.integers(1, 4),
    axis=st.sampled_from([0, 1]),
    group_size=st.none() | st.integers(3, 9),
    data=st.data(),
)
def test_windows_are_those_a_loop_finds(
    tmp_path_factory, sizes, length, stride, axis, group_size, data
):
    episodes = [numbered(size, 3, start=100 * k) for k, size in enumerate(sizes)]
    stored = {f"demo_{k}/obs": np.moveaxis(each, 0, axis) for k, each in enumerate(episodes)}
    path = write(tmp_path_factory.mktemp("windows") / "a.h5", **stored)
    steps = data.draw(st.none() | st.integers(-length, length - 1) | st.slices(length))
    groups = np.arange(sum(sizes)) // (group_size or 999) % 2
    marks = groups + 2 * np.repeat(np.arange(len(sizes)), sizes)
    segments = np.split(np.concatenate(episodes)[:, :2], np.flatnonzero(np.diff(marks)) + 1)
    expected = [
        segment[start : start + length][... if steps is None else steps]
        for segment in segments
        for start in range(0, len(segment) - length + 1, stride)
    ]
    assume(expected and expected[0].size)

    series = H5Array(path, "demo_*/obs", axis=axis, select=np.s_[:2])
    windows = series.windows(
        length, stride=stride, steps=steps, groups=groups if group_size else None
    )
    assert windows.shape == np.shape(expected)
    assert_same(windows[shuffled(len(expected))], np.stack(expected)[shuffled(len(expected))])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 11}, "No window of 11 steps fits in 'x' in .*a.h5.*longest has 10"),
        ({"length": 0}, "`length` must be at least 1"),
        ({"length": 3, "stride": 0}, "`stride` must be at least 1"),
        ({"length": 3, "steps": 3}, "`steps` must pick from a window's 3 steps"),
        ({"length": 3, "groups": [1, 2]}, "one value for each time step, 10 in all"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        H5Array(write(tmp_path / "a.h5", x=numbered(10))).windows(**options)


@pytest.fixture
def months(tmp_path):
    for month, days in enumerate([31, 28, 31], 1):
        t2m = numbered(days, 2, 3, start=1000 * month)
        variables = {"t2m": (("time", "y", "x"), t2m), "u10": (("time", "y", "x"), -t2m)}
        xr.Dataset(variables).to_netcdf(tmp_path / f"2024-{month}.nc")
    parts = [xr.load_dataset(path) for path in sorted(tmp_path.iterdir())]
    expected = xr.concat(parts, "time").to_array().transpose(..., "variable").to_numpy()
    return H5Array(tmp_path, fields=["t2m", "u10"]), expected


def slid(values, length):
    return np.moveaxis(sliding_window_view(values, length, 0), -1, 1)


def test_windows_across_monthly_files(months):
    array, expected = months
    assert len(array.windows(14)) == 90 - 3 * 13
    windows = array.windows(14, across=True)
    assert_same(windows[:], slid(expected, 14))
    train, val = H5Sequence(x=windows).split(0.3)
    assert train.rows().max() + 14 == val.rows().min()
    grouped = array.windows(14, across=True, groups=np.arange(90) >= 40)
    assert_same(grouped[:], np.concatenate([slid(expected[:40], 14), slid(expected[40:], 14)]))


@given(pad=st.tuples(st.integers(0, 4), st.integers(0, 4)), stride=st.integers(1, 3))
def test_padded_windows(tmp_path_factory, pad, stride):
    series = {"a": numbered(5, 2), "b": numbered(7, 2, start=50)}
    array = H5Array(write(tmp_path_factory.mktemp("pad") / "a.h5", **series), "*")
    padded = [np.pad(each, [pad, (0, 0)], "edge") for each in series.values()]
    expected = np.concatenate([slid(each, 4)[::stride] for each in padded])
    assert_same(array.windows(4, stride=stride, pad=pad)[:], expected)


def test_short_series_are_reported_once(tmp_path):
    array = H5Array(write(tmp_path / "a.h5", a=numbered(9), b=numbered(2), c=numbered(3)), "*")
    with pytest.warns(UserWarning, match="2 of 3 series .*'b' in .*`pad`.*across") as said:
        assert len(array.windows(5)) == 5
    assert len(said) == 1


def test_observations_one_step_longer_than_their_actions(tmp_path):
    demos = {}
    for k, length in enumerate([6, 4]):
        demos |= {f"{k}/obs": numbered(length + 1, start=k), f"{k}/act": numbered(length, start=k)}
    obs, act = (H5Array(write(tmp_path / f"{n}.h5", **demos), f"*/{n}") for n in ("obs", "act"))
    x, y = H5Sequence(x=obs.windows(4), y=act.windows(3))[0]
    assert_same(x[:, :3], y)
