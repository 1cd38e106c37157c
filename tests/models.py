"""Small Keras models for tests."""

import keras
import numpy as np
import pytest
from keras import ops

KERAS = tuple(map(int, keras.__version__.split(".")[:2]))
WORKERS = {
    "alone": {},
    "threads": {"workers": 2},
    "processes": {"workers": 2, "use_multiprocessing": True},
}
every_worker = pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)


def classifier(features=4, classes=3, *, built=True, **options):
    """The same initial weights at every call."""
    keras.utils.set_random_seed(1)
    layers = [keras.layers.Dense(8, activation="tanh"), keras.layers.Dense(classes, "softmax")]
    model = keras.Sequential([keras.Input((features,))] * built + layers)
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def assert_same_weights(one, other):
    for first, second in zip(one.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_array_equal(first, second)


class Recorder(keras.Model):
    """Notes, inside the model, which rows reach it in training. `x[:, 0]` is the row number.

    After `fit`, `epochs[e][row]` counts the row's visits in epoch `e`, and `steps[e][row]` is the
    step of its last one.
    """

    def __init__(self, num_rows, **options):
        super().__init__()
        self.num_rows = num_rows
        self.dense = keras.layers.Dense(1)
        self.visits, self.last_step, self.step = (
            self.add_weight(shape=shape, initializer="zeros", trainable=False)
            for shape in [(num_rows,), (num_rows,), ()]
        )
        self.compile("sgd", "mse", **options)

    def call(self, x, training=False):
        if training:
            here = ops.sum(ops.one_hot(ops.cast(x[:, 0], "int32"), self.num_rows), axis=0)
            self.visits.assign(self.visits + here)
            self.last_step.assign(ops.where(here > 0, self.step.value, self.last_step.value))
            self.step.assign(self.step + 1)
        return self.dense(x * 0) + x[:, :1]

    def record(self, *arguments, callbacks=(), **options):
        self.epochs, self.steps = [], []

        def begin(*_):
            for variable in (self.visits, self.step):
                variable.assign(np.zeros(variable.shape, "f4"))

        def end(*_):
            self.epochs.append(self.visits.numpy().astype(int))
            self.steps.append(self.last_step.numpy().astype(int))

        note = keras.callbacks.LambdaCallback(on_epoch_begin=begin, on_epoch_end=end)
        return self.fit(*arguments, callbacks=[note, *callbacks], verbose=0, **options)
