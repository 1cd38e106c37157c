"""Calls on an `H5Array`, over the same in h5py, pandas or dask. Each opens the file anew."""

from functools import partial

import h5py
import numpy as np

from benchmarks.data import photographs, pictures, table, write, write_growing
from benchmarks.scoreboard.races import Race, calls
from keras_h5seq import H5Array, H5Sequence


def with_ours(path, function):
    with H5Array(path, "x") as array:
        function(array)


def with_h5py(path, function):
    with h5py.File(path) as file:
        function(file["x"])


def with_dask(path, function):
    import dask.array

    with h5py.File(path) as file:
        dask.compute(function(dask.array.from_array(file["x"])))


def reading(title, path, index, target):
    def read(array):
        return np.asarray(array[index])

    ours = partial(calls, with_ours, path, read)
    return Race(f"{title}, over h5py", ours, [partial(calls, with_h5py, path, read)], target)


def reductions(folder, scale):
    for name, data, axes, target in [
        ("images", pictures(int(10_000 * scale), 96, 96, 3), (0, 1, 2), 0.25),
        ("a table", table(int(2_000_000 * scale), 20), 0, 0.5),
    ]:
        path = write(folder / f"{name}.h5", *data)

        def mean_and_std(x, axes=axes):
            return x.mean(axes), x.std(axes)

        def four_statistics(x, axes=axes):
            return x.mean(axes), x.var(axes), x.min(axes), x.max(axes)

        ours = partial(calls, stats_of_a_loader, path)
        theirs = partial(calls, with_dask, path, four_statistics)
        yield Race(f"`stats()` of {name}, over dask.array", ours, [theirs], target, rounds=2)
        ours = partial(calls, with_ours, path, mean_and_std)
        theirs = partial(calls, with_dask, path, mean_and_std)
        title = f"`mean` and `std` of {name}, over dask.array"
        yield Race(title, ours, [theirs], target, rounds=2)


def stats_of_a_loader(path):
    H5Sequence(path, "x").stats()


def whole_arrays(folder, scale):
    path = write(folder / "contiguous.h5", *table(int(100_000 * scale), 768))
    yield reading("`x[:]` of a contiguous dataset", path, np.s_[:], 1.3)
    path = write_growing(folder / "narrow.h5", *table(int(2_000_000 * scale), 8))
    yield reading("`x[:]` of a narrow table made with `maxshape`", path, np.s_[:], 1.3)
    yield reading("one column of that table", path, np.s_[:, 3], 3)


def automatic_chunks(folder, scale):
    x, y = photographs(int(5_000 * scale), 64, 64)
    path = write(folder / "gzip.h5", x, y, compression="gzip")
    yield reading("one pixel of each image in automatic gzip chunks", path, np.s_[:, 5, 5], 1.5)
    rows = [3, len(x) // 2, len(x) - 2]
    yield reading("three scattered rows of those images", path, rows, 1.3)


def strings(folder, scale):
    _, y = table(int(1_000_000 * scale), 1)
    names = np.array([f"class number {number}" for number in range(1000)], object)
    x = np.random.default_rng(0).choice(names, len(y))
    path = write(folder / "strings.h5", x, y, dtype=h5py.string_dtype())
    yield reading("a million variable-length strings", path, np.s_[:], 1.3)
    ours = partial(calls, with_ours, path, lambda x: x.encode()[:])
    theirs = partial(calls, with_h5py, path, factorize)
    yield Race("`encode` of those strings, over h5py and `pd.factorize`", ours, [theirs], 1.5)


def factorize(dataset):
    import pandas as pd

    return pd.factorize(dataset[:], sort=True)
