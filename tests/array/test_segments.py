"""`segments` from a table of starts and lengths."""

import numpy as np
import pytest
from helpers import assert_same, numbered, write

from keras_h5seq import H5Array, H5Sequence, concatenate

FLAT = numbered(12, 2)


@pytest.mark.parametrize(
    ("starts", "lengths"),
    [([0, 3, 8], [3, 5, 4]), ([1, 6], [2, 0]), ([9, 0, 1, 12], [3, 5, 2, 0]), ([4], [8])],
)
def test_each_start_gives_a_row(tmp_path, starts, lengths):
    table = np.array(list(zip(starts, lengths, strict=True)), [("pos", "u8"), ("length", "u1")])
    path = write(tmp_path / "a.h5", flat=FLAT, table=table)
    starts_in_file = H5Array(path, "table", fields="pos")
    lengths_in_file = H5Array(path, "table", fields="length")
    rows = H5Array(path, "flat").segments(starts_in_file, lengths=lengths_in_file)
    for row, start, length in zip(rows, starts, lengths, strict=True):
        assert_same(row, FLAT[start : start + length])
    assert H5Sequence(x=rows.pad(), y=lengths_in_file).targets().tolist() == lengths


@pytest.mark.parametrize(
    ("starts", "lengths", "words"),
    [
        ([0, 3, 12], [3, 9], "one integer for each row"),
        ([0.0], [3], "one integer for each row"),
        ([0, 10], [3, 3], "number 1 starts at 10 and has length 3"),
        ([-1], [1], "starts at -1"),
        ([2], [-1], "length -1"),
        ([2], [2**63 - 1], "must lie within"),
    ],
)
def test_bad_tables_are_refused(tmp_path, starts, lengths, words):
    with pytest.raises(ValueError, match=words):
        H5Array(write(tmp_path / "a.h5", flat=FLAT)).segments(starts, lengths=lengths)


def test_starts_that_each_file_counts_from_zero_are_refused_with_a_remedy(tmp_path):
    paths = [write(tmp_path / f"{n}.h5", flat=FLAT + 100 * n) for n in range(2)]
    with pytest.raises(ValueError, match=r"each file.*concatenate\(\)"):
        H5Array(paths).segments([0, 5, 0, 5], lengths=[5, 7, 5, 7])
    each_file = concatenate([H5Array(path).segments([0, 5], lengths=[5, 7]) for path in paths])
    through = H5Array(paths).segments([0, 5, 12, 17], lengths=[5, 7, 5, 7])
    for rows in (each_file, through):
        assert_same(rows[3], FLAT[5:] + 100)
