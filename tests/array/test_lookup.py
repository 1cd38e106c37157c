"""Pairing by name: `lookup`, and catalogues of (file, row)."""

import tracemalloc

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


def test_an_index_of_names_in_another_order_is_refused(traces):
    loader = H5Sequence(x=traces)
    for use in (
        lambda sizes: H5Sequence(x=traces, y=sizes),
        lambda sizes: traces.map(lambda values, _: values, sizes),
        lambda sizes: loader.split(0.4, groups=sizes),
        lambda sizes: loader.subset(sizes > 1),
        loader.resample,
        loader.mix,
    ):
        with pytest.raises(ValueError, match="another order.*lookup"):
            use(TABLE["size"])
        use(TABLE["size"].sort_index())
        use(TABLE["size"].reset_index(drop=True))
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


def test_take_is_refused_on_a_list_of_files_with_repeats(shards):
    repeated = H5Array([*shards, shards[0]])
    with pytest.raises(ValueError, match="4 entries but only 3 files.*within"):
        repeated.take([0, 1])
    assert repeated.take([1], within=[shards[1]])[:].tolist() == [101]
    assert concatenate([H5Array(shards[0])] * 2).take([6])[:].tolist() == [1]


DAYS = pd.date_range("2020-01-01 06:00", periods=3)


@pytest.mark.parametrize("label_unit", ["s", "us", "ns"])
@pytest.mark.parametrize("key_unit", ["s", "us", "ns"])
@pytest.mark.parametrize("times", [DAYS, DAYS - DAYS[0]], ids=["dates", "durations"])
def test_times_match_in_any_unit(times, label_unit, key_unit):
    table = pd.Series([1, 2, 3], times.as_unit(key_unit))
    near_miss = times[0] + pd.Timedelta(1, label_unit)
    labels = pd.Series([times[2], near_miss, pd.NaT, times[0]]).dt.as_unit(label_unit)
    rows = concatenate([labels.to_numpy()])
    numpy_keys = dict(zip(table.index.to_numpy(), table, strict=True))
    for values in (table, table.to_dict(), numpy_keys):
        assert rows.lookup(values, default=0)[:].tolist() == [3, 0, 0, 1]


def test_dates_of_python_and_of_another_zone_match():
    rows = concatenate([DAYS.to_numpy()])
    in_tokyo = DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo")
    for keys in (in_tokyo, list(in_tokyo.to_pydatetime()), list(DAYS.to_pydatetime())):
        assert rows.lookup([1, 2, 3], keys)[:].tolist() == [1, 2, 3]
    days = concatenate([DAYS.normalize().to_numpy()])
    assert days.lookup([1, 2, 3], list(DAYS.date))[:].tolist() == [1, 2, 3]


@pytest.mark.parametrize("dtype", ["f4", "f8", object])
def test_nan_is_a_key_as_in_pandas(dtype):
    labels = np.array([np.nan, 1, 2, np.nan], dtype)
    table = pd.Series([5, 6], [1, np.nan])
    expected = pd.Series(labels).map(table).fillna(0).tolist()
    for values in (table, table.to_dict()):
        assert concatenate([labels]).lookup(values, default=0)[:].tolist() == expected


def test_digits_match_integers_among_keys_of_both_kinds():
    chromosomes = concatenate([np.array([b"1", b"X", b"02", b"3"])])
    assert chromosomes.lookup({1: 10, 2: 20, "X": 30}, default=0)[:].tolist() == [10, 30, 20, 0]
    mixed = concatenate([np.array([1, "X", "2"], object)])
    assert mixed.lookup({"1": 10, "X": 30, "2": 20, 2: 40})[:].tolist() == [10, 30, 20]
    with pytest.raises(ValueError, match="come again: 1"):
        concatenate([[1]]).lookup({"1": 10, "01": 20})


NUMBERS = [0, 1, -1, 255, 2**53, 2**53 + 1, 2**63, 2**64 - 1, 0.5]


@given(st.lists(st.sampled_from(["i1", "u1", "i8", "u8", "f4", "f8"]), min_size=2, max_size=2))
def test_numbers_match_as_in_a_dict_whatever_their_types(dtypes):
    def held_by(dtype):
        if dtype[0] == "f":
            return np.unique(np.array(NUMBERS, dtype))
        limits = np.iinfo(dtype)
        return np.array([n for n in NUMBERS[:-1] if limits.min <= n <= limits.max], dtype)

    labels, keys = map(held_by, dtypes)
    places = {key: place for place, key in enumerate(keys.tolist())}
    found = concatenate([labels]).lookup(np.arange(len(keys)), keys, default=-1)
    assert found[:].tolist() == [places.get(label, -1) for label in labels.tolist()]


def test_a_default_for_every_row_is_refused():
    assert concatenate([["a", "c"]]).lookup({"a": 1}, default=0)[:].tolist() == [1, 0]
    with pytest.raises(KeyError, match="No label .* has a key.*'a.wav'.*'a'"):
        concatenate([["a.wav", "b.wav"]]).lookup({"a": 1, "b": 2}, default=0)


def test_many_numbers_are_looked_up_with_no_python_object_for_each():
    keys = np.random.default_rng(0).permutation(200_000) * 1000
    rows = concatenate([keys[::-1]])
    tracemalloc.start()
    found = rows.lookup(keys, keys)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_same(found[:], keys[::-1])
    assert peak < 100 * len(keys)


@given(st.lists(st.text("ab\0é", max_size=3) | st.just("a" * 99), min_size=2, unique=True))
def test_python_strings_match_as_in_a_dict(texts):
    table = {text: place for place, text in enumerate(texts[1:])}
    labels = concatenate([np.array(texts, object)])
    assert labels.lookup(table, default=-1)[:].tolist() == [table.get(text, -1) for text in texts]
