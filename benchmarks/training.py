"""Whole `fit` epochs. Each backend runs in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import keras
import numpy as np

from benchmarks.data import table, write
from benchmarks.timing import Result, seconds
from keras_h5seq import H5Sequence

BATCH = 128


class InMemory(keras.utils.PyDataset):
    """The least that a PyDataset with a full shuffle can do."""

    def __init__(self, x, y, batch_size=BATCH):
        super().__init__()
        self.batch_size = batch_size
        self.x, self.y = x, y
        self.on_epoch_end()

    def __len__(self):
        return -(-len(self.x) // self.batch_size)

    def __getitem__(self, index):
        start = index * self.batch_size
        rows = self.order[start : start + self.batch_size]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        self.order = np.random.default_rng().permutation(len(self.x))


def tiny_model(width):
    model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(10, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def epoch_rates(model, count, datasets, rounds):
    """The median rows per second of `fit` on each set of arguments, after a turn to warm up."""
    turns = [
        [seconds(model.fit, *data, batch_size=BATCH, verbose=0) for data in datasets.values()]
        for _ in range(1 + rounds)
    ]
    medians = map(statistics.median, zip(*turns[1:], strict=True))
    return {name: count / median for name, median in zip(datasets, medians, strict=True)}


def installed_backends():
    wanted = os.environ.get("H5SEQ_BACKENDS", "tensorflow,jax,torch").split(",")
    return list(filter(find_spec, wanted))


def on_each_backend(module, *arguments):
    """Each backend's name, and the JSON that `module` prints on it."""
    for backend in installed_backends():
        command = [sys.executable, "-m", module, *map(str, arguments)]
        env = {**os.environ, "KERAS_BACKEND": backend}
        output = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout
        yield backend, json.loads(output)


def fit(folder, scale):
    for backend, rates in on_each_backend(__name__, folder, scale):
        yield Result(f"fit epoch, {backend}", rates, {"PyDataset in RAM": 1 / 1.1})


if __name__ == "__main__":
    x, y = table(int(100_000 * float(sys.argv[2])), 768)
    path = write(Path(sys.argv[1]) / "fit.h5", x, y)
    datasets = {
        "loader": [H5Sequence(path, "x", "y", batch_size=BATCH)],
        "PyDataset in RAM": [InMemory(x, y)],
        "plain arrays": [x, y],
    }
    print(json.dumps(epoch_rates(tiny_model(768), len(x), datasets, rounds=15)))
