import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from keras_h5seq.order.permutation import MOST_STORED, Cipher, permutation


@given(st.integers(1, 5000), st.integers(0, 2**32))
def test_the_cipher_is_one_to_one(size, seed):
    values = Cipher(size, np.random.default_rng(seed))(np.arange(size))
    assert np.array_equal(np.sort(values), np.arange(size))


def test_it_takes_over_above_the_stored_size_and_stays_one_to_one():
    size = MOST_STORED + 1
    shuffle = permutation(size, 1, 0, 0)
    assert isinstance(shuffle, Cipher)
    assert (np.bincount(shuffle(np.arange(size)), minlength=size) == 1).all()


def test_each_row_is_as_likely_in_each_place():
    counts = np.zeros((30, 30))
    for seed in range(6000):
        counts[np.arange(30), Cipher(30, np.random.default_rng(seed))(np.arange(30))] += 1
    assert stats.chi2_contingency(counts).pvalue > 0.001


@pytest.mark.parametrize("size", [2**31 + 52, 10**15])
@pytest.mark.parametrize("step", [1, 46_341])
def test_neighbouring_positions_give_unrelated_rows(size, step):
    values = permutation(size, 1, 0, 0)(np.arange(40_000) * step)
    assert len(np.unique(values)) == len(values)
    assert stats.kstest(values / size, "uniform").pvalue > 0.001
    for digits in (values * 16 // size, values % 16):
        pairs = np.bincount(digits[::2] * 16 + digits[1::2], minlength=256)
        assert stats.chisquare(pairs).pvalue > 0.001


def test_known_orders():
    """A change here changes every user's training run."""
    assert permutation(10, 1, 0, 0)(np.arange(10)).tolist() == [7, 3, 0, 5, 1, 6, 9, 2, 8, 4]
    assert permutation(2**31 + 52, 1, 7, 3)(np.arange(4)).tolist() == [
        593938413,
        1577458374,
        1475597025,
        1721087364,
    ]


@given(st.integers(1, 300), st.integers(1, 20), st.integers(0, 5))
def test_runs_cover_every_row_and_hold_neighbours(size, length, epoch):
    rows = permutation(size, length, 0, epoch)(np.arange(size))
    assert np.array_equal(np.sort(rows), np.arange(size))
    for start in range(0, size, length):
        assert (np.diff(rows[start : start + length]) % size == 1).all()


def test_run_boundaries_move_between_epochs():
    assert {permutation(640, 4, 0, epoch)(np.arange(1))[0] % 4 for epoch in range(30)} == {
        0,
        1,
        2,
        3,
    }
