"""Windows over one features-by-time matrix whose last row holds labels from 1 to 3.

Labels change slowly, so windows read in order give batches of one class, and the model learns
little. Arrays hide this, because `fit` shuffles their rows. So does the loader.
"""

import tempfile
from pathlib import Path

import keras
import numpy as np

from keras_h5seq import H5Array, H5Sequence, write_h5

FEATURES, LENGTH = 8, 20


class FromZero(H5Sequence):
    def preprocess(self, batch, rng, training):
        x, y = batch
        return x, y - 1


def windows_of(path, **options):
    x = H5Array(path, "raw", axis=1, select=np.s_[:FEATURES]).windows(LENGTH)
    y = H5Array(path, "raw", axis=1, select=-1).windows(LENGTH, steps=-1)
    return FromZero(x=x, y=y, batch_size=64, **options)


def accuracy(validation, *data, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((LENGTH, FEATURES)),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.Conv1D(8, 3, activation="relu"),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(3, "softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    model.fit(*data, epochs=2, verbose=0, **options)
    return model.evaluate(validation, verbose=0)[1]


def main(folder):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.tile([1, 2, 3], 4), 2000)
    features = rng.normal(size=(FEATURES, len(labels))) + 0.7 * np.eye(FEATURES)[:, labels]
    path = write_h5(folder / "book.h5", {"raw": np.vstack([features, labels])})

    train, validation = windows_of(path).split(0.25)
    x = np.concatenate([x for x, _ in train.ordered()])
    in_order, _ = windows_of(path, shuffle=False).split(0.25)
    print(f"arrays: {accuracy(validation, x, train.targets(), batch_size=64):.3f}")
    print(f"unshuffled: {accuracy(validation, in_order, shuffle=False):.3f}")
    print(f"loader: {accuracy(validation, train):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
