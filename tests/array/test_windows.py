import numpy as np
import pytest
from helpers import assert_same, numbered, shuffled, write
from hypothesis import assume, given
from hypothesis import strategies as st

from keras_h5seq import H5Array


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
