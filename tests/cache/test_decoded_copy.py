import gc
import logging
import multiprocessing
import os
import pickle
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import filelock
import numpy as np
import psutil
import pytest
from helpers import (
    METHODS,
    assert_same,
    changes_open_files,
    finish,
    needs_ulimit,
    numbered,
    run_python,
    shuffled,
    start_python,
    write,
)

from keras_h5seq import H5Array, machine
from keras_h5seq.io import scratch
from keras_h5seq.io.local import LocalFile

COSTLY = {"chunks": (100, 8), "compression": "gzip"}
VALUES, ROWS = numbered(400, 32), shuffled(400, 64)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "data.h5", COSTLY, x=VALUES)


def copies_in(folder):
    return [each for each in folder.iterdir() if each.suffix != ".manifest"]


def test_one_private_copy_is_made_logged_and_removed(path, temp_folder, counts, caplog):
    array = H5Array(path)
    assert not list(temp_folder.iterdir())
    with caplog.at_level(logging.INFO, "keras_h5seq"):
        for each in (array, array, pickle.loads(pickle.dumps(array))):
            assert_same(each[ROWS], VALUES[ROWS])
    (copy,) = temp_folder.iterdir()
    assert counts().chunks_decoded == 16
    assert copy.stat().st_mode & 0o077 == 0 or os.name == "nt"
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


def test_a_glance_decodes_only_its_chunks_and_makes_no_copy(path, temp_folder, counts):
    with H5Array(path) as array:
        assert_same(array[[3, 250]], VALUES[[3, 250]])
        assert counts().chunks_decoded == 8
        assert_same(np.asarray(array[:, 9]), VALUES[:, 9])
        assert counts().chunks_decoded == 4
        assert not list(temp_folder.iterdir())


def test_a_copy_is_made_once_glances_have_taken_as_long(path, temp_folder):
    with H5Array(path) as array:
        for row in (250, 3, 250):
            assert_same(array[row], VALUES[row])
        assert not list(temp_folder.iterdir())
        assert_same(array[3], VALUES[3])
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


def test_no_copy_takes_more_than_half_the_free_space(path, temp_folder, limit):
    limit(disk=VALUES.nbytes // 4)
    with pytest.warns(UserWarning, match="at most half of the free space .* leaves 6.4 kB"):
        assert_same(H5Array(path)[ROWS], VALUES[ROWS])
    assert not list(temp_folder.iterdir())


def test_a_copy_without_room_for_all_holds_what_it_can(tmp_path, path, limit, counts):
    with (
        machine.limits(disk=VALUES.nbytes * 3 // 2),
        H5Array(path, cache=tmp_path / "kept") as array,
    ):
        with pytest.warns(UserWarning, match="a decoded copy of only 50% of the rows"):
            array[ROWS]
        counts()
        assert_same(array[ROWS], VALUES[ROWS])
        assert counts().chunks_decoded == 8
        assert_same(array.windows(3)[199], VALUES[199:202])
    whole = H5Array(path, cache=tmp_path / "kept")  # with room, the next run completes it
    whole[ROWS], counts()
    assert_same(whole[ROWS], VALUES[ROWS])
    assert counts().chunks_decoded == 0


def test_hosts_share_no_copy_in_a_network_folder(tmp_path, path, monkeypatch):
    for kind, host, copies in [
        ("ext4", "a", 1),
        ("ext4", "b", 1),
        ("nfs4", "a", 1),
        ("nfs4", "b", 2),
    ]:
        mount = types.SimpleNamespace(mountpoint=str(tmp_path), fstype=kind, opts="rw")
        monkeypatch.setattr(psutil, "disk_partitions", lambda all, mount=mount: [mount])
        monkeypatch.setattr(scratch, "HOST", host * 8)
        assert_same(H5Array(path, cache=tmp_path / kind)[ROWS], VALUES[ROWS])
        assert len(copies_in(tmp_path / kind)) == copies


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="needs a tmpfs")
@pytest.mark.skipif(sys.platform != "linux", reason="needs a folder held in memory")
def test_a_folder_in_memory_is_bounded_by_memory(limit):
    limit(free_memory=1234)
    assert machine.free_space("/dev/shm") == 1234


@needs_ulimit
def test_a_disk_that_fills_up_midway(tmp_path, path, temp_folder):
    code = """
        import os, resource, tempfile, warnings
        from keras_h5seq import H5Array
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with warnings.catch_warnings(record=True) as said:
            array = H5Array("data.h5")
            print(array[[399, 0, 200, 100]][:, 0].tolist(), os.listdir(tempfile.gettempdir()))
        print(said[0].message)
    """
    output = run_python(tmp_path, code)
    assert output.startswith("[12768.0, 0.0, 6400.0, 3200.0] []")
    assert f"writing in {temp_folder} failed" in output


def test_a_kept_copy_serves_the_next_run(tmp_path, path, counts):
    for _ in range(2):
        with H5Array(path, cache=tmp_path / "kept") as array:
            assert_same(array[ROWS], VALUES[ROWS])
    assert counts().chunks_decoded == 16
    for select in (np.s_[:4], np.s_[4:8]):
        array = H5Array(path, select=select, cache=tmp_path / "kept")
        assert_same(array[ROWS], VALUES[ROWS, select])


@pytest.mark.skipif(os.name == "nt", reason="Windows has no change time")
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
@changes_open_files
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
    import sys
    import imagecodecs
    from keras_h5seq import H5Array

    decode = imagecodecs.deflate_decode
    def stalled(*arguments, **options):
        imagecodecs.deflate_decode = decode
        print("decoding", flush=True)
        input()
        return decode(*arguments, **options)
    imagecodecs.deflate_decode = stalled

    array = H5Array("data.h5", cache=sys.argv[1])
    print("ready", flush=True)
    print(array[[399, 0, 200, 100]][:, 0].tolist())
"""


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_kill_in_mid_build_leaves_nothing_for_good(tmp_path, path, temp_folder, is_kept):
    option = temp_folder if is_kept else "auto"
    job = start_python(tmp_path, STALLED, option)
    assert [job.stdout.readline().strip() for _ in range(2)] == ["ready", "decoding"]
    job.kill()
    job.communicate()
    assert copies_in(temp_folder)
    with H5Array(path, cache=option) as array:
        assert_same(array[ROWS], VALUES[ROWS])
    assert [each.suffix for each in copies_in(temp_folder)] == [""] * is_kept


def test_two_jobs_at_once_decode_once(tmp_path, path):
    first = start_python(tmp_path, STALLED, "kept")
    assert [first.stdout.readline().strip() for _ in range(2)] == ["ready", "decoding"]
    second = start_python(tmp_path, STALLED, "kept")
    assert second.stdout.readline().strip() == "ready"
    first.stdin.write("\n")
    assert finish(first) == finish(second) == "[12768.0, 0.0, 6400.0, 3200.0]\n"
    assert len(copies_in(tmp_path / "kept")) == 1


def test_a_living_jobs_copy_is_not_swept(tmp_path, path, temp_folder):
    job = start_python(tmp_path, STALLED, "auto")
    assert [job.stdout.readline().strip() for _ in range(2)] == ["ready", "decoding"]
    with H5Array(path) as array:
        array[ROWS]
    assert [each.suffix for each in copies_in(temp_folder)].count("") == 1
    job.stdin.write("\n")
    assert finish(job) == "[12768.0, 0.0, 6400.0, 3200.0]\n"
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
    # Windows cannot remove a draft while another name of it is mapped. The next run does.
    assert len([each for each in copies_in(tmp_path / "kept") if ".part-" not in each.name]) == 1


@pytest.mark.parametrize("method", METHODS)
def test_a_workers_copy_outlives_the_worker(path, temp_folder, counts, method):
    array = H5Array(path)
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert_same(pool.apply(array.__getitem__, (ROWS,)), VALUES[ROWS])
        pool.apply(array.close)
        pool.close()
        pool.join()
    counts()
    assert_same(array[ROWS], VALUES[ROWS])
    assert counts().chunks_decoded == 0
    array.close()
    assert not list(temp_folder.glob("keras_h5seq*"))


def test_no_copy_is_kept_of_a_file_until_a_rewrite_would_show(tmp_path, path, monkeypatch):
    answers = iter([False, False, False])
    monkeypatch.setattr(LocalFile, "is_settled", lambda _: next(answers, True))
    H5Array(path, cache=tmp_path / "kept")[ROWS]  # it waits for the clock to tick
    assert (next(answers, None), len(copies_in(tmp_path / "kept"))) == (None, 1)
    monkeypatch.setattr(LocalFile, "is_settled", lambda _: False)
    monkeypatch.setattr("keras_h5seq.io.file._LONGEST_TICK_SECONDS", 0)
    H5Array(path, cache=tmp_path / "other")[ROWS]
    assert not (tmp_path / "other").exists()
