"""Subclasses that keep the habits of a hand-written generator work, or are told what to change."""

import keras
import numpy as np
import pytest
from models import assert_same_weights, classifier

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
    with pytest.raises(ValueError, match=SHORT):
        loader.targets()
    assert_loader_contract(Floored(x=X, y=Y, batch_size=10))


@pytest.mark.keras
def test_a_len_that_rounds_down_is_refused_in_scoring(tmp_path):
    loader = Floored(x=X, y=Y, batch_size=8)
    model = classifier()
    model.fit(loader, verbose=0)
    for score in (model.predict, model.evaluate):
        with pytest.raises(ValueError, match=SHORT):
            score(loader, verbose=0)
    with pytest.raises(ValueError, match=SHORT):
        model.fit(loader, validation_data=loader, verbose=0)
    assert loader.epoch == 1
    assert len(model.predict(loader, batch_size=10, verbose=0)) == 50
    assert len(model.predict(loader, steps=2, verbose=0)) == 16
    with pytest.raises(ValueError, match=SHORT):
        predict_to_h5(model, loader, tmp_path / "out.h5")
    assert len(model.predict(loader.ordered(drop_remainder=True), verbose=0)) == 48


@pytest.mark.parametrize(
    ("name", "remedy"), [("training", "ordered"), ("num_samples", "subset"), ("timings", "")]
)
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


@pytest.mark.keras
def test_settings_from_before_super_init_hold():
    class Early(H5Sequence):
        def __init__(self, **options):
            self.shuffle = False
            self.batch_size = 8
            self.seed = 3
            super().__init__(x=X, y=Y, **options)

    class OnTheClass(H5Sequence):
        shuffle = False
        batch_size = 8
        seed = 3

    expected = classifier()
    expected.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    for loader in (Early(), OnTheClass(x=X, y=Y)):
        assert (loader.shuffle, loader.batch_size, loader.get_state()["seed"]) == (False, 8, 3)
        model = classifier()
        model.fit(loader, verbose=0)
        assert_same_weights(model, expected)
    overruled = Early(shuffle=True, batch_size=32, seed=0)
    assert (overruled.shuffle, overruled.batch_size, overruled.seed) == (True, 32, 0)
    np.testing.assert_array_equal(overruled[0][0], H5Sequence(x=X)[0][0])


def test_a_seed_of_none_may_be_set():
    loader = H5Sequence(x=X)
    loader.seed = None
    np.testing.assert_array_equal(loader[0][0], H5Sequence(x=X, seed=loader.seed)[0][0])
    with pytest.raises(ValueError, match="seed=None"):
        loader.shard(0, 2)


@pytest.mark.keras
def test_the_contract_allows_a_kept_layer_unless_it_draws():
    class Layered(H5Sequence):
        def preprocess(self, batch, rng, training):
            return (keras.ops.convert_to_numpy(self.layer(batch[0], training=training)),)

    loader = Layered(x=X)
    loader.layer = keras.layers.Rescaling(2)
    assert_loader_contract(loader)
    loader.layer = keras.layers.GaussianNoise(1, seed=0)
    with pytest.raises(AssertionError, match="changed state: self.layer"):
        assert_loader_contract(loader)
