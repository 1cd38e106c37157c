import itertools
import threading

import numpy as np
import pytest

from keras_h5seq import H5Sequence, system, write_h5
from keras_h5seq.io.local import LocalFile
from keras_h5seq.prefetch import preload
from keras_h5seq.prefetch.preload import Throttle

MIB = 2**20


@pytest.fixture(autouse=True)
def waits_do_not_time_out(monkeypatch):
    monkeypatch.setattr(preload, "_LONGEST_WAIT_SECONDS", 600)


def reader_of(gate, row_count):
    reader = threading.Thread(target=gate.wait_to_read, args=(row_count,), daemon=True)
    reader.start()
    return reader


def has_ended(reader, seconds=30):
    reader.join(seconds)
    return not reader.is_alive()


def overdrawn_by(row_count):
    gate = Throttle()
    gate.note_step(0, was_on_disk=True)
    assert has_ended(reader_of(gate, 1024 + row_count))
    return gate


def test_a_loop_waits_until_a_mib_is_loaded_for_each_row_it_has_read():
    gate = overdrawn_by(10)
    reader = reader_of(gate, 1)
    gate.note_step(10 * MIB, was_on_disk=True)
    assert not has_ended(reader, seconds=0.1)
    gate.note_step(MIB, was_on_disk=True)
    assert has_ended(reader)


def test_data_that_is_in_memory_holds_no_loop_back():
    gate = overdrawn_by(10)
    gate.note_step(1, was_on_disk=False)
    assert has_ended(reader_of(gate, 1))


def test_a_stalled_disk_holds_a_batch_back_only_for_a_while(monkeypatch):
    monkeypatch.setattr(preload, "_LONGEST_WAIT_SECONDS", 0.01)
    assert has_ended(reader_of(overdrawn_by(10), 1))


def test_a_loop_that_outruns_a_cold_disk_goes_on_when_the_preload_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "disk_reads", itertools.count().__next__)
    x = np.arange(40_000 * 100, dtype="f4").reshape(40_000, 100)
    write_h5(tmp_path / "cold.h5", {"x": x})
    with H5Sequence(tmp_path / "cold.h5", "x", batch_size=64) as loader:
        rows = np.concatenate([batch for (batch,) in loader])
    np.testing.assert_array_equal(rows[rows[:, 0].argsort()], x)


def test_the_first_step_of_a_stalled_disk_is_awaited_only_for_a_while(monkeypatch):
    monkeypatch.setattr(preload, "_LONGEST_WAIT_SECONDS", 0.01)
    assert not Throttle().is_disk_busy()


@pytest.fixture
def rest_of_the_preload(monkeypatch):
    """An event. Until it is set, the preload stalls after its first step."""
    may_go_on = threading.Event()
    steps = itertools.count()
    load = LocalFile.load

    def stalling_load(file, offsets, sizes):
        if next(steps):
            may_go_on.wait(30)
        load(file, offsets, sizes)

    monkeypatch.setattr(LocalFile, "load", stalling_load)
    return may_go_on


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    ("is_cold", "shuffle", "has_groups"),
    [(True, True, False), (False, True, True), (True, False, True)],
)
def test_only_a_shuffled_loop_on_a_cold_disk_goes_without_groups(
    tmp_path,
    monkeypatch,
    rest_of_the_preload,
    counts,
    workers,
    is_cold,
    shuffle,
    has_groups,
):
    monkeypatch.setattr(system, "disk_reads", itertools.count(step=int(is_cold)).__next__)
    x = np.arange(40_000 * 100, dtype="f4").reshape(40_000, 100)
    path = write_h5(tmp_path / "a.h5", {"x": x})
    with H5Sequence(path, "x", batch_size=64, shuffle=shuffle, workers=workers) as loader:
        expected = [x[loader.rows(index)] for index in range(625)]
        batches = next(loader.epochs(1))
        counts()
        taken = list(itertools.islice(batches, 10))
        early_bytes = counts().bytes_read
        rest_of_the_preload.set()
        taken += batches
        counts()
        next(next(loader.epochs(1)))
        warm_bytes = counts().bytes_read
    group_bytes = 64 * expected[0].nbytes
    assert (early_bytes >= group_bytes) == has_groups
    assert warm_bytes >= group_bytes
    np.testing.assert_array_equal(np.squeeze(taken), expected)
