"""Small batches reach TensorFlow in bundles, and the model gets the same batches."""

import math

import keras
import numpy as np
import pytest
from helpers import write
from models import assert_same_weights, classifier

from keras_h5seq import H5Sequence
from keras_h5seq.sequence.keras import bundles

RNG = np.random.default_rng(0)
X = RNG.normal(size=(283, 4)).astype("float32")
Y = RNG.integers(3, size=283)

on_tensorflow = pytest.mark.skipif(
    keras.config.backend() != "tensorflow", reason="only TensorFlow gets bundles"
)


@pytest.fixture(autouse=True)
def _bundles_of_32(monkeypatch):
    """An epoch here takes several bundles, however busy the machine is."""
    monkeypatch.setattr(bundles, "_MOST_BATCHES", 32)
    monkeypatch.setattr(bundles, "_MOST_SECONDS", math.inf)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "data.h5", x=X, y=Y)


@pytest.fixture
def bundle_sizes(monkeypatch):
    """A list that gets the number of batches in each bundle."""
    sizes = []
    bundled = bundles.bundled

    def noting_sizes(*arguments):
        for bundle in bundled(*arguments):
            sizes.append(len(bundle[0]))
            yield bundle

    monkeypatch.setattr(bundles, "bundled", noting_sizes)
    return sizes


def test_a_bundle_holds_neighbouring_batches_of_one_shape():
    shapes = [(4, 2)] * 4 + [(4, 3)] * 2 + [(1, 3), (4, 2)]
    batches = [({"a": RNG.random(shape)}, RNG.integers(9, size=shape[0])) for shape in shapes]

    result = list(bundles.bundled(iter(batches), lambda: 3))

    assert [len(y) for _, y in result] == [3, 1, 2, 1, 1]
    split_again = [({"a": a}, y) for x, ys in result for a, y in zip(x["a"], ys, strict=True)]
    np.testing.assert_equal(split_again, batches)


def test_bundles_lie_where_tensorflow_need_not_copy_them():
    result = list(bundles.bundled(iter([(X[:3],)] * 40), lambda: 2))
    assert {x.ctypes.data % 64 for (x,) in result} == {0}


def test_batches_that_are_slow_to_read_go_singly(monkeypatch):
    monkeypatch.setattr(bundles, "_MOST_SECONDS", -1)
    result = bundles.bundled(iter([(X[:4],)] * 3), lambda: 32)
    assert [x.shape for (x,) in result] == [(1, 4, 4)] * 3


@pytest.mark.keras
@on_tensorflow
@pytest.mark.parametrize("steps_per_execution", [1, 5])
def test_fit_in_bundles_gives_the_weights_of_arrays(path, bundle_sizes, steps_per_execution):
    options = {"class_weight": {0: 0.5, 1: 2.0, 2: 1.0}, "verbose": 0}
    loader = H5Sequence(path, "x", "y", batch_size=4)
    on_arrays = classifier(steps_per_execution=steps_per_execution)
    for loader.epoch in range(2):
        rows = np.concatenate([loader.rows(index) for index in range(len(loader))])
        on_arrays.fit(X[rows], Y[rows], batch_size=4, shuffle=False, **options)

    loader.epoch = 0
    on_loader = classifier(steps_per_execution=steps_per_execution)
    on_loader.fit(loader, epochs=2, **options)

    assert_same_weights(on_loader, on_arrays)
    assert bundle_sizes == [32, 32, 6, 1] * 2


@pytest.mark.keras
@on_tensorflow
def test_predict_in_bundles_gives_the_rows_in_order(path, bundle_sizes):
    model = classifier()
    predictions = model.predict(H5Sequence(path, "x", batch_size=4), verbose=0)
    np.testing.assert_array_equal(predictions, model.predict(X, batch_size=4, verbose=0))
    assert bundle_sizes == [32, 32, 6, 1]


def test_the_batches_before_an_error_still_arrive():
    def failing():
        yield from [(X[:4],)] * 3
        raise KeyError("the fourth")

    result = bundles.bundled(failing(), lambda: 32)

    assert len(next(result)[0]) == 3
    with pytest.raises(KeyError, match="the fourth"):
        next(result)


class Refilling(H5Sequence):
    """Returns the same array in every batch, with new values."""

    def preprocess(self, batch, rng, training):
        x = vars(self).setdefault("buffer", np.empty((4, 4), "float32"))[: len(batch[0])]
        x[:] = batch[0]
        return (x,)


@pytest.mark.keras
@on_tensorflow
def test_a_subclass_goes_in_short_bundles_and_may_reuse_its_arrays(path, bundle_sizes):
    model = classifier()
    predictions = model.predict(Refilling(path, "x", batch_size=4), verbose=0)
    np.testing.assert_array_equal(predictions, model.predict(X, batch_size=4, verbose=0))
    assert bundle_sizes == [16, 16, 16, 16, 6, 1]


class Enlarged(H5Sequence):
    def preprocess(self, batch, rng, training):
        x, y = batch
        return x.repeat(1000, axis=0), y.repeat(1000)


@pytest.mark.keras
@on_tensorflow
@pytest.mark.parametrize(
    ("cls", "options"),
    [(H5Sequence, {"workers": "auto"}), (Enlarged, {})],
    ids=["workers", "large batches"],
)
def test_other_loaders_are_not_bundled(path, bundle_sizes, cls, options):
    with cls(path, "x", "y", **options) as loader:
        classifier().fit(loader, verbose=0)
    assert bundle_sizes == []
