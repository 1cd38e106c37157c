"""Whole passes through a subclass take long batches, and give what its own batches hold."""

import keras
import numpy as np
import pytest
from helpers import assert_same
from models import KERAS

from keras_h5seq import H5Sequence

BATCH_SIZE = 4
X = np.random.default_rng(0).normal(size=(4003, 2)).astype("float32")
Y = np.arange(len(X))
BATCHES = [Y[start : start + BATCH_SIZE] for start in range(0, len(Y), BATCH_SIZE)]


class Relabelled(H5Sequence):
    def __init__(self, relabel):
        super().__init__(x=X, y=Y, batch_size=BATCH_SIZE)
        self.relabel = relabel

    def preprocess(self, batch, rng, training):
        x, y = batch
        return x * 2, self.relabel(y)


def test_a_pass_makes_few_calls():
    sizes = []

    def noting_sizes(y):
        sizes.append(len(y))
        return y % 3

    assert_same(Relabelled(noting_sizes).targets(), Y % 3)
    assert len(sizes) < len(BATCHES) / 5


def test_statistics_in_long_batches():
    stats = Relabelled(np.negative).stats(preprocessed=True)
    np.testing.assert_allclose(stats.mean, (X * 2).mean(axis=0, dtype="float64"), rtol=1e-6)


class InputsAlone(H5Sequence):
    def __getitem__(self, index):
        (x,) = super().__getitem__(index)
        return x


def test_statistics_of_a_subclass_whose_batches_are_bare_arrays():
    stats = InputsAlone(x=X, batch_size=BATCH_SIZE).stats(preprocessed=True)
    np.testing.assert_allclose(stats.mean, X.mean(axis=0, dtype="float64"), rtol=1e-6)


def refusing_long_batches(y):
    assert len(y) <= BATCH_SIZE
    return y


@pytest.mark.parametrize(
    "relabel",
    [
        lambda y: y - y.min(),
        lambda y: np.where(y > 3000, y - y.min(), y),
        lambda y: y[::-1],
        lambda y: y.astype("int32" if len(y) <= BATCH_SIZE else "int64"),
        refusing_long_batches,
    ],
    ids=["by the batch", "by the batch, late on", "reversed", "another type", "an error"],
)
def test_code_that_depends_on_the_batch_gets_its_own_batches(relabel):
    expected = np.concatenate([relabel(batch) for batch in BATCHES])
    assert_same(Relabelled(relabel).targets(), expected)


class Noisy(H5Sequence):
    def preprocess(self, batch, rng, training):
        x, y = batch
        return x, y + (rng.random(len(y)) < 0.05)


class ByIndex(H5Sequence):
    def __getitem__(self, index):
        x, _ = super().__getitem__(index)
        return x, np.full(len(x), index)


class Remembering(H5Sequence):
    def __getitem__(self, index):
        batches = vars(self).setdefault("batches", {})
        if index not in batches:
            batches[index] = super().__getitem__(index)
        return batches[index]


@pytest.mark.parametrize("cls", [Noisy, ByIndex, Remembering])
def test_targets_are_those_of_the_ordered_batches(cls):
    loader = cls(x=X, y=Y, batch_size=BATCH_SIZE)
    view = loader.ordered()
    expected = np.concatenate([view[index][1] for index in range(len(view))])
    assert_same(loader.targets(), expected)


def test_a_bad_row_raises_the_users_own_error():
    def refusing_one_row(y):
        if 2500 in y:
            raise KeyError(len(y))
        return y

    with pytest.raises(KeyError, match=f"^{BATCH_SIZE}$"):
        Relabelled(refusing_one_row).targets()


@pytest.mark.keras
@pytest.mark.skipif(KERAS < (3, 14), reason="adapt takes a whole PyDataset from Keras 3.14")
@pytest.mark.parametrize("factor", [1, 2], ids=["plain", "subclass"])
def test_adapt_takes_few_steps(monkeypatch, factor):
    steps = []
    monkeypatch.setattr(keras.utils.Progbar, "update", lambda _, step, **__: steps.append(step))
    plain = H5Sequence(x=X, y=Y, batch_size=BATCH_SIZE)
    layer = keras.layers.Normalization()

    layer.adapt(plain if factor == 1 else Relabelled(np.negative))

    mean, variance, _ = layer.get_weights()
    np.testing.assert_allclose(mean, (X * factor).mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(variance, (X * factor).var(axis=0), rtol=1e-5)
    assert max(steps) < len(BATCHES) / 5


@pytest.mark.keras
@pytest.mark.skipif(KERAS < (3, 16), reason="other layers adapt to a loader from Keras 3.16")
@pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="the layer needs TensorFlow")
def test_the_steps_of_adapt_are_the_loaders_own_batches():
    layer = keras.layers.IntegerLookup(num_oov_indices=0)
    layer.adapt(H5Sequence(x=Y, batch_size=BATCH_SIZE), steps=3)
    assert sorted(layer.get_vocabulary()) == list(range(3 * BATCH_SIZE))
