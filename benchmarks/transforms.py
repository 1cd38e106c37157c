"""Lazy methods against the same work in `preprocess`, and `lookup` on many names."""

import numpy as np
import pandas as pd

from benchmarks.contenders import iterating
from benchmarks.timing import Result, race, seconds
from keras_h5seq import H5Array, H5Sequence, write_h5


class Preprocessed(H5Sequence):
    def preprocess(self, batch, rng, training):
        return (batch[0].transpose(0, 2, 3, 1).astype("float32") / 255,)


def transforms(folder, scale):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(int(20_000 * scale), 3, 32, 32), dtype="u1")
    stored = H5Array(write_h5(folder / "images.h5", {"x": images}))
    shaped = stored.transpose(0, 2, 3, 1).astype("float32") / 255
    loaders = {"loader": H5Sequence(x=shaped), "preprocess": Preprocessed(x=stored)}
    rates = race({name: iterating(each) for name, each in loaders.items()})
    yield Result("transpose, cast and scale", rates, {"preprocess": 1})

    names = np.array([f"trace_{n:07}" for n in range(int(10**6 * scale))])
    labels = H5Array(write_h5(folder / "names.h5", {"name": names.astype("S")}))
    table = pd.Series(rng.random(len(names)), rng.permutation(names))
    yield f"lookup of {len(names):,} names: {seconds(labels.lookup, table):.2f} s, target under 2"
