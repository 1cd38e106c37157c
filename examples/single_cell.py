"""Cell types from sparse counts in an AnnData file. Only each batch is ever dense."""

import tempfile
from pathlib import Path

import anndata
import keras
import numpy as np
from scipy import sparse

from keras_h5seq import H5Array, H5Sequence

GENES, TYPES = 2000, np.array(["B cell", "T cell", "monocyte", "platelet"])


class Normalised(H5Sequence):
    def preprocess(self, batch, rng, training):
        counts, types = batch
        return np.log1p(100 * counts / counts.sum(axis=1, keepdims=True)), types


def sequence_cells(path):
    """They come sorted by type, as they often do, so the shuffle matters."""
    rng = np.random.default_rng(0)
    types = np.repeat(np.arange(4), [900, 1500, 500, 100])
    rates = 0.05 * rng.lognormal(0, 0.7, (4, GENES))
    cells = anndata.AnnData(sparse.csr_matrix(rng.poisson(rates[types]), dtype="f4"))
    cells.obs["cell_type"] = TYPES[types]
    cells.write_h5ad(path)
    return path


def main(folder):
    path = sequence_cells(folder / "cells.h5ad")
    types = H5Array(path, "obs", fields="cell_type").encode()
    train, validation = Normalised(path, "X", types).split(0.2, shuffle=True, stratify=types)

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(len(types.classes), "softmax")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(train, epochs=3, class_weight=train.class_weight(), verbose=0)
    print(f"validation accuracy: {model.evaluate(validation, verbose=0)[1]:.3f}")
    print("the last cell is a", types.classes[model.predict(validation, verbose=0)[-1].argmax()])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
