"""Files on a network mount, imitated with FUSE."""

import contextlib
import errno
import gc
import gzip
import os
import pickle
import sys
import threading
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import THROUGH_H5PY, assert_same, numbered, shuffled, write

from benchmarks.mount import CannotMount, SlowMount
from keras_h5seq import H5Array, H5Sequence, write_h5
from keras_h5seq.io.faults import Retrier
from keras_h5seq.io.mounted import MountedFile
from keras_h5seq.prefetch.preload import Preload

VALUES = np.random.default_rng(0).random((600, 1024), "f4")
ROWS = shuffled(600, 40)
LAYOUTS = {
    "contiguous": {},
    "chunks": {"chunks": (7, 1024)},
    "gzip": {"chunks": (1, 1024), "compression": 1},
    "costly": {"chunks": (100, 64), "compression": 1},
    "h5py": {"chunks": (1, 1024), **THROUGH_H5PY},
}

pytestmark = pytest.mark.filterwarnings("ignore:Each shuffled row")


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """With no page cache, so that each read reaches the file system."""
    monkeypatch.setattr("keras_h5seq.io.faults.FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr("keras_h5seq.io.mounted._retrier", Retrier())
    (source := tmp_path / "source").mkdir()
    with contextlib.ExitStack() as stack:
        try:
            slow_mount = SlowMount(source, latency=0, is_direct=True, status_seconds=0)
            stack.enter_context(slow_mount)
        except CannotMount as error:
            pytest.skip(str(error))
        yield slow_mount


def on(mount, name="a.h5", options=None, **datasets):
    return mount.folder / write(mount.source / name, options, **datasets).name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_passing_faults_are_retried_and_lasting_ones_name_the_file(mount, layout):
    path = on(mount, options=LAYOUTS[layout], x=VALUES)
    mount.fail_reads(4)
    array = H5Array(path, cache=False)
    mount.fail_reads(4)
    assert_same(array[ROWS[:20]], VALUES[ROWS[:20]])
    untouched = H5Array(on(mount, "b.h5", LAYOUTS[layout], x=VALUES))
    mount.fail_reads(10**6)
    with pytest.raises(OSError, match="b.h5 could not be read in 6 attempts: Input/output error"):
        untouched[ROWS]
    mount.fail_reads(0)
    assert_same(untouched[ROWS], VALUES[ROWS])
    assert_same(pickle.loads(pickle.dumps(untouched))[-9:], VALUES[-9:])


def test_a_lasting_fault_in_the_scan_is_not_called_damage(mount):
    path = on(mount, x=VALUES)
    mount.fail_reads(10**6)
    with pytest.raises(OSError, match="a.h5 could not be read in 6 attempts"):
        H5Array(path)


@pytest.mark.parametrize("name", ["ESHUTDOWN", "EREMOTEIO", "ESTALE"])
def test_other_faults_that_may_pass(mount, name):
    array = H5Array(on(mount, x=VALUES))
    mount.fail_reads(3, getattr(errno, name))
    assert_same(array[ROWS], VALUES[ROWS])


def test_a_lasting_fault_is_not_tried_again(mount):
    array = H5Array(on(mount, x=VALUES))
    mount.fail_reads(10**6, errno.EACCES)
    reads = mount.reads
    with pytest.raises(PermissionError):
        array[0]
    assert mount.reads == reads + 1


@pytest.mark.parametrize("is_in_scan", [False, True])
def test_a_dead_mount_is_given_up_on_once_for_all_files(mount, monkeypatch, is_in_scan):
    for number in range(10):
        on(mount, f"{number}.h5", x=VALUES[:60])
    loader = None if is_in_scan else H5Sequence(mount.folder, "x")
    monkeypatch.setattr("keras_h5seq.io.faults.FIRST_PAUSE_SECONDS", 0.05)
    mount.fail_reads(10**6)
    sleep = time.sleep
    slept = []

    def note_sleep(seconds):
        if threading.current_thread() is threading.main_thread():
            slept.append(seconds)
        sleep(seconds)

    monkeypatch.setattr(time, "sleep", note_sleep)
    with pytest.raises(OSError, match="could not be read in 6 attempts"):
        list(loader or H5Sequence(mount.folder, "x"))
    assert sum(slept) < 1.5 * 0.05 * (1 + 2 + 4 + 8 + 16)


@pytest.mark.forks
@pytest.mark.parametrize(
    "workers", [{}, {"workers": 2}, {"workers": 2, "use_multiprocessing": True}]
)
def test_each_byte_is_read_about_once_and_nothing_is_mapped(mount, counts, monkeypatch, workers):
    # A read that bridges a gap repeats what others have claimed there, by an amount left to chance.
    monkeypatch.setattr("keras_h5seq.io.mounted.MountedFile.widest_gap", 0)
    for number, rows in enumerate(np.split(np.arange(600), 3)):
        on(mount, f"{number}.h5", x=VALUES[rows], y=rows)
    with H5Sequence(mount.folder, "x", "y", **workers) as loader:
        opens = mount.opens
        counts()
        for batches in loader.epochs(2):
            reads = mount.reads
            for x, y in batches:
                assert_same(x, VALUES[y])
        assert str(mount.folder) not in Path("/proc/self/maps").read_text()
    assert mount.reads == reads
    assert mount.opens - opens <= 3 * 6
    assert VALUES.nbytes <= counts().bytes_fetched < 1.3 * VALUES.nbytes


def test_new_inodes_are_no_change_but_other_content_is(mount, tmp_path):
    path = on(mount, x=VALUES)
    array = H5Array(path)
    for rows in np.split(ROWS, 4):
        mount.renumber_inodes()
        assert_same(array[rows], VALUES[rows])
    before = path.stat()
    write(tmp_path / "other.h5", x=-VALUES).replace(mount.source / "a.h5")
    os.utime(mount.source / "a.h5", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(OSError, match="a.h5 has changed"):
        array[ROWS]
    assert_same(H5Array(path)[ROWS], -VALUES[ROWS])


def test_a_kept_mirror_serves_the_next_run_under_new_inodes(mount, tmp_path, counts):
    path = on(mount, x=VALUES)
    fetched = []
    time.sleep(0.03)  # a file that changed within the last tick of the clock is not vouched for
    for _ in range(2):
        mount.renumber_inodes()
        with H5Array(path, cache=tmp_path / "kept") as array:
            assert_same(array[:], VALUES)
        fetched.append(counts().bytes_fetched)
        del array
    assert fetched[0] >= VALUES.nbytes
    assert fetched[1] == 0


def test_a_change_in_mid_loop_gives_no_mixed_rows_and_is_reported(mount):
    loader = H5Sequence(on(mount, x=VALUES, y=np.arange(600)), "x", "y")

    def train():
        for batches in loader.epochs(2):
            for index, (x, y) in enumerate(batches):
                assert_same(x, VALUES[y])
                if index == 0:
                    write(mount.source / "a.h5", x=-VALUES, y=np.arange(600))

    with pytest.raises(OSError, match="a.h5 has changed"):
        train()


def test_links_virtual_datasets_ragged_rows_and_archives(mount, temp_folder):
    on(mount, x=VALUES)
    with h5py.File(mount.source / "b.h5", "w") as file:
        file["link"] = h5py.ExternalLink("a.h5", "x")
        for key, step in (("whole", 1), ("strided", 2)):
            layout = h5py.VirtualLayout((600 // step, 1024), "f4")
            layout[:] = h5py.VirtualSource("a.h5", "x", VALUES.shape)[::step]
            file.create_virtual_dataset(key, layout)
    for key, expected in (("link", VALUES), ("whole", VALUES), ("strided", VALUES[::2])):
        array = H5Array(mount.folder / "b.h5", key, cache=False)
        mount.fail_reads(3)
        assert_same(array[ROWS // 2], expected[ROWS // 2])
        mount.fail_reads(0)
    write_h5(mount.source / "c.h5", {"x": [numbered(3), numbered(5)]})
    assert_same(H5Array(mount.folder / "c.h5", cache=False)[1], numbered(5))
    assert not list(temp_folder.iterdir())

    (mount.source / "a.h5.gz").write_bytes(gzip.compress((mount.source / "a.h5").read_bytes(), 1))
    unpacked = H5Array(mount.folder / "a.h5.gz")
    assert_same(unpacked[ROWS], VALUES[ROWS])
    assert len(list(temp_folder.iterdir())) == 1  # and no mirror of the archive beside it


def test_the_users_own_handle(mount):
    values = VALUES.copy()
    with h5py.File(on(mount, x=values), "r+") as file:
        array = H5Array(file, "x")
        assert_same(array[ROWS], values[ROWS])
        file["x"][ROWS[0]] = values[ROWS[0]] = -1
        file["more"] = np.zeros(9999)
        file.flush()
        assert_same(array[ROWS], values[ROWS])


def test_an_array_that_outlives_its_mount_is_dropped_quietly(mount, monkeypatch):
    ignored_errors = []
    monkeypatch.setattr(sys, "unraisablehook", ignored_errors.append)
    with SlowMount(mount.source, latency=0) as brief_mount:
        array = H5Array(on(brief_mount, x=VALUES))
        assert_same(array[ROWS], VALUES[ROWS])
    del array
    gc.collect()
    assert ignored_errors == []


def test_a_mount_is_asked_for_later_groups_while_it_is_being_preloaded(mount, monkeypatch):
    monkeypatch.setattr(Preload, "_load", lambda preload: preload.threads.stop.wait())
    announced = set()
    monkeypatch.setattr(
        MountedFile, "expect", lambda file, offsets, sizes: announced.update(offsets.tolist())
    )
    path = on(mount, x=VALUES)
    with h5py.File(mount.source / path.name) as file:
        first_offset = file["x"].id.get_offset()
    with H5Sequence(path, "x", batch_size=2) as loader:
        for batches in loader.epochs(1):
            (x,) = next(iter(batches))
            assert_same(x, VALUES[loader.rows(0)])
            # A group has 64 batches, so batch 150 is in the third.
            later_offsets = first_offset + loader.rows(150) * VALUES[0].nbytes
            assert announced >= set(later_offsets.tolist())


def test_garbage_with_h5py_objects_does_not_block_a_read_through_h5py(mount, tmp_path):
    array = H5Array(on(mount, options=LAYOUTS["h5py"], x=VALUES), cache=False)
    other = write(tmp_path / "other.h5", x=[1])
    thresholds = gc.get_threshold()
    try:
        for threshold, row in enumerate(ROWS.tolist(), 1):
            gc.collect(0)
            gc.set_threshold(5 * threshold)
            circle = [h5py.File(other)]
            circle.append(circle)
            del circle
            assert_same(array[row], VALUES[row])
    finally:
        gc.set_threshold(*thresholds)
