"""What the model really receives, whatever Keras does with hooks, queues and workers."""

import multiprocessing
import os

import h5py
import keras
import numpy as np
import pytest
from helpers import THROUGH_H5PY, run_python, write
from models import KERAS, Recorder, classifier, every_worker

from keras_h5seq import H5Sequence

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
        model.record(loader, steps_per_epoch=6, epochs=epochs)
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


@every_worker
def test_a_file_truncated_in_mid_training_is_named(path, workers):
    cut = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: os.truncate(path, 100))
    with pytest.raises(OSError, match="data.h5 has changed.*truncated"):
        Recorder(ROWS).record(H5Sequence(path, "x", "y", **workers), epochs=2, callbacks=[cut])


@every_worker
def test_checkpoints_and_early_stopping_with_the_file_held_open(tmp_path, workers):
    options = {**THROUGH_H5PY, "chunks": (1, 1)}  # as checkpoints are read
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
        file.create_dataset("x", data=X, chunks=(1, 1), **THROUGH_H5PY)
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

    loader.close()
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
    model.record(Forgetful(path, "x", "y", batch_size=4), epochs=2)
    assert not np.array_equal(*model.steps)


def test_a_subclass_counts_on_the_loader_itself_and_is_not_finalised_early(path):
    class Counting(H5Sequence):
        batches = 0
        is_closed = False

        def __getitem__(self, index):
            assert not self.is_closed
            self.batches += 1
            return super().__getitem__(index)

        def __del__(self):
            self.is_closed = True

    loader = Counting(path, "x", "y", batch_size=4)
    Recorder(ROWS).record(loader, epochs=2)
    assert loader.batches >= 2 * 15
    assert not loader.is_closed


@pytest.mark.skipif(KERAS < (3, 14), reason="adapt takes a whole PyDataset from Keras 3.14")
def test_adapt_gets_the_ordered_view(path):
    loader = OldStyle(path, 4)
    loader.preprocess = lambda batch, rng, training: (batch[0] + 1000 * training, batch[1])
    layer = keras.layers.Normalization()
    layer.adapt(loader.resample(X[:, 0]))
    np.testing.assert_allclose(keras.ops.convert_to_numpy(layer.mean), [[-X.mean()]], rtol=1e-5)
    assert (loader.epoch, loader.calls) == (0, [])


class Shifted(H5Sequence):
    shift = 0

    def on_epoch_begin(self):
        self.begun = self.epoch

    def preprocess(self, batch, rng, training):
        assert getattr(self, "begun", self.epoch) == self.epoch
        return (batch[0] * 0 + self.shift + 10 * self.epoch + batch[1][:1],) * 2


@every_worker
def test_changes_between_epochs_reach_the_workers(path, workers):
    offsets = np.zeros((ROWS, 5000), "f4")[:, :1]
    loader = Shifted(path, "x", offsets, batch_size=4, **workers)

    def begin(epoch, logs):
        loader.shift = epoch + 1
        offsets[:] = 2 * epoch
        if epoch == 2:
            loader.epoch = 4

    model = Recorder(ROWS)
    model.record(loader, epochs=3, callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=begin)])
    assert [np.flatnonzero(visits).tolist() for visits in model.epochs] == [[1], [14], [47]]


@every_worker
def test_a_new_batch_size_holds_from_the_next_epoch(path, workers):
    model, loader = Recorder(ROWS), H5Sequence(path, "x", "y", batch_size=8, **workers)
    sizes = iter([4, 29, 2])

    def resize(batch, logs):
        if batch == 1:
            loader.batch_size = next(sizes)

    callback = keras.callbacks.LambdaCallback(on_train_batch_begin=resize)
    model.record(loader, validation_data=loader, epochs=3, callbacks=[callback])
    assert np.array_equal(model.epochs, np.ones((3, ROWS)))
    assert [steps.max() + 1 for steps in model.steps] == [8, 15, 2]


def test_keras_refuses_to_split_a_loader(path):
    with pytest.raises(ValueError, match="validation_split"):
        Recorder(ROWS).record(H5Sequence(path, "x", "y"), validation_split=0.1)


START_METHOD = """
    import multiprocessing, os, sys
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

    def trained(**workers):
        class Noisy(H5Sequence):  # as in a notebook, no other process can import it
            def preprocess(self, batch, rng, training):
                x, y = batch
                assert keras.config.floatx() == "float16"
                assert all(np.array_equal(x["plain"], each) for each in x.values())
                if multiprocessing.parent_process():
                    open(f"{os.getpid()}.pid", "w").close()
                return x["plain"] + rng.normal(size=x["plain"].shape), y

        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(1, dtype="float32")])
        model.compile("sgd", keras.losses.MeanAbsoluteError(dtype="float32"))
        loader = Noisy("data.h5", {name: name for name in FILTERS}, "y", batch_size=8, **workers)
        loader.epoch = 3
        model.fit(loader, validation_data=loader.subset(slice(9)), epochs=2, verbose=0)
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
    assert len(list(tmp_path.glob("*.pid"))) == 2  # for both epochs, and for validation
    assert not list(temp_folder.glob("keras_h5seq*"))


@pytest.mark.skipif(KERAS < (3, 13), reason="adapt takes a PyDataset from Keras 3.13")
@pytest.mark.parametrize("is_ordered", [False, True])
def test_adapt_is_right_or_refused(is_ordered):
    x = np.arange(1024, dtype="f4")[:, None]
    loader = H5Sequence(x=x, y=x + 5000, steps_per_epoch=1)
    if is_ordered:
        loader = loader.ordered()
    normalization = keras.layers.Normalization()
    lookup = keras.layers.IntegerLookup()
    for layer, first_sound_version in ((normalization, (3, 14)), (lookup, (3, 16))):
        if first_sound_version > KERAS:
            with pytest.raises(RuntimeError, match="Upgrade to Keras 3.16"):
                layer.adapt(loader)
        else:
            layer.adapt(loader)
    if KERAS >= (3, 14):
        assert keras.ops.convert_to_numpy(normalization.mean).item() == pytest.approx(x.mean())
    if KERAS >= (3, 16):
        assert lookup.vocabulary_size() == 1 + len(x)
