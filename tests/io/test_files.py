"""Files that change, files that are open elsewhere, and handles."""

import multiprocessing
import os
import shutil
import sys
import time

import cloudpickle
import h5py
import numpy as np
import pytest
from helpers import (
    METHODS,
    THROUGH_H5PY,
    assert_same,
    changes_open_files,
    needs_fork,
    needs_ulimit,
    numbered,
    run_python,
    shuffled,
    start_python,
    write,
)

from keras_h5seq import H5Array, machine

LAYOUTS = {
    "contiguous": {},
    "chunks": {"chunks": (8, 64)},
    "gzip": {"chunks": (1, 64), "compression": "gzip"},
    "cached": {"chunks": (100, 8), "compression": "gzip"},
    "h5py": {"chunks": (1, 64), **THROUGH_H5PY},
}


def truncate(path, options):
    os.truncate(path, 3000)


def replace(path, options):
    other = write(path.with_name("other"), options, x=-numbered(200, 64))
    shutil.copystat(path, other)
    os.replace(other, path)


def corrupt(path, options):
    with open(path, "r+b") as stream:
        stream.seek(-2000, os.SEEK_END)
        stream.write(b"\xff" * 1000)


def delete(path, options):
    path.unlink()


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("harm", [truncate, replace, corrupt, delete])
@pytest.mark.parametrize("layout", LAYOUTS)
@needs_fork
def test_a_changed_file_raises_here_and_in_a_worker(tmp_path, layout, harm, count):
    paths = [
        write(tmp_path / f"f{k}.h5", LAYOUTS[layout], x=numbered(200, 64)) for k in range(count)
    ]
    for path in paths:
        os.utime(path, (0, 0))
    array = H5Array(paths)
    rows = shuffled(len(array), 50)
    array[rows]
    message = f"f{count - 1}.h5 (has changed|was deleted)"
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(array.__getitem__, (rows,))
        harm(paths[-1], LAYOUTS[layout])
        with pytest.raises(OSError, match=message):
            pool.apply(array.__getitem__, (rows,))
    for each in (array, array.windows(1)):
        with pytest.raises(OSError, match=message):
            each[rows]


@pytest.mark.parametrize("layout", ["contiguous", "chunks", "gzip", "cached"])
@changes_open_files
def test_a_notebook_cell_can_rewrite_the_file(tmp_path, layout):
    path = write(tmp_path / "a.h5", LAYOUTS[layout], x=numbered(200, 64))
    old = H5Array(path)
    old[shuffled(200)]
    write(path, LAYOUTS[layout], x=-numbered(150, 64))
    assert_same(H5Array(path)[shuffled(150)], -numbered(150, 64)[shuffled(150)])
    with pytest.raises(OSError, match="a.h5 has changed"):
        old[0]


def test_close_lets_go_of_h5py_and_is_not_final(tmp_path):
    path = write(tmp_path / "a.h5", LAYOUTS["h5py"], x=numbered(200, 64))
    before = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)
    with H5Array(path) as array:
        array[0]
        assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE) == before + 1
    assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE) == before
    assert_same(array[1], numbered(200, 64)[1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reading_leaves_the_file_as_it_was(tmp_path, layout):
    path = write(tmp_path / "a.h5", LAYOUTS[layout], x=numbered(200, 64))
    before = path.read_bytes(), path.stat().st_mtime_ns
    with H5Array(path) as array:
        array[shuffled(200)][:] = 0
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_the_user_is_still_writing(tmp_path, layout):
    values = numbered(200, 64)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, **LAYOUTS[layout])
        array = H5Array(file, "x")
        assert_same(array[shuffled(200)], values[shuffled(200)])
        file["x"][5] = values[5] = -1
        file["more"] = np.zeros(9999)
        file.flush()
        assert_same(array[shuffled(200)], values[shuffled(200)])
    assert_same(array[:], values)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_a_worker_never_writes_through_the_users_handle(tmp_path, method, libver):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w", libver=libver) as file:
        file.create_dataset("x", data=numbered(200, 64), **LAYOUTS["h5py"])
        array = H5Array(path, "x")
        array[0]
        file.attrs["unflushed"] = 1
        before = path.read_bytes()
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert_same(pool.apply(array.__getitem__, (7,)), numbered(200, 64)[7])
        assert path.read_bytes() == before


def test_a_file_the_user_opens_later_but_not_one_that_grew(tmp_path):
    path = write(tmp_path / "a.h5", {"maxshape": (None, 2)}, x=numbered(9, 2))
    os.utime(path, (0, 0))
    array = H5Array(path)
    with h5py.File(path, "a") as file:
        assert_same(array[:], numbered(9, 2))
        file["x"].resize(5000, axis=0)
        file["x"][-1] = 1
        file.flush()
        with pytest.raises(OSError, match="a.h5 has changed"):
            array[0]


@pytest.mark.parametrize(("theirs", "ours"), [(None, False), (False, None), (True, False)])
def test_the_users_own_locking_setting_is_no_obstacle(tmp_path, theirs, ours):
    path = write(tmp_path / "a.h5", LAYOUTS["h5py"], x=numbered(200, 64))
    with h5py.File(path, locking=theirs), H5Array(path, locking=ours) as array:
        assert_same(array[3], numbered(200, 64)[3])


def test_a_file_locked_by_another_writer(tmp_path):
    path = write(tmp_path / "busy.h5", x=numbered(5))
    code = "import h5py\nfile = h5py.File('busy.h5', 'a')\nprint(flush=True)\ninput()"
    with start_python(tmp_path, code) as writer:
        writer.stdout.readline()
        with pytest.raises(BlockingIOError, match="busy.h5 is locked by .* locking=False"):
            H5Array(path)
        assert_same(H5Array(path, locking=False)[:], numbered(5))
        writer.communicate("\n")


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", x=numbered(5))

    def refuse(*_, **__):
        raise OSError(37, "Unable to synchronously open file (unable to lock file, errno = 37)")

    monkeypatch.setattr(h5py.h5f, "open", refuse)
    with pytest.raises(OSError, match="a.h5 is on a file system .* Pass locking=False"):
        H5Array(path)


@needs_ulimit
@pytest.mark.parametrize("layout", ["contiguous", "gzip", "h5py"])
def test_more_files_than_may_be_open(tmp_path, layout):
    for k in range(150):
        write(tmp_path / f"{k}.h5", LAYOUTS[layout], x=np.full((8, 64), k))
    code = """
        import resource
        import numpy as np
        from keras_h5seq import H5Array
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        rows = np.random.default_rng(0).permutation(150)
        print((H5Array(".")[rows * 8][:, 0] == rows).all())
        print((H5Array(".", stack=True, select=0)[rows][:, 0] == rows).all())
    """
    assert run_python(tmp_path, code).split() == ["True", "True"]


def test_plugin_filters_work_after_netcdf4_was_imported(tmp_path):
    code = """
        import netCDF4, numpy as np
        from keras_h5seq import H5Array, write_h5
        print(H5Array(write_h5("a.h5", {"x": np.ones((3, 500))}, compression="blosc"))[2].sum())
    """
    assert run_python(tmp_path, code) == "500.0\n"


@pytest.mark.skipif(sys.platform != "linux", reason="counts open files in /proc")
def test_many_arrays_share_one_budget_of_handles(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "handle_budget", lambda: 16)
    arrays = [
        H5Array([write(tmp_path / f"{k}-{part}.h5", x=[k, part]) for part in range(4)])
        for k in range(12)
    ]

    def open_files():
        links = (os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd"))
        return sum(link.startswith(str(tmp_path)) for link in links)

    for k, array in [*enumerate(arrays)] * 2:
        assert array[[7, 0, 3]].tolist() == [3, k, 1]
        assert open_files() <= 16
    for array in arrays:
        array.close()
    assert open_files() == 0


@pytest.mark.skipif(os.name == "nt", reason="Windows has no change time")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_new_rights_are_no_change_but_a_rewrite_that_keeps_the_time_is(tmp_path, layout):
    path = write(tmp_path / "a.h5", LAYOUTS[layout], x=numbered(200, 64))
    array, before = H5Array(path), path.stat()
    for mode in (before.st_mode, 0o400, 0o600):
        time.sleep(0.02)
        path.chmod(mode)
        assert_same(array[shuffled(200)], numbered(200, 64)[shuffled(200)])
    time.sleep(0.02)
    corrupt(path, None)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(OSError, match="a.h5 has changed"):
        array[0]


@pytest.mark.skipif(os.name == "nt", reason="Windows refuses to cut a file that is mapped")
@pytest.mark.parametrize("chunk", [(1, 64), (2, 64), (1, 1000)])
def test_a_file_cut_short_under_the_decoder_is_an_error_and_no_crash(tmp_path, chunk):
    write(tmp_path / "a.h5", {"chunks": chunk, "compression": "gzip"}, x=numbered(2000, chunk[1]))
    code = """
        import os, imagecodecs
        from keras_h5seq import H5Array, machine
        array, decode = H5Array("a.h5", cache=False), imagecodecs.deflate_decode
        values = array[::-1][::-1]
        imagecodecs.deflate_decode = lambda *a, **k: os.truncate("a.h5", 9000) or decode(*a, **k)
        try:
            with machine.limits(cores=1):  # no other thread is copying as the decoder cuts
                assert (array[:] == values).all()  # if all its bytes were read before the cut
                array[:]
        except OSError as error:
            print(error)
    """
    assert "it was truncated" in run_python(tmp_path, code)


def test_a_pickle_for_a_worker_names_no_file_but_its_own(tmp_path):
    arrays = [H5Array(write(tmp_path / name, x=np.arange(9))) for name in ("ours.h5", "other.h5")]
    pickled = cloudpickle.dumps(arrays[0])
    assert b"other.h5" not in pickled
    assert_same(cloudpickle.loads(pickled)[:], np.arange(9))
