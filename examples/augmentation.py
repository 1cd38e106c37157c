"""A subclass that scales always and augments in training. Its tests: test_augmentation.py."""

import tempfile
from pathlib import Path

import keras
import numpy as np

from keras_h5seq import H5Sequence, write_h5


class Mirrored(H5Sequence):
    """Byte images scaled to [0, 1]; in training, about half are mirrored left to right."""

    def preprocess(self, batch, rng, training):
        images, labels = batch
        if training:
            chosen = rng.random(len(images)) < 0.5
            images[chosen] = images[chosen, :, ::-1]
        return images / 255, labels


def main(folder):
    # The label is the height of a dot. It is on the left in training, on the right in validation.
    rng = np.random.default_rng(0)
    labels = rng.integers(8, size=2000)
    images = rng.integers(60, size=(2000, 8, 8), dtype="uint8")
    images[np.arange(2000), labels, np.repeat([1, 6], [1600, 400])] = 255
    path = write_h5(folder / "dots.h5", {"images": images, "labels": labels})
    train, validation = Mirrored(path, "images", "labels", workers=2).split(0.2)

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(8, "softmax")])
    model.compile(
        keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    model.fit(train, epochs=3, verbose=2)
    print(f"validation accuracy: {model.evaluate(validation, verbose=0)[1]:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
