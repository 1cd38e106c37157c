"""Compressed and variable-length rows, decoded without h5py and checked against it."""

import struct
import zipfile

import h5py
import hdf5plugin
import numpy as np
import pytest
from helpers import assert_same, is_read_directly, numbered, shuffled, write
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_h5seq import H5Array

CODECS = {
    "gzip": {"compression": "gzip"},
    "lzf": {"compression": "lzf", "shuffle": True},
    "zstd": hdf5plugin.Zstd(),
    "lz4": hdf5plugin.LZ4(),
    "lz4 in blocks": hdf5plugin.LZ4(nbytes=100),
    "blosc": hdf5plugin.Blosc(),
    "blosc, zstd, bits": hdf5plugin.Blosc("zstd", shuffle=hdf5plugin.Blosc.BITSHUFFLE),
    "blosc2": hdf5plugin.Blosc2(),
    "blosc2, lz4": hdf5plugin.Blosc2("lz4"),
    "bitshuffle": hdf5plugin.Bitshuffle(),
    "bitshuffle, zstd": hdf5plugin.Bitshuffle(nelems=64, cname="zstd"),
    "bitshuffle alone": hdf5plugin.Bitshuffle(cname="none"),
}
pytestmark = pytest.mark.filterwarnings("ignore:Each shuffled row")


def read_by_h5py(path):
    with h5py.File(path) as file:
        return file["x"][...]


@pytest.mark.parametrize("codec", CODECS)
@settings(max_examples=25)
@given(
    shape=st.lists(st.integers(1, 40), max_size=3),
    height=st.sampled_from([1, 1, 3]),
    dtype=st.sampled_from(["u1", ">i2", "f4", "f8"]),
    levels=st.sampled_from([1, 3, 120]),
    checksum=st.booleans(),
)
def test_h5pys_values(tmp_path_factory, codec, shape, height, dtype, levels, checksum):
    values = np.random.default_rng(0).integers(levels, size=(6, *shape)).astype(dtype)
    options = {"chunks": (height, *shape), "fletcher32": checksum, **CODECS[codec]}
    path = write(tmp_path_factory.mktemp("codec") / "a.h5", options, x=values)
    array, expected = H5Array(path, cache=False), read_by_h5py(path)
    with pytest.MonkeyPatch.context() as patch:
        if "bitshuffle" not in codec:  # for which HDF5's own filter is the faster
            patch.setattr(h5py.Dataset, "__getitem__", None)
        assert_same(array[shuffled(6)], expected[shuffled(6)])


@pytest.mark.parametrize("harm", ["cut short", "too large", "garbled"])
@pytest.mark.parametrize("codec", [name for name in CODECS if "bitshuffle" not in name])
def test_a_bad_chunk_names_the_file_and_row(tmp_path, codec, harm):
    def chunk_of(width):
        values, options = numbered(3, width, dtype="i4") // 9, {"chunks": (1, width)}
        path = write(tmp_path / f"{width}.h5", {**options, **CODECS[codec]}, x=values)
        with h5py.File(path) as file:
            return file["x"].id.read_direct_chunk((1, 0))[1]

    good, large = chunk_of(2000), chunk_of(8000)
    bad = {"cut short": good[: len(good) // 2], "too large": large, "garbled": b"\xff" * 90}[harm]
    with h5py.File(tmp_path / "2000.h5", "a") as file:
        file["x"].id.write_direct_chunk((1, 0), bad)
    array = H5Array(tmp_path / "2000.h5")
    with pytest.raises(OSError, match="Row 1 of 'x' in .*2000.h5 cannot be read"):
        array[[2, 1, 0]]
    assert array[2][0] == 4000 // 9


def test_a_missing_filter_that_no_chunk_used(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": (1, 4), "compression": 305, "allow_unknown_filter": True}
        file.create_dataset("x", data=numbered(3, 4), **options)
    assert_same(H5Array(tmp_path / "a.h5")[:], read_by_h5py(tmp_path / "a.h5"))


@settings(max_examples=60)
@given(
    lengths=st.lists(st.sampled_from([0, 1, 7, 300, 5000]), min_size=1, max_size=12),
    dtype=st.sampled_from(["u1", "i2", "f8", str]),
    options=st.sampled_from([{}, {"chunks": (1,)}, {"chunks": (1,), "compression": 1}]),
    user_block=st.sampled_from([0, 512]),
    libver=st.sampled_from(["earliest", "latest"]),
)
def test_variable_length_rows(tmp_path_factory, lengths, dtype, options, user_block, libver):
    path = tmp_path_factory.mktemp("vlen") / "a.h5"
    with h5py.File(path, "w", userblock_size=user_block, libver=libver) as file:
        dataset = file.create_dataset("x", len(lengths), h5py.vlen_dtype(dtype), **options)
        for row, length in [*enumerate(lengths)] * 2:  # rewriting leaves gaps in the heap
            dataset[row] = "é" * length if dtype is str else numbered(length, dtype=dtype) + row
    array, rows = H5Array(path), shuffled(len(lengths))
    assert is_read_directly(array)
    assert_same(array[rows], read_by_h5py(path)[rows])
    if dtype is not str:
        assert array.shapes[:, 0].tolist() == lengths


@pytest.mark.parametrize("count", [2, 600])
@pytest.mark.parametrize(("at", "value"), [(0, 10**9), (4, 10**9), (4, 64), (12, 77)])
def test_a_variable_length_row_that_points_astray(tmp_path, count, at, value):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (count,), h5py.vlen_dtype("u1"))
        dataset[0], dataset[1] = [1, 2], [3]
        offset = dataset.id.get_offset()
    with open(tmp_path / "a.h5", "r+b") as stream:
        stream.seek(offset + 16 + at)
        stream.write(struct.pack("<I", value))
    with pytest.raises(OSError, match="Row 1 of 'x' in .*a.h5 cannot be read"):
        H5Array(tmp_path / "a.h5")[:]


def test_a_blosc2_chunk_with_a_plugin_goes_to_h5py(tmp_path):
    values = numbered(3, 2000, dtype="i4")
    bytedelta = {"compression": 32026, "compression_opts": (0, 0, 0, 0, 5, 35, 1)}
    path = write(tmp_path / "a.h5", {"chunks": (1, 2000), **bytedelta}, x=values)
    assert_same(H5Array(path)[[2, 0]], read_by_h5py(path)[[2, 0]])


@pytest.mark.parametrize("step", ["NOFILTER", "SHUFFLE", "BITSHUFFLE", "DELTA"])
@pytest.mark.parametrize("dtype", ["u1", "u2", "S3"])
@pytest.mark.parametrize("shape", [(4, 1_200_000), (4, 1000, 1200)])
def test_blosc2_chunks_of_many_blocks_with_each_filter(tmp_path, step, dtype, shape):
    noise = np.random.default_rng(0).integers(256, size=shape, dtype="u1")
    values = noise.copy()
    values[:2] = np.sort(noise[:2])  # the other rows cannot be shrunk
    values = values.view(dtype)
    codec = hdf5plugin.Blosc2(filters=getattr(hdf5plugin.Blosc2, step))
    path = write(tmp_path / "a.h5", {"chunks": (1, *values.shape[1:]), **codec}, x=values)
    array = H5Array(path, cache=False)
    assert array[shuffled(4)].tobytes() == read_by_h5py(path)[shuffled(4)].tobytes()


@pytest.mark.parametrize("codec", [{"compression": "lzf"}, dict(hdf5plugin.Blosc())])
def test_rows_that_the_codec_could_not_shrink(tmp_path, codec):
    values = np.random.default_rng(0).integers(256, size=(6, 3000), dtype="u1")
    values[::2] = 7
    path = write(tmp_path / "a.h5", {"chunks": (1, 3000), **codec}, x=values)
    with h5py.File(path) as file:
        assert [file["x"].id.get_chunk_info(row).filter_mask for row in (0, 1)] == [0, 1]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(path, "a.h5")
    for source in (path, f"zip://a.h5::{tmp_path / 'a.zip'}"):
        array = H5Array(source, cache=False)
        for rows in (shuffled(6), [1, 3], [4]):
            assert_same(array[rows], values[rows])
