"""Samples of differing shape: ragged rows, padding, masks, segments and `take`."""

import pickle

import h5py
import numpy as np
import pytest
from helpers import THROUGH_H5PY, assert_same, numbered, shuffled, write
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_h5seq import H5Array, H5Sequence, check, machine, write_h5
from keras_h5seq.testing import make_loader

CLIPS = [numbered(length, 3, start=1 + 50 * k) for k, length in enumerate([4, 1, 9, 2, 9, 5])]


def padded(samples, shape, value=0):
    cut = [each[tuple(map(slice, shape))] for each in samples]
    widths = [[(0, n - own) for n, own in zip(shape, e.shape, strict=True)] for e in cut]
    return np.stack(
        [np.pad(*pair, constant_values=value) for pair in zip(cut, widths, strict=True)]
    )


def stacked(path, samples, options=None, **more):
    write(path, options, **{f"clips/{k}": each for k, each in enumerate(samples)})
    return H5Array(path, "clips/*", stack=True, **{"ragged": True, **more})


def assert_rows(array, samples):
    assert (array.shape, array.dtype) == ((len(samples),), object)
    assert array.shapes.tolist() == [list(each.shape) for each in samples]
    for row, sample in zip(array[::-1], samples[::-1], strict=True):
        assert_same(row, sample)


@settings(max_examples=150)
@given(
    rank=st.integers(1, 3),
    options=st.sampled_from([{}, {"chunks": True}, {"compression": 1}, THROUGH_H5PY]),
    dtype=st.sampled_from(["f4", ">i2", "f8"]),
    data=st.data(),
)
def test_rows_padding_and_masks_are_numpys(tmp_path_factory, rank, options, dtype, data):
    sizes = st.tuples(*[st.integers(1, 6)] * rank)
    shapes = data.draw(st.lists(sizes, min_size=1, max_size=5))
    samples = [numbered(*shape, dtype=dtype, start=1 + k) for k, shape in enumerate(shapes)]
    array = stacked(tmp_path_factory.mktemp("ragged") / "a.h5", samples, options)
    assert_rows(pickle.loads(pickle.dumps(array)), samples)
    rows, target = shuffled(len(samples)), data.draw(st.none() | sizes)
    expected = padded(samples, target or np.max(shapes, axis=0), -1)
    dense = array.pad(target, value=-1)
    assert_same(dense[rows], expected[rows])
    assert_same(dense.take(rows)[:], expected[rows])
    assert_same(array.take(rows).pad(expected.shape[1:], value=-1)[:], expected[rows])
    is_real = expected > 0
    same = [k for k in range(rank) if len({s[k] for s in shapes}) == 1]
    whole = tuple(1 + k for k in same if shapes[0][k] >= expected.shape[1 + k])
    if len(whole) < rank:
        assert_same(dense.mask()[rows], is_real.any(axis=whole)[rows])


def test_differing_shapes_need_ragged_unless_select_makes_them_equal(tmp_path):
    with pytest.raises(ValueError, match=r"'clips/1' in .*a.h5 have \(1, 3\).*ragged=True"):
        stacked(tmp_path / "a.h5", CLIPS, ragged=False)
    firsts = stacked(tmp_path / "b.h5", CLIPS, ragged=False, select=0)
    assert_same(firsts[:], np.stack([each[0] for each in CLIPS]))
    assert_rows(stacked(tmp_path / "c.h5", CLIPS, select=np.s_[:, 1]), [e[:, 1] for e in CLIPS])


def test_joined_datasets_whose_other_axes_differ(tmp_path):
    path = write(tmp_path / "a.h5", a=numbered(2, 5), b=numbered(3, 1))
    assert_rows(H5Array(path, "*", ragged=True), [*numbered(2, 5), *numbered(3, 1)])


def test_padding_is_that_of_keras(tmp_path):
    import keras

    array = H5Array(write_h5(tmp_path / "a.h5", {"x": CLIPS}))
    for length in (None, 3, 20):
        expected = keras.utils.pad_sequences(CLIPS, length, "float32", "post", "post", 7)
        assert_same(array.pad(length, value=7)[:], expected)


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 3)}, {"chunks": (9, 1), "compression": 1}])
def test_segments(tmp_path, options):
    flat, offsets = numbered(30, 3), [2, 5, 5, 21, 30]
    array = H5Array(write(tmp_path / "a.h5", options, x=flat))
    stored = H5Array(write(tmp_path / "b.h5", at=offsets))
    assert_rows(array.segments(stored), np.split(flat, offsets)[1:-1])
    for bad in ([0, 9, 4], [0, 9, 31]):
        with pytest.raises(ValueError, match="offsets into 'x' in .*a.h5 .* row 1"):
            array.segments(bad)


def test_take(tmp_path):
    values, triplets = numbered(9, 2), np.array([[0, 8, 3], [-1, 2, 2]])
    array = H5Array(write(tmp_path / "a.h5", x=values))
    assert_same(array.take(triplets)[::-1], values[triplets][::-1])
    assert_same(array.take(H5Array(write(tmp_path / "b.h5", at=[4, 1])))[:], values[[4, 1]])
    with pytest.raises(IndexError, match="Row 9 .* out of range .*'x' in .*a.h5"):
        array.take([0, 9])


def test_bad_ragged_input(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="same number of axes.*'clips/1' in .*a.h5 have 1"):
        stacked(tmp_path / "a.h5", [numbered(2, 2), numbered(3)])
    clips = stacked(tmp_path / "b.h5", CLIPS)
    with pytest.raises(TypeError, match=r"b.h5.*pad\(\)"):
        H5Sequence(x=clips)[0]
    monkeypatch.setattr(machine, "memory_limit", lambda: 500)
    with pytest.raises(ValueError, match="largest sample is row 0 of 'clips/2' in .*b.h5"):
        H5Sequence(x=clips.pad())


@pytest.mark.parametrize("samples", [CLIPS, [e[:, 0] for e in CLIPS], [CLIPS[0]] * 3000 + CLIPS])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_written_samples_come_back_as_they_were(tmp_path, samples, is_streamed):
    data = ({"x": each} for each in samples) if is_streamed else {"x": samples}
    path = write_h5(tmp_path / "a.h5", data, compression="gzip")
    assert_rows(H5Array(path), samples)
    with h5py.File(path) as file:
        assert list(file) == ["x"]
        assert_same(file["x"][len(samples) - 1], samples[-1].ravel())


def test_a_ragged_array_of_any_shapes_can_be_written(tmp_path):
    samples = [numbered(2, 5), numbered(3, 1), numbered(4, 4)]
    path = write_h5(tmp_path / "b.h5", {"x": stacked(tmp_path / "a.h5", samples)})
    assert_rows(H5Array(path), samples)


def test_fixtures_statistics_and_checks_leave_padding_out(tmp_path):
    loader = make_loader(tmp_path, CLIPS, np.arange(6) % 2, shuffle=False)
    assert_same(loader[0][0], padded(CLIPS, (9, 3)))
    steps = np.concatenate(CLIPS)
    np.testing.assert_allclose(loader.stats().mean, steps.mean(axis=0), rtol=1e-6)
    np.testing.assert_array_equal(loader.stats().min, steps.min(axis=0))
    assert f"from 1 to {steps.max():g}, mean {steps.mean():.4g}" in str(check(loader))
