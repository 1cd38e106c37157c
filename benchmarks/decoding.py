"""Compressed and variable-length rows."""

import os

import h5py
import numpy as np

from benchmarks.contenders import (
    better_h5py,
    first_epoch,
    iterating,
    plain_loaders,
    shuffled_rows,
    with_tf_data,
)
from benchmarks.data import CODECS, photographs, pictures, write
from benchmarks.reading import AHEAD, warm
from benchmarks.timing import Result, race, relay
from keras_h5seq import H5Array, H5Sequence, write_h5
from keras_h5seq.machine import BUDGET_VARIABLE


def codecs(folder, scale):
    x, y = photographs(int(6_400 * scale), 96, 96)
    for name, codec in CODECS.items():
        path = write(folder / f"{name}.h5", x, y, chunks=(1, 96, 96, 3), **codec)
        one, two = (
            H5Sequence(path, "x", "y", batch_size=64, cache=False, workers=n) for n in (1, 2)
        )
        with one, two, plain_loaders(one, [path], "xy") as plain:
            others = with_tf_data(one, [path], "xy") if name == "gzip" else {}
            rates = race({"loader": iterating(one), "two": iterating(two), **plain, **others})
        threads, case = (
            {"loader": rates.pop("two"), "one thread": rates["loader"]},
            f"{name}, a 27 KB row a chunk",
        )
        targets = {"h5py": {"gzip": 2, "bitshuffle": 1}.get(name, 1.4), **AHEAD}
        yield Result(f"{case}, cache=False", better_h5py(rates), targets)
        yield Result(f"{case}, two threads", threads, {"one thread": 1.6 if name == "gzip" else 1})
    yield warm("gzip rows, later epochs", [folder / "gzip.h5"], x, y, 64, {"NumPy": 0.7})


def variable_length(folder, scale):
    rng = np.random.default_rng(0)
    rows = [
        rng.integers(256, size=n, dtype="u1") for n in rng.integers(999, 9999, int(2e4 * scale))
    ]
    path = write_h5(folder / "vlen.h5", {"x": rows})
    array, order = H5Array(path), shuffled_rows(H5Sequence(path, batch_size=64))
    with h5py.File(path) as file:
        dataset = file["x"]
        contenders = {
            "loader": lambda: len(array[next(order)]),
            "h5py, sorted list": lambda: len(dataset[np.sort(next(order))]),
            "h5py, row by row": lambda: len([dataset[row] for row in next(order).tolist()]),
        }
        yield Result(
            "variable-length rows of 1 to 10 KB", better_h5py(race(contenders)), {"h5py": 2}
        )


def automatic_chunks(folder, scale):
    x, y = pictures(int(50_000 * scale), 768)
    path = write(folder / "automatic.h5", x := x.astype("f4"), y, compression="gzip")

    def whole_read():
        with h5py.File(path) as file:
            return file["x"][...], file["y"][...]

    for case, cache, budget, reads in [
        ("set-up and first epoch", "auto", 0, 1.2),
        ("cache=False, within the budget", False, 2 * x.nbytes, 2.5),
        ("cache=False, 8 times the budget", False, x.nbytes // 8, 12),
    ]:
        os.environ[BUDGET_VARIABLE] = str(budget)
        contenders = {
            "loader": lambda cache=cache: first_epoch(path, "x", "y", batch_size=128, cache=cache),
            "one whole h5py read": whole_read,
        }
        rates = relay(len(x), contenders)
        del os.environ[BUDGET_VARIABLE]
        yield Result(f"gzip, automatic chunks: {case}", rates, {"one whole h5py read": 1 / reads})
    yield warm("gzip, automatic chunks: later epochs", [path], x, y, 128, {"NumPy": 0.7})
