"""Epochs of `fit` on workers, against arrays and against torch's DataLoader."""

import json
import multiprocessing
import statistics
import sys
import time
import warnings
from importlib.util import find_spec
from pathlib import Path

import keras
import numpy as np

from benchmarks.reading import pictures, write
from benchmarks.samples import Samples
from benchmarks.timing import Result
from benchmarks.training import on_each_backend
from keras_h5seq import H5Sequence

BATCH = 64
FIXED = {
    "no workers": {},
    "2 threads": {"workers": 2},
    "2 processes": {"workers": 2, "use_multiprocessing": True},
}
# Forked beside TensorFlow, the workers of a DataLoader crash.
LASTING = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"}
DATALOADER = "DataLoader, 2 workers"


class Cast(H5Sequence):
    def preprocess(self, batch, rng, training):
        return batch[0].astype("f4"), batch[1]


class Heavy(H5Sequence):
    def preprocess(self, batch, rng, training):
        x, y = batch
        total = sum(value * value for value in x.ravel()[:400_000].tolist())
        return x.astype("f4") / total**0.5, y


class Costly(H5Sequence):
    """Computes for 15 ms a batch, outside the GIL as NumPy and decoders do."""

    def preprocess(self, batch, rng, training):
        until, values = time.thread_time() + 0.015, np.ones(200_000)
        while time.thread_time() < until:
            np.sin(values, out=values)
        return batch[0].astype("f4"), batch[1]


class Clock(keras.callbacks.Callback):
    def __init__(self):
        self.times = []

    def on_epoch_begin(self, epoch, logs=None):
        self.began = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.times.append(time.perf_counter() - self.began)


def rates_of(contenders, x, callbacks=(), rounds=3, epochs=5):
    """Median rows per second, leaving out the first epoch of each `fit`."""
    corner = keras.layers.Lambda(lambda images: images[:, 0, 0])
    model = keras.Sequential([keras.Input(x.shape[1:]), corner, keras.layers.Dense(10, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, data in contenders.items():
            multiprocessing.set_start_method("spawn" if "spawned" in name else "fork", force=True)
            clock = Clock()
            model.fit(
                *data, batch_size=BATCH, epochs=epochs, callbacks=[clock, *callbacks], verbose=0
            )
            times[name] += clock.times[1:]
    return {name: len(x) / statistics.median(each) for name, each in times.items()}


def measure(folder, scale):
    x, y = pictures(max(4 * BATCH, int(4096 * scale)), 112, 112, 3)
    path, turns = (
        write(folder / "images.h5", x, y),
        {} if scale == 1 else {"rounds": 1, "epochs": 2},
    )
    packed = write(folder / "gzip.h5", x, y, chunks=(1, *x.shape[1:]), compression="gzip")

    def loaders(kind, path, **options):
        settings = {**FIXED, "auto": {"workers": "auto"}}
        return {
            name: [kind(path, "x", "y", batch_size=BATCH, **workers, **options)]
            for name, workers in settings.items()
        }

    light = {"arrays": [x.astype("f4"), y], **loaders(Cast, path)}
    if scale == 1:
        light["2 processes, spawned"] = loaders(Cast, path)["2 processes"]
    if find_spec("torch"):
        from torch.utils.data import DataLoader

        samples = Samples([path], len(x), dtype="f4")
        light[DATALOADER] = [DataLoader(samples, BATCH, True, **LASTING)]
    yield "images", rates_of(light, x, **turns)
    turns = turns or {"rounds": 2, "epochs": 3}
    yield "Python-heavy preprocess", rates_of(loaders(Heavy, path), x, **turns)
    yield "gzip rows", rates_of(loaders(Cast, packed, cache=False), x, **turns)
    # Small images, so that the step is all waiting.
    x = x[:, :16, :16]
    costly = {"arrays": [x.astype("f4"), y], **loaders(Costly, write(folder / "small.h5", x, y))}
    del costly["no workers"]
    wait = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: time.sleep(0.02))
    yield "a step of 20 ms, a batch of 15", rates_of(costly, x, [wait], **turns)


def workers(folder, scale):
    for backend, cases in on_each_backend(__name__, folder, scale):
        for case, rates in cases.items():
            best = max(rates[name] for name in FIXED if name in rates)
            others = {name: rates[name] for name in ("arrays", DATALOADER) if name in rates}
            for name in [name for name in rates if name not in others]:
                if name == "auto":
                    rivals, targets = (
                        {"the best fixed choice": best},
                        {"the best fixed choice": 1 / 1.2},
                    )
                elif case != "images":
                    rivals, targets = others, {"arrays": 1 / 1.05}
                else:
                    rivals = others
                    targets = {"arrays": 1 / 2, DATALOADER: 1 / 0.3} if "processes" in name else {}
                    targets = {"arrays": 1 / 2.5} if "threads" in name else targets
                yield Result(
                    f"{backend}, {case}, {name}", {"loader": rates[name], **rivals}, targets
                )


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # that JAX dislikes forks, and that DataLoader shuffles itself
    print(json.dumps(dict(measure(Path(sys.argv[1]), float(sys.argv[2])))))
