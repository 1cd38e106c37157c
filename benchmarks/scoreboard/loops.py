"""Loops over a loader, its whole passes and its start-up, on files that are in the page cache."""

import time
from functools import partial

import h5py
import numpy as np

import keras_h5seq
from benchmarks.data import CODECS, load, photographs, pictures, table, write, write_growing
from benchmarks.scoreboard.races import Race, calls
from benchmarks.timing import drain


def shuffled_batches(count, batch_size):
    order = np.random.default_rng(0).permutation(count)
    return [order[start : start + batch_size] for start in range(0, count, batch_size)]


def epochs_of_a_loader(path, **options):
    loader = keras_h5seq.H5Sequence(path, "x", "y", **options)

    def epoch():
        drain(loader)
        loader.on_epoch_end()

    return calls(epoch)


def epoch_of_numpy(x, y, batch_size):
    drain((x[rows], y[rows]) for rows in shuffled_batches(len(x), batch_size))


def epochs_of_numpy(path, batch_size):
    return calls(epoch_of_numpy, *load(path), batch_size)


def epochs_of_h5py(path, batch_size):
    file = h5py.File(path)
    datasets = file["x"], file["y"]
    batches = shuffled_batches(len(file["x"]), batch_size)

    def epoch():
        for rows in batches:
            for dataset in datasets:
                np.stack([dataset[row] for row in rows.tolist()])

    return calls(epoch)


def dense_rows(folder, scale):
    digits = pictures(int(60_000 * scale), 28, 28)
    vectors = table(int(100_000 * scale), 768)
    for title, data, batch_size, chunks in [
        ("28 x 28 images in batches of 32", digits, 32, None),
        ("unfiltered chunks of 64 rows of 3 KB", vectors, 128, (64, 768)),
    ]:
        path = write(folder / f"{batch_size}.h5", *data, chunks=chunks)
        ours = partial(epochs_of_a_loader, path, batch_size=batch_size)
        theirs = partial(epochs_of_numpy, path, batch_size)
        yield Race(f"an epoch of {title}, over NumPy", ours, [theirs], 1.4, rounds=15)


def each_codec(folder, scale):
    x, y = photographs(int(3_200 * scale), 96, 96)
    for codec, filters in CODECS.items():
        path = write(folder / f"{codec}.h5", x, y, chunks=(1, 96, 96, 3), **filters)
        ours = partial(epochs_of_a_loader, path, batch_size=64, cache=False)
        theirs = partial(epochs_of_h5py, path, 64)
        title = f"an epoch of {codec} rows with `cache=False`, over an h5py loop"
        yield Race(title, ours, [theirs], 1, rounds=5)


def narrow_rows(folder, scale):
    path = write_growing(folder / "narrow.h5", *table(int(2_000_000 * scale), 8))

    def with_a_loader():
        with keras_h5seq.H5Sequence(path, "x", "y", batch_size=256) as loader:
            drain(loader)

    def with_numpy():
        epoch_of_numpy(*load(path), 256)

    title = "start-up and first epoch of a narrow table made with `maxshape`, over NumPy"
    yield Race(title, partial(calls, with_a_loader), [partial(calls, with_numpy)], 2, rounds=5)


def labels_of_a_subclass(folder, scale):
    path = write(folder / "table.h5", *table(int(3_000_000 * scale), 4))

    def preprocess(x, y):
        return x * 2, y % 3

    def of_a_subclass(method):
        class Relabelled(keras_h5seq.H5Sequence):
            def preprocess(self, batch, rng, training):
                return preprocess(*batch)

        return calls(method, Relabelled(path, "x", "y"))

    def all_targets():
        _, y = preprocess(*load(path))
        return y

    def all_counts():
        return np.unique(all_targets(), return_counts=True)

    def all_classes():
        return np.argsort(all_targets(), kind="stable")

    for name, method, at_once in [
        ("`targets()`", lambda loader: loader.targets(), all_targets),
        ("`class_weight()`", lambda loader: loader.class_weight(), all_counts),
        ("`stratify`", lambda loader: loader.split(0.1, stratify=True), all_classes),
    ]:
        title = f"{name} of a subclass on 3 million rows, over the same work on all rows at once"
        yield Race(title, partial(of_a_subclass, method), [partial(calls, at_once)], 6, rounds=3)


def start_up(folder, scale):
    (files := folder / "files").mkdir()
    paths = [files / f"{number}.h5" for number in range(int(10_000 * scale))]
    for path in paths:
        write(path, np.ones((8, 8), "f4"), 1)
    time.sleep(0.05)  # nothing is kept of a file that has only just changed

    def from_a_cache_folder():
        keras_h5seq.H5Sequence(files, "x", "y", stack=True, cache=folder / "cache")

    def look_at_each():
        for path in paths:
            with h5py.File(path) as file:
                _ = file["x"].shape, file["y"].shape

    title = "start-up on 10,000 files from a cache folder, over one h5py look at each"
    ours = partial(calls, from_a_cache_folder)
    yield Race(title, ours, [partial(calls, look_at_each)], 0.25, rounds=3)

    names = [f"input{number}" for number in range(int(4_000 * scale))]
    with h5py.File(wide := folder / "inputs.h5", "w") as file:
        file.update(dict.fromkeys(names, np.zeros(1000, "f4")))

    def first_batch(count):
        return keras_h5seq.H5Sequence(wide, names[:count])[0]

    def first_batches_of_ten_loaders():
        for _ in range(10):
            first_batch(len(names) // 10)

    ours = partial(calls, first_batch, len(names))
    theirs = partial(calls, first_batches_of_ten_loaders)
    title = "the first batch of a loader with 4,000 inputs, over ten loaders with 400"
    yield Race(title, ours, [theirs], 1.5, rounds=3)
