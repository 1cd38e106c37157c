"""Real `fit` on workers that die, fail, hang or run short of shared memory."""

import gc
import itertools
import logging
import multiprocessing
import os
import re
import signal
import time
import traceback
import types
import warnings

import h5py
import keras
import numpy as np
import psutil
import pytest
from helpers import needs_fork, run_python, write
from models import WORKERS, Recorder, assert_same_weights, classifier, every_worker

from keras_h5seq import H5Sequence
from keras_h5seq.workers import pool
from keras_h5seq.workers.slots import Slots

pytestmark = pytest.mark.keras

RNG = np.random.default_rng(0)
# A batch of 8 rows is large enough to go through shared memory.
X, Y = RNG.normal(size=(240, 1024)).astype("f4"), RNG.integers(3, size=240)
PROCESSES = {"batch_size": 8, **WORKERS["processes"]}


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "data.h5", x=X, y=Y)


@pytest.fixture(scope="module")
def from_arrays():
    model, loader = classifier(1024), H5Sequence(x=X, y=Y, batch_size=8)
    for loader.epoch in range(2):
        rows = np.concatenate([loader.rows(index) for index in range(len(loader))])
        model.fit(X[rows], Y[rows], batch_size=8, shuffle=False, verbose=0)
    return model


def trained(loader, **options):
    model = classifier(1024)
    with loader:
        model.fit(loader, epochs=2, verbose=0, **options)
    return model


def test_a_freed_slot_is_used_by_no_one(path, from_arrays, monkeypatch):
    release, spoilt = Slots.release, []

    def spoiling(self, slot):
        spoilt.append(os.pwrite(slot.descriptor, b"\xff" * os.fstat(slot.descriptor).st_size, 0))
        release(self, slot)

    monkeypatch.setattr(Slots, "release", spoiling)
    loader = H5Sequence(path, "x", "y", max_queue_size=3, **PROCESSES)
    rows, kept = [loader.rows(index) for index in range(30)], list(loader)
    assert not kept[0][0].flags.owndata
    del kept[1:3], rows[1:3]
    model = trained(loader)
    assert_same_weights(model, from_arrays)
    expected = model.predict(X, batch_size=8, verbose=0)
    np.testing.assert_array_equal(model.predict(loader, verbose=0), expected)
    np.testing.assert_array_equal([x for x, _ in kept], X[rows])
    assert sum(size >= X[:8].nbytes for size in spoilt) > 60


class Deadly(H5Sequence):
    """Batch 5 of epoch 1 kills its worker, until `mark` exists."""

    mark = None

    def __getitem__(self, index):
        if (self.epoch, index) == (1, 5) and not (self.mark and self.mark.exists()):
            if self.mark:
                self.mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


def test_a_killed_worker_is_replaced_with_one_warning(path, from_arrays):
    loader = Deadly(path, "x", "y", **PROCESSES)
    loader.mark = path.with_name("mark")
    with pytest.warns(UserWarning, match=r"died \(SIGKILL\) and was replaced") as said:
        assert_same_weights(trained(loader), from_arrays)
    assert sum("died" in str(each.message) for each in said) == 1


def rows_due(loader, epoch, index):
    view = loader.subset(slice(None))
    view.epoch = epoch
    return str(view.rows(index).tolist())


@pytest.mark.filterwarnings("ignore:A worker process died")
def test_a_batch_that_kills_again_raises(path):
    loader = Deadly(path, "x", "y", **PROCESSES)
    rows = re.escape(rows_due(loader, 1, 5))
    with pytest.raises(RuntimeError, match=rf"twice \(SIGKILL\).*batch 5 of epoch 1: rows {rows}"):
        trained(loader)


class Unlucky(Exception):
    def __init__(self, *, luck):  # which plain unpickling cannot call
        super().__init__(f"luck is {luck}")
        self.luck = luck


class Failing(H5Sequence):
    def preprocess(self, batch, rng, training):
        if self.epoch == 1:
            raise Unlucky(luck=0)
        return batch


@every_worker
def test_an_exception_keeps_its_type_and_traceback_and_gains_its_rows(path, workers):
    loader = Failing(path, "x", "y", batch_size=8, **workers)
    with pytest.raises(Unlucky, match="luck is 0") as caught:
        trained(loader)
    shown = "".join(traceback.format_exception(caught.value))
    assert caught.value.luck == 0
    assert "raise Unlucky(luck=0)" in shown
    assert f"rows {rows_due(loader, 1, 0)} of 'x' in {path}" in shown


BACKEND_IN_PREPROCESS = """
    import multiprocessing, warnings
    import keras, numpy as np
    from keras_h5seq import H5Sequence
    from models import assert_same_weights, classifier

    class Flipped(H5Sequence):
        def preprocess(self, batch, rng, training):
            flip = keras.layers.RandomFlip(seed=int(rng.integers(1, 99)))
            x = flip(keras.ops.reshape(batch[0], (-1, 32, 32, 1)))
            return keras.ops.convert_to_numpy(keras.ops.tanh(x)).reshape(-1, 1024), batch[1]

    multiprocessing.set_start_method("fork")
    models = classifier(1024), classifier(1024)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for model, workers in zip(models, (0, 2)):
            loader = Flipped("data.h5", "x", "y", workers=workers, use_multiprocessing=True)
            model.fit(loader, epochs=2, verbose=0)
    assert_same_weights(*models)
    print("trained", *(each.message for each in said if each.category is UserWarning))
"""


@needs_fork
def test_the_backend_in_a_forked_worker_does_not_hang(tmp_path, path):
    output = run_python(tmp_path, BACKEND_IN_PREPROCESS)
    assert "trained" in output
    if keras.config.backend() == "jax":
        assert output.count("hangs inside jax") == 1


@pytest.mark.forks
@pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="is about TensorFlow's seeds")
def test_a_fork_repeats_no_draw_of_tensorflow_and_leaves_its_runtime_alone(monkeypatch):
    import tensorflow as tf

    class Drawing(H5Sequence):
        def preprocess(self, batch, rng, training):
            return (tf.random.uniform([len(batch[0])]).numpy(),)

    monkeypatch.setattr(tf.random, "set_seed", lambda _: os._exit(1))
    with Drawing(x=np.arange(96), **PROCESSES) as loader, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*threads")
        loader[0]
        draws = [x.tobytes() for _ in range(2) for (x,) in loader]
    assert len(set(draws)) == len(draws)


class Slow(H5Sequence):
    def __getitem__(self, index):
        if (self.epoch, index) == (1, 3):
            time.sleep(1.5)
        return super().__getitem__(index)


@pytest.mark.forks
def test_a_slow_batch_is_waited_for(path, from_arrays, monkeypatch):
    monkeypatch.setattr(pool, "_PATIENCE_SECONDS", 0.1)
    assert_same_weights(trained(Slow(path, "x", "y", **PROCESSES)), from_arrays)


def test_without_room_in_shared_memory_batches_go_through_pipes(path, from_arrays, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)  # forks inherit this
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda **_: "fork")
    assert_same_weights(trained(H5Sequence(path, "x", "y", **PROCESSES)), from_arrays)


@pytest.mark.parametrize(("floats_in_a_row", "choice"), [(16, "2 threads"), (2**18, "no workers")])
def test_auto_gives_threads_a_quick_batch_only_if_it_is_small(
    path, monkeypatch, caplog, floats_in_a_row, choice
):
    class Widened(H5Sequence):
        def preprocess(self, batch, rng, training):
            return {"wide": np.zeros((8, floats_in_a_row), "f4")}, batch[1]

    # On this clock, each batch keeps a core busy for a millisecond.
    clock = types.SimpleNamespace(
        perf_counter=itertools.count(step=0.001).__next__,
        process_time=itertools.count(step=0.001).__next__,
    )
    monkeypatch.setattr("keras_h5seq.workers.auto.time", clock)
    monkeypatch.setattr("keras_h5seq.machine.usable_cores", lambda: 2)
    caplog.set_level(logging.INFO, "keras_h5seq")

    with Widened(path, "x", "y", batch_size=8, workers="auto") as loader:
        next(iter(loader))

    assert f"workers='auto' chose {choice}:" in caplog.text


def test_auto_trains_as_arrays_do(path, from_arrays):
    loader = H5Sequence(path, "x", "y", batch_size=8, workers="auto")
    assert_same_weights(trained(loader, validation_data=loader), from_arrays)
    assert loader.workers == "auto"


def test_lasting_workers_keep_no_file_locked(tmp_path, path):
    loader = H5Sequence(path, "x", "y", **PROCESSES)
    with h5py.File(tmp_path / "log.h5", "w"):
        classifier(1024).fit(loader, verbose=0)
    with loader, h5py.File(tmp_path / "log.h5", "a"):
        assert len(multiprocessing.active_children()) >= 2


RANDOM_LAYERS = """
    import multiprocessing, warnings
    import keras, numpy as np
    from keras_h5seq import H5Sequence

    flip = keras.layers.RandomFlip("horizontal")

    class Flipped(H5Sequence):
        def preprocess(self, batch, rng, training):
            flipped = getattr(self, "flip", flip)(batch[0])
            return (keras.ops.convert_to_numpy(flipped),)

    multiprocessing.set_start_method("fork")
    x = np.tile(np.arange(2, dtype="f4")[:, None], (256, 1, 1, 1))
    for is_own, is_processes in [(False, True), (True, True), (True, False)]:
        loader = Flipped(x=x, batch_size=64, workers=2, use_multiprocessing=is_processes)
        if is_own:
            loader.flip = keras.layers.RandomFlip("horizontal", seed=1)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            loader[0]
            patterns = {b[0].tobytes() for batches in loader.epochs(5) for b in batches}
        print(len(patterns), sum("Threads take over" in str(each.message) for each in said))
"""


@needs_fork
def test_a_random_layer_neither_hangs_nor_repeats_its_draws(tmp_path):
    assert run_python(tmp_path, RANDOM_LAYERS).splitlines()[-3:] == ["20 1", "20 1", "20 0"]


MIX_UP = """
    import multiprocessing, warnings
    import keras, numpy as np
    from keras_h5seq import H5Sequence

    class MixedUp(H5Sequence):
        def preprocess(self, batch, rng, training):
            mixed = self.mix_up({"images": batch[0], "labels": batch[1]})
            return tuple(keras.ops.convert_to_numpy(mixed[key]) for key in ("images", "labels"))

    if __name__ == "__main__":
        multiprocessing.set_start_method("spawn")
        loader = MixedUp(x=np.ones((8, 2, 2, 3)), y=np.eye(8), use_multiprocessing=True)
        loader.mix_up = keras.layers.MixUp()
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            assert len(list(loader)) == 1
        print(*(warning.message for warning in said))
"""


def test_the_fall_back_to_threads_names_its_cause(tmp_path):
    said = run_python(tmp_path, MIX_UP)
    assert "no batch is lost. The loader calls a random Keras layer" in said
    assert "Exception" not in said


@pytest.mark.forks
@pytest.mark.parametrize("is_finished", [True, False])
def test_dropping_a_loader_ends_its_workers_and_removes_its_files(
    tmp_path, temp_folder, is_finished
):
    path = write(tmp_path / "a.h5", {"chunks": (1, 1024), "compression": 1}, x=X)
    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        loader = H5Sequence(path, **PROCESSES)
        list(loader) if is_finished else next(iter(loader))
        assert len(set(multiprocessing.active_children()) - before) == 2
        assert list(temp_folder.glob("keras_h5seq*"))
        del loader
        assert not set(multiprocessing.active_children()) - before
        assert not list(temp_folder.glob("keras_h5seq*"))
    finally:
        gc.enable()


@pytest.mark.parametrize("kept", [np.random.default_rng(0), np.random.SeedSequence(0)])
def test_spawning_from_a_kept_generator_repeats_no_draw(kept):
    class Spawning(H5Sequence):
        def preprocess(self, batch, rng, training):
            (child,) = self.generator.spawn(1)
            return np.random.default_rng(child).integers(1000, size=(8, 1)).astype("f4"), batch[1]

    model = Recorder(1000)
    with Spawning(x=X[:64], y=Y[:64], **PROCESSES) as loader:
        loader.generator = kept
        with pytest.warns(UserWarning, match="NumPy generator.* would repeat the same draws"):
            model.record(loader, epochs=2)
    # 128 draws from 1,000 give about 120 distinct values, and five distinct batches at most 40.
    assert np.count_nonzero(np.sum(model.epochs, axis=0)) > 100


@pytest.mark.forks
def test_ctrl_c_just_as_a_worker_starts_leaves_no_process(path, monkeypatch):
    fork = os.fork
    started = []

    def interrupted_fork():
        if pid := fork():
            started.append(pid)
            signal.raise_signal(signal.SIGINT)
        return pid

    monkeypatch.setattr(os, "fork", interrupted_fork)
    with pytest.raises(KeyboardInterrupt) as kept_as_by_a_notebook:
        trained(H5Sequence(path, "x", "y", **PROCESSES))
    assert len(started) == 1
    assert not psutil.pid_exists(started[0])
    assert kept_as_by_a_notebook.tb
