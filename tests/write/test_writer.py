import itertools
import os

import h5py
import numpy as np
import pandas as pd
import pytest
from helpers import (
    KILLED_STATUS,
    assert_same,
    finish,
    is_read_directly,
    needs_ulimit,
    numbered,
    run_python,
    shuffled,
    start_python,
    write,
)

from keras_h5seq import H5Array, write_h5
from keras_h5seq.write import arrays, output

X, Y = numbered(50, 10, 10), np.arange(50)


def samples():
    reused = np.empty((10, 10), "f4")
    for reused[...], y in zip(X, Y, strict=True):
        yield {"in/x": reused, "y": int(y)}


def read(path, key):
    with h5py.File(path) as file:
        return file[key][...]


@pytest.mark.parametrize("compression", [None, "gzip", "lzf", "zstd", "lz4", "blosc"])
@pytest.mark.parametrize("data", [lambda: {"in/x": X, "y": Y}, samples])
def test_round_trip_on_the_fast_path(tmp_path, monkeypatch, data, compression, counts):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(output, "CHUNK_BYTES", 3000)
    path = write_h5(tmp_path / "new" / "a.h5", data(), compression=compression)
    assert list(path.parent.iterdir()) == [path]
    assert_same(read(path, "in/x"), X)
    x, y = H5Array(path, "in/x", cache=False), H5Array(path, "y", cache=False)
    counts()
    x[7]
    assert counts().chunks_decoded == bool(compression)
    assert is_read_directly(x)
    assert_same(x[shuffled(50)], X[shuffled(50)])  # a costly layout would warn
    assert_same(y[shuffled(50)], Y[shuffled(50)])


def test_thousands_of_texts_of_several_types_keep_their_order(tmp_path):
    texts = [f"é{number}" for number in range(3000)]
    kinds = itertools.cycle([str, np.str_, np.array])
    path = write_h5(tmp_path / "a.h5", ({"x": next(kinds)(text)} for text in texts))
    assert [text.decode() for text in read(path, "x")] == texts


def test_lazy_arrays_pandas_text_bytes_and_ragged_rows(tmp_path):
    source = write(tmp_path / "source.h5", x=X)
    ragged = [np.arange(2), np.arange(3)]
    with h5py.File(source) as file:
        data = {"a": H5Array(source), "b": file["x"], "c": pd.Series(Y, index=Y[::-1]), "n": 3}
        path = write_h5(
            tmp_path / "a.h5", {**data, "s": ["é", "bb"], "r": ragged, "z": [b"\0a", b"b\0"]}
        )
    for key, expected in {"a": X, "b": X, "c": Y, "n": np.array(3)}.items():
        assert_same(read(path, key), expected)
    assert [row.tolist() for row in read(path, "r")] == [[0, 1], [0, 1, 2]]
    streamed = write_h5(tmp_path / "b.h5", [{"s": "é", "z": b"\0a"}, {"s": "bb", "z": b"b\0"}])
    for each in (path, streamed):
        assert [text.decode() for text in read(each, "s")] == ["é", "bb"]
        assert [row.tobytes() for row in read(each, "z")] == [b"\0a", b"b\0"]


@pytest.mark.parametrize(
    "value",
    [np.ones(10_000), "a" * 80_000, b"a" * 80_000, ["a" * 40_000] * 2],
    ids=["numbers", "text", "bytes", "several texts"],
)
def test_samples_reach_the_disk_as_they_come(tmp_path, value):
    def watched():
        yield from [{"x": value}] * 200
        (partial,) = tmp_path.iterdir()
        sizes.append(partial.stat().st_size)

    sizes = []
    path = write_h5(tmp_path / "a.h5", watched())
    assert sizes[0] > path.stat().st_size / 2


@pytest.mark.parametrize(
    ("odd", "error", "message"),
    [
        ({"x": [[1, 2]]}, ValueError, r"Sample 7 for .*a.h5 has 'x' of shape \(1, 2\).*\(2,\)"),
        ({"x": 1}, ValueError, r"Sample 7 .* shape \(\)"),
        ({"x": [0.5, 1]}, TypeError, "Sample 7 .* float64, which does not fit the int64"),
        ({"x": ["1", "2"]}, TypeError, "Sample 7 .* does not fit"),
        ({"x": [1, 2], "y": 1}, ValueError, "Sample 7 .* has the keys"),
        (([1, 2], 1), TypeError, "must be a dict .* sample 7"),
    ],
)
def test_an_odd_sample_is_named_and_nothing_is_left(tmp_path, odd, error, message):
    with pytest.raises(error, match=message):
        write_h5(tmp_path / "a.h5", [{"x": [1, 2]}] * 6 + [{"x": [3.0, 4.0]}, odd])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("first", "odd"),
    [(1, 2**63), (1, -(2**70)), (2**63, -1), (1, 0.5), (True, 2), (np.float32(1), 0.1)],
)
def test_a_number_that_would_change_is_refused(tmp_path, first, odd):
    with pytest.raises(TypeError, match="Sample 2 .* does not fit"):
        write_h5(tmp_path / "a.h5", [{"x": first}, {"x": first}, {"x": odd}])


@pytest.mark.parametrize("dense_count", [3, 3000, 6000])
def test_rows_in_a_reused_array_stay_whole_when_a_shorter_one_comes(tmp_path, dense_count):
    rows = [*numbered(dense_count, 2), np.ones(1, "f4"), *numbered(3, 2)]

    def in_one_array():
        reused = np.empty(2, "f4")
        for row in rows:
            reused[: len(row)] = row
            yield {"x": reused[: len(row)]}

    stored = read(write_h5(tmp_path / "a.h5", in_one_array()), "x")
    assert [row.tolist() for row in stored] == [row.tolist() for row in rows]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({}, {}, "empty"),
        ([], {}, "empty"),
        (X, {}, "dict of arrays"),
        ({"g": {"x": X}}, {}, "names such as"),
        ({"x": X}, {"compression": "zip"}, "gzip"),
    ],
)
def test_bad_arguments(tmp_path, data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        write_h5(tmp_path / "a.h5", data, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_is_replaced_only_on_request_and_on_success(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError

    def racing():
        yield {"x": 1}
        write(tmp_path / "b.h5", x=Y)

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    path = write_h5(tmp_path / "a.h5", {"x": Y})
    for target, data in ((path, {"x": X}), (tmp_path / "b.h5", racing())):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            write_h5(target, data)
        assert_same(read(target, "x"), Y)
    with pytest.raises(ZeroDivisionError):
        write_h5(path, ({"x": 1 / n} for n in (1, 0)), overwrite=True)
    # Windows replaces no file that is in use.
    write_h5(path, {"x": Y if os.name == "nt" else H5Array(path), "y": X}, overwrite=True)
    assert_same(read(path, "x"), Y)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.h5", "b.h5"]


def test_a_kill_leaves_nothing_at_the_path_and_the_next_write_tidies_up(tmp_path):
    code = """
        import os
        from keras_h5seq import write_h5
        def samples():
            yield from [{"x": [1.0] * 1000}] * 500
            os.kill(os.getpid(), 9)
        write_h5("out/a.h5", samples())
    """
    finish(start_python(tmp_path, code), KILLED_STATUS)
    assert [each.name[:6] for each in (tmp_path / "out").iterdir()] == [".a.h5."]
    path = write_h5(tmp_path / "out" / "a.h5", {"x": Y})
    assert list(path.parent.iterdir()) == [path]


@needs_ulimit
@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("how", ["arrays", "samples", "repack"])
def test_a_full_disk_names_the_target_and_leaves_nothing(tmp_path, how, compression):
    write(tmp_path / "source.h5", x=np.random.default_rng(0).random((900, 500)))
    code = """
        import resource, sys
        from keras_h5seq import H5Array, write_h5
        from keras_h5seq.cli.main import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
        how, compression = sys.argv[1], sys.argv[2].lower()
        x, sys.stderr = H5Array("source.h5"), sys.stdout
        try:
            if how == "repack":
                main(["repack", "source.h5", "-o", "out/a.h5", "--compression", compression])
            else:
                data = {"x": x} if how == "arrays" else ({"x": row} for row in x)
                write_h5("out/a.h5", data, compression=compression.replace("none", "") or None)
        except OSError as error:
            print(error)
    """
    assert "out/a.h5 could not be written" in run_python(tmp_path, code, how, compression)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("texts", [["a", np.nan, "c"], [np.nan, "b"]], ids=["later", "first"])
@pytest.mark.parametrize("form", ["generator", "list", "series", "objects"])
def test_a_missing_text_is_named(tmp_path, texts, form):
    data = {
        "generator": ({"caption": text} for text in texts),
        "list": {"caption": texts},
        "series": {"caption": pd.Series(texts)},
        "objects": {"caption": np.array(texts, object)},
    }[form]
    with pytest.raises(TypeError, match=r"NaN.*no missing text.*fillna") as raised:
        write_h5(tmp_path / "a.h5", data)
    assert "'caption'" in str(raised.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "f2", "f4", ">f8", "c8", "S3"])
def test_h5py_reads_what_was_compressed_on_threads(tmp_path, dtype):
    noise = np.random.default_rng(0).integers(256, size=(700, 30, 20))
    values = noise.astype(dtype).transpose(0, 2, 1)
    path = write_h5(tmp_path / "a.h5", {"x": values}, compression="gzip")
    with h5py.File(path) as file:
        assert (file["x"].compression, file["x"].dtype) == ("gzip", values.dtype)
        np.testing.assert_array_equal(file["x"][:], values)
