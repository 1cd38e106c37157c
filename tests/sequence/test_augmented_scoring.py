"""`ordered(training=True)`: rows in order, with other augmentation in each pass."""

import keras
import numpy as np
import pytest
from models import every_worker

from keras_h5seq import H5Sequence, check, predict_to_h5
from keras_h5seq.testing import assert_loader_contract

X = np.arange(20, dtype="f4")[:, None]


class Jittered(H5Sequence):
    def preprocess(self, batch, rng, training):
        x, y = batch
        if training:
            x = x + rng.uniform(0.1, 0.9, x.shape)
        return x, y


def identity():
    """A model that is not yet built, so that Keras takes a batch to build it."""
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.0), "mae", metrics=["mse"])
    return model


def inputs_in(loader, epoch):
    view = loader.ordered(training=True)
    view.epoch = epoch
    return np.concatenate([view[index][0] for index in range(len(view))])


def test_the_view_keeps_the_order_and_the_contract():
    view = Jittered(x=X, y=X // 10, batch_size=8).ordered(training=True)
    augmented = inputs_in(view, 0)
    np.testing.assert_array_equal(np.floor(augmented), X)
    assert (augmented > X).all()
    assert view.training
    assert not view.ordered().training
    assert_loader_contract(view)
    assert not check(view).problems


@pytest.mark.keras
@every_worker
@pytest.mark.parametrize("batch_size", [8, 20])
def test_each_whole_pass_has_the_next_draws(tmp_path, workers, batch_size):
    with Jittered(x=X, y=X, batch_size=batch_size, **workers) as loader:
        view = loader.ordered(training=True)
        model = identity()
        first = model.predict(view, verbose=0)
        loss, _ = model.evaluate(view, verbose=0)
        third = predict_to_h5(model, view, tmp_path / "out.h5")[:]
        model.predict(loader, verbose=0)
    assert (view.epoch, loader.epoch) == (3, 0)
    np.testing.assert_array_equal(first, inputs_in(loader, 0))
    assert loss == pytest.approx(np.mean(inputs_in(loader, 1) - X), rel=1e-4)
    np.testing.assert_array_equal(third, inputs_in(loader, 2))
    assert not np.array_equal(first, third)


@pytest.mark.keras
def test_validation_augments_anew_in_each_epoch_and_a_part_of_a_pass_does_not_count():
    loader = Jittered(x=X, y=X, batch_size=8)
    view = loader.ordered(training=True)
    model = identity()
    history = model.fit(loader, validation_data=view, epochs=3, verbose=0).history
    expected = [np.mean(inputs_in(loader, epoch) - X) for epoch in range(3)]
    np.testing.assert_allclose(history["val_loss"], expected, rtol=1e-4)
    model.evaluate(view, steps=2, verbose=0)
    assert view.epoch == 3
