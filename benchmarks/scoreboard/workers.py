"""The time of `fit` with workers, over arrays and over other choices of workers."""

import dataclasses
import itertools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.data import load, pictures, write
from benchmarks.scoreboard.fitting import fits, image_model, on_each_backend
from benchmarks.scoreboard.races import Race
from keras_h5seq import H5Sequence

BATCH = 64
FIXED = {
    "no workers": {},
    "2 threads": {"workers": 2},
    "2 processes": {"workers": 2, "use_multiprocessing": True},
}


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


def fits_with_workers(job, setting):
    """The first two epochs, in which "auto" times batches and workers start, are left out."""
    yield 0  # all contenders take this turn at once, which would mislead "auto"
    with job.loader(**setting) as loader:
        turns = fits(image_model, lambda: [loader], BATCH, job.step_seconds)
        yield from itertools.islice(turns, 2, None)


def automatic_workers(folder, scale):
    for job in jobs(folder, scale / 2):
        ours = partial(fits_with_workers, job, {"workers": "auto"})
        rivals = [partial(fits_with_workers, job, setting) for setting in FIXED.values()]
        title = f'`workers="auto"`, {job.name}, over the best fixed choice'
        yield Race(title, ours, rivals, 1.15, rounds=3)


def float_arrays(path):
    x, y = load(path)
    return x.astype("f4"), y


def fixed_workers(folder, scale):
    images, _, _, slow_steps = jobs(folder, scale / 2)
    for job in (images, slow_steps):
        arrays = partial(float_arrays, job.path)
        theirs = partial(fits, image_model, arrays, BATCH, job.step_seconds)
        for name, setting in FIXED.items():
            ours = partial(fits_with_workers, job, setting)
            title = f"`fit` with {name}, {job.name}, over arrays"
            yield from on_each_backend(title, ours, theirs, target=None, rounds=5)
