"""Small batches are read several at a time, and are the same as when read one by one."""

import math
import os
import threading

import h5py
import numpy as np
import pytest
from helpers import assert_same, changes_open_files, forks, numbered, write

from benchmarks.server import Server
from keras_h5seq import H5Array, H5Sequence, counters, system
from keras_h5seq.prefetch import groups
from keras_h5seq.prefetch.groups import BatchGroups
from keras_h5seq.prefetch.preload import Preload
from keras_h5seq.workers import auto
from keras_h5seq.workers.job import Workers

X = numbered(2000, 8)
Y = np.arange(len(X))


@pytest.fixture
def folder(tmp_path):
    for number, rows in enumerate(np.split(Y, 20)):
        write(tmp_path / f"{number}.h5", x=X[rows], y=rows)
    return tmp_path


@pytest.mark.parametrize("workers", [1, 3])
def test_64_batches_are_read_at_once(folder, monkeypatch, counts, workers):
    monkeypatch.setattr(system, "disk_reads", lambda: 0)  # a cold disk would put groups off
    reads = []
    with H5Sequence(folder, "x", "y", batch_size=16, workers=workers) as loader:
        epochs = loader.epochs(2)
        list(next(epochs))  # in which the files are preloaded too
        counts()
        for index, (x, y) in enumerate(next(epochs)):
            assert_same(y, loader.rows(index))
            assert_same(x, X[y])
            reads.append(counts().bytes_read)
    row_bytes = X[0].nbytes + Y[0].nbytes
    assert list(filter(None, reads)) == [64 * 16 * row_bytes, 61 * 16 * row_bytes]


@pytest.mark.parametrize("options", [{}, {"drop_remainder": True}, {"steps_per_epoch": 70}])
def test_nests_text_and_changes_in_place(folder, options):
    class Negated(H5Sequence):
        def preprocess(self, batch, rng, training):
            batch[0]["stored"] *= -1
            return batch[0]["stored"], batch[0]["text"].astype(int), batch[1]

    x = {"stored": "x", "text": Y.astype(str)}
    loader = Negated(folder, x, "y", batch_size=7, **options)
    for batches in loader.epochs(2):
        for index, (stored, text, y) in enumerate(batches):
            assert_same(y, loader.rows(index))
            assert_same(text, y)
            assert_same(stored, -X[y])
            coming = (index + 1) % len(loader)
            assert_same(loader[coming][0], -X[loader.rows(coming)])


def test_arrays_in_memory_are_read_when_their_batch_is_taken(folder):
    weights = np.zeros(len(X), "f4")
    for index, (_, _, taken) in enumerate(H5Sequence(folder, "x", "y", weights, batch_size=16)):
        assert (taken == index).all()
        weights += 1


def test_a_file_that_the_user_is_writing_is_read_batch_by_batch(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.zeros(80, "f4")
        for index, (x,) in enumerate(H5Sequence(file, "x", batch_size=8)):
            assert (x == index).all()
            file["x"][:] = index + 1
            file[f"grows the file {index}"] = X
            file.flush()


@changes_open_files
def test_a_file_cut_short_gives_no_wrong_row_and_is_reported(folder, monkeypatch):
    # The cut must come between two reads, so no thread may be reading ahead.
    monkeypatch.setattr(groups, "_LEAST_SECONDS_FOR_A_THREAD", math.inf)

    def loop():
        for index, (x, y) in enumerate(H5Sequence(folder, "x", "y", batch_size=16)):
            assert_same(x, X[y])
            if index == 10:
                os.truncate(folder / "7.h5", 100)

    with pytest.raises(OSError, match="7.h5 has changed .* truncated"):
        loop()


def test_a_damaged_row_is_reported_by_its_own_batch(tmp_path):
    path = write(tmp_path / "a.h5", {"chunks": (1, 8), "fletcher32": True}, x=X[:200])
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(95).byte_offset
    with open(path, "r+b") as stream:
        stream.seek(offset)
        stream.write(b"\xff")
    batches = iter(H5Sequence(x=H5Array(path), batch_size=10, shuffle=False))
    assert_same(np.concatenate([next(batches)[0] for _ in range(9)]), X[:90])
    with pytest.raises(OSError, match="Row 95 of 'x'"):
        next(batches)


@pytest.mark.parametrize("workers", [pytest.param("auto", marks=forks)])
def test_the_loop_reads_no_groups_if_auto_has_chosen_processes(tmp_path, monkeypatch, workers):
    def choose_processes(timings, depth):
        return Workers(2, True, depth), "the test says so"

    monkeypatch.setattr(auto, "decide", choose_processes)
    with H5Sequence(write(tmp_path / "a.h5", x=X), workers=workers) as loader:
        for batches in loader.epochs(3):  # the first two are timed in this process
            read_before = counters.own(counters.BYTES_READ)
            for index, (x,) in enumerate(batches):
                assert_same(x, X[loader.rows(index)])
        assert counters.own(counters.BYTES_READ) == read_before


def test_a_server_is_not_asked_for_later_groups_while_it_is_being_preloaded(tmp_path, monkeypatch):
    # The preload runs, but fetches nothing. So all that is sent was asked for row by row.
    monkeypatch.setattr(Preload, "_load", lambda preload: preload.threads.stop.wait())
    values = numbered(1024, 8192)
    write(tmp_path / "wide.h5", x=values)
    group_bytes = 64 * 2 * values[0].nbytes
    with (
        Server(tmp_path) as server,
        H5Sequence(f"{server.url}/wide.h5", "x", batch_size=2) as loader,
    ):
        server.sent = 0
        for batches in loader.epochs(1):
            (x,) = next(iter(batches))
            assert_same(x, values[loader.rows(0)])
            assert group_bytes / 2 < server.sent < 2 * group_bytes


@pytest.fixture
def reading_threads(monkeypatch):
    """A list that gets the thread of each read of a group. Every read counts as a slow one."""
    threads = []
    read = BatchGroups._read_group_from

    def noting_thread(*arguments):
        threads.append(threading.current_thread())
        return read(*arguments)

    monkeypatch.setattr(BatchGroups, "_read_group_from", noting_thread)
    monkeypatch.setattr(groups, "_LEAST_SECONDS_FOR_A_THREAD", 0)
    monkeypatch.setattr(groups, "_LEAST_SHARE_ELSEWHERE", 0)
    monkeypatch.setattr(system, "disk_reads", lambda: 0)  # a cold disk would put groups off
    return threads


@pytest.mark.parametrize("group_bytes", [1, 4000], ids=["single batches", "groups"])
def test_slow_reads_go_to_a_thread_and_the_users_code_does_not(
    tmp_path, monkeypatch, reading_threads, group_bytes
):
    monkeypatch.setattr(groups, "_GROUP_BYTES", group_bytes)
    users_threads = set()

    def noting_thread(rows):
        users_threads.add(threading.current_thread())
        return rows

    class Noting(H5Sequence):
        def preprocess(self, batch, rng, training):
            return noting_thread(batch)

    path = write(tmp_path / "a.h5", {"compression": "gzip", "chunks": (1, 8)}, x=X)
    loader = Noting(x=H5Array(path, cache=False).map(noting_thread), y=Y, batch_size=16)
    for batches in loader.epochs(2):
        for index, (x, y) in enumerate(batches):
            assert_same(y, loader.rows(index))
            assert_same(x, X[y])

    assert users_threads == {threading.main_thread()}
    assert set(reading_threads) - {threading.main_thread()}


@pytest.mark.parametrize("last_batch", [4, 30], ids=["in the first group", "later"])
def test_a_loop_waits_for_no_delayed_read_and_leaves_no_thread_if_it_stops_early(
    folder, monkeypatch, reading_threads, last_batch
):
    monkeypatch.setattr(groups, "_GROUP_BYTES", 4000)
    # The thread's first read gets the whole delay, since no step has been timed by then.
    monkeypatch.setattr(groups, "_LONGEST_DELAY_SECONDS", 3600)
    for index, _ in enumerate(H5Sequence(folder, "x", "y", batch_size=16)):
        if index == last_batch:
            break
    others = set(reading_threads) - {threading.main_thread()}
    assert others
    assert not any(thread.is_alive() for thread in others)


def test_a_fault_met_by_the_reading_thread_is_raised_by_its_own_batch(
    tmp_path, monkeypatch, reading_threads
):
    monkeypatch.setattr(groups, "_GROUP_BYTES", 700)
    test_a_damaged_row_is_reported_by_its_own_batch(tmp_path)
    assert set(reading_threads) - {threading.main_thread()}
