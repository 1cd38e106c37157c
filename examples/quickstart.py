"""Train a classifier from HDF5.

python examples/quickstart.py              scikit-learn's handwritten digits
python examples/quickstart.py FILE X Y     your own file: inputs X, integer or one-hot labels Y
"""

import sys
import tempfile
from pathlib import Path

import keras

from keras_h5seq import H5Sequence, write_h5


def train(path, x, y):
    data = H5Sequence(path, x, y, batch_size=64)
    print(data)
    train, validation = data.split(0.2, shuffle=True, stratify=True)
    stats, labels = train.stats(axis=None), data.targets()
    is_one_hot = labels.size > len(labels)

    model = keras.Sequential(
        [
            keras.Input(data[0][0].shape[1:]),
            keras.layers.Normalization(axis=None, mean=stats.mean, variance=stats.variance),
            keras.layers.Flatten(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(labels.shape[1] if is_one_hot else int(labels.max()) + 1, "softmax"),
        ]
    )
    loss = "categorical_crossentropy" if is_one_hot else "sparse_categorical_crossentropy"
    model.compile(keras.optimizers.Adam(0.005), loss, metrics=["accuracy"])
    model.fit(train, epochs=5, verbose=2)
    print(f"validation accuracy: {model.evaluate(validation, verbose=0)[1]:.3f}")


def train_on_digits():
    from sklearn.datasets import load_digits

    digits = load_digits()
    with tempfile.TemporaryDirectory() as folder:
        path = write_h5(
            Path(folder, "digits.h5"), {"images": digits.images, "labels": digits.target}
        )
        train(path, "images", "labels")


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    if len(sys.argv) == 1:
        train_on_digits()
    elif len(sys.argv) == 4:
        train(*sys.argv[1:])
    else:
        sys.exit(__doc__)
