"""Each file is scanned once, by any core, and a kept manifest never outlives the truth."""

import gc
import time

import h5py
import numpy as np
import pytest
from helpers import assert_same, numbered, write

from keras_h5seq import H5Array, H5Sequence, machine
from keras_h5seq.index import parallel_scan
from keras_h5seq.io.local import LocalFile

KEYS = "x", "y", "w"


def settle():
    """A file that changed within the clock's last tick is not vouched for."""
    time.sleep(0.03)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    for k in range(40):
        write(tmp_path / "data" / f"{k}.h5", x=numbered(2, 3, start=6 * k), y=[k, k], w=[1, 1])
    settle()
    return tmp_path / "data"


@pytest.fixture
def opened(monkeypatch):
    paths, hdf5 = [], LocalFile.hdf5
    monkeypatch.setattr(LocalFile, "hdf5", lambda f, **o: paths.append(f.path) or hdf5(f, **o))
    return paths


def test_x_y_and_weights_share_one_scan(folder, opened):
    loader = H5Sequence(folder, *KEYS, batch_size=80, shuffle=False)
    assert len(opened) == len(set(opened)) == 40
    assert_same(loader[0][0], numbered(80, 3))


def test_a_kept_manifest_spares_all_but_the_changed_file(folder, tmp_path, opened):
    H5Sequence(folder, *KEYS, cache=tmp_path / "kept")
    write(folder / "7.h5", padding=np.ones(99), x=-numbered(2, 3), y=[7, 7], w=[1, 1])
    settle()
    opened.clear()
    x = H5Sequence(folder, *KEYS, batch_size=80, shuffle=False, cache=tmp_path / "kept")[0][0]
    assert opened == [str(folder / "7.h5")]
    assert_same(x[12:18], np.concatenate([numbered(2, 3, start=36), -numbered(2, 3), x[16:18]]))


@pytest.mark.parametrize(
    "harm",
    [
        lambda data: data[:-9],
        lambda data: data.replace(b"2048", b"2056"),
        lambda data: data.replace(b"manifest ", b"manifest 9"),
    ],
)
def test_a_manifest_that_is_not_understood_is_rebuilt(folder, tmp_path, opened, harm):
    H5Array(folder, "x", cache=tmp_path / "kept")
    (manifest,) = (tmp_path / "kept").iterdir()
    manifest.write_bytes(harm(manifest.read_bytes()))
    opened.clear()
    assert_same(H5Array(folder, "x", cache=tmp_path / "kept")[:], numbered(80, 3))
    assert len(opened) == 40


def test_helpers_take_a_share_of_the_scan(folder, monkeypatch):
    own, answer_all = [], parallel_scan.answer_all

    def slowly(*arguments):
        time.sleep(0.2)
        own.append(arguments)
        return answer_all(*arguments)

    monkeypatch.setattr(machine, "usable_cores", lambda: 2)
    monkeypatch.setattr(parallel_scan, "answer_all", slowly)
    assert_same(H5Array(folder, "x")[:], numbered(80, 3))
    assert len(own) < 40


def test_a_kept_copy_follows_a_link_that_was_moved(tmp_path):
    options = {"chunks": (50, 2), "compression": 1}
    write(tmp_path / "real.h5", options, a=numbered(99, 8), b=-numbered(99, 8))
    for key, sign in (("a", 1), ("b", -1)):
        with h5py.File(tmp_path / "link.h5", "w") as file:
            file["x"] = h5py.ExternalLink("real.h5", key)
        with H5Array(tmp_path / "link.h5", "x", cache=tmp_path / "kept") as array:
            assert_same(array[[90, 3]], sign * numbered(99, 8)[[90, 3]])


@pytest.mark.parametrize(
    "options",
    [{}, {"chunks": (3, 4)}, {"chunks": (3, 2)}, {"chunks": (1, 4), "compression": "gzip"}],
)
def test_every_reader_reads_the_file_behind_a_link(tmp_path, options):
    write(tmp_path / "real.h5", options, x=numbered(9, 4))
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["decoy"] = -numbered(900, 4)
        file["x"] = h5py.ExternalLink("real.h5", "x")
    assert_same(H5Array(tmp_path / "link.h5", "x")[[8, 0]], numbered(9, 4)[[8, 0]])


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_opening_leaves_the_garbage_collector_as_it_was(tmp_path, switch):
    path = write(tmp_path / "a.h5", x=[1])
    switch()
    was_enabled = gc.isenabled()
    try:
        H5Array(path, "x")
        with pytest.raises(KeyError):
            H5Array(path, "absent")
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
