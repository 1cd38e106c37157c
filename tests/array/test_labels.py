import pickle

import h5py
import numpy as np
import pytest
from helpers import write

from keras_h5seq import H5Array, H5Sequence


@pytest.fixture
def clips(tmp_path):
    """Clip `k` holds `k`, so h5py's alphabetical order would mislabel nearly all."""
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs["site"] = np.bytes_("north")
        for k in range(24):
            file[f"{'cat' if k < 12 else 'dog'}/{k}"] = [k, k]
            file[f"{'cat' if k < 12 else 'dog'}/{k}"].attrs.update(number=k, pair=[k, -k])
        file["dog"].attrs["site"] = "south"
        file["dog/23"].attrs["site"] = "east"
    return H5Array(tmp_path / "a.h5", "*/*", stack=True)


def test_attributes_line_up_and_are_inherited(clips, tmp_path):
    assert clips.attr("number")[:].tolist() == clips[:, 0].tolist() == list(range(24))
    assert clips.attr("pair")[[5]].tolist() == [[5, -5]]
    assert clips.attr("site")[:].tolist() == ["north"] * 12 + ["south"] * 11 + ["east"]
    joined = H5Array(tmp_path / "a.h5", "*/*")
    assert joined.attr("number")[:].tolist() == joined[:].tolist()
    with pytest.raises(KeyError, match="'cat/0' in .*a.h5 has no attribute 'age'"):
        clips.attr("age")


def test_names(clips, tmp_path):
    assert clips.names()[13] == f"{tmp_path / 'a.h5'}:/dog/13"
    assert clips.names(r"/(cat|dog)/")[[0, 23]].tolist() == ["cat", "dog"]
    with pytest.raises(ValueError, match="finds no label in .*a.h5:/dog/12"):
        clips.names("/(cat)/")


def test_encode(clips, tmp_path):
    classes, codes = np.unique(["north"] * 12 + ["south"] * 11 + ["east"], return_inverse=True)
    encoded = pickle.loads(pickle.dumps(clips.attr("site").encode()))
    assert encoded[:].tolist() == codes.tolist()
    assert encoded.classes.tolist() == classes.tolist()
    stored = H5Array(write(tmp_path / "b.h5", y=[b"b", b"a", b"c", b"a"]))
    assert stored.encode()[:].tolist() == [1, 0, 2, 0]
    assert stored.encode(["c", b"b", "a"])[:].tolist() == [1, 2, 0, 2]
    with pytest.raises(ValueError, match="'c' in row 2 of 'y' in .*b.h5 is not in `classes`"):
        stored.encode(["a", "b"])


def test_labels_follow_take_and_serve_as_groups(clips):
    rows = [23, 0, 5, 5]
    assert clips.take(rows).attr("number")[:].tolist() == rows
    assert clips.attr("number").take(rows)[:].tolist() == rows
    loader = H5Sequence(x=clips, y=clips.attr("number"))
    train, val = loader.split(0.5, groups=clips.names(r"/(cat|dog)/"))
    assert {tuple(train.rows()), tuple(val.rows())} == {tuple(range(12)), tuple(range(12, 24))}
