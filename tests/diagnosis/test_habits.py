"""`check` on what people commonly do: pretrained inputs, plain splits, and notebooks."""

import io

import keras
import numpy as np
import pytest
from PIL import Image

from keras_h5seq import H5Sequence, check

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4))
SORTED = np.arange(300) // 30


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_what_resnet_needs_is_not_called_unscaled(data_format):
    pictures = RNG.integers(256, size=(50, 8, 8, 3)).astype("f4")
    if data_format == "channels_first":
        pictures = np.moveaxis(pictures, -1, 1)
    prepared = keras.applications.resnet50.preprocess_input(pictures.copy(), data_format)
    assert not check(H5Sequence(x=prepared)).problems
    for wrong in (pictures, prepared * 2):
        assert "unscaled" in check(H5Sequence(x=wrong)).problems[0]


@pytest.mark.parametrize("y", [SORTED, np.eye(10)[SORTED]], ids=["integers", "one-hot"])
def test_a_plain_split_of_sorted_labels_that_preprocess_makes_is_reported(y):
    data = H5Sequence(x=X, y=np.arange(len(X)))
    data.preprocess = lambda batch, rng, training: (batch[0], y[batch[1]])
    train, _ = data.split(0.25)
    for view in (train, train.resample("balanced")):
        (problem,) = check(view).problems
        assert "classes 8, 9 are in validation" in problem
        assert "stratify=True" in problem
    assert "classes 2, 3 are" in check(data.folds(5)[1][0]).problems[0]
    assert not check(data.split(0.25, stratify=True)[0]).problems
    assert not check(data.split(0.05)[0]).problems
    assert not check(data.subset(SORTED < 8)).problems


def test_the_plot_is_returned_for_a_notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    figure = check(H5Sequence(x=X, y=SORTED)).plot()
    assert any(axes.get_title() == "Class counts of y" for axes in figure.axes)
    assert Image.open(io.BytesIO(figure._repr_png_())).format == "PNG"
    assert not list(tmp_path.iterdir())
