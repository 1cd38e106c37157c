"""Files and objects that are not data."""

import gzip

import h5py
import numpy as np
import pytest
from helpers import ROOT, numbered, write

from keras_h5seq import H5Array


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda _: b"", "is empty.*again"),
        (lambda whole: whole[: len(whole) // 2], "is truncated: it holds .* of .*again"),
        (lambda whole: whole[:20], "is truncated"),
        (gzip.compress, "gzip archive.*gunzip"),
        (lambda _: b"MATLAB 5.0 MAT-file" + bytes(200), "older MATLAB.*-v7.3"),
        (lambda _: b"\x0e\x03\x13\x01" + bytes(200), "HDF4.*h4toh5"),
        (lambda _: b"CDF\x01" + bytes(200), "netCDF-3.*nccopy"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS.*git lfs pull"),
        (lambda _: b"\n\n<!DOCTYPE html><html>", "web page.*download it again"),
        (lambda _: b"a,b\n1,2\n", "not an HDF5 file: it starts with b'a,b"),
    ],
)
def test_files_that_are_not_whole_hdf5(tmp_path, content, message):
    whole = write(tmp_path / "good.h5", x=numbered(5000)).read_bytes()
    (tmp_path / "bad.h5").write_bytes(content(whole))
    with pytest.raises(OSError, match=f"bad.h5 .*{message}"):
        H5Array([tmp_path / "good.h5", tmp_path / "bad.h5"], "x")


def test_damage_anywhere_in_the_metadata_names_the_file(tmp_path):
    options = {"chunks": (1, 64), "compression": "gzip"}
    whole = write(tmp_path / "good.h5", options, x=numbered(4, 64)).read_bytes()
    messages = []
    for mark in (b"TREE", b"SNOD", b"HEAP"):
        for at in {whole.index(mark), whole.rindex(mark)}:
            path = tmp_path / f"bad{at}.h5"
            path.write_bytes(whole[:at] + b"XXXX" + whole[at + 4 :])
            with pytest.raises((OSError, KeyError)) as caught:
                H5Array(path, "x")[:]
            messages.append(path.name in str(caught.value) and "corrupt" in str(caught.value))
    assert messages == [True] * 4


@pytest.fixture
def oddities(tmp_path):
    with h5py.File(tmp_path / "odd.h5", "w") as file:
        file["group/a"] = [1]
        file["scalar"] = 1
        file["null"] = h5py.Empty("f4")
        file["soft"] = h5py.SoftLink("/gone")
        file["external"] = h5py.ExternalLink("gone.h5", "/x")
        file["type"] = np.dtype("f4")
        for name in ("data", "indices", "indptr"):
            file[f"X/{name}"] = [0, 1]
        file.create_dataset("references", (2,), h5py.ref_dtype)
        file.create_dataset("filtered", (9,), "f4", compression=305, allow_unknown_filter=True)
        h5py.h5d.create(file.id, b"time", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple((2,)))
    return tmp_path / "odd.h5"


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        ("group", TypeError, "is a group, not a dataset. It holds 'group/a'"),
        ("scalar", ValueError, "is a scalar.*stack=True"),
        ("null", ValueError, "null dataspace"),
        ("soft", KeyError, "broken link to '/gone'"),
        ("external", FileNotFoundError, "broken external link: '/x' in gone.h5"),
        ("external/deeper", FileNotFoundError, "broken external link"),
        ("type", TypeError, "named type"),
        ("X", TypeError, "sparse matrix, but does not say both its shape"),
        ("references", ValueError, "null or dangling reference"),
        ("filtered", OSError, "filter 305 .*not installed.*HDF5_PLUGIN_PATH"),
        ("time", TypeError, "type that NumPy cannot hold"),
    ],
)
def test_objects_that_are_not_rows(oddities, key, error, message):
    with pytest.raises(error, match=f"odd.h5 .*{message}"):
        H5Array(oddities, key)


def test_a_bad_neighbour_does_no_harm(oddities):
    assert H5Array(oddities, "group/a")[:].tolist() == [1]


def test_a_dataset_that_needs_a_newer_h5py_is_not_called_corrupt():
    # h5py 3.16 wrote it, with libver="latest" and compression="gzip".
    path = ROOT / "tests" / "index" / "written_by_hdf5_2.h5"
    if h5py.version.hdf5_version_tuple >= (2,):
        assert H5Array(path, "x")[:].ravel().tolist() == list(range(12))
        return
    with pytest.raises(OSError, match="'x' in .*hdf5_2.h5 .*needs a newer h5py"):
        H5Array(path, "x")


def test_a_name_that_a_damaged_group_lists_but_cannot_find(tmp_path):
    path = write(tmp_path / "a.h5", x=[1], y=[2])
    content = bytearray(path.read_bytes())
    # The last key of the group's B-tree says where the greatest name lies. Make it the empty name.
    last_key = content.index(b"TREE") + 40
    content[last_key : last_key + 8] = bytes(8)
    path.write_bytes(content)
    with h5py.File(path) as file:
        assert (list(file), "x" in file) == (["x", "y"], False)
    with pytest.raises(OSError, match="'x' in .*a.h5 cannot be read.* may be corrupt"):
        H5Array(path, "x")
