"""Operators give what NumPy gives, on dense, ragged and padded samples and on patches."""

import operator
import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, numbered, write

from keras_h5seq import H5Array, H5Sequence, write_h5

X = numbered(6, 4, 5, 3, dtype="i2", start=1) % 7 + 1
CLIPS = [numbered(length, 3) for length in (2, 5, 4, 2)]
BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "ge", "eq", "ne"]


@pytest.fixture
def array(tmp_path):
    return H5Array(write(tmp_path / "a.h5", x=X))


@pytest.fixture
def clips(tmp_path):
    return H5Array(write_h5(tmp_path / "clips.h5", ({"x": clip} for clip in CLIPS)))


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("other", [2, 1.5, [1, 2, 3], (0.5,), [[2], [1], [3], [2], [1]]], ids=str)
def test_numbers_and_lists_are_lazy_operands(array, counts, name, other):
    function = getattr(operator, name)
    counts()
    lazy = function(array, other)
    reflected = function(other, array)
    assert counts().bytes_read == 0
    assert_same(lazy[:], function(X, other))
    assert_same(reflected[[3, 0]], function(other, X)[[3, 0]])


def test_signs_and_sizes(array):
    assert_same((-array)[:], -X)
    assert_same(abs(3 - array)[:], abs(3 - X))
    assert_same((array**array)[:], X**X)
    assert (array.size, array.nbytes) == (X.size, X.nbytes)


@pytest.mark.parametrize("shape", [(3,), (5, 1), (4, 1, 3), (4, 5, 3), (1, 4, 1, 1)])
def test_patches_get_their_own_part_of_a_list(array, shape):
    operand = numbered(*shape)
    patches = (array - operand.tolist()).patches((2, 3), stride=1)
    views = np.lib.stride_tricks.sliding_window_view(X - operand.tolist(), (2, 3), axis=(1, 2))
    expected = np.moveaxis(views, 3, -1).reshape(-1, 2, 3, 3)
    assert_same(pickle.loads(pickle.dumps(patches))[:], expected)
    assert_same(patches[[0, 9]], expected[[0, 9]])


def test_a_list_applies_to_ragged_and_padded_samples(clips):
    mean = [1.0, 2.0, 3.0]
    for actual, clip in zip(clips - mean, CLIPS, strict=True):
        assert_same(actual, clip - mean)
    assert_same((clips - mean).patches(2)[1], CLIPS[1][:2] - mean)
    loader = H5Sequence(x=clips.pad() - mean, batch_size=2)
    np.testing.assert_allclose(loader.stats().mean, (np.concatenate(CLIPS) - mean).mean(axis=0))
    assert sorted(x.shape[1] for (x,) in loader.bucket(2)) == [2, 5]


def test_an_operand_that_does_not_fit_is_refused(array, clips):
    with pytest.raises(ValueError, match=r"could not be broadcast.*a\.h5.*values\[:, None\]"):
        array + np.arange(len(X))
    with pytest.raises(ValueError, match=r"clips\.h5 differ in shape.*pad"):
        clips + np.ones(2)


def test_ragged_samples_take_a_value_for_each_row(clips):
    for actual, clip, factor in zip(clips * np.arange(4.0), CLIPS, range(4), strict=True):
        np.testing.assert_array_equal(actual, clip * factor)


def test_ufuncs_take_an_array_anywhere_but_never_write_to_it(array, tmp_path):
    out = np.zeros_like(X)
    assert np.add(array, 1, out=out, where=array > 3) is out
    assert_same(out, np.where(X > 3, X + 1, 0))
    column = H5Array(write(tmp_path / "b.h5", x=np.arange(3)))
    assert np.add(pd.Series([1, 2, 3]), column).tolist() == [1, 3, 5]
    for write_into in (lambda: np.add(X, 1, out=array), lambda: np.add.at(array, [0], 1)):
        with pytest.raises(TypeError, match="read-only"):
            write_into()
