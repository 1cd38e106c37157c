"""Real `fit`, `evaluate` and `predict` give what they give on arrays."""

import keras
import numpy as np
import pytest
from helpers import write
from models import assert_same_weights, classifier, every_worker

from keras_h5seq import H5Sequence

pytestmark = pytest.mark.keras

RNG = np.random.default_rng(0)
X, Y, W = RNG.normal(size=(75, 4)), RNG.integers(3, size=75), RNG.random(75)
QUIET = {"verbose": 0}
IN_ORDER = {"shuffle": False, "verbose": 0}


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "data.h5", x=X, y=Y, w=W)


@every_worker
def test_unshuffled_weights_are_identical_with_class_weight(path, workers):
    options = {"epochs": 2, "class_weight": {0: 0.5, 1: 2.0, 2: 1.0}, **IN_ORDER}
    arrays, loaded = classifier(), classifier()
    expected = arrays.fit(X, Y, batch_size=16, **options).history
    loader = H5Sequence(path, "x", "y", batch_size=16, shuffle=False, **workers)
    assert loaded.fit(loader, **options).history == expected
    assert_same_weights(loaded, arrays)


def two_headed():
    keras.utils.set_random_seed(1)
    inputs = {"wide": keras.Input((4,), name="wide"), "narrow": keras.Input((2,), name="narrow")}
    hidden = keras.layers.Dense(5)(keras.layers.concatenate(list(inputs.values())))
    model = keras.Model(
        inputs, [keras.layers.Dense(3, "softmax")(hidden), keras.layers.Dense(1)(hidden)]
    )
    model.compile(
        "sgd", ["sparse_categorical_crossentropy", "mse"], weighted_metrics=[["accuracy"], ["mae"]]
    )
    return model


@every_worker
def test_shuffled_weights_are_identical_with_dicts_and_sample_weights(path, workers):
    x = {"wide": "x", "narrow": X[:, :2]}
    loader = H5Sequence(path, x, ["y", X[:, 3]], "w", batch_size=16, **workers)
    arrays, loaded = two_headed(), two_headed()
    for loader.epoch in range(2):
        rows = np.concatenate([loader.rows(index) for index in range(len(loader))])
        x = {"wide": X[rows], "narrow": X[rows, :2]}
        y = [Y[rows], X[rows, 3]]
        expected = arrays.fit(x, y, sample_weight=W[rows], batch_size=16, **IN_ORDER).history
    loader.epoch = 0
    history = loaded.fit(loader, epochs=2, **QUIET).history
    assert_same_weights(loaded, arrays)
    assert sorted(values[1:] for values in history.values()) == sorted(expected.values())


class Slices(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x) // 32

    def __getitem__(self, index):
        return self.x[32 * index : 32 * index + 32], self.y[32 * index : 32 * index + 32]


@pytest.fixture(scope="module")
def sorted_by_label():
    """Data, a function from `fit` arguments to test accuracy, and two to compare with."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(6, 12))
    y, test_y = np.repeat(np.arange(6), 256), rng.integers(6, size=1000)
    x, test_x = (centres[c] + rng.normal(size=(len(c), 12)) for c in (y, test_y))

    def accuracy(*data):
        keras.utils.set_random_seed(0)
        normalise = keras.layers.BatchNormalization(momentum=0.9)
        model = keras.Sequential([normalise, keras.layers.Dense(6, "softmax")])
        model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
        model.fit(*data, epochs=3, **QUIET)
        return np.mean(model.predict(test_x, 1000, **QUIET).argmax(-1) == test_y)

    return x, y, accuracy, accuracy(x, y), accuracy(Slices(x, y))


@every_worker
def test_sorted_labels_learn_as_arrays_do_and_slices_do_not(tmp_path, sorted_by_label, workers):
    x, y, accuracy, of_arrays, of_slices = sorted_by_label
    loader = H5Sequence(write(tmp_path / "sorted.h5", x=x, y=y), "x", "y", **workers)
    assert of_arrays > 0.85
    assert accuracy(loader) == pytest.approx(of_arrays, abs=0.03)
    assert of_slices < of_arrays - 0.3


class Noisy(H5Sequence):
    def preprocess(self, batch, rng, training):
        x, y = batch
        return x + rng.normal(size=x.shape) * training, y


def assert_scores_as_arrays(model, loader):
    assert model.evaluate(loader, **QUIET) == model.evaluate(X, Y, batch_size=8, **QUIET)
    predicted = model.predict(loader, **QUIET)
    np.testing.assert_array_equal(predicted, model.predict(X, batch_size=8, **QUIET))


@every_worker
def test_evaluate_and_predict_on_a_model_that_is_not_built(path, workers):
    loader = Noisy(path, "x", "y", batch_size=8, drop_remainder=True, steps_per_epoch=3, **workers)
    assert_scores_as_arrays(classifier(built=False), loader)
    model = classifier(built=False)
    predicted = model.predict(loader, **QUIET)
    np.testing.assert_array_equal(predicted, model.predict(X, batch_size=8, **QUIET))
    assert (loader.epoch, loader.training, len(loader)) == (0, True, 3)


@every_worker
def test_one_loader_for_training_validation_and_callbacks(path, workers):
    undisturbed, model, bystander = classifier(), classifier(), classifier()
    undisturbed.fit(Noisy(path, "x", "y", batch_size=8), epochs=2, **QUIET)
    loader = Noisy(path, "x", "y", batch_size=8, max_queue_size=3, **workers)
    checked, on_arrays = [], []

    def in_mid_epoch(batch, logs):
        if batch == 2:
            assert_scores_as_arrays(bystander, loader)
            checked.append(loader.epoch)

    def at_epoch_end(*_):
        on_arrays.append(model.evaluate(X, Y, batch_size=8, **QUIET)[0])

    peek = keras.callbacks.LambdaCallback(
        on_train_batch_begin=in_mid_epoch, on_epoch_end=at_epoch_end
    )
    history = model.fit(loader, validation_data=loader, epochs=2, callbacks=[peek], **QUIET).history
    assert checked == [0, 1]
    assert history["val_loss"] == on_arrays
    assert_same_weights(model, undisturbed)


@every_worker
def test_validation_steps_start_from_the_top_each_time(path, workers):
    model = classifier()
    model.optimizer.learning_rate = 0.0
    loader = H5Sequence(path, "x", "y", batch_size=8, **workers)
    history = model.fit(
        loader, validation_data=loader, validation_steps=2, epochs=2, **QUIET
    ).history
    assert history["val_loss"] == [model.evaluate(X[:16], Y[:16], batch_size=8, **QUIET)[0]] * 2


def test_an_ordered_view_is_served_as_it_is(path):
    view = H5Sequence(path, "x", batch_size=16).ordered(drop_remainder=True)
    assert len(classifier().predict(view, **QUIET)) == 64


def test_split_trains_as_validation_split_does(path):
    arrays, loaded = classifier(), classifier()
    expected = arrays.fit(X, Y, batch_size=16, validation_split=0.3, epochs=2, **IN_ORDER).history
    train, validation = H5Sequence(path, "x", "y", batch_size=16, shuffle=False).split(0.3)
    assert loaded.fit(train, validation_data=validation, epochs=2, **IN_ORDER).history == expected
    assert_same_weights(loaded, arrays)


def test_setting_the_epoch_resumes_exactly(path):
    whole, resumed = classifier(), classifier()
    whole.fit(Noisy(path, "x", "y", batch_size=16), epochs=4, **QUIET)
    resumed.fit(Noisy(path, "x", "y", batch_size=16), epochs=2, **QUIET)
    loader = Noisy(path, "x", "y", batch_size=16, workers=2)
    loader.epoch = 2
    resumed.fit(loader, initial_epoch=2, epochs=4, **QUIET)
    assert_same_weights(resumed, whole)
