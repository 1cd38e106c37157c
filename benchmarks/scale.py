"""Runs that are too large to repeat. Each probe is a process of its own. They need Linux."""

import contextlib
import json
import subprocess
import sys
import time
import warnings
import zlib
from pathlib import Path

import h5py
import keras
import numpy as np

from keras_h5seq import H5Sequence, predict_to_h5, write_h5
from keras_h5seq.cli import main as cli


def status_mb(name):
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{name}:")[1].split()[0]) * 1024 / 1e6


def probe(function, *arguments):
    command = [sys.executable, "-m", __name__, function.__name__, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def peak_mb():
    return status_mb("VmHWM")


def first_batch(path):
    warnings.simplefilter("ignore")  # that there is no decoded copy
    before, began = peak_mb(), time.perf_counter()
    loader = H5Sequence(path, cache=False)
    loader[0]
    return loader.num_samples, time.perf_counter() - began, peak_mb() - before


def write_and_repack(folder, count):
    before = peak_mb()
    path = write_h5(f"{folder}/a.h5", ({"x": np.full(2500, k, "f4")} for k in range(int(count))))
    written = peak_mb()
    with contextlib.redirect_stdout(sys.stderr):
        assert cli.main(["repack", str(path), "-o", f"{folder}/b.h5"]) == 0
    return written - before, peak_mb() - before


def streaming(folder, gigabytes):
    writing, repacking = probe(write_and_repack, folder, int(gigabytes * 100_000))
    return f"Extra memory for {gigabytes} GB: write_h5 {writing:.0f} MB, repack {repacking:.0f} MB."


def predict(folder, count, is_streamed):
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(25_000)])
    x = np.random.default_rng(0).random((int(count), 16), "f4")
    loader, path = H5Sequence(x=x, batch_size=64), Path(folder, "predictions.h5")
    model.predict(x[:64], batch_size=64, verbose=0)
    before, began = peak_mb(), time.perf_counter()
    if is_streamed == "True":
        predict_to_h5(model, loader, path)
    else:
        write_h5(path, {"predictions": model.predict(loader, verbose=0)})
    elapsed = time.perf_counter() - began
    path.unlink()
    return elapsed, peak_mb() - before


def predictions(folder, gigabytes):
    ours, theirs = (probe(predict, folder, int(gigabytes * 10_000), way) for way in (True, False))
    return (
        f"predict_to_h5 of {gigabytes} GB: {ours[1]:.0f} MB more memory, and "
        f"{ours[0] / theirs[0]:.2f} x the time of predict and one write ({theirs[1]:.0f} MB more)."
    )


def many_rows(folder, path=None):
    if path is None:
        path, count, height = folder / "long.h5", 2**31 + 52, 2**22
        with h5py.File(path, "w") as file:
            dataset = file.create_dataset("x", (count,), "u1", chunks=(height,), compression="gzip")
            chunk = zlib.compress(bytes(height))
            for start in range(0, count, height):
                dataset.id.write_direct_chunk((start,), chunk)
    rows, elapsed, memory = probe(first_batch, path)
    return (
        f"First shuffled batch of {rows:,} rows: {elapsed:.2f} s, and {memory:.0f} MB more memory."
    )


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
