"""pandas frames, with pandas as the oracle."""

import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, shuffled

from keras_h5seq import H5Array

pytestmark = pytest.mark.filterwarnings(
    "ignore::pandas.errors.PerformanceWarning", "ignore:Writing an empty DataFrame"
)
formats = pytest.mark.parametrize("form", ["fixed", "table"])


def frame(count, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "b": rng.random(count),
            "label": rng.integers(3, size=count),
            "é a": rng.random(count).astype("f4"),
            "flag": rng.random(count) < 0.5,
            "z": rng.random(count),
        }
    )


@formats
@pytest.mark.parametrize("packing", [{}, {"complib": "blosc", "complevel": 3}, {"complevel": 1}])
def test_columns_by_name_over_many_files(tmp_path, form, packing):
    frames = [frame(50), frame(0), frame(7, 1).iloc[:, ::-1], frame(20, 2).astype({"label": "f8"})]
    for number, each in enumerate(frames):
        extra = {"data_columns": ["z"]} if form == "table" and number else {}
        each.to_hdf(tmp_path / f"{number}.h5", key="df", format=form, **packing, **extra)
    whole = pd.concat([pd.read_hdf(tmp_path / f"{number}.h5") for number in (0, 2, 3)])
    rows = shuffled(77)
    assert_same(H5Array(tmp_path)[rows], whole.to_numpy("f8")[rows])
    for fields in ("flag", "é a", "label", ["z", "é a", "b"], ["b"], whole.columns[:2]):
        assert_same(H5Array(tmp_path, "df", fields=fields)[rows], whole[fields].to_numpy()[rows])
    assert_same(H5Array(tmp_path, fields="z").windows(5)[46], whole["z"].to_numpy()[50:55])


@formats
@pytest.mark.parametrize(
    "labels",
    [
        [2, 0, 1],
        list(np.array(["p", "q", "r"])),
        pd.MultiIndex.from_tuples([("b", "y"), ("a", "x"), ("b", "x")]),
    ],
    ids=["integers", "numpy strings", "tuples"],
)
def test_labels_are_never_positions(tmp_path, form, labels):
    data = pd.DataFrame(np.arange(12.0).reshape(4, 3), columns=labels)
    data.to_hdf(tmp_path / "a.h5", key="df", format=form)
    for fields in (labels[1], [labels[2], labels[0]]):
        assert_same(H5Array(tmp_path / "a.h5", fields=fields)[:], data[fields].to_numpy())


@formats
def test_series_times_and_a_row_multiindex(tmp_path, form):
    data = frame(6).assign(when=pd.date_range("2020", periods=6)).set_index(["label", "z"])
    data.to_hdf(tmp_path / "a.h5", key="df", format=form)
    data["b"].to_hdf(tmp_path / "b.h5", key="s", format=form)
    assert_same(H5Array(tmp_path / "a.h5", fields="when")[:], data["when"].to_numpy())
    assert_same(H5Array(tmp_path / "b.h5")[:], data["b"].to_numpy())
    with pytest.raises(TypeError, match="a.h5 have types that do not fit"):
        H5Array(tmp_path / "a.h5")


def test_strings_and_categories_in_a_table(tmp_path):
    data = pd.DataFrame(
        {
            "text": ["é", None, "long"],
            "kind": pd.Categorical(["y", "x", "y"]),
            "size": pd.Categorical([30, 10, 30]),
            "gaps": pd.Categorical([30, None, 10]),
        }
    )
    data.to_hdf(tmp_path / "a.h5", key="df", format="table")
    for name, column in pd.read_hdf(tmp_path / "a.h5", "df").items():
        assert_same(H5Array(tmp_path / "a.h5", fields=name)[:], column.to_numpy())


def test_pickled_columns_are_refused_by_name(tmp_path):
    data = frame(4).assign(note=[{}, [], 1, "a"])
    data.to_hdf(tmp_path / "a.h5", key="df")
    with pytest.raises(TypeError, match="column 'note' of 'df' in .*a.h5 holds pickled"):
        H5Array(tmp_path / "a.h5")
    assert_same(H5Array(tmp_path / "a.h5", fields="b")[:], data["b"].to_numpy())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_names_never_run(tmp_path):
    frame(4).to_hdf(tmp_path / "a.h5", key="df", format="table")
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["df"].attrs["non_index_axes"] = np.bytes_(pickle.dumps(Trap(tmp_path / "ran"), 0))
    with pytest.raises(ValueError, match="column names of 'df' in .*a.h5 are pickled objects"):
        H5Array(tmp_path / "a.h5")
    assert not (tmp_path / "ran").exists()


@formats
def test_frames_with_other_columns(tmp_path, form):
    frame(4).to_hdf(tmp_path / "1.h5", key="df", format=form)
    frame(4).drop(columns="z").to_hdf(tmp_path / "2.h5", key="df", format=form)
    with pytest.raises(ValueError, match="same columns, but 'df' in .*2.h5"):
        H5Array(tmp_path)
    with pytest.raises(KeyError, match="2.h5 has no field 'z'"):
        H5Array(tmp_path, fields=["b", "z"])
