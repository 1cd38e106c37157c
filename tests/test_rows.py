"""Arithmetic on row numbers."""

import numpy as np
import pytest

from keras_h5seq.rows import RunFinder


@pytest.mark.parametrize(
    "counts",
    [[7], [4, 4, 4], [4, 4, 1], [4, 4, 5], [4, 4, 0], [3, 0, 3], [0, 5], [5, 4, 5, 4], [1, 90, 2]],
)
def test_the_run_of_each_row(counts):
    expected = np.repeat(np.arange(len(counts)), counts)
    assert RunFinder(counts).run_of(np.arange(sum(counts))).tolist() == expected.tolist()


def test_the_run_of_each_row_for_random_runs():
    rng = np.random.default_rng(0)
    for _ in range(500):
        shortest = rng.integers(0, 6)
        counts = rng.integers(shortest, shortest + rng.integers(1, 12), rng.integers(1, 9))
        expected = np.repeat(np.arange(len(counts)), counts)
        rows = rng.permutation(counts.sum())
        assert RunFinder(counts).run_of(rows).tolist() == expected[rows].tolist(), counts
