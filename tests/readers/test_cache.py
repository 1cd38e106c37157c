import gc
import logging
import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import filelock
import numpy as np
import pytest
from helpers import assert_same, finish, numbered, run_python, shuffled, start_python, write

from keras_h5seq import H5Array, machine
from keras_h5seq.readers import cache
from keras_h5seq.readers.chunked import Chunked

COSTLY = {"chunks": (100, 8), "compression": "gzip"}
VALUES, ROWS = numbered(400, 32), shuffled(400, 64)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "data.h5", COSTLY, x=VALUES)


@pytest.fixture
def decoded(monkeypatch):
    """How many rows each call to the source's reader asked for."""
    counts, read = [], Chunked.read
    monkeypatch.setattr(Chunked, "read", lambda s, rows: counts.append(len(rows)) or read(s, rows))
    return counts


def copies_in(folder):
    return [each for each in folder.iterdir() if each.suffix != ".manifest"]


def test_one_private_copy_is_made_logged_and_removed(path, temp_folder, decoded, caplog):
    array = H5Array(path)
    assert not list(temp_folder.iterdir())
    with caplog.at_level(logging.INFO, "keras_h5seq"):
        for each in (array, array, pickle.loads(pickle.dumps(array))):
            assert_same(each[ROWS], VALUES[ROWS])
    (copy,) = temp_folder.iterdir()
    assert decoded == [400]
    assert copy.stat().st_mode & 0o077 == 0
    assert f"{copy} (51.2 kB)" in caplog.text
    array.close()
    assert not list(temp_folder.iterdir())
    assert_same(array[ROWS], VALUES[ROWS])
    del array, each
    gc.collect()
    assert not list(temp_folder.iterdir())


def test_no_copy_for_cheap_layouts_or_one_pass_in_order(tmp_path, path, temp_folder):
    cheap = H5Array(write(tmp_path / "a.h5", {"chunks": (9, 32)}, x=VALUES))
    costly = H5Array(path)
    assert_same(cheap[ROWS], VALUES[ROWS])
    assert_same(np.asarray(costly), VALUES)
    assert not list(temp_folder.iterdir())


def test_a_large_copy_waits_until_it_pays(tmp_path, temp_folder, monkeypatch):
    monkeypatch.setattr(cache, "_SMALL_COPY", 0)
    array = H5Array(write(tmp_path / "a.h5", {"chunks": (10, 32), "compression": 1}, x=VALUES))
    array[7]
    assert not list(temp_folder.iterdir())
    array[ROWS]
    assert len(list(temp_folder.iterdir())) == 1


def test_cache_false_writes_nothing_and_warns_once(path, temp_folder):
    array = H5Array(path, cache=False)
    with pytest.warns(
        UserWarning, match="100 times its size.*keras-h5seq repack .*data.h5"
    ) as said:
        results = [array[ROWS] for _ in range(3)]
    assert len(said) == 1
    assert said[0].filename == __file__
    assert_same(results[-1], VALUES[ROWS])
    assert not list(temp_folder.iterdir())


def test_no_copy_unless_it_fits_in_half_the_free_space(path, temp_folder, monkeypatch):
    monkeypatch.setattr(machine, "free_space", lambda _: 2 * VALUES.nbytes - 1)
    with pytest.warns(UserWarning, match="more than half of the 102.4 kB free"):
        assert_same(H5Array(path)[ROWS], VALUES[ROWS])
    assert not list(temp_folder.iterdir())


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="needs a tmpfs")
def test_a_folder_in_memory_is_bounded_by_memory(monkeypatch):
    monkeypatch.setattr(machine, "_available_memory", lambda: 1234)
    assert machine.free_space("/dev/shm") == 1234


def test_a_disk_that_fills_up_midway(tmp_path, path, temp_folder):
    code = """
        import os, resource, tempfile, warnings
        from keras_h5seq import H5Array
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with warnings.catch_warnings(record=True) as said:
            array = H5Array("data.h5")
            print(array[[399, 0, 200]][:, 0].tolist(), os.listdir(tempfile.gettempdir()))
        print(said[0].message)
    """
    output = run_python(tmp_path, code)
    assert output.startswith("[12768.0, 0.0, 6400.0] []")
    assert f"writing in {temp_folder} failed" in output


def test_a_kept_copy_serves_the_next_run(tmp_path, path, decoded):
    for _ in range(2):
        with H5Array(path, cache=tmp_path / "kept") as array:
            assert_same(array[ROWS], VALUES[ROWS])
    assert decoded == [400]
    for select in (np.s_[:4], np.s_[4:8]):
        array = H5Array(path, select=select, cache=tmp_path / "kept")
        assert_same(array[ROWS], VALUES[ROWS, select])


def test_a_kept_copy_of_a_changed_source_is_replaced(tmp_path, path):
    options = {"chunks": (100, 8), "fletcher32": True}  # the same size for any values
    write(path, options, x=VALUES)
    before = path.stat()
    H5Array(path, cache=tmp_path / "kept")[ROWS]
    write(path, options, x=-VALUES)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_same(H5Array(path, cache=tmp_path / "kept")[ROWS], -VALUES[ROWS])
    assert len(copies_in(tmp_path / "kept")) == 1


@pytest.mark.parametrize("harm", ["truncate", "edit", "garble", "delete"])
def test_a_damaged_copy_is_rebuilt(tmp_path, path, harm):
    array = H5Array(path, cache=tmp_path / "kept")
    array[ROWS]
    (copy,) = copies_in(tmp_path / "kept")
    data = copy.read_bytes()
    if harm == "delete":
        copy.unlink()
    else:
        edited = data[:5000] + b"\xff" * (len(data) - 5000)
        copy.write_bytes({"truncate": data[:5000], "edit": edited, "garble": data[::-1]}[harm])
    for each in (array, H5Array(path, cache=tmp_path / "kept")):
        assert_same(each[ROWS], VALUES[ROWS])


STALLED = """
    import logging, sys
    from keras_h5seq import H5Array
    from keras_h5seq.readers.chunked import Chunked
    read = Chunked.read
    def stalled(self, rows):
        print("decoding", flush=True)
        input()
        return read(self, rows)
    Chunked.read = stalled
    array = H5Array("data.h5", cache=sys.argv[1])
    print("ready", flush=True)
    print(array[[399, 0, 200]][:, 0].tolist())
"""


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_kill_in_mid_build_leaves_nothing_for_good(tmp_path, path, temp_folder, is_kept):
    option = temp_folder if is_kept else "auto"
    job = start_python(tmp_path, STALLED, option)
    assert [job.stdout.readline().strip() for _ in range(2)] == ["ready", "decoding"]
    job.kill()
    finish(job, -signal.SIGKILL)
    assert len(list(temp_folder.glob("*.part-*"))) == 1
    with H5Array(path, cache=option) as array:
        assert_same(array[ROWS], VALUES[ROWS])
    assert [each.suffix for each in copies_in(temp_folder)] == [""] * is_kept


def test_two_jobs_at_once_decode_once(tmp_path, path):
    first = start_python(tmp_path, STALLED, "kept")
    assert [first.stdout.readline().strip() for _ in range(2)] == ["ready", "decoding"]
    second = start_python(tmp_path, STALLED, "kept")
    assert second.stdout.readline().strip() == "ready"
    first.stdin.write("\n")
    assert finish(first) == finish(second) == "[12768.0, 0.0, 6400.0]\n"
    assert len(copies_in(tmp_path / "kept")) == 1


def test_a_living_jobs_copy_is_not_swept(tmp_path, path, temp_folder):
    job = start_python(tmp_path, STALLED, "auto")
    assert [job.stdout.readline().strip() for _ in range(2)] == ["ready", "decoding"]
    with H5Array(path) as array:
        array[ROWS]
    assert len(list(temp_folder.glob("*.part-*"))) == 1
    job.stdin.write("\n")
    assert finish(job) == "[12768.0, 0.0, 6400.0]\n"
    assert not list(temp_folder.iterdir())


@pytest.mark.parametrize("has_locks", [True, False])
def test_threads_that_start_together(tmp_path, path, monkeypatch, has_locks):
    def refuse(*_, **__):
        raise NotImplementedError

    if not has_locks:
        monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    array = H5Array(path, cache=tmp_path / "kept")
    with ThreadPoolExecutor(6) as pool:
        for values in pool.map(array.__getitem__, [ROWS] * 6):
            assert_same(values, VALUES[ROWS])
    assert len(copies_in(tmp_path / "kept")) == 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_workers_copy_outlives_the_worker(path, temp_folder, decoded, method):
    array = H5Array(path)
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert_same(pool.apply(array.__getitem__, (ROWS,)), VALUES[ROWS])
        pool.apply(array.close)
        pool.close()
        pool.join()
    assert_same(array[ROWS], VALUES[ROWS])
    assert decoded == []
    array.close()
    assert not list(temp_folder.glob("keras_h5seq*"))
