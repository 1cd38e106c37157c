"""Audio features without TFRecords: no feature descriptions, no parsing, no reshaping.

HDF5 keeps each dataset's shape and dtype, so what goes into `write_h5` comes out as it was.
"""

import tempfile
from pathlib import Path

import keras
import numpy as np

from keras_h5seq import H5Sequence, write_h5


def clips(count):
    """Stands in for feature extraction: 50 frames of 50 float64 bands, louder in the label's."""
    rng = np.random.default_rng(0)
    for label in np.sort(rng.integers(5, size=count)):
        features = rng.normal(size=(50, 50))
        features[:, 10 * label : 10 * label + 10] += 0.3
        yield {"features": features, "label": label}


def main(folder):
    path = write_h5(folder / "audio.h5", clips(2000))
    train, validation = H5Sequence(path, "features", "label").split(0.2, stratify=True)

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.layers.Conv1D(16, 3, activation="relu"),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(5, "softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    model.fit(train, epochs=3, verbose=2)
    print(f"validation accuracy: {model.evaluate(validation, verbose=0)[1]:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
