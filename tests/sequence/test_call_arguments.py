"""`batch_size` and `shuffle` of a call of Keras hold for that call, as they do on arrays."""

import keras
import numpy as np
import pytest
from helpers import write
from models import Recorder, assert_same_weights, classifier, every_worker

from keras_h5seq import H5Array, H5Sequence

pytestmark = pytest.mark.keras

ROWS = 60
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 4)).astype("f4")
Y = RNG.integers(3, size=ROWS)
NUMBERS = np.arange(ROWS, dtype="f4")[:, None]


class Noisy(H5Sequence):
    def preprocess(self, batch, rng, training):
        x, y = batch
        return x + training * rng.normal(size=x.shape), y


class StepCounter(keras.callbacks.Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, batch, logs=None):
        self.steps.append("train")

    def on_test_batch_end(self, batch, logs=None):
        self.steps.append("test")

    def on_predict_batch_end(self, batch, logs=None):
        self.steps.append("predict")


class Interrupt(keras.callbacks.Callback):
    def __init__(self, last_step):
        self.last_step = last_step

    def on_train_batch_end(self, batch, logs=None):
        if self.model.optimizer.iterations.numpy() == self.last_step:
            raise InterruptedError


@every_worker
def test_the_batch_size_of_fit_trains_as_that_of_the_loader(workers):
    expected = classifier()
    expected.fit(Noisy(x=X, y=Y, batch_size=7), epochs=2, verbose=0)
    model = classifier()
    with Noisy(x=X, y=Y, **workers) as loader:
        model.fit(loader, batch_size=7, epochs=2, verbose=0)
    assert_same_weights(model, expected)
    assert (loader.batch_size, len(loader), loader.epoch) == (32, 2, 2)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 7},
        {"batch_size": 7, "validation_batch_size": 20},
        {"validation_batch_size": 9},
    ],
)
def test_each_call_takes_the_steps_that_it_takes_on_arrays(options):
    def steps_on(data, validation):
        counter = StepCounter()
        quiet = {"callbacks": [counter], "verbose": 0}
        model = classifier()
        model.fit(*data, validation_data=validation, **options, **quiet)
        model.evaluate(*data, batch_size=11, **quiet)
        model.predict(data[0], batch_size=13, **quiet)
        model.fit(*data, **quiet)
        return counter.steps

    loader = H5Sequence(x=X, y=Y)
    assert steps_on([loader], loader) == steps_on([X, Y], (X, Y))


@every_worker
@pytest.mark.parametrize(
    ("of_loader", "of_fit"), [({"shuffle": False}, {}), ({}, {"shuffle": False})]
)
def test_shuffle_false_on_either_gives_the_weights_of_arrays(workers, of_loader, of_fit):
    expected = classifier()
    expected.fit(X, Y, batch_size=8, shuffle=False, epochs=2, verbose=0)
    model = classifier()
    with H5Sequence(x=X, y=Y, batch_size=8, **of_loader, **workers) as loader:
        model.fit(loader, epochs=2, verbose=0, **of_fit)
    assert_same_weights(model, expected)
    assert loader.shuffle == of_loader.get("shuffle", True)


@pytest.mark.parametrize(
    ("make", "request_"),
    [
        (lambda: H5Sequence(x=X, y=Y, shuffle=True).split(0.2)[0], "shuffle=True"),
        (lambda: H5Sequence(x=X, y=Y, block_size=2), "block_size=2"),
        (lambda: H5Sequence(x=X, y=Y).resample("balanced"), "resample"),
        (lambda: H5Sequence(x=X, y=Y).mix(Y), "mix"),
    ],
)
def test_shuffle_false_is_refused_beside_a_request_for_a_random_order(make, request_):
    model = classifier()
    with pytest.raises(ValueError, match=f"stored order, but the loader has {request_}"):
        model.fit(make(), shuffle=False, verbose=0)
    assert model.fit(make(), verbose=0).epoch == [0]


def test_no_row_loses_its_turn_between_calls_with_other_batch_sizes():
    loader = H5Sequence(x=NUMBERS, y=NUMBERS, batch_size=5, steps_per_epoch=2)
    model = Recorder(ROWS)
    visits = []
    for size, epochs in [(None, 1), (3, 2), (3, 1), (11, 1), (None, 1)]:
        model.record(loader, batch_size=size, epochs=epochs)
        visits += model.epochs
    np.testing.assert_array_equal(np.sum(visits, axis=0), np.ones(ROWS))


def bucketed(folder, **options):
    offsets = np.append(0, np.cumsum(np.arange(ROWS) % 2 + 1))
    lengths = H5Array(write(folder / "lengths.h5", x=np.zeros(offsets[-1]))).segments(offsets).pad()

    class FirstDropped(H5Sequence):
        def preprocess(self, batch, rng, training):
            (_, x), y = batch
            return x, y

    return FirstDropped(x=(lengths, X), y=Y, **options).bucket(2)


VIEWS = {
    "plain": lambda folder, **options: Noisy(x=X, y=Y, **options),
    "mix": lambda folder, **options: Noisy(x=X, y=Y, **options).mix(Y),
    "bucket": bucketed,
}


@pytest.mark.parametrize(
    ("view", "of_loader", "arguments", "of_fit"),
    [
        ("plain", {}, {"batch_size": 7}, {}),
        ("plain", {}, {"batch_size": 7, "shuffle": False}, {}),
        ("plain", {}, {"batch_size": 7}, {"steps_per_epoch": 6}),
        ("plain", {"steps_per_epoch": 6}, {"batch_size": 7}, {}),
        ("mix", {}, {"batch_size": 7}, {}),
        ("bucket", {"steps_per_epoch": 6}, {"batch_size": 7}, {}),
    ],
)
def test_a_backup_resumes_under_the_arguments_of_fit(tmp_path, view, of_loader, arguments, of_fit):
    expected = classifier()
    expected.fit(VIEWS[view](tmp_path, **of_loader, **arguments), epochs=3, verbose=0, **of_fit)

    def train(last_step):
        model = classifier()
        with VIEWS[view](tmp_path, **of_loader) as loader:
            backup = loader.backup(tmp_path / "backup", save_freq=2)
            callbacks = [backup, Interrupt(last_step)]
            model.fit(loader, epochs=3, callbacks=callbacks, verbose=0, **arguments, **of_fit)
        return model

    for last_step in (7, 11):
        with pytest.raises(InterruptedError):
            train(last_step)
    assert_same_weights(train(None), expected)


def test_a_state_with_another_shuffle_starts_its_epoch_again():
    loader = H5Sequence(x=NUMBERS, y=NUMBERS, batch_size=5)
    next(iter(loader))
    loader.set_state(loader.get_state())
    model = Recorder(ROWS)
    with pytest.warns(UserWarning, match="starts afresh.*shuffle=True"):
        model.record(loader, shuffle=False)
    np.testing.assert_array_equal(model.steps[0], np.arange(ROWS) // 5)


def test_a_len_that_ignores_the_batch_size_of_a_call_is_refused():
    class Fixed(H5Sequence):
        def __len__(self):
            return 2

    class Following(H5Sequence):
        def __len__(self):
            return -(-self.num_samples // self.batch_size)

    model = Recorder(ROWS)
    with pytest.raises(ValueError, match="6 batches of 10, but Fixed.__len__ still gives 2"):
        model.record(Fixed(x=NUMBERS, y=NUMBERS), batch_size=10)
    model.record(Fixed(x=NUMBERS, y=NUMBERS), batch_size=32)
    model.record(Following(x=NUMBERS, y=NUMBERS), batch_size=10)
    np.testing.assert_array_equal(model.epochs[0], np.ones(ROWS))
