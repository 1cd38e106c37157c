"""Clips of differing length, a dataset each, with the speaker in an attribute.

The mask keeps padding out of the average, and buckets keep most of it out of the batches.
"""

import tempfile
from pathlib import Path

import h5py
import keras
import numpy as np

from keras_h5seq import H5Array, H5Sequence

BANDS, SPEAKERS = 12, ["low", "middle", "high"]


def record(path):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(900):
            speaker, length = rng.integers(3), 8 + int(rng.lognormal(3, 0.7))
            voice = np.arange(BANDS) // 4 == speaker
            file[f"clips/{number}"] = rng.normal(0.5 * voice, size=(length, BANDS))
            file[f"clips/{number}"].attrs["speaker"] = SPEAKERS[speaker]
    return path


def build_model():
    frames, mask = keras.Input((None, BANDS)), keras.Input((None,), dtype="bool")
    features = keras.layers.Dense(16, "relu")(frames)
    average = keras.layers.GlobalAveragePooling1D()(features, mask=mask)
    model = keras.Model((frames, mask), keras.layers.Dense(3, "softmax")(average))
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["acc"])
    return model


def main(folder):
    clips = H5Array(record(folder / "speech.h5"), "clips/*", stack=True, ragged=True)
    padded = clips.pad()
    data = H5Sequence(x=(padded, padded.mask()), y=clips.attr("speaker").encode())
    train, validation = data.split(0.2, stratify=True)
    for name, view in (("without", train), ("with", train.bucket(4))):
        real = np.concatenate([mask.ravel() for (_, mask), _ in view]).mean()
        print(f"padding {name} buckets: {1 - real:.2f}")

    keras.utils.set_random_seed(0)
    model = build_model()
    model.fit(train.bucket(4), epochs=4, verbose=0)
    print(f"validation accuracy: {model.evaluate(validation, verbose=0)[1]:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
