"""Inputs and labels in separate files, with rare positives, and a loss that starts in the hundreds.

The pipeline is not to blame: `check` finds that the inputs were never scaled.
"""

import tempfile
from pathlib import Path

import keras
import numpy as np

from keras_h5seq import H5Array, H5Sequence, check, write_h5


def write_part(folder, part, count, rng):
    y = (rng.random(count) < 0.07).astype("int8")
    x = rng.standard_normal((count, 64), "float32")
    x[:, :16] += y[:, None]
    write_h5(folder / f"X_{part}.hdf5", {"data": 2000 + 500 * x})
    write_h5(folder / f"Y_{part}.hdf5", {"data": y})


class Scaled(H5Sequence):
    def __init__(self, stats, **options):
        super().__init__(**options)
        self.mean, self.deviation = stats.mean, np.sqrt(stats.variance)

    def preprocess(self, batch, rng, training):
        x, y = batch
        return (x - self.mean) / self.deviation, y


def new_model():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.compile("adam", "binary_crossentropy", metrics=[keras.metrics.Recall(name="recall")])
    return model


def main(folder):
    rng, sources = np.random.default_rng(0), {}
    for part, count in {"learn": 200_000, "val": 20_000, "test": 20_000}.items():
        write_part(folder, part, count, rng)
        x, y = H5Array(folder / f"X_{part}.hdf5"), H5Array(folder / f"Y_{part}.hdf5")
        sources[part] = {"x": x, "y": y, "batch_size": 512}

    raw, model = H5Sequence(**sources["learn"]), new_model()
    print(check(raw, model))
    weights = raw.class_weight()
    history = model.fit(raw, class_weight=weights, verbose=0).history
    print(f"loss when unscaled: {history['loss'][0]:.2f}")

    stats, model = raw.stats(), new_model()
    learn, val, test = (Scaled(stats, **options) for options in sources.values())
    history = model.fit(
        learn, validation_data=val, class_weight=weights, epochs=2, verbose=2
    ).history
    print(f"loss when scaled: {history['loss'][0]:.2f}")
    print(f"test recall: {model.evaluate(test, verbose=0)[1]:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
