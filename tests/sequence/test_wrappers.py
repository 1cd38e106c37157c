"""A loader behind a dataset of the user's own, a generator, tf.data or torch's `DataLoader`."""

import sys

import keras
import numpy as np
import pytest
from helpers import forks
from models import Recorder

from keras_h5seq import H5Sequence

pytestmark = pytest.mark.keras

ROWS = 60
X = np.arange(ROWS, dtype="f4")[:, None]
BACKEND = keras.config.backend()
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="it needs tf.data")
on_torch = pytest.mark.skipif(BACKEND != "torch", reason="it needs torch")


class Wrapper(keras.utils.PyDataset):
    def __init__(self, loader, **options):
        super().__init__(**options)
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __getitem__(self, index):
        return self.loader[index]


class Forwarding(Wrapper):
    def on_epoch_end(self):
        self.loader.on_epoch_end()


class Negated(H5Sequence):
    def preprocess(self, batch, rng, training):
        return -batch[0], batch[1]


class SometimesNegated(H5Sequence):
    def preprocess(self, batch, rng, training):
        if training and rng.random() < 0.5:
            return -batch[0], batch[1]
        return batch


def through_tf_data(loader):
    tf = sys.modules["tensorflow"]
    signature = (tf.TensorSpec((None, 1)),) * 2
    dataset = tf.data.Dataset.from_generator(lambda: iter(loader), output_signature=signature)
    return dataset.prefetch(2)


def through_a_generator(loader):
    yield from loader


def through_a_data_loader(loader, **options):
    return sys.modules["torch"].utils.data.DataLoader(loader, batch_size=None, **options)


every_wrapper = pytest.mark.parametrize(
    "wrap",
    [
        Wrapper,
        pytest.param(lambda loader: Wrapper(loader, workers=2), id="threads"),
        iter,
        through_a_generator,
        pytest.param(through_tf_data, marks=on_tensorflow),
        pytest.param(through_a_data_loader, marks=on_torch),
    ],
)


def sixths():
    return H5Sequence(x=X, y=X, batch_size=5, steps_per_epoch=2)


@every_wrapper
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_predictions_are_in_order_or_refused(wrap):
    model = Recorder(ROWS)
    model(X)  # on JAX, Keras's own workers lose the order if `predict` must build the model
    refused = {
        "out of order": H5Sequence(x=X, y=X, batch_size=5),
        "each row once": H5Sequence(x=X, y=X, batch_size=7, shuffle=False, drop_remainder=True),
        "augmented rows": SometimesNegated(x=X, y=X, batch_size=5, shuffle=False),
    }
    for fault, loader in refused.items():
        with pytest.raises(Exception, match=f"{fault}. Wrap loader.ordered"):
            model.predict(wrap(loader), verbose=0)
        np.testing.assert_array_equal(model.predict(wrap(loader.ordered()), verbose=0), X)
    unshuffled = Negated(x=X, y=X, batch_size=5, shuffle=False)
    np.testing.assert_array_equal(model.predict(wrap(unshuffled), verbose=0), -X)


def test_evaluation_takes_any_order_but_not_other_rows():
    model = Recorder(ROWS)
    score = model.evaluate(Wrapper(Negated(x=X, y=X, batch_size=5)), verbose=0)
    assert score == pytest.approx(np.mean(4 * X**2))
    with pytest.raises(ValueError, match="evaluate.*each row once"):
        model.record(X, X, validation_data=Wrapper(sixths()))


def test_a_callback_of_predict_may_read_a_training_loader():
    loader = sixths()
    seen = []
    peek = keras.callbacks.LambdaCallback(on_predict_begin=lambda _: seen.append(list(loader)))
    Recorder(ROWS).predict(X, callbacks=[peek], verbose=0)
    assert len(seen[0]) == 2


@pytest.mark.filterwarnings("ignore:Your input ran out of data", "ignore:`shuffle=True` was passed")
@pytest.mark.parametrize(
    "wrap",
    [
        Wrapper,
        Forwarding,
        pytest.param(through_tf_data, marks=on_tensorflow),
        pytest.param(through_a_data_loader, marks=on_torch),
    ],
)
def test_each_epoch_of_fit_goes_on_where_the_last_one_stopped(wrap):
    loader = sixths()
    model = Recorder(ROWS)
    model.record(wrap(loader), epochs=5, validation_data=wrap(loader.ordered()))
    assert np.bincount(np.sum(model.epochs, axis=0)).tolist() == [10, 50]


def rows_in_passes(data_loader, between=lambda: None):
    rows = []
    for _ in range(6):
        rows += [int(row) for x, _ in data_loader for row in x]
        between()
    return sorted(rows)


@on_torch
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True}, pytest.param({"num_workers": 2}, marks=forks)]
)
@pytest.mark.parametrize("ends_epochs", [False, True])
def test_passes_of_a_data_loader_reach_every_row(options, ends_epochs):
    loader = sixths()
    data_loader = through_a_data_loader(loader, **options)
    next(iter(data_loader))
    between = loader.on_epoch_end if ends_epochs else lambda: None
    assert rows_in_passes(data_loader, between) == list(range(ROWS))


@on_torch
@pytest.mark.forks
@pytest.mark.parametrize("option", ["shuffle", "persistent_workers"])
def test_workers_of_a_data_loader_that_would_repeat_an_epoch_are_refused(option):
    options = {"num_workers": 1, option: True}
    with pytest.raises(RuntimeError, match="would repeat its batches.*epochs"):
        rows_in_passes(through_a_data_loader(sixths(), **options))
    ordered = through_a_data_loader(sixths().ordered(), **options)
    assert rows_in_passes(ordered) == np.repeat(np.arange(ROWS), 6).tolist()
