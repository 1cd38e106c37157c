"""How fast `loader[i]` is on each layout. Every case reads inputs and labels."""

import contextlib

import h5py
import numpy as np

from benchmarks.contenders import (
    better_h5py,
    iterating,
    plain_loaders,
    shuffled_rows,
    with_loader,
    with_numpy,
    with_tf_data,
)
from benchmarks.data import pictures, table, write
from benchmarks.timing import Result, drain, race
from keras_h5seq import H5Array, H5Sequence

AHEAD = {"tensorflow-io": 1}


def warm(case, paths, x, y, batch_size, targets):
    with H5Sequence(paths, "x", "y", batch_size=batch_size) as loader:
        drain(loader)
        with plain_loaders(loader, paths, "xy") as plain:
            contenders = {"loader": iterating(loader), "NumPy": with_numpy(loader, x, y), **plain}
            rates = race({**contenders, **with_tf_data(loader, paths, "xy")})
    return Result(case, better_h5py(rates), {**targets, **AHEAD})


def small_batches(folder, scale):
    x, y = pictures(int(60_000 * scale), 28, 28)
    path = write(folder / "digits.h5", x, y)
    yield warm("28 x 28 uint8 images, batches of 32", [path], x, y, 32, {"NumPy": 0.7})


def contiguous(folder, scale):
    for case, data, batch_size in [
        ("contiguous, 3 KB rows", table(int(100_000 * scale), 768), 128),
        ("contiguous, 5 floats", table(int(2_000_000 * scale), 5), 1024),
    ]:
        path = write(folder / f"{batch_size}.h5", *data)
        yield warm(case, [path], *data, batch_size, {"NumPy": 0.9, "h5py": 15})


def chunks(folder, scale):
    x, y = table(int(100_000 * scale), 768)
    path = write(folder / "chunks.h5", x, y, chunks=(64, 768))
    yield warm("unfiltered chunks of 64 rows", [path], x, y, 128, {"NumPy": 0.7})
    shares = enumerate(zip(np.split(x, 50), np.split(y, 50), strict=True))
    paths = [
        write(folder / f"part{k}.h5", *share, chunks=(min(64, len(x) // 50), 768))
        for k, share in shares
    ]
    yield warm("the same over 50 files", paths, x, y, 128, {"NumPy": 0.5})


def small_files(folder, scale):
    rng = np.random.default_rng(0)
    x, y = rng.random((2, int(2000 * scale), 12, 12, 12))
    paths = [write(folder / f"sample{k}.h5", x[k], y[k]) for k in range(len(x))]
    loader = H5Sequence(paths, "x", "y", stack=True)
    rows = shuffled_rows(loader)

    def opening_each():
        samples = []
        for row in next(rows):
            with h5py.File(paths[row]) as file:
                samples.append((file["x"][()], file["y"][()]))
        x, _ = (np.stack(part).astype("f4") for part in zip(*samples, strict=True))
        return len(x)

    contenders = {
        "loader": with_loader(loader),
        "NumPy": with_numpy(loader, x, y),
        "h5py": opening_each,
    }
    rates = race({**contenders, **with_tf_data(loader, paths, "xy", stack=True)})
    yield Result(f"{len(x):,} files of one sample", rates, {"h5py": 25, **AHEAD})


def other_axes(folder, scale):
    x, y = table(int(500_000 * scale), 48)
    columns = np.ascontiguousarray(x.T)
    path, transposed = write(folder / "rows.h5", x, y), write(folder / "columns.h5", columns, y)

    def sliding(series):
        return np.moveaxis(np.lib.stride_tricks.sliding_window_view(series, 100, axis=0), -1, 1)

    for case, array, same_in_numpy, labels in [
        ("samples along the last axis", H5Array(transposed, "x", axis=-1), columns.T, y),
        ("windows of 100 steps", H5Array(path, "x").windows(100), sliding(x), y[99:]),
        (
            "windows along the last axis, 40 of 48 features",
            H5Array(transposed, "x", axis=-1, select=np.s_[:40]).windows(100),
            sliding(columns[:40].T),
            y[99:],
        ),
    ]:
        with contextlib.closing(H5Sequence(x=array, y=labels, batch_size=128)) as loader:
            rates = race(
                {"loader": with_loader(loader), "NumPy": with_numpy(loader, same_in_numpy, labels)}
            )
        yield Result(case, rates, {"NumPy": 0.5})
