import os

import h5py
import numpy as np
import pytest
from helpers import assert_same, is_read_directly, numbered, shuffled, write

from keras_h5seq import H5Array, machine

VALUES = numbered(12, 4)


def virtual(folder, places, options=None, dtype="f4"):
    """A virtual dataset with `VALUES[place]` in a file of its own for each place."""
    layout = h5py.VirtualLayout(VALUES.shape, dtype)
    for number, place in enumerate(places):
        write(folder / f"part{number}.h5", options, x=VALUES[place])
        layout[place] = h5py.VirtualSource(f"part{number}.h5", "x", VALUES[place].shape)
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    return folder / "all.h5"


@pytest.mark.parametrize(
    ("places", "options", "dtype", "is_direct"),
    [
        ([np.s_[5:], np.s_[:5]], None, "f4", True),
        (range(12), None, "f4", True),
        ([np.s_[:5], np.s_[5:]], {"compression": "gzip"}, "f4", True),
        ([np.s_[:5], np.s_[5:]], None, "f8", False),
        ([np.s_[:5], np.s_[7:]], None, "f4", False),
        ([np.s_[::2], np.s_[1::2]], None, "f4", False),
        ([np.s_[:, :1], np.s_[:, 1:]], {"compression": "gzip"}, "f4", False),
    ],
)
def test_values_are_h5pys(tmp_path, places, options, dtype, is_direct):
    path = virtual(tmp_path, places, options, dtype)
    with h5py.File(path) as file:
        expected = file["x"][...]
    array = H5Array(path)
    assert is_read_directly(array) == is_direct
    assert_same(array[shuffled(12)], expected[shuffled(12)])
    assert_same(array.windows(7)[[5, 0]], np.stack([expected[5:], expected[:7]]))
    assert_same(H5Array(path, axis=1)[[3, 0]], expected.T[[3, 0]])


@pytest.mark.parametrize("places", [[np.s_[:6], np.s_[6:]], [np.s_[::2], np.s_[1::2]]])
def test_a_missing_source_is_never_read_as_zeros(tmp_path, places):
    path = virtual(tmp_path, places)
    array = H5Array(path)
    (tmp_path / "part1.h5").unlink()
    with pytest.raises(OSError, match="part1.h5 was deleted"):
        array[-1]
    with pytest.raises(OSError, match="all.h5 is a virtual dataset.*part1.h5, is missing"):
        H5Array(path)
    write(tmp_path / "part1.h5", other=VALUES[6:])
    with pytest.raises(OSError, match="'x' in .*part1.h5, is missing"):
        H5Array(path)
    write(tmp_path / "part1.h5", x=VALUES[:2])
    with pytest.raises(ValueError, match=r"part1.h5 .* has shape \(2, 4\)"):
        H5Array(path)


def test_more_sources_than_hdf5_could_keep_open(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "handle_budget", lambda: 2)
    with pytest.raises(OSError, match="over 3 files.*ulimit"):
        H5Array(virtual(tmp_path, [np.s_[k::3] for k in range(3)]))
    assert_same(H5Array(virtual(tmp_path, range(12)))[:], VALUES)


def interleaved(path, name):
    """Even rows come from `name`, so that only HDF5 can put it together."""
    layout = h5py.VirtualLayout((8, 2), "f4")
    layout[::2] = h5py.VirtualSource(name, "x", (4, 2))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)


@pytest.mark.parametrize("way", ["prefix", "origin", "chdir"])
def test_hdf5_reads_the_sources_that_the_scan_found(tmp_path, monkeypatch, way):
    for folder in ("top", "sources"):
        (tmp_path / folder).mkdir()
    write(tmp_path / "sources" / "part.h5", x=numbered(4, 2, start=1))
    interleaved(tmp_path / "top" / "a.h5", "part.h5")
    if way == "chdir":
        monkeypatch.chdir(tmp_path / "sources")
    else:
        origin = "${ORIGIN}" if os.name == "nt" else "/${ORIGIN}"
        prefix = tmp_path / "sources" if way == "prefix" else f"{origin}/../sources"
        monkeypatch.setenv("HDF5_VDS_PREFIX", str(prefix))
    array = H5Array(tmp_path / "top" / "a.h5")
    monkeypatch.chdir(tmp_path)
    assert_same(array[::2], numbered(4, 2, start=1))
    assert array[1].tolist() == [-1, -1]


def test_raw_files_do_not_follow_the_working_directory(tmp_path, monkeypatch):
    for folder, sign in (("other", -1), ("own", 1)):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        write("a.h5", {"external": [("raw.bin", 0, 400)]}, x=sign * numbered(20, 5))
    array = H5Array("a.h5")
    monkeypatch.chdir(tmp_path / "other")
    assert_same(array[:], numbered(20, 5))
