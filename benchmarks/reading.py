"""How fast `loader[i]` is on each layout. Every case reads inputs and labels."""

import contextlib
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np

from benchmarks.contenders import (
    batch_order,
    better_h5py,
    plain_loaders,
    shuffled_rows,
    with_loader,
    with_numpy,
    with_tf_data,
)
from benchmarks.timing import Result, evict, race, seconds
from keras_h5seq import H5Array, H5Sequence

AHEAD = {"tensorflow-io": 1}


def table(count, *shape):
    rng = np.random.default_rng(0)
    return rng.random((count, *shape), "f4"), rng.integers(10, size=count)


def pictures(count, *shape):
    """Noise that compresses to about two thirds. With no repeats, it is the slowest to decode."""
    rng = np.random.default_rng(0)
    return rng.integers(32, size=(count, *shape), dtype="u1"), rng.integers(10, size=count)


def smooth_pictures(count, *shape):
    """Slowly changing bytes, which compress to about a fifth."""
    steps, y = pictures(count, *shape)
    return (steps < 3).reshape(count, -1).cumsum(axis=1, dtype="u1").reshape(steps.shape), y


def write(path, x, y, **layout):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, **layout)
        file["y"] = y
    return path


def warm(case, paths, x, y, batch_size, targets):
    with H5Sequence(paths, "x", "y", batch_size=batch_size) as loader:
        for _ in loader:
            pass
        with plain_loaders(loader, paths, "xy") as plain:
            contenders = {"loader": with_loader(loader), "NumPy": with_numpy(loader, x, y), **plain}
            rates = race({**contenders, **with_tf_data(loader, paths, "xy")})
    return Result(case, better_h5py(rates), {**targets, **AHEAD})


def contiguous(folder, scale):
    for case, data, batch_size in [
        ("contiguous, 3 KB rows", table(int(100_000 * scale), 768), 128),
        ("contiguous, 5 floats", table(int(2_000_000 * scale), 5), 1024),
    ]:
        path = write(folder / f"{batch_size}.h5", *data)
        yield warm(case, [path], *data, batch_size, {"NumPy": 0.7, "h5py": 15})


def chunks(folder, scale):
    x, y = table(int(100_000 * scale), 768)
    path = write(folder / "chunks.h5", x, y, chunks=(64, 768))
    yield warm("unfiltered chunks of 64 rows", [path], x, y, 128, {"NumPy": 0.5})
    shares = enumerate(zip(np.split(x, 50), np.split(y, 50), strict=True))
    paths = [
        write(folder / f"part{k}.h5", *share, chunks=(min(64, len(x) // 50), 768))
        for k, share in shares
    ]
    yield warm("the same over 50 files", paths, x, y, 128, {"NumPy": 0.25})


def gzip_rows(folder, scale):
    for kind, make in (("noisy", pictures), ("smooth", smooth_pictures)):
        x, y = make(int(8_000 * scale), 96, 96, 3)
        path = write(folder / f"{kind}.h5", x, y, chunks=(1, 96, 96, 3), compression="gzip")
        yield warm(f"gzip, one {kind} 27 KB row a chunk", [path], x, y, 64, {"h5py": 1.8})
        yield on_two_threads(f"gzip, {kind} rows on two threads", path)


def on_two_threads(case, path):
    loader = H5Sequence(path, "x", "y", batch_size=64)
    order = batch_order(loader)
    with ThreadPoolExecutor(2) as pool, plain_loaders(loader, [path], "xy") as plain:

        def read():
            return sum(len(x) for x, _ in pool.map(loader.__getitem__, itertools.islice(order, 16)))

        rates = race({"loader": read, **plain, **with_tf_data(loader, [path], "xy")})
    return Result(case, better_h5py(rates), {"h5py": 3, **AHEAD})


def gzip_automatic(folder, scale):
    x, y = pictures(int(50_000 * scale), 768)
    x = x.astype("f4")
    path = write(folder / "automatic.h5", x, y, compression="gzip")

    def first_epoch():
        with H5Sequence(path, "x", "y", batch_size=128) as loader:
            for index in itertools.islice(batch_order(loader), len(loader)):
                loader[index]

    def whole_read():
        with h5py.File(path) as file:
            return file["x"][...], file["y"][...]

    turns = [(seconds(first_epoch), seconds(whole_read)) for _ in range(5)]
    ours, theirs = (len(x) / statistics.median(times) for times in zip(*turns, strict=True))
    rates, targets = (
        {"loader": ours, "one whole h5py read": theirs},
        {"one whole h5py read": 1 / 1.2},
    )
    yield Result("gzip, automatic chunks: set-up and first epoch", rates, targets)
    yield warm("gzip, automatic chunks: later epochs", [path], x, y, 128, {"NumPy": 0.7})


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
    yield Result(f"{len(x):,} files of one sample", rates, {"h5py": 15, **AHEAD})


def cold(folder, scale):
    x, y = table(int(1_000_000 * scale), 768)
    path = write(folder / "cold.h5", x, y)
    del x
    shuffled = H5Sequence(path, "x", "y", batch_size=256)
    blocks = H5Sequence(path, "x", "y", batch_size=256, block_size=32)

    def forget():
        shuffled.close()
        blocks.close()
        evict(path)
        time.sleep(0.05)  # for read-ahead still under way

    for case, loader, targets in [
        ("evicted from the page cache", shuffled, {"h5py": 5}),
        ("evicted, block_size=32", blocks, {"h5py": 15}),
        ("evicted, in stored order", shuffled.ordered(), {}),
    ]:
        with plain_loaders(shuffled, [path], "xy") as plain:
            others = {**(plain if targets else {}), **with_tf_data(shuffled, [path], "xy")}
            rates = race({"loader": with_loader(loader), **others}, before_each=forget)
        yield Result(case, better_h5py(rates), {**targets, **AHEAD})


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
