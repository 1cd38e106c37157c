"""A generator of torch or TensorFlow that is kept on a loader never repeats its draws."""

import sys

import keras
import numpy as np
import pytest

from keras_h5seq import H5Sequence

pytestmark = [
    pytest.mark.keras,
    pytest.mark.skipif(keras.config.backend() == "jax", reason="JAX has no such generator"),
]
PROCESSES = {"batch_size": 1, "workers": 2, "use_multiprocessing": True}


def generator_from(seed):
    if keras.config.backend() == "torch":
        return sys.modules["torch"].Generator().manual_seed(seed)
    return sys.modules["tensorflow"].random.Generator.from_seed(seed)


def draw_from(generator):
    if keras.config.backend() == "torch":
        return sys.modules["torch"].rand(1, generator=generator).numpy()
    return generator.uniform([1]).numpy()


class Noisy(H5Sequence):
    def preprocess(self, batch, rng, training):
        return (draw_from(self.generators["noise"]),)


def test_a_kept_generator_sends_the_work_to_threads():
    with Noisy(x=np.zeros(8), **PROCESSES) as loader:
        loader.generators = {"noise": generator_from(0)}
        with pytest.warns(UserWarning, match="Generator.* would repeat the same draws"):
            draws = [x.item() for batches in loader.epochs(2) for (x,) in batches]
    assert len(set(draws)) == 16


def test_a_generator_that_is_not_drawn_from_leaves_the_processes():
    class Plain(H5Sequence):
        def preprocess(self, batch, rng, training):
            return batch

    with Plain(x=np.arange(8), shuffle=False, **PROCESSES) as loader:
        loader.generator = generator_from(0)
        assert [x.item() for (x,) in loader] == list(range(8))  # a warning would fail the test
