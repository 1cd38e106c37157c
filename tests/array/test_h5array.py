import pickle

import h5py
import numpy as np
import pytest
from helpers import assert_same, is_read_directly, numbered, run_python, shuffled, write
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from keras_h5seq import H5Array, machine
from keras_h5seq.array import indexing

VALUES = numbered(10, 3, 4)


@pytest.fixture(scope="module")
def array(tmp_path_factory):
    return H5Array(write(tmp_path_factory.mktemp("array") / "a.h5", x=VALUES))


@pytest.mark.parametrize(
    "index",
    [
        *(3, -1, np.uint8(2), np.array(4), np.s_[:], np.s_[8:1:-3], np.s_[5:5], ..., ()),
        *([], [9, 0, 0, -10], range(2, 9, 3), range(-3, 2), np.array([[1, 2], [9, 0]], "u8")),
        *(np.arange(10) % 3 == 0, np.s_[2, 1], np.s_[[4, 1], :, 2], np.s_[1:4, ..., None]),
        *(np.s_[..., 0], np.s_[2, 1, 3]),
    ],
    ids=str,
)
def test_indexes_as_numpy_does(array, index):
    assert_same(np.asarray(array[index]), np.asarray(VALUES[index]))


@pytest.mark.parametrize("index", [10, -11, [0, 10], [1.0], "x", True, [True], (0, [9])])
def test_bad_indices(array, index):
    with pytest.raises(IndexError):
        array[index]


def test_looks_like_an_array(array):
    assert (array.shape, array.dtype, array.ndim, len(array)) == ((10, 3, 4), np.float32, 3, 10)
    assert_same(np.asarray(array, "f8"), VALUES.astype("f8"))
    assert_same(np.stack(list(array)), VALUES)
    assert "(10, 3, 4) float32: 'x' in" in repr(array)
    with pytest.raises(TypeError):
        array[0] = 1


def test_long_slices_are_read_in_pieces(array, monkeypatch):
    monkeypatch.setattr(indexing, "BLOCK_BYTES", 50)
    assert_same(array[::-1], VALUES[::-1])
    monkeypatch.setattr(machine, "memory_limit", lambda: 100)
    with pytest.raises(ValueError, match="needs 480 B of memory, but only 100 B is free"):
        array[:]


def test_a_chunk_too_large_for_memory(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", {"chunks": (10, 3, 4), "compression": 1}, x=VALUES)
    monkeypatch.setattr(machine, "memory_limit", lambda: 400)
    with pytest.raises(ValueError, match="One chunk of 'x' in .*a.h5.* limit .* is 400 B"):
        H5Array(path)


OPTIONS = [None, {"chunks": (2, 3, 4)}, {"chunks": (2, 2, 2), "compression": "gzip"}]


@settings(max_examples=150)
@given(
    shards=st.lists(
        st.tuples(
            st.integers(2, 40), st.sampled_from(OPTIONS), st.sampled_from(["f4", ">f4", "i2"])
        ),
        min_size=1,
        max_size=4,
    ),
    select=arrays.basic_indices((3, 4), allow_newaxis=True)
    | st.sampled_from([np.s_[..., [0, 2]], np.s_[[2, 0], [1, 1]], np.s_[[0], None, [3, 1]]])
    | st.sampled_from([np.s_[1, None, [3, 1]], np.s_[None, [2, 0], None, 1], np.eye(3, 4) > 0]),
    size=st.sampled_from([3, 400]),
)
def test_files_join_and_select_as_numpy_would(tmp_path_factory, shards, select, size):
    folder = tmp_path_factory.mktemp("shards")
    parts = [
        numbered(n, 3, 4, dtype=dtype, start=500 * k) for k, (n, _, dtype) in enumerate(shards)
    ]
    for k, (part, (_, options, _)) in enumerate(zip(parts, shards, strict=True)):
        write(folder / f"{k}.h5", options, x=part)
    if select is None:
        select = (None,)
    expected = np.stack([sample[select] for sample in np.concatenate(parts)])
    rows = shuffled(len(expected), size)
    with H5Array(folder, select=select) as joined:
        assert joined.shape == expected.shape
        assert_same(joined[rows], expected[rows])
        assert_same(joined.windows(2)[-1], expected[-2:])


def test_plain_files_and_datasets_share_one_direct_reader(tmp_path):
    for k in range(4):
        write(
            tmp_path / f"{k}.h5", {"chunks": (3, 3, 4)} if k % 2 else None, x=VALUES + k, y=VALUES
        )
    joined = H5Array(tmp_path, ["x", "y"])
    assert is_read_directly(joined)
    assert_same(
        joined[:], np.concatenate([part for k in range(4) for part in (VALUES + k, VALUES)])
    )


def test_stack_makes_each_dataset_a_sample_even_a_scalar(tmp_path):
    for k in range(12):
        write(tmp_path / f"run{k}.h5", x=VALUES + k, y=k, name=f"run {k}")
    assert_same(H5Array(tmp_path, "x", stack=True)[[10, 2]], np.stack([VALUES + 10, VALUES + 2]))
    assert H5Array(tmp_path, "y", stack=True)[::-1].tolist() == list(range(11, -1, -1))
    assert H5Array(tmp_path, "name", stack=True)[[11, 3]].tolist() == [b"run 11", b"run 3"]


@pytest.mark.parametrize("options", [None, {"compression": "gzip"}, {"compression": "lzf"}])
def test_a_last_sample_axis_over_several_files(tmp_path, options):
    for k in (1, 2):
        write(tmp_path / f"{k}.h5", options, x=numbered(3, 4, 5 * k))
    expected = np.moveaxis(np.concatenate([numbered(3, 4, 5), numbered(3, 4, 10)], -1), -1, 0)
    array = H5Array(tmp_path, axis=-1, select=np.s_[::-1, 1:])
    assert_same(array[shuffled(15)], expected[shuffled(15), ::-1, 1:])


def test_an_empty_shard_among_full_ones(tmp_path):
    write(tmp_path / "1.h5", x=np.zeros(0))
    write(tmp_path / "2.h5", x=VALUES)
    write(tmp_path / "3.h5", x=VALUES[:0])
    write(tmp_path / "4.h5")
    assert_same(H5Array(tmp_path, "x")[:], VALUES)
    with pytest.raises(ValueError, match="'x' in .*3.h5 has no rows"):
        H5Array(tmp_path / "3.h5", "x")


def test_strings_and_ragged_rows(tmp_path):
    ragged = np.array([np.arange(k, dtype="i2") for k in (3, 0, 3, 1)], dtype=object)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["text"] = ["a", "é", "", "dddd"]
        file.create_dataset("ragged", data=ragged, dtype=h5py.vlen_dtype("i2"), compression=1)
    assert H5Array(tmp_path / "a.h5", "text")[[1, 3, 1]].tolist() == [
        "é".encode(),
        b"dddd",
        "é".encode(),
    ]
    for rows in ([2, 0], [0], [3, 1, 2]):
        assert_same(H5Array(tmp_path / "a.h5", "ragged")[rows], ragged[rows])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stack": True, "axis": -1}, ValueError, "stack=True .* axis=-1"),
        ({"axis": 3}, ValueError, r"`axis` must be one of the 3 axes of 'x' in .*\(10, 3, 4\)"),
        ({"axis": "last"}, TypeError, "`axis` must be an integer"),
        ({"select": 3}, IndexError, r"`select` indexes one sample.*\(3, 4\)"),
        ({"select": "a"}, IndexError, "`fields`"),
        ({"fields": "a"}, ValueError, "plain float32 array.*select="),
        ({"fields": []}, TypeError, "`fields` must be"),
        ({"key": 3}, TypeError, "`key` must be"),
        ({"cache": None}, TypeError, "`cache` must be 'auto', False or a folder"),
        ({"cache": __file__}, NotADirectoryError, "`cache` must be a folder"),
        ({"unpack": "yes"}, TypeError, "`unpack` must be True, False or None"),
        ({"locking": 0}, TypeError, "`locking` must be"),
    ],
)
def test_bad_arguments(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        H5Array(write(tmp_path / "a.h5", x=VALUES), **options)


def test_files_that_do_not_fit_together(tmp_path):
    first = write(tmp_path / "a.h5", x=VALUES)
    with pytest.raises(ValueError, match=r"a.h5 have \(3, 4\) and .*b.h5 have \(3, 2\)"):
        H5Array([first, write(tmp_path / "b.h5", x=VALUES[..., :2])])
    with pytest.raises(TypeError, match=r"a.h5 holds float32 and .*c.h5 holds \|S3"):
        H5Array([first, write(tmp_path / "c.h5", x=VALUES.astype("S3"))])


def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    write(tmp_path / "a.h5", {"compression": "lzf", "chunks": (1, 3, 4)}, x=VALUES)
    monkeypatch.chdir(tmp_path)
    array = H5Array("a.h5")
    monkeypatch.chdir(tmp_path.parent)
    assert_same(pickle.loads(pickle.dumps(array))[:], VALUES)


def test_keras_is_not_imported(tmp_path):
    write(tmp_path / "a.h5", x=VALUES)
    code = """
        import sys
        from keras_h5seq import H5Array
        print(H5Array("a.h5")[1, 0, 0], {"keras", "tensorflow", "jax", "torch"} & set(sys.modules))
    """
    assert run_python(tmp_path, code) == "12.0 set()\n"
