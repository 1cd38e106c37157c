"""Subclasses that keep the habits of a hand-written generator work, or are told what to change."""

import numpy as np
import pytest
from models import classifier

from keras_h5seq import H5Sequence, predict_to_h5
from keras_h5seq.testing import assert_loader_contract, assert_matches_arrays

X = np.random.default_rng(0).normal(size=(50, 4)).astype("f4")
Y = np.arange(50) % 3
SHORT = "Floored.__len__ gives 6 batches.* last 2 rows"


class Floored(H5Sequence):
    def __len__(self):
        return self.num_samples // self.batch_size

    def preprocess(self, batch, rng, training):
        return batch


def test_a_len_that_rounds_down_fails_the_contract():
    loader = Floored(x=X, y=Y, batch_size=8)
    with pytest.raises(AssertionError, match=SHORT):
        assert_loader_contract(loader)
    with pytest.raises(AssertionError, match=SHORT):
        assert_matches_arrays(loader, X, Y)
    with pytest.warns(UserWarning, match=SHORT):
        loader.targets()
    assert_loader_contract(Floored(x=X, y=Y, batch_size=10))


@pytest.mark.keras
def test_a_len_that_rounds_down_is_warned_of_in_scoring(tmp_path):
    loader = Floored(x=X, y=Y, batch_size=8)
    model = classifier()
    model.fit(loader, verbose=0)
    for score in (model.predict, model.evaluate):
        with pytest.warns(UserWarning, match=SHORT):
            score(loader, verbose=0)
    with pytest.raises(ValueError, match=SHORT):
        predict_to_h5(model, loader, tmp_path / "out.h5")
    assert len(model.predict(loader.ordered(drop_remainder=True), verbose=0)) == 48


@pytest.mark.parametrize(("name", "remedy"), [("training", "ordered"), ("num_samples", "subset")])
def test_setting_what_the_loader_owns_says_what_to_do(name, remedy):
    class Own(H5Sequence):
        def __init__(self):
            setattr(self, name, 1)
            super().__init__(x=X)

    with pytest.raises(AttributeError, match=f"`{name}` cannot be set.*another name.*{remedy}"):
        Own()


def test_a_subclass_with_its_own_arguments_is_pointed_to_h5_file(h5_loader, h5_file):
    class Own(H5Sequence):
        def __init__(self, path):
            super().__init__(path, "images", "labels")

    with pytest.raises(TypeError, match=r"Own\(file, 'x', 'y'\).*Own\(h5_file\("):
        h5_loader(X, Y, cls=Own)
    assert_matches_arrays(Own(h5_file(images=X, labels=Y)), X, Y)
