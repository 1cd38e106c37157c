"""A million-row table over several pandas HDF files learns as it does from arrays.

Both learning curves go to the file named on the command line, or to curves.png.
"""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.datasets import make_classification

from keras_h5seq import H5Array, H5Sequence

FEATURES = ["a", "b", "c", "d", "e"]


def curve(*data, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((5,)),
            keras.layers.BatchNormalization(),
            keras.layers.Dense(10, activation="relu"),
            keras.layers.Dense(1, activation="sigmoid"),
        ]
    )
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    return model.fit(*data, epochs=10, verbose=0, **options).history["accuracy"]


def main(folder, picture):
    x, y = make_classification(1_000_000, n_features=5, n_classes=2, random_state=42)
    table = pd.DataFrame(x, columns=FEATURES).assign(label=y)
    for number, rows in enumerate(np.array_split(np.arange(len(table)), 5)):
        table.iloc[rows].to_hdf(folder / f"part{number}.h5", key="data")

    loader = H5Sequence(
        x=H5Array(folder, fields=FEATURES), y=H5Array(folder, fields="label"), batch_size=10_000
    )
    curves = {"arrays": curve(x, y, batch_size=10_000), "loader": curve(loader)}

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, 11), curves["arrays"], color="#bbbbbb", linewidth=6, label="NumPy arrays")
    axes.plot(range(1, 11), curves["loader"], "o-", color="#1b6ca8", label="H5Sequence on 5 files")
    axes.set(xlabel="epoch", ylabel="training accuracy")
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=110)
    for name, accuracies in curves.items():
        print(f"{name}: {accuracies[-1]:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), sys.argv[1] if len(sys.argv) > 1 else "curves.png")
