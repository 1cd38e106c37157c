"""`check` on rows that cannot be read."""

import h5py
import numpy as np
import pytest
from helpers import write

from keras_h5seq import H5Sequence, check
from keras_h5seq.cli.main import main

X = np.random.default_rng(0).normal(size=(400, 16)).astype("f4")


@pytest.mark.parametrize("height", [1, 20])
def test_a_full_check_lists_every_bad_row_and_the_rest_can_be_read(tmp_path, capsys, height):
    path = write(tmp_path / "a.h5", {"chunks": (height, 16), "compression": 1}, x=X)
    with h5py.File(path, "a") as file:
        for row in (40, 380):
            file["x"].id.write_direct_chunk((row, 0), b"damaged")
    view = H5Sequence(path).subset(slice(20, None))
    report = check(view, full=True)
    assert report.bad_rows.tolist() == [at + n for at in (20, 360) for n in range(height)]
    assert f"{2 * height} of all 380 rows cannot be read" in report.problems[0]
    assert "Row 40 of 'x'" in report.problems[0]
    assert "full=True" in check(view).problems[0]
    good = view.subset(np.setdiff1d(np.arange(380), report.bad_rows))
    for index, (x,) in enumerate(next(good.epochs(1))):
        np.testing.assert_array_equal(x, X[good.rows(index)])
    assert len(check(good, full=True).bad_rows) == 0
    assert main(["check", str(path), "-x", "x", "--full"]) == 1
    assert "Bad rows: [40, " in capsys.readouterr().out


def test_groups_that_leave_a_class_on_one_side_are_named():
    y = np.array([0, 1] * 8 + [2] * 4)
    with pytest.warns(UserWarning, match="leaves no validation rows of the classes 2"):
        H5Sequence(x=y, y=y).split(0.25, stratify=True, groups=np.arange(20) // 4)


def test_inspect_does_not_call_a_label_no_label(tmp_path, capsys):
    main(["inspect", str(write(tmp_path / "a.h5", label=np.arange(9)))])
    printed = capsys.readouterr().out
    assert "'label' is the largest dataset, but its name does not suggest an input" in printed
