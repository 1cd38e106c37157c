"""No thread and no window outlives its loop, however that loop ends."""

import errno
import gc
import itertools
import logging
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import THROUGH_H5PY, assert_same, forks, numbered, run_python, write
from models import classifier

from keras_h5seq import H5Sequence, machine
from keras_h5seq.readers.contiguous import Contiguous
from keras_h5seq.sequence.keras.dataset import KerasDataset

X = numbered(16_000, 64)
Y = np.arange(len(X)) % 3

pytestmark = pytest.mark.filterwarnings("ignore:Each shuffled row")


@pytest.fixture(autouse=True)
def _small_machine(monkeypatch, limit, caplog):
    gc.collect()  # loops that other tests have left unfinished
    monkeypatch.setenv(machine.BUDGET_VARIABLE, str(X.nbytes // 3))
    limit(free_memory=100_000)
    caplog.set_level(logging.INFO, "keras_h5seq")


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.h5", x=X, y=Y)


def is_background(thread):
    # On Windows, the thread of pytest-timeout has the test's name in its own.
    is_ours = thread.name.startswith("keras_h5seq")
    return is_ours and ("window" in thread.name or "preload" in thread.name)


def threads():
    return [thread.name for thread in threading.enumerate() if is_background(thread)]


def window_kilobytes():
    """The memory that this process's windows take; 0 where the system does not say."""
    if sys.platform != "linux":
        return 0
    maps = Path("/proc/self/smaps").read_text().split("keras_h5seq-rows")[1:]
    return sum(int(text.split("Rss:")[1].split()[0]) for text in maps)


def assert_nothing_is_left(caplog, within_seconds=0):
    assert "through the shuffle window" in caplog.text
    deadline = time.monotonic() + within_seconds
    while threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not threads()
    assert window_kilobytes() < 100


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "workers",
    [{}, {"workers": 2}, pytest.param({"workers": 2, "use_multiprocessing": True}, marks=forks)],
)
def test_the_end_of_a_pass(tmp_path, caplog, shuffle, workers):
    path = write(tmp_path / "a.h5", {"chunks": (200, 64), "compression": 1}, x=X)
    with H5Sequence(path, shuffle=shuffle, cache=False, **workers) as loader:
        assert sum(len(x) for (x,) in loader) == len(X)
        assert_nothing_is_left(caplog)


def test_ctrl_c_in_a_loop_over_epochs(path, caplog):
    loader = H5Sequence(path, "x")

    def train():
        for batches in loader.epochs(3):
            for _ in itertools.islice(batches, 50):
                assert threads()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as kept_as_by_a_notebook:
        train()
    assert_nothing_is_left(caplog)
    assert kept_as_by_a_notebook.tb


@pytest.mark.keras
@pytest.mark.parametrize("hook", [None, "on_train_batch_end", "on_test_begin", "on_epoch_end"])
def test_fit_keeps_one_window_until_it_returns_or_is_interrupted(path, caplog, hook):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    loader = H5Sequence(path, "x", "y", batch_size=128)
    options = {"epochs": 2, "validation_data": (X[:9], Y[:9]), "verbose": 0}
    if hook is None:
        classifier(64).fit(loader, **options)
        assert_nothing_is_left(caplog)
    else:
        callback = type("Interrupt", (keras.callbacks.Callback,), {hook: interrupt})()
        with pytest.raises(KeyboardInterrupt) as kept_as_by_a_notebook:
            classifier(64).fit(loader, callbacks=[callback], **options)
        assert_nothing_is_left(caplog, within_seconds=20)
        assert kept_as_by_a_notebook.tb
    assert caplog.text.count("Reading 'x'") == 1


@pytest.mark.keras
@pytest.mark.skipif(keras.config.backend() == "torch", reason="no thread reads on after its fit")
def test_requests_of_keras_after_an_interrupted_fit_start_no_window(path, caplog, monkeypatch):
    """TensorFlow's own thread goes on asking for batches until its buffers are full."""

    def interrupt(batch, logs):
        raise KeyboardInterrupt

    datasets = []
    begin_epoch = KerasDataset.on_epoch_begin

    def note_dataset(dataset):
        datasets.append(dataset)
        begin_epoch(dataset)

    monkeypatch.setattr(KerasDataset, "on_epoch_begin", note_dataset)
    loader = H5Sequence(path, "x", "y", batch_size=128)
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
    with pytest.raises(KeyboardInterrupt):
        classifier(64).fit(loader, callbacks=[callback], verbose=0)

    for step in range(10, 60):
        x, _ = datasets[-1][step]
        assert_same(x, X[loader.rows(step)])
    assert_nothing_is_left(caplog)
    assert caplog.text.count("Reading 'x'") == 1


@pytest.mark.once
def test_garbage_collection_while_a_window_waits_for_fit_freezes_nothing(path, tmp_path):
    """Freeing a `threading.local`, as Keras's garbage holds, takes the interpreter's own lock."""
    code = """
        import faulthandler, gc, logging, sys, threading, time
        import keras
        from models import classifier
        from keras_h5seq import H5Sequence, machine

        def free_a_local(phase, info):
            threading.local()

        def collect_at_every_chance(batch, logs):
            if batch != 5:
                return
            faulthandler.dump_traceback_later(30, exit=True)
            thresholds = gc.get_threshold()
            gc.callbacks.append(free_a_local)
            gc.set_threshold(1, 10**6)
            time.sleep(1)
            gc.set_threshold(*thresholds)
            gc.callbacks.remove(free_a_local)
            faulthandler.cancel_dump_traceback_later()

        log = logging.getLogger("keras_h5seq")
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.setLevel(logging.INFO)
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=collect_at_every_chance)
        with machine.limits(free_memory=100_000):
            loader = H5Sequence(sys.argv[1], "x", "y", batch_size=128)
            classifier(64).fit(loader, epochs=2, callbacks=[callback], verbose=0)
        assert gc.isenabled()
    """
    assert "through the shuffle window" in run_python(tmp_path, code, path)


def test_indexing_from_eight_threads(path, caplog):
    loader = H5Sequence(path, "x")
    for index in range(5):
        loader[index]
    with ThreadPoolExecutor(8) as pool:
        for index, (x,) in enumerate(pool.map(loader.__getitem__, range(5, len(loader))), 5):
            assert_same(x, X[loader.rows(index)])
    assert_nothing_is_left(caplog)


@pytest.mark.parametrize("ending", ["close", "delete", "idle"])
def test_indexing_that_stops_halfway(path, caplog, monkeypatch, ending):
    loader = H5Sequence(path, "x")
    for index in range(50):
        loader[index]
    assert threads()
    if ending == "close":
        loader.close()
    elif ending == "delete":
        del loader
    else:
        monkeypatch.setattr("keras_h5seq.prefetch.indexing.IDLE_SECONDS", 0)
    assert_nothing_is_left(caplog, within_seconds=20 if ending == "idle" else 0)


def test_a_loop_goes_on_after_close_with_a_window_of_its_own(path, caplog):
    loader = H5Sequence(path, "x", workers=2)
    for index, (x,) in enumerate(loader):
        assert_same(x, X[loader.rows(index)])
        if index == 100:
            loader.close()
            assert_nothing_is_left(caplog)
    assert caplog.text.count("through the shuffle window") == 2


def test_a_break_leaves_no_worker_waiting_for_the_window(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(machine.BUDGET_VARIABLE, "80000")
    path = write(tmp_path / "a.h5", {"chunks": (2000, 64), "compression": 1}, x=X[:2000])
    inside = set()

    class Watched(H5Sequence):
        def __getitem__(self, index):
            inside.add(index)
            batch = super().__getitem__(index)
            inside.remove(index)
            return batch

    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("A batch polls for the window."))
    with Watched(path, cache=False, workers=2) as loader:
        for batches in loader.epochs(3):
            for index, (x,) in enumerate(itertools.islice(batches, 20)):
                assert_same(x, X[loader.rows(index)])
    assert not inside
    assert_nothing_is_left(caplog)


def fail_in_the_background(monkeypatch, error):
    read = Contiguous.read

    def failing(self, selection):
        if is_background(threading.current_thread()):
            raise error
        return read(self, selection)

    monkeypatch.setattr(Contiguous, "read", failing)


def test_a_bug_in_the_windows_thread_is_raised(path, monkeypatch, caplog):
    fail_in_the_background(monkeypatch, ZeroDivisionError("a bug"))
    with pytest.raises(ZeroDivisionError, match="a bug"):
        list(H5Sequence(path, "x"))
    assert_nothing_is_left(caplog)


def test_a_failed_read_in_the_windows_thread_leaves_the_batches_to_be_read_in_place(
    path, monkeypatch, caplog
):
    fail_in_the_background(monkeypatch, OSError(errno.EIO, "a bad sector"))
    loader = H5Sequence(path, "x")
    for index, (x,) in enumerate(loader):
        assert_same(x, X[loader.rows(index)])
    assert caplog.text.count("a bad sector") == 1
    assert_nothing_is_left(caplog)


def test_a_program_that_ends_in_the_middle_of_its_loops_ends_quietly(tmp_path, path):
    code = """
        import os, sys
        from keras_h5seq import H5Sequence, machine

        unfinished = []
        for free_memory in (100_000, 10**9):  # for a shuffle window, and for a preload
            for workers in (1, 2):
                loaders = [H5Sequence(sys.argv[1], "x", workers=workers) for _ in range(3)]
                epochs = loaders[0].epochs(2)
                by_index = map(loaders[1].__getitem__, range(100))
                for batches in (next(epochs), by_index, iter(loaders[2])):
                    with machine.limits(free_memory=free_memory):
                        for _ in range(20):
                            next(batches)
                    unfinished.append((epochs, batches))

        def count():  # makes a cycle, so that the loops live until Python clears its modules
            return len(unfinished)

        print(count())
        os.dup2(1, 2)  # from here on, errors are part of the output
    """
    assert run_python(tmp_path, code, path).strip() == "12"


def test_a_program_that_reads_through_h5py_ends_quietly(tmp_path):
    write(tmp_path / "a.h5", THROUGH_H5PY, x=X)
    code = """
        import os
        import keras_h5seq, keras

        loader = keras_h5seq.H5Sequence("a.h5", "x", batch_size=8, cache=False)

        def count():  # makes a cycle, so that the loader lives until Python clears its modules
            return len(loader[0][0])

        print(count())
        os.dup2(1, 2)  # from here on, errors are part of the output
    """
    assert run_python(tmp_path, code).strip() == "8"
