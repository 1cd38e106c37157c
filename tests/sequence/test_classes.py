"""A model gets numbers from `encode` only with the meaning that it was trained on."""

import numpy as np
import pytest
from helpers import write
from models import classifier

from keras_h5seq import H5Array, H5Sequence, predict_to_h5

X = np.random.default_rng(0).normal(size=(12, 4)).astype("f4")
REFUSED = r"number 0 stands for 'bee'.*train.h5, where it stands for 'ant'.*encode\(classes\)"

pytestmark = pytest.mark.keras


@pytest.fixture
def labels_in(tmp_path):
    def labels(name, *classes):
        return H5Array(write(tmp_path / name, y=np.resize(np.array(classes, "S"), len(X))))

    return labels


@pytest.mark.parametrize("then", [lambda y: y, lambda y: y.astype("f4").reshape(-1, 1)])
def test_labels_that_lack_a_class_are_refused(labels_in, then):
    trained = labels_in("train.h5", "ant", "bee", "cat").encode()
    lacking = labels_in("val.h5", "bee", "cat")
    train = H5Sequence(x=X, y=then(trained))
    validation = H5Sequence(x=X, y=then(lacking.encode()))
    model = classifier()
    with pytest.raises(ValueError, match=REFUSED):
        model.fit(train, validation_data=validation, verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 0

    model.fit(train, verbose=0)
    for call in (model.evaluate, model.fit):
        with pytest.raises(ValueError, match=REFUSED):
            call(validation, verbose=0)
    assert len(model.predict(validation, verbose=0)) == len(X)
    assert len(classifier().fit(validation, verbose=0).epoch) == 1

    mended = H5Sequence(x=X, y=then(lacking.encode(trained.classes)))
    expected = model.evaluate(X, np.resize([1, 2], len(X)), verbose=0)
    assert model.evaluate(mended, verbose=0) == pytest.approx(expected)


def test_labels_that_lack_the_last_class_mean_the_same(labels_in):
    train = H5Sequence(x=X, y=labels_in("train.h5", "ant", "bee", "cat").encode())
    validation = H5Sequence(x=X, y=labels_in("val.h5", "ant", "bee").encode())
    assert "val_loss" in classifier().fit(train, validation_data=validation, verbose=0).history


def test_encoded_inputs_are_checked_in_predictions_too(labels_in, tmp_path):
    def loader(name, *classes):
        return H5Sequence(x=labels_in(name, *classes).encode().reshape(-1, 1), y=np.zeros(len(X)))

    model = classifier(features=1)
    model.fit(loader("train.h5", "ant", "bee"), verbose=0)
    other = loader("test.h5", "bee")
    with pytest.raises(ValueError, match=REFUSED):
        model.predict(other, verbose=0)
    with pytest.raises(ValueError, match=REFUSED):
        predict_to_h5(model, other, tmp_path / "out.h5")
