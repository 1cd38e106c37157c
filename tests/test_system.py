"""What differs between systems. Those of another system are imitated, or else skipped."""

import multiprocessing
import os
import pickle
import threading

import h5py
import numpy as np
import pytest
from helpers import assert_same, finish, needs_fork, numbered, run_python, start_python, write

from keras_h5seq import H5Array, H5Sequence, system, write_h5
from keras_h5seq.order.row_order import RowOrder

X = numbered(400, 64)


@pytest.fixture
def like_macos(monkeypatch):
    monkeypatch.setattr(system, "_memfd_create", None)
    for name in ("posix_fadvise", "posix_fallocate"):
        monkeypatch.delattr(os, name, raising=False)


def test_shared_memory_without_memfd(like_macos, temp_folder):
    memory = system.SharedMemory(100)
    copy = pickle.loads(pickle.dumps(memory))
    memory.map[:2] = b"ab"
    assert copy.map[:3] == b"ab\0"
    del memory, copy
    assert not list(temp_folder.iterdir())


@pytest.mark.parametrize("use_multiprocessing", [False, True])
def test_copies_and_workers_without_linuxs_calls(like_macos, tmp_path, use_multiprocessing):
    path = write(tmp_path / "a.h5", {"chunks": (100, 8), "compression": 1}, x=X)
    with H5Sequence(path, batch_size=100, workers=2, use_multiprocessing=use_multiprocessing) as a:
        for index, (x,) in enumerate(a):
            assert_same(x, X[a.rows(index)])


def test_a_copy_is_removed_at_exit_without_close(tmp_path, temp_folder):
    write(tmp_path / "a.h5", {"chunks": (100, 8), "compression": 1}, x=X)
    code = """
        import os, tempfile
        from keras_h5seq import H5Array
        array = H5Array("a.h5")
        array[[399, 0, 200, 100]]
        print(len(os.listdir(tempfile.gettempdir())))
    """
    assert int(run_python(tmp_path, code)) > 0
    assert not list(temp_folder.iterdir())


def test_a_file_that_cannot_be_replaced_is_kept(tmp_path, monkeypatch):
    def refuse(*paths):
        raise PermissionError(13, "Access is denied")

    path = write(tmp_path / "a.h5", x=X)
    with H5Array(path) as array, monkeypatch.context() as patch:
        array[np.arange(0, 400, 7)]
        if not system.IS_WINDOWS:
            patch.setattr(os, "replace", refuse)
        with pytest.raises(PermissionError, match=r"a.h5 cannot be replaced.*close\(\)"):
            write_h5(path, {"x": X + 1}, overwrite=True)
    with h5py.File(path) as file:
        assert_same(file["x"][:], X)
    assert os.listdir(tmp_path) == ["a.h5"]


def test_a_file_that_another_program_has_locked(tmp_path):
    write(tmp_path / "a.h5", x=X)
    code = "import h5py; file = h5py.File('a.h5', 'a'); print(flush=True); input()"
    writer = start_python(tmp_path, code)
    writer.stdout.readline()
    try:
        with pytest.raises(OSError, match="is locked by a program that is writing it"):
            H5Array(tmp_path / "a.h5")
    finally:
        writer.stdin.write("\n")
        finish(writer)


def test_a_path_and_its_descriptor_have_one_fingerprint(tmp_path):
    with open(path := write(tmp_path / "a.h5", x=X), "rb") as file:
        assert system.fingerprint_of(os.stat(path)) == system.fingerprint_of(
            os.fstat(file.fileno())
        )


@pytest.mark.skipif("WINEPREFIX" in os.environ, reason="Wine does not report sparse files")
def test_a_write_far_past_the_end_leaves_a_hole(tmp_path):
    with open(tmp_path / "mirror", "wb") as file:
        system.make_sparse(file.fileno())
        file.seek(2**28)
        file.write(b"x")
    assert system.allocated_bytes(str(tmp_path / "mirror")) < 2**27


@needs_fork
def test_a_fork_inherits_no_lock_from_a_property_that_a_thread_is_computing():
    has_begun, may_end = threading.Event(), threading.Event()

    class SlowRows:
        def __len__(self):
            has_begun.set()
            may_end.wait()
            return 5

    thread = threading.Thread(target=lambda: RowOrder(SlowRows(), 2).num_samples)
    thread.start()
    has_begun.wait()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: RowOrder(range(5), 2).num_samples
    )
    child.start()
    may_end.set()
    thread.join()
    child.join(20)
    child.kill()
    assert child.exitcode == 0
