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
