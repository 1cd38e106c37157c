"""Runs that are too large to repeat. Each probe is a process of its own. They need Linux."""

import contextlib
import json
import resource
import shutil
import subprocess
import sys
import time
import warnings
import zlib
from pathlib import Path

import h5py
import keras
import numpy as np

from benchmarks.reading import write
from benchmarks.timing import evict, seconds
from benchmarks.training import tiny_model
from keras_h5seq import H5Sequence, write_h5
from keras_h5seq.cli import main as cli

WIDTH = 768


def status_mb(name):
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{name}:")[1].split()[0]) * 1024 / 1e6


def probe(function, *arguments):
    command = [sys.executable, "-m", __name__, function.__name__, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def fit_epoch(path):
    loader, memory = H5Sequence(path, "x", "y", batch_size=256, workers=2), []

    def note(batch, logs):
        if batch % max(1, len(loader) // 100) == 0:
            memory.append(status_mb("RssAnon"))

    watch = keras.callbacks.LambdaCallback(on_train_batch_end=note)
    elapsed = seconds(tiny_model(WIDTH).fit, loader, callbacks=[watch], verbose=0)
    return {"seconds": elapsed, "rows": loader.num_samples, "memory": memory}


def beyond_memory(folder, gigabytes):
    if shutil.disk_usage(folder).free < 1.2e9 * gigabytes:
        raise SystemExit(f"{folder} has too little room for a file of {gigabytes} GB.")
    block = np.random.default_rng(0).random((20_000, WIDTH), "f4")
    count = len(block) * int(np.ceil(gigabytes * 1e9 / block.nbytes))
    tiny = probe(fit_epoch, write(folder / "tiny.h5", block, np.arange(len(block)) % 10))
    with h5py.File(folder / "large.h5", "w") as file:
        file["y"] = np.arange(count) % 10
        dataset = file.create_dataset("x", (count, WIDTH), "f4")
        for start in range(0, count, len(block)):
            dataset[start : start + len(block)] = block
    evict(folder / "large.h5")
    large = probe(fit_epoch, folder / "large.h5")
    (folder / "large.h5").unlink()
    quarters = [f"{part.max():.0f}" for part in np.array_split(np.array(large["memory"]), 4)]
    return (
        f"fit over {gigabytes} GB ({count:,} rows): {large['seconds']:.0f} s. Peak anonymous "
        f"memory by quarter: {', '.join(quarters)} MB; on a tiny file {max(tiny['memory']):.0f} MB."
    )


def open_and_read(folder, count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    began = time.perf_counter()
    loader = H5Sequence([f"{folder}/{k}.h5" for k in range(int(count))], "x", "y", stack=True)
    opened = time.perf_counter() - began
    assert np.array_equal(np.sort(np.concatenate([y for _, y in loader])), np.arange(int(count)))
    return opened


def many_files(folder, count):
    for k in range(count):
        write(folder / f"{k}.h5", np.full((8, 8), k), k)
    sizes = [count // 4, count // 2, count]
    times = ", ".join(f"{n:,} in {probe(open_and_read, folder, n):.1f} s" for n in sizes)
    return f"Start-up on files under ulimit -n 256: {times}."


def many_groups(folder, count):
    with h5py.File(folder / "groups.h5", "w") as file:
        for k in range(count):
            file[f"sample{k}/x"] = np.full(8, k)
    began = time.perf_counter()
    loader = H5Sequence(folder / "groups.h5", "sample*/x", np.arange(count), stack=True)
    opened = time.perf_counter() - began
    assert all(np.array_equal(x[:, 0], y) for x, y in loader)
    return f"Start-up on {count:,} groups of one sample: {opened:.1f} s."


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
