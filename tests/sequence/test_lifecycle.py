"""What the model really receives, whatever Keras does with hooks, queues and workers."""

import gc
import multiprocessing
import os
import signal
import time

import h5py
import keras
import numpy as np
import pytest
from helpers import run_python, write
from models import Recorder, classifier, every_worker

from keras_h5seq import H5Sequence
from keras_h5seq.sequence import lifecycle

pytestmark = pytest.mark.keras

ROWS = 58
X = np.arange(ROWS, dtype="f4")[:, None]


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "data.h5", x=X, y=X)


def steps_of(loader, epoch):
    """The step at which each row is due."""
    loader.epoch, steps = epoch, np.zeros(ROWS, int)
    for index in range(len(loader)):
        steps[loader.rows(index)] = index
    return steps


@every_worker
def test_each_row_once_an_epoch_in_new_batches_through_two_fits(path, workers):
    model, loader = Recorder(ROWS), H5Sequence(path, "x", "y", batch_size=4, **workers)
    model.record(loader, epochs=2, validation_data=loader)
    visits, steps = model.epochs, model.steps
    model.record(loader)
    visits, steps = visits + model.epochs, steps + model.steps
    assert loader.epoch == 3
    assert np.array_equal(visits, np.ones((3, ROWS)))
    batches = {tuple(np.flatnonzero(epoch == step)) for epoch in steps for step in range(15)}
    assert len(batches) == 3 * 15
    assert np.array_equal(steps, [steps_of(loader, epoch) for epoch in range(3)])


@pytest.mark.parametrize("workers", [1, 2])
def test_several_steps_an_execution(path, workers):
    model = Recorder(ROWS, steps_per_execution=4)
    loader = H5Sequence(path, "x", "y", batch_size=2, workers=workers)
    model.record(loader, epochs=2)
    assert np.array_equal(model.epochs, np.ones((2, ROWS)))
    assert loader.epoch == 2


@every_worker
def test_fit_steps_per_epoch_gives_every_row_its_turn(path, workers):
    model, loader = Recorder(ROWS), H5Sequence(path, "x", "y", batch_size=4, **workers)
    visits = []
    for epochs in (3, 2):  # 5 epochs of 6 steps are two passes of 15
        with pytest.warns(UserWarning, match=r"H5Sequence\(..., steps_per_epoch=6\)") as said:
            model.record(loader, steps_per_epoch=6, epochs=epochs)
        assert [w.filename for w in said if "H5Sequence" in str(w.message)] == [
            Recorder.record.__code__.co_filename
        ]
        visits += model.epochs
    assert loader.epoch == 2
    for epoch, seen in enumerate(visits):
        due = np.zeros(ROWS, int)
        for step in range(6 * epoch, 6 * epoch + 6):
            due += steps_of(loader, step // 15) == step % 15
        assert np.array_equal(seen, due)


@every_worker
def test_fit_steps_per_epoch_of_a_whole_pass(path, workers):
    model, loader = Recorder(ROWS), H5Sequence(path, "x", "y", batch_size=4, **workers)
    model.record(loader, steps_per_epoch=len(loader), epochs=3)
    assert np.array_equal(model.epochs, np.ones((3, ROWS)))
    assert np.array_equal(model.steps, [steps_of(loader, epoch) for epoch in range(3)])


def test_the_loaders_own_steps_per_epoch(path):
    model = Recorder(ROWS)
    model.record(H5Sequence(path, "x", "y", batch_size=1, steps_per_epoch=29, workers=2), epochs=4)
    assert np.array_equal(np.reshape(model.epochs, (2, 2, ROWS)).sum(axis=1), np.ones((2, ROWS)))


def test_fit_shuffle_on_an_unshuffled_loader_warns(path):
    model = Recorder(ROWS)
    with pytest.warns(UserWarning, match=r"Pass shuffle=False to fit\(\)"):
        model.record(H5Sequence(path, "x", "y", batch_size=4, shuffle=False, workers=2))
    assert (model.epochs[0] == 1).all()
    assert not np.array_equal(model.steps[0], np.arange(ROWS) // 4)


class Failing(H5Sequence):
    def preprocess(self, batch, rng, training):
        if self.epoch == 1:
            raise ValueError("no such luck")
        return batch


@every_worker
def test_an_exception_in_a_worker_reaches_the_caller(path, workers):
    with pytest.raises(Exception, match="no such luck"):
        Recorder(ROWS).record(Failing(path, "x", "y", batch_size=4, **workers), epochs=2)


@every_worker
def test_a_file_truncated_in_mid_training_is_named(path, workers):
    cut = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: os.truncate(path, 100))
    with pytest.raises(Exception, match="data.h5 has changed.*truncated"):
        Recorder(ROWS).record(H5Sequence(path, "x", "y", **workers), epochs=2, callbacks=[cut])


@every_worker
def test_checkpoints_and_early_stopping_with_the_file_held_open(tmp_path, workers):
    options = {"compression": "lzf", "chunks": (1, 1)}  # read through h5py, as checkpoints are
    path = write(tmp_path / "data.h5", options, x=np.zeros((40, 1)), y=np.zeros((40, 1), int))
    callbacks = [
        keras.callbacks.ModelCheckpoint(
            tmp_path / "epoch{epoch}.weights.h5", save_weights_only=True
        ),
        keras.callbacks.EarlyStopping(min_delta=9, patience=2),
    ]
    with h5py.File(path, "a") as file:
        loader = H5Sequence(path, file["x"], "y", batch_size=8, **workers)
        classifier(1).fit(loader, validation_data=loader, epochs=9, callbacks=callbacks, verbose=0)
        assert file["x"].shape == (40, 1)
    assert loader.epoch == len(list(tmp_path.glob("*.weights.h5"))) == 3
    with pytest.raises(ValueError, match="epoch1.weights.h5 holds a Keras model or its weights"):
        H5Sequence(tmp_path / "epoch1.weights.h5", "x")


@every_worker
def test_a_callback_that_writes_to_the_training_file(tmp_path, workers):
    with h5py.File(tmp_path / "data.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=X, compression="lzf", chunks=(1, 1))
        file["y"] = X

        def note(epoch, logs):
            file[f"log/{epoch}"] = np.full(5000, epoch)
            file.flush()

        model, loader = Recorder(ROWS), H5Sequence(file, "x", "y", batch_size=4, **workers)
        model.record(
            loader, epochs=3, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=note)]
        )
    assert np.array_equal(model.epochs, np.ones((3, ROWS)))
    with h5py.File(tmp_path / "data.h5") as file:
        assert [file[f"log/{epoch}"][-1] for epoch in range(3)] == [0, 1, 2]


class Interrupt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.epoch, batch) == (1, 2):
            raise KeyboardInterrupt


@every_worker
def test_an_interrupted_fit_repeats_its_epoch_and_frees_its_workers(path, workers):
    before = set(multiprocessing.active_children())
    model = Recorder(ROWS)
    loader = H5Sequence(path, "x", "y", batch_size=4, max_queue_size=2, **workers)
    with pytest.raises(KeyboardInterrupt):
        model.record(loader, epochs=3, callbacks=[Interrupt()])
    stranded = set(multiprocessing.active_children()) - before
    assert loader.epoch == 1
    np.testing.assert_array_equal(model.predict(loader, verbose=0), X)
    model.record(loader)
    assert (model.epochs[0] == 1).all()
    assert np.array_equal(model.steps[0], steps_of(loader, 1))

    for _ in range(60):
        gc.collect()
        loader.close()
        if not stranded & set(multiprocessing.active_children()):
            break
        time.sleep(0.1)
    assert not stranded & set(multiprocessing.active_children())


class OldStyle(H5Sequence):
    def __init__(self, path, batch_size):
        self.batch_size, self.calls = batch_size, []
        super().__init__(path, "x", "y", batch_size=batch_size, workers=2)

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x if self.training else -x, y

    def on_epoch_begin(self):
        self.calls.append("begin")
        super().on_epoch_begin()

    def on_epoch_end(self):
        self.calls.append("end")
        super().on_epoch_end()


def test_overrides_are_honoured_and_hooks_fire_once_an_epoch(path):
    model, loader = Recorder(ROWS), OldStyle(path, 4)
    model.record(loader, validation_data=loader, epochs=2)
    assert loader.calls == ["begin", "end"] * 2
    assert np.array_equal(model.epochs, np.ones((2, ROWS)))
    np.testing.assert_array_equal(model.predict(loader, verbose=0), -X)


def test_a_forgotten_super_call_does_not_stop_the_shuffle(path):
    class Forgetful(H5Sequence):
        def on_epoch_end(self):
            pass

    model = Recorder(ROWS)
    with pytest.warns(UserWarning, match=r"Forgetful.on_epoch_end must call super\(\)"):
        model.record(Forgetful(path, "x", "y", batch_size=4), epochs=2)
    assert not np.array_equal(*model.steps)


def test_an_unknown_keras_gets_a_plain_pydataset_and_a_warning(path, monkeypatch):
    monkeypatch.setattr(lifecycle, "_current_call", lambda _: None)
    model, loader = Recorder(ROWS), H5Sequence(path, "x", "y", batch_size=4)
    with pytest.warns(UserWarning, match=r"Pass loader.ordered\(\) to predict"):
        model.record(loader, epochs=2)
    assert np.array_equal(model.epochs, np.ones((2, ROWS)))
    assert not np.array_equal(*model.steps)


def test_the_arguments_that_keras_refuses_or_keeps_to_itself(path):
    model, loader = Recorder(ROWS), H5Sequence(path, "x", "y", batch_size=4)
    with pytest.raises(ValueError, match="validation_split"):
        model.record(loader, validation_split=0.1)
    model.record(loader, batch_size=50, initial_epoch=5, epochs=6)
    assert np.array_equal(model.steps, [steps_of(loader, 0)])


START_METHOD = """
    import multiprocessing, sys
    import h5py, hdf5plugin, keras, numpy as np
    from keras_h5seq import H5Sequence
    from models import assert_same_weights

    FILTERS = {
        "plain": {},
        "cached": {"compression": "gzip", "chunks": (48, 2)},
        "blosc": hdf5plugin.Blosc(),
        "zstd": hdf5plugin.Zstd(),
        "lz4": hdf5plugin.LZ4(),
        "bitshuffle": hdf5plugin.Bitshuffle(),
        "lzf": {"compression": "lzf"},
        **({"szip": {"compression": "szip"}} if "szip" in h5py.filters.encode else {}),
    }

    class Noisy(H5Sequence):
        def preprocess(self, batch, rng, training):
            x, y = batch
            assert keras.config.floatx() == "float16"
            assert all(np.array_equal(x["plain"], each) for each in x.values())
            return x["plain"] + rng.normal(size=x["plain"].shape), y

    def trained(**workers):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(1, dtype="float32")])
        model.compile("sgd", keras.losses.MeanAbsoluteError(dtype="float32"))
        loader = Noisy("data.h5", {name: name for name in FILTERS}, "y", batch_size=8, **workers)
        loader.epoch = 3
        model.fit(loader, verbose=0)
        return model

    if __name__ == "__main__":
        multiprocessing.set_start_method(sys.argv[1])
        keras.config.set_floatx("float16")
        x = np.random.default_rng(0).integers(3, size=(48, 64)).astype("f4")
        with h5py.File("data.h5", "w") as file:
            file["y"] = x[:, 0]
            for name, options in FILTERS.items():
                file.create_dataset(name, data=x, **{"chunks": (1, 64), **options})
        assert_same_weights(trained(workers=2, use_multiprocessing=True), trained())
        print("same")
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_every_start_method_and_filter_gives_the_same_training(tmp_path, temp_folder, method):
    assert run_python(tmp_path, START_METHOD, method).endswith("same\n")
    assert not list(temp_folder.glob("keras_h5seq*"))


RESUMING = """
    import os, signal, sys
    import keras, numpy as np
    from keras_h5seq import H5Sequence
    from models import assert_same_weights, classifier

    def trained(backup, kill_in=None):
        model, loader = classifier(), H5Sequence("data.h5", "x", "y", batch_size=8)
        epochs = []

        def follow(epoch, logs):
            loader.epoch = epoch
            epochs.append(epoch)

        def kill(batch, logs):
            if (epochs[-1], batch) == (kill_in, 2):
                os.kill(os.getpid(), signal.SIGKILL)

        hooks = keras.callbacks.LambdaCallback(on_epoch_begin=follow, on_train_batch_begin=kill)
        callbacks = [keras.callbacks.BackupAndRestore(backup), hooks]
        model.fit(loader, epochs=4, callbacks=callbacks, verbose=0)
        print(epochs)
        return model

    assert_same_weights(trained("backup", int(sys.argv[1])), trained("uninterrupted"))
"""


def test_backup_and_restore_after_a_kill(tmp_path):
    rng = np.random.default_rng(0)
    write(tmp_path / "data.h5", x=rng.random((50, 4)), y=rng.integers(3, size=50))
    run_python(tmp_path, RESUMING, 2, status=-signal.SIGKILL)
    assert run_python(tmp_path, RESUMING, -1).endswith("[2, 3]\n[0, 1, 2, 3]\n")
