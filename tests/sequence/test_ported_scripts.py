"""Five ordinary Keras scripts, whose lines for loading, splitting and `fit` alone are swapped."""

import tracemalloc

import h5py
import keras
import numpy as np
import pytest
from keras import layers
from numpy.lib.stride_tricks import sliding_window_view

from keras_h5seq import H5Array, H5Sequence

BATCH_SIZE = 64


def table(load, fit):
    x = load("table")
    y = load("label")
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    counts = np.bincount(y)
    class_weight = dict(enumerate(len(y) / (len(counts) * counts)))
    model = keras.Sequential([keras.Input(x.shape[1:]), layers.Dense(y.max() + 1, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    fit(model, x, y, class_weight=class_weight)
    return model


def images(load, fit):
    x = load("image").astype("float32") / 255
    x = np.expand_dims(x, -1)
    y = load("label")
    stack = [layers.AveragePooling2D(8), layers.Conv2D(2, 3), layers.Flatten()]
    model = keras.Sequential([keras.Input(x.shape[1:]), *stack, layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    fit(model, x, y)
    return model


def denoiser(load, fit):
    clean = load("table")
    clean = clean / np.abs(clean).max()
    noisy = np.clip(clean + 0.1 * load("noise"), -1, 1)
    stack = [layers.Dense(4, "tanh"), layers.Dense(clean.shape[1])]
    model = keras.Sequential([keras.Input(noisy.shape[1:]), *stack])
    model.compile("sgd", "mse")
    fit(model, noisy, clean)
    return model


def forecaster(load, fit):
    series = np.log1p(np.abs(load("table")))
    series -= series.mean(axis=0)
    windows = sliding_window_view(series, 4, axis=0).swapaxes(1, 2)
    past = windows[:, :-1]
    future = windows[:, -1, :2]
    model = keras.Sequential([keras.Input(past.shape[1:]), layers.Flatten(), layers.Dense(2)])
    model.compile(keras.optimizers.SGD(1e-3), "mse")
    fit(model, past, future)
    return model


def several(load, fit):
    numbers = load("table")
    pixels = load("image")
    x = {"pixels": pixels.reshape(len(pixels), -1) / 255, "numbers": numbers[:, [0, 3]]}
    y = {"is_first": (load("label") == 0).astype("float32"), "size": numbers[:, 4:60].sum(axis=1)}
    inputs = {name: keras.Input(values.shape[1:], name=name) for name, values in x.items()}
    joined = layers.Concatenate()(list(inputs.values()))
    outputs = {"is_first": layers.Dense(1, "sigmoid")(joined), "size": layers.Dense(1)(joined)}
    model = keras.Model(inputs, outputs)
    model.compile(keras.optimizers.SGD(1e-4), {"is_first": "binary_crossentropy", "size": "mae"})
    fit(model, x, y)
    return model


# The datasets that each script trains on.
SCRIPTS = {
    table: ["table"],
    images: ["image"],
    denoiser: ["table", "noise"],
    forecaster: ["table"],
    several: ["table", "image"],
}


def write_data(path, repeats):
    """500 rows, so many times over. Each row of the three large datasets takes 4 KB."""
    rng = np.random.default_rng(0)
    block = {
        "table": rng.normal(3, 2, (500, 1024)).astype("f4"),
        "noise": rng.normal(size=(500, 1024)).astype("f4"),
        "image": rng.integers(256, size=(500, 64, 64), dtype="u1"),
        "label": rng.choice(3, 500, p=[0.7, 0.2, 0.1]),
    }
    with h5py.File(path, "w") as file:
        for key, values in block.items():
            dataset = file.create_dataset(key, (500 * repeats, *values.shape[1:]), values.dtype)
            for start in range(0, len(dataset), 500):
                dataset[start : start + 500] = values
    return path


def run_from_disk(script, path):
    """The trained model, and the rows that it had, in their order."""
    rows = []

    def fit(model, x, y, **options):
        train, validation = H5Sequence(x, y).split(0.2)
        model.fit(train, validation_data=validation, batch_size=BATCH_SIZE, verbose=0, **options)
        train.epoch = 0
        rows.extend(map(train.rows, range(len(train))))

    keras.utils.set_random_seed(0)
    model = script(lambda key: H5Array(path, key), fit)
    return model, np.concatenate(rows)


@pytest.mark.keras
@pytest.mark.parametrize("script", SCRIPTS)
def test_it_gives_the_weights_of_arrays(tmp_path, script):
    path = write_data(tmp_path / "data.h5", repeats=1)
    model, rows = run_from_disk(script, path)

    def fit(model, x, y, **options):
        x, y = keras.tree.map_structure(lambda values: values[rows], (x, y))
        model.fit(x, y, batch_size=BATCH_SIZE, shuffle=False, verbose=0, **options)

    keras.utils.set_random_seed(0)
    with h5py.File(path) as file:
        expected = script(lambda key: file[key][:], fit)
    # NumPy takes the means of float32 less exactly, so the last digits differ.
    tolerance = 1e-5 if script in (table, forecaster) else 0
    for actual, weights in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(actual, weights, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = write_data(tmp_path_factory.mktemp("large") / "data.h5", repeats=200)
    yield path
    path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_it_allocates_under_a_tenth_of_its_data(tmp_path, large, limit, script):
    limit(cores=2)
    run_from_disk(script, write_data(tmp_path / "small.h5", repeats=1))  # Keras imports on demand
    tracemalloc.start()
    try:
        run_from_disk(script, large)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < sum(H5Array(large, key).nbytes for key in SCRIPTS[script]) / 10
