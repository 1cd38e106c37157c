"""Every reader against h5py."""

import itertools
import mmap
import os
import pickle
import struct
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import h5py
import hdf5plugin
import numpy as np
import pytest
from helpers import THROUGH_H5PY, assert_same, is_read_directly, numbered, shuffled, write
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from keras_h5seq import H5Array, system
from keras_h5seq.io import page_cache

pytestmark = pytest.mark.filterwarnings("ignore:Each shuffled row")

DTYPES = [
    *(order + kind for order in "<>" for kind in ("i2", "u4", "i8", "f2", "f4", "f8", "c8")),
    *("u1", "?", "S3"),
    np.dtype([("a", ">i2"), ("b", "<f8", (2,))], align=True),
]
DIRECT = {
    "gzip": {"compression": "gzip"},
    "gzip, shuffle": {"compression": "gzip", "shuffle": True},
    "gzip, shuffle, checksum": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "checksum": {"fletcher32": True},
    "shuffle": {"shuffle": True},
}
FILTERS = {"none": {}, **DIRECT, "lzf": {"compression": "lzf"}, "zstd": hdf5plugin.Zstd()}


@st.composite
def layouts(draw):
    shape = tuple(draw(st.lists(st.integers(1, 9), min_size=1, max_size=4)))
    options, name = {}, "contiguous"
    if draw(st.integers(0, 4)):
        name = draw(st.sampled_from(["none", "none", *FILTERS]))
        chunks = [draw(st.integers(1, size) | st.just(size)) for size in shape]
        grows = draw(st.sets(st.integers(0, len(shape) - 1), max_size=2))
        maxshape = tuple(None if axis in grows else size for axis, size in enumerate(shape))
        options = {"chunks": tuple(chunks), "maxshape": maxshape, **FILTERS[name]}
    return shape, name, options


def needs_h5py(dataset, name):
    """None where either way is right."""
    if name == "contiguous":
        return not dataset.id.get_storage_size()
    grows = [k for k, size in enumerate(dataset.maxshape) if size is None]
    written = dataset.id.get_num_chunks()
    if not written or (len(grows) == 1 and grows != [0]):
        return True
    # An edge chunk exactly as long as its raw data might be stored unfiltered.
    raw = np.prod(dataset.chunks) * dataset.dtype.itemsize
    sizes = [dataset.id.get_chunk_info(k).size for k in range(written)]
    has_edges = np.mod(dataset.shape, dataset.chunks).any()
    return None if name != "none" and has_edges and raw in sizes else False


@settings(max_examples=600)
@given(
    layout=layouts(),
    dtype=st.sampled_from(DTYPES).map(np.dtype),
    user_block=st.sampled_from([0, 0, 512, 2048]),
    libver=st.sampled_from(["earliest", "latest"]),
    cache=st.sampled_from([False, False, "auto"]),
    data=st.data(),
)
def test_every_reader_gives_h5pys_values(
    tmp_path_factory, layout, dtype, user_block, libver, cache, data
):
    shape, name, options = layout
    path = tmp_path_factory.mktemp("layout") / "data.h5"
    rng = np.random.default_rng(data.draw(st.integers(0, 9)))
    raw = rng.integers(1, 2 if dtype.kind == "b" else 60, (*shape, dtype.itemsize), np.uint8)
    values = raw.view(dtype)[..., 0]
    if dtype.kind in "iuf" and data.draw(st.booleans()):
        options = {**options, "fillvalue": 7}
    part = tuple(slice(data.draw(st.just(0) | st.integers(0, size)), None) for size in shape)
    with h5py.File(path, "w", userblock_size=user_block, libver=libver) as file:
        file["unaligning"] = np.ones(3, "u1")
        dataset = file.create_dataset("x", shape, dtype, **options)
        written = part if data.draw(st.booleans()) else ...
        dataset[written] = values[written]
    axis = data.draw(st.just(0) | st.integers(0, len(shape) - 1))
    with h5py.File(path) as file:
        expected = np.moveaxis(file["x"][...], axis, 0)
        is_fallback = needs_h5py(file["x"], name)

    with H5Array(path, "x", axis=axis, cache=cache) as array:
        assert is_fallback in (None, not is_read_directly(array))
        count = len(expected)
        rows = data.draw(st.lists(st.integers(-count, count - 1), max_size=20))
        mask = rng.random(count) < 0.5
        for index in (rows, mask, data.draw(st.slices(count)), slice(None)):
            assert_same(array[index], expected[index])
        length = data.draw(st.integers(1, count))
        windows = np.stack([expected[k : k + length] for k in range(count - length + 1)])
        assert_same(array.windows(length)[::-1], windows[::-1].astype(dtype))
        assert_same(pickle.loads(pickle.dumps(array))[rows], expected[rows])
        if sizes := [data.draw(st.integers(1, size)) for size in expected.shape[1:]]:
            boxes = sliding_window_view(expected, sizes, range(1, expected.ndim)).reshape(
                -1, *sizes
            )
            picks = shuffled(len(boxes), 9)
            assert_same(array.patches(sizes, stride=1)[picks], boxes[picks])
    with H5Array([path, path], "x", stack=True, cache=cache) as stacked:
        assert_same(stacked[[1, 0, 1]][2], np.moveaxis(expected, 0, axis))


def test_chunks_whose_filters_were_skipped(tmp_path):
    values = numbered(6, 50)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", data=values, chunks=(2, 50), compression=4, shuffle=True)
        dataset.id.write_direct_chunk((2, 0), values[2:4].tobytes(), filter_mask=0b11)
        dataset.id.write_direct_chunk((4, 0), zlib.compress(values[4:].tobytes()), filter_mask=0b01)
    array = H5Array(tmp_path / "a.h5")
    assert is_read_directly(array)
    assert_same(array[[5, 2, 0]], values[[5, 2, 0]])


def low_level(path, datatype, properties, values):
    with h5py.File(path, "w") as file:
        space = h5py.h5s.create_simple(values.shape)
        h5py.h5d.create(file.id, b"x", datatype, space, properties)
        file["x"][...] = values
    return path


def test_checksum_taken_before_compression(tmp_path):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((1, 70_001))
    properties.set_fletcher32()
    properties.set_shuffle()
    properties.set_deflate(1)
    values = numbered(3, 70_001, dtype="f8")
    array = H5Array(low_level(tmp_path / "a.h5", h5py.h5t.IEEE_F64LE, properties, values))
    assert is_read_directly(array)
    assert_same(array[[2, 0]], values[[2, 0]])


def padded_integer():
    datatype = h5py.h5t.STD_I32LE.copy()
    datatype.set_precision(12)
    datatype.set_offset(5)
    return datatype


def odd_float():
    datatype = h5py.h5t.IEEE_F32LE.copy()
    datatype.set_ebias(120)
    return datatype


@pytest.mark.parametrize("datatype", [padded_integer, odd_float])
def test_types_that_need_converting_go_through_h5py(tmp_path, datatype):
    values = np.arange(-20, 20).reshape(10, 4)
    array = H5Array(low_level(tmp_path / "a.h5", datatype(), None, values))
    assert not is_read_directly(array)
    np.testing.assert_array_equal(array[shuffled(10)], values[shuffled(10)])


def test_compact_storage(tmp_path):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_layout(h5py.h5d.COMPACT)
    array = H5Array(low_level(tmp_path / "a.h5", h5py.h5t.IEEE_F32LE, properties, numbered(9, 2)))
    assert not is_read_directly(array)
    assert_same(array[[8, 1, 1]], numbered(9, 2)[[8, 1, 1]])


def test_external_storage_is_read_and_its_absence_refused(tmp_path):
    raw = tmp_path / "raw.bin"
    path = write(tmp_path / "a.h5", {"external": [(str(raw), 8, 400)]}, x=numbered(20, 5))
    with H5Array(path) as array:
        assert_same(array[[19, 0]], numbered(20, 5)[[19, 0]])
    os.truncate(raw, 100)
    with pytest.raises(FileNotFoundError, match="raw.bin, which is missing or cut short"):
        H5Array(path)


def test_array_type_adds_axes(tmp_path):
    values = numbered(7, 3, 2)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for key, options in {"a": {}, "b": {"compression": 1}, "c": THROUGH_H5PY}.items():
            file.create_dataset(key, (7,), np.dtype(("f4", (3, 2))), **options)[...] = values
    for key in "abc":
        assert_same(H5Array(tmp_path / "a.h5", key)[[6, 0, 3]], values[[6, 0, 3]])


def test_each_chunk_is_decoded_once_a_batch(tmp_path, monkeypatch, counts):
    values = numbered(100, 8)
    gzip = write(tmp_path / "a.h5", {"chunks": (25, 4), "compression": "gzip"}, x=values)
    other = write(tmp_path / "b.h5", {"chunks": (25, 4), **THROUGH_H5PY}, x=values)
    arrays = [H5Array(path, cache=False) for path in (gzip, other)]
    slabs, get = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda d, i: slabs.append(i) or get(d, i))
    for array in arrays:
        assert_same(array[shuffled(100)], values[shuffled(100)])
    assert counts().chunks_decoded == 8
    assert [(rows.start // 25, (rows.stop - 1) // 25) for rows, _ in slabs] == [
        (band, band) for band in range(4)
    ]


def test_more_rows_than_an_int32_counts(tmp_path):
    count = 2**31 + 50
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset(
            "x", (count,), "u1", chunks=(4096,), compression=1, fillvalue=9
        )
        dataset[-3:] = [1, 2, 3]
    assert H5Array(tmp_path / "a.h5")[[count - 1, 5, 2**31, -3]].tolist() == [3, 9, 9, 1]


def test_chunk_that_inflates_too_far_or_too_little(tmp_path):
    with h5py.File(tmp_path / "bomb.h5", "w") as file:
        dataset = file.create_dataset("x", data=numbered(3, 64), chunks=(1, 64), compression=1)
        dataset.id.write_direct_chunk((1, 0), zlib.compress(bytes(10**7)))
        dataset.id.write_direct_chunk((2, 0), zlib.compress(bytes(10)))
    array = H5Array(tmp_path / "bomb.h5")
    assert_same(array[0], numbered(64))
    with pytest.raises(OSError, match="Row 1 of 'x' in .*bomb.h5.*inflates past its declared size"):
        array[1]
    with pytest.raises(OSError, match="bomb.h5.*10 bytes, not its declared 256"):
        array[2]


@pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
def test_chunk_that_fails_its_checksum(tmp_path, compression):
    options = {"chunks": (1, 64), "fletcher32": True, "compression": compression}
    path = write(tmp_path / "bad.h5", options, x=numbered(3, 64))
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(1).byte_offset
    with open(path, "r+b") as stream:
        stream.seek(offset + 20)
        stream.write(struct.pack("f", 0.123))
    array = H5Array(path)
    assert_same(array[2], numbered(3, 64)[2])
    with pytest.raises(OSError, match="'x' in .*bad.h5 cannot be read.*corrupt"):
        array[1]


@pytest.fixture
def one_of_each(tmp_path):
    """Arrays of the same values, one for each reader."""
    values = numbered(60, 40)
    layouts = {
        "contiguous": {},
        "rows": {"chunks": (7, 40)},
        "tiles": {"chunks": (7, 9)},
        "gzip": {"chunks": (2, 40), "compression": "gzip"},
        "h5py": {"chunks": (2, 40), **THROUGH_H5PY},
    }
    files = [write(tmp_path / f"{name}.h5", options, x=values) for name, options in layouts.items()]
    shards = [write(tmp_path / f"{k}.h5", x=values[3 * k : 3 * k + 3]) for k in range(20)]
    return values, [*files, shards]


class Unmappable:
    def __init__(self, *_, **__):
        raise OSError(19, "No such device")


@pytest.mark.parametrize("budget", [4, 1024])
@pytest.mark.parametrize("platform", ["cold disk", "no hints", "no maps"])
def test_hints_and_maps_change_nothing_but_speed(one_of_each, monkeypatch, limit, platform, budget):
    values, sources = one_of_each
    limit(handles=budget)
    monkeypatch.setattr(system, "disk_reads", itertools.count().__next__)
    if platform == "no hints":
        for name in ("MADV_RANDOM", "MADV_WILLNEED"):
            monkeypatch.delattr(mmap, name, raising=False)
        for name in ("posix_fadvise", "preadv", "pread"):
            monkeypatch.delattr(os, name, raising=False)
    elif platform == "no maps":
        monkeypatch.setattr(mmap, "mmap", Unmappable)
    for source in sources:
        for rows in (shuffled(60, 5), shuffled(60, 900)):
            assert_same(H5Array(source)[rows], values[rows])


def test_hints_follow_the_disk(monkeypatch):
    reads = iter([5, 9, 9, 9, 9, 9, 12])
    monkeypatch.setattr(system, "disk_reads", lambda: next(reads))
    watch, states = page_cache.ColdReadDetector(), []
    for _ in range(7):
        watch.update()
        states.append(bool(watch.cold))
    assert states == [True, True, True, True, False, False, True]


def test_hints_cover_the_rows_and_little_else():
    page = mmap.PAGESIZE
    starts = np.array([100 * page + 5, 10, page + 1, 300 * page])
    requests = list(page_cache.announcements(starts, starts + np.array([9, 9, 9, 200_000])))
    assert requests == [
        (0, page + 10),
        (100 * page, 14),
        (300 * page, 131_072),
        (300 * page + 131_072, 68_928),
    ]


def test_threads_share_an_array_while_it_is_closed_under_them(one_of_each):
    values, sources = one_of_each
    arrays = [H5Array(source) for source in sources]

    def read(seed):
        rows = np.random.default_rng(seed).integers(60, size=30)
        for array in arrays:
            assert_same(array[rows], values[rows])
            if seed % 5 == 0:
                array.close()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(read, range(120)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_wide_rows_of_a_very_large_file(tmp_path):
    """Its size times a row's overflows 64 bits. The file is sparse, and takes no room."""
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2**15, 2, 2**24), "u1", fill_time="never")[-1, 0, -3:] = [1, 2, 3]
    assert H5Array(tmp_path / "a.h5", select=0)[-1][-3:].tolist() == [1, 2, 3]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("options", [{}, {"chunks": (100, 50)}])
def test_long_runs_of_strings_are_h5pys_and_leave_the_file_closed(tmp_path, options, axis):
    texts = np.char.add("é", np.arange(600 * 520).astype(str)).astype(object).reshape(600, 520)
    path = write(tmp_path / "a.h5", {"dtype": h5py.string_dtype(), **options}, x=texts)
    with h5py.File(path) as file:
        expected = np.moveaxis(file["x"][:], axis, 0)
    array = H5Array(path, axis=axis)
    assert array[3:, 7].tolist() == expected[3:, 7].tolist()
    assert array[:].tolist() == expected.tolist()
    h5py.File(path, "r+").close()


@pytest.mark.parametrize("lengths", [[3], [0, 5, 1]])
@pytest.mark.parametrize("options", [{}, {"chunks": (100,), "compression": "gzip"}])
def test_long_runs_of_ragged_rows(tmp_path, options, lengths):
    rows = [np.arange(lengths[row % len(lengths)], dtype="i2") + row for row in range(1500)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", 1500, h5py.vlen_dtype("i2"), **options)
        for number, row in enumerate(rows):
            dataset[number] = row
    values = H5Array(tmp_path / "a.h5")[7:]
    for value, row in zip(values, rows[7:], strict=True):
        assert_same(value, row)
    h5py.File(tmp_path / "a.h5", "r+").close()


@pytest.mark.parametrize("options", [{}, {"chunks": (700,)}])
def test_long_reads_of_records(tmp_path, options):
    values = np.zeros(300_000, np.dtype([("a", ">i2"), ("b", "f8", (2,)), ("c", "S3")], align=True))
    values["a"] = np.arange(300_000) % 30_000
    values["b"] = numbered(300_000, 2)
    values["c"] = b"xy"
    native = values.astype(values.dtype.newbyteorder("="))
    path = write(tmp_path / "a.h5", options, swapped=values, native=native)
    assert_same(H5Array(path, "swapped")[5:], values[5:])
    assert_same(H5Array(path, "native")[5:], values[5:])


@pytest.mark.parametrize(
    "options", [{}, {"chunks": (700, 3)}, {"chunks": (700, 8)}, {"compression": "gzip"}]
)
def test_long_reads_in_many_pieces(tmp_path, options):
    values = numbered(200_000, 8)
    array = H5Array(write(tmp_path / "a.h5", options, x=values))
    for index in [np.s_[:], np.s_[777:-5], np.s_[:, 3], np.s_[9:, 2:7:2], np.s_[::-3]]:
        assert_same(np.asarray(array[index]), values[index])
