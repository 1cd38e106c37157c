"""On the CPU, a compiled JAX step takes NumPy batches, and all else gets JAX's arrays."""

import contextlib

import keras
import numpy as np
import pytest
from helpers import write
from models import KERAS, assert_same_weights, classifier

from keras_h5seq import H5Sequence

if keras.config.backend() != "jax" or KERAS != (3, 16):
    pytest.skip("only JAX under Keras 3.16 is fed in this way", allow_module_level=True)

import jax

pytestmark = pytest.mark.keras

RNG = np.random.default_rng(0)
X = RNG.normal(size=(283, 4)).astype("float32")
Y = RNG.integers(3, size=283)


@pytest.fixture
def loader(tmp_path):
    return H5Sequence(write(tmp_path / "data.h5", x=X, y=Y), "x", "y", shuffle=False)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator needs its copy")
def test_a_compiled_step_needs_no_device_put_and_gives_the_results_of_arrays(loader, monkeypatch):
    on_arrays = classifier()
    on_arrays.fit(X, Y, epochs=2, shuffle=False, verbose=0)
    expected_scores = on_arrays.evaluate(X, Y, verbose=0)
    expected_predictions = on_arrays.predict(X, verbose=0)
    model = classifier()
    model.fit(loader, verbose=0)

    monkeypatch.delattr(jax, "device_put")
    model.fit(loader, verbose=0)

    assert_same_weights(model, on_arrays)
    assert model.evaluate(loader, verbose=0) == expected_scores
    np.testing.assert_array_equal(model.predict(loader, verbose=0), expected_predictions)


class UsesJaxMethods(keras.Sequential):
    def test_step(self, state, data):
        x, y = data
        return super().test_step(state, (x.at[:, 0].set(0), y))


class UsesJaxMethodsOutsideTheStep(keras.Sequential):
    def make_test_function(self, force=False):
        super().make_test_function(force=True)
        compiled = self.test_function

        def test_function(state, batches):
            return compiled(state, ((x.at[:, 0].set(0), y) for x, y in batches))

        self.test_function = test_function


@pytest.mark.parametrize(
    ("kind", "options", "context"),
    [
        (UsesJaxMethods, {"run_eagerly": True}, contextlib.nullcontext),
        (UsesJaxMethods, {"jit_compile": False}, contextlib.nullcontext),
        (UsesJaxMethods, {}, jax.disable_jit),
        (UsesJaxMethodsOutsideTheStep, {}, contextlib.nullcontext),
    ],
)
def test_code_that_is_not_compiled_gets_jax_arrays(loader, kind, options, context):
    model = kind([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    model.compile(loss="sparse_categorical_crossentropy", **options)
    with context():
        assert model.evaluate(loader, verbose=0) == model.evaluate(X, Y, verbose=0)


def test_a_model_is_built_for_the_types_that_arrays_give():
    def types_seen(*data):
        types = []

        class Cast(keras.Model):
            def call(self, x):
                types.append(x.dtype)
                return keras.ops.cast(x, "float32")

        def loss(y, predicted):
            types.append(y.dtype)
            return predicted

        model = Cast()
        model.compile(loss=loss)
        model.evaluate(*data, verbose=0)
        return types

    assert types_seen(H5Sequence(Y, Y)) == types_seen(Y, Y)


def test_large_integers_stay_whole_if_keras_is_set_to_keep_them():
    values = np.arange(40, dtype="int64")[:, None] + 2**40
    keras.config.set_x64_mode("explicit_x64")
    try:
        inputs = keras.Input((1,), dtype="int64")
        model = keras.Model(inputs, keras.layers.Identity()(inputs))
        predictions = model.predict(H5Sequence(x=values), verbose=0)
    finally:
        jax.config.update("jax_explicit_x64_dtypes", "warn")
        keras.config.set_x64_mode("off")
    np.testing.assert_array_equal(predictions, values)
