"""Epochs of `fit` on workers, against arrays and against torch's DataLoader."""

import dataclasses
import json
import multiprocessing
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import keras
import numpy as np

from benchmarks.data import load, pictures, write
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


def cast(self, batch, rng, training):
    return batch[0].astype("f4"), batch[1]


def heavy_python(self, batch, rng, training):
    x, y = batch
    total = sum(value * value for value in x.ravel()[:400_000].tolist())
    return x.astype("f4") / total**0.5, y


def heavy_numpy(self, batch, rng, training):
    """Computes for 15 ms a batch, outside the GIL as NumPy and decoders do."""
    until = time.thread_time() + 0.015
    values = np.ones(200_000)
    while time.thread_time() < until:
        np.sin(values, out=values)
    return batch[0].astype("f4"), batch[1]


@dataclasses.dataclass(frozen=True)
class Job:
    """Images in a file, what is done to each batch, and how long each training step waits."""

    name: str
    path: Path
    preprocess: Callable
    step_seconds: float = 0

    def loader(self, **workers):
        subclass = type("Preprocessing", (H5Sequence,), {"preprocess": self.preprocess})
        return subclass(self.path, "x", "y", batch_size=BATCH, cache=False, **workers)


def jobs(folder, scale):
    x, y = pictures(max(4 * BATCH, int(4096 * scale)), 112, 112, 3)
    plain = write(folder / "images.h5", x, y)
    packed = write(folder / "gzip.h5", x, y, chunks=(1, *x.shape[1:]), compression="gzip")
    # Small images, so that the step is all waiting.
    small = x[:, :16, :16]
    small_path = write(folder / "small.h5", small, y)
    return [
        Job("images", plain, cast),
        Job("Python-heavy `preprocess`", plain, heavy_python),
        Job("gzip rows", packed, cast),
        Job("a step of 20 ms and a batch of 15", small_path, heavy_numpy, 0.02),
    ]


class Clock(keras.callbacks.Callback):
    def __init__(self):
        self.times = []

    def on_epoch_begin(self, epoch, logs=None):
        self.began = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.times.append(time.perf_counter() - self.began)


def trainer_for(job):
    """A function that fits a model that does almost nothing, and returns each epoch's seconds."""
    corner = keras.layers.Lambda(lambda images: images[:, 0, 0])
    layers = [corner, keras.layers.Dense(10, "softmax")]
    model = keras.Sequential(layers)
    model.compile("sgd", "sparse_categorical_crossentropy")

    def wait(batch, logs):
        time.sleep(job.step_seconds)

    waits = [keras.callbacks.LambdaCallback(on_train_batch_end=wait)] if job.step_seconds else []

    def train(*data, **options):
        clock = Clock()
        model.fit(*data, batch_size=BATCH, callbacks=[clock, *waits], verbose=0, **options)
        return clock.times

    return train


def rates_of(contenders, job, count, rounds, epochs):
    """Median rows per second, leaving out the first epoch of each `fit`."""
    train = trainer_for(job)
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, data in contenders.items():
            multiprocessing.set_start_method("spawn" if "spawned" in name else "fork", force=True)
            times[name] += train(*data, epochs=epochs)[1:]
    return {name: count / statistics.median(taken) for name, taken in times.items()}


def measure(folder, scale):
    images, *_, waiting = jobs(folder, scale)
    turns = {"rounds": 3, "epochs": 3} if scale == 1 else {"rounds": 1, "epochs": 2}
    for job in (images, waiting):
        contenders = {name: [job.loader(**setting)] for name, setting in FIXED.items()}
        x, y = load(job.path)
        contenders["arrays"] = [x.astype("f4"), y]
        if job is images and scale == 1:
            contenders["2 processes, spawned"] = [job.loader(**FIXED["2 processes"])]
        if job is images and find_spec("torch"):
            from torch.utils.data import DataLoader

            samples = Samples([job.path], len(x), dtype="f4")
            contenders[DATALOADER] = [DataLoader(samples, BATCH, True, **LASTING)]
        yield job.name, rates_of(contenders, job, len(x), **turns)


def targets_of(case, setting):
    if case != "images":
        return {} if setting == "no workers" else {"arrays": 1 / 1.05}
    if "processes" in setting:
        return {"arrays": 1 / 2, DATALOADER: 1 / 0.3}
    return {"arrays": 1 / 2.5} if "threads" in setting else {}


def workers(folder, scale):
    for backend, cases in on_each_backend(__name__, folder, scale):
        for case, rates in cases.items():
            rivals = {name: rates.pop(name) for name in ("arrays", DATALOADER) if name in rates}
            for setting, rate in rates.items():
                title = f"{backend}, {case}, {setting}"
                yield Result(title, {"loader": rate, **rivals}, targets_of(case, setting))


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # that JAX dislikes forks, and that DataLoader shuffles itself
    print(json.dumps(dict(measure(Path(sys.argv[1]), float(sys.argv[2])))))
