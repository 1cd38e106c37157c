"""Under a Keras whose insides have changed, a loader is right, or names the tested versions."""

import inspect
import random
import sys
import textwrap

import keras
import numpy as np
import pytest
from keras.src.trainers.data_adapters.py_dataset_adapter import (
    OrderedEnqueuer,
    PyDatasetAdapter,
    PyDatasetEnqueuer,
)
from keras.src.trainers.epoch_iterator import EpochIterator
from models import KERAS, Recorder

from keras_h5seq import H5Sequence

pytestmark = pytest.mark.keras

ROWS = 58
X = np.arange(ROWS, dtype="f4")[:, None]
REFUSAL = "does not recognise how Keras.*tested on Keras 3.8, 3.12"
FIT = inspect.unwrap(keras.Model.fit)


class NegatedInScoring(H5Sequence):
    def preprocess(self, batch, rng, training):
        x, y = batch
        return x if training else -x, y


def loader():
    return NegatedInScoring(x=X, y=X, batch_size=4)


def rename_in_keras(monkeypatch, old):
    """Rewrite the methods of Keras's adapter, iterators and `fit` as a later release might."""

    def renamed(code):
        names = tuple("renamed" if name == old else name for name in code.co_names)
        constants = tuple(
            renamed(each) if inspect.iscode(each) else each for each in code.co_consts
        )
        return code.replace(co_names=names, co_consts=constants)

    kinds = [PyDatasetAdapter, OrderedEnqueuer, PyDatasetEnqueuer, EpochIterator]
    functions = [FIT]
    for kind in kinds + EpochIterator.__subclasses__():
        functions += [getattr(member, "fget", member) for member in vars(kind).values()]
    functions = filter(inspect.isfunction, map(inspect.unwrap, functions))
    users = [function for function in functions if old in function.__code__.co_names]
    assert users
    for function in users:
        monkeypatch.setattr(function, "__code__", renamed(function.__code__))
    monkeypatch.setattr(random, "renamed", random.shuffle, raising=False)


def assert_is_right():
    model = Recorder(ROWS)
    data = loader()
    history = model.record(data, validation_data=data, epochs=2).history
    np.testing.assert_array_equal(model.epochs, np.ones((2, ROWS)))
    assert not np.array_equal(*model.steps)
    assert history["val_loss"] == pytest.approx([np.mean(4 * X**2)] * 2)
    np.testing.assert_array_equal(model.predict(data, verbose=0), -X)


@pytest.mark.parametrize("name", ["py_dataset", "_num_batches", "_steps_seen", "shuffle"])
def test_a_renamed_field_is_refused(monkeypatch, name):
    model = Recorder(ROWS)
    rename_in_keras(monkeypatch, name)
    for call in (model.fit, model.evaluate, model.predict):
        with pytest.raises(RuntimeError, match=REFUSAL):
            call(loader(), verbose=0)


def test_a_renamed_first_epoch_is_refused(monkeypatch):
    rename_in_keras(monkeypatch, "_initial_epoch")
    with pytest.raises(RuntimeError, match=REFUSAL):
        Recorder(ROWS).record(loader())


@pytest.mark.skipif(KERAS < (3, 16), reason="older ones have no shard fields")
@pytest.mark.parametrize("name", ["_data_shard_id", "_num_data_shards"])
def test_a_renamed_shard_field_is_refused_where_it_matters(monkeypatch, name):
    rename_in_keras(monkeypatch, name)
    assert_is_right()
    model = Recorder(ROWS)
    monkeypatch.setattr(keras.distribution, "distribution", object)
    with pytest.raises(RuntimeError, match=REFUSAL):
        model.record(loader())


def test_a_keras_that_never_asks_for_the_workers_is_refused(monkeypatch):
    rename_in_keras(monkeypatch, "workers")
    monkeypatch.setattr(keras.utils.PyDataset, "renamed", 1, raising=False)
    with pytest.raises(RuntimeError, match=REFUSAL):
        Recorder(ROWS).predict(loader(), verbose=0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('self._assert_compile_called("fit")', "epoch_iterator = None"),
        (" epoch_iterator", " batches"),
    ],
)
def test_the_variables_of_fit_do_not_matter(monkeypatch, old, new):
    source = textwrap.dedent(inspect.getsource(FIT))
    assert old in source
    source = source.replace(old, new)
    if old == " epoch_iterator":
        source = source.replace("=epoch_iterator", "=batches")
    names = {}
    exec(source, FIT.__globals__, names)
    monkeypatch.setattr(FIT, "__code__", inspect.unwrap(names["fit"]).__code__)
    assert_is_right()


def test_the_names_of_its_modules_do_not_matter(monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("keras.src.") and "trainer" in name:
            monkeypatch.setattr(module, "__name__", name.replace(".src.", ".moved."))
    assert_is_right()


def test_its_pool_does_not_matter(monkeypatch):
    rename_in_keras(monkeypatch, "ready_queue")
    monkeypatch.setattr(OrderedEnqueuer, "__init__", None)
    data = H5Sequence(x=X, y=-X, batch_size=4, workers=2)
    assert Recorder(ROWS).evaluate(data, verbose=0) == pytest.approx(np.mean(4 * X**2))
    assert (data.workers, data.use_multiprocessing) == (2, False)
