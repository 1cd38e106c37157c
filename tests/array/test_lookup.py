"""Pairing by name: `lookup`, and catalogues of (file, row)."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, numbered, write
from hypothesis import given
from hypothesis import strategies as st

from keras_h5seq import H5Array, H5Sequence, concatenate

TABLE = pd.DataFrame({"size": [3.0, 1.0, 2.0], "kind": ["c", "a", "b"]}, ["t3", "t1", "t2"])


@pytest.fixture
def traces(tmp_path):
    path = write(tmp_path / "waves.h5", **{f"data/t{n}": np.full(4, n) for n in (1, 2, 3)})
    return H5Array(path, "data/*", stack=True)


@pytest.fixture
def shards(tmp_path):
    return [write(tmp_path / f"s{n}.h5", x=numbered(5 + n, start=100 * n)) for n in range(3)]


@given(st.lists(st.integers(-3, 9), min_size=1), st.permutations(range(-3, 10)), st.booleans())
def test_lookup_gives_what_pandas_gives(labels, keys, as_text):
    table = pd.DataFrame(numbered(13, 2), keys)
    rows = concatenate([np.array(labels).astype("S" if as_text else "i2")])
    assert_same(rows.lookup(table)[:], table.loc[labels].to_numpy())


def test_kinds_of_table(traces):
    names = traces.names("data/(.+)")
    for looked_up in (
        names.lookup(TABLE["size"]),
        names.lookup({b"t2": 2, b"t1": 1, b"t3": 3}),
        names.lookup(TABLE["size"].to_numpy(), TABLE.index),
        names.lookup(traces.take([2, 0, 1]).map(lambda rows: rows[:, 0]), ["t3", "t1", "t2"]),
        traces.names(r"t(\d)$").lookup({3: 3, 2: 2, 1: 1}),
        names.lookup(TABLE["kind"]).encode() + 1,
    ):
        assert looked_up[:].tolist() == [1, 2, 3]


def test_labels_without_a_key(traces):
    names = traces.names("data/(.+)")
    with pytest.raises(KeyError, match="2 labels .* 't1', 't2'"):
        names.lookup(TABLE["size"][:1])
    assert names.lookup({"t2": np.uint8(7)}, default=-1)[:].tolist() == [-1, 7, -1]
    assert_same(names.lookup({"t2": 7}, default=np.nan)[:], np.array([np.nan, 7, np.nan]))


def test_a_key_that_comes_twice(traces):
    with pytest.raises(ValueError, match="come again: 't1'"):
        traces.names("data/(.+)").lookup(pd.concat([TABLE, TABLE[1:2]])["size"])


def test_an_index_of_names_in_another_order_warns(traces):
    with pytest.warns(UserWarning, match="another order.*lookup"):
        H5Sequence(x=traces, y=TABLE["size"])
    assert H5Sequence(x=traces, y=TABLE["size"].sort_index()).targets().tolist() == [1, 2, 3]


@pytest.mark.parametrize("call", [str, lambda p: p, lambda p: p.name, lambda p: p.stem.encode()])
def test_a_catalogue_counts_from_the_start_of_each_file(shards, call):
    files, rows = [2, 0, 2, 1], [6, 4, 0, -1]
    taken = H5Array(shards).take(rows, within=[call(shards[n]) for n in files])
    assert taken[:].tolist() == [206, 4, 200, 105]


def test_a_bad_catalogue(shards):
    with pytest.raises(IndexError, match="Row 5 .* 5 rows of .*s0.h5"):
        H5Array(shards).take([5], within=["s0.h5"])
    with pytest.raises(KeyError, match="'s9.h5' is none of the files"):
        H5Array(shards).take([0], within=["s9.h5"])


def test_a_list_of_files_with_repeats_warns_of_take(shards):
    with pytest.warns(UserWarning, match="4 entries but only 3 files.*within"):
        H5Array([*shards, shards[0]]).take([0, 1])
