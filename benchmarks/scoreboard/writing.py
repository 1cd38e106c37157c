"""`write_h5`, over the same file from h5py."""

import os
from functools import partial

import h5py
import numpy as np

from benchmarks.data import load, photographs, table, write
from benchmarks.scoreboard.races import Race, calls
from keras_h5seq import write_h5


def writing(folder, scale):
    images = write(folder / "images.h5", *photographs(int(2_000 * scale), 96, 96))
    ours = partial(on_arrays, images, compress_with_ours)
    theirs = partial(on_arrays, images, compress_with_h5py)
    yield Race("`write_h5` with gzip, over h5py", ours, [theirs], 0.6, rounds=3)
    rows = write(folder / "rows.h5", *table(int(100_000 * scale), 16))
    ours = partial(on_arrays, rows, stream_with_ours)
    theirs = partial(on_arrays, rows, stack_with_h5py)
    title = "`write_h5` of small samples from a generator, over `np.stack` and h5py"
    yield Race(title, ours, [theirs], 2.5)


def on_arrays(source, function):
    target = source.with_name(f"written by {os.getpid()}.h5")
    return calls(function, target, *load(source))


def compress_with_ours(path, x, y):
    write_h5(path, {"x": x, "y": y}, compression="gzip", overwrite=True)


def compress_with_h5py(path, x, y):
    write(path, x, y, compression="gzip", chunks=(1, *x.shape[1:]))


def samples_of(x, y):
    for row, label in zip(x, y.tolist(), strict=True):
        yield {"x": row, "y": label}


def stream_with_ours(path, x, y):
    write_h5(path, samples_of(x, y), overwrite=True)


def stack_with_h5py(path, x, y):
    samples = list(samples_of(x, y))
    with h5py.File(path, "w") as file:
        file["x"] = np.stack([sample["x"] for sample in samples])
        file["y"] = np.array([sample["y"] for sample in samples])
