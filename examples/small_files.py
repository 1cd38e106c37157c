"""Thousands of files of one simulation each, read by worker processes into a 3-D network."""

import tempfile
from pathlib import Path

import h5py
import keras
import numpy as np

from keras_h5seq import H5Sequence


def simulate(folder, count):
    rng = np.random.default_rng(0)
    for number in range(count):
        epsilon = rng.normal(size=(8, 8, 8))
        with h5py.File(folder / f"run{number}.h5", "w") as file:
            file["epsilon"] = epsilon
            file["field"] = np.diff(epsilon, axis=0, prepend=0)


class WithChannel(H5Sequence):
    def preprocess(self, batch, rng, training):
        return tuple(volume[..., None] for volume in batch)


def main(folder):
    simulate(folder, 2000)
    runs = WithChannel(folder, "epsilon", "field", stack=True, workers=2, use_multiprocessing=True)
    print(runs)
    train, validation = runs.split(0.1)

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 8, 1)),
            keras.layers.Conv3D(4, 3, padding="same", activation="relu"),
            keras.layers.Conv3D(1, 1),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), "mse")
    model.fit(train, epochs=3, verbose=2)
    explained = 1 - model.evaluate(validation, verbose=0) / validation.targets().var()
    print(f"variance explained: {explained:.3f}")


if __name__ == "__main__":  # worker processes may import this file
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
