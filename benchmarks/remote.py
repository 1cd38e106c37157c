"""A web server on loopback, in a process of its own, with 30 ms a request and 100 MB/s."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import h5py

from benchmarks.contenders import first_epoch, iterating, shuffled_rows
from benchmarks.data import pictures, table, write, write_shards
from benchmarks.timing import Result, drain, race, seconds
from keras_h5seq import H5Sequence
from keras_h5seq.machine import BUDGET_VARIABLE

PROGRAM = """
import pathlib, sys
from benchmarks.server import Server
with Server(pathlib.Path(sys.argv[1]), 0.03, 100e6) as server:
    print(server.url, flush=True)
    for _ in sys.stdin:
        print(server.sent, flush=True)
        server.sent = 0
"""


def remote(folder, scale):
    x, y = pictures(int(36_000 * scale), 96, 96, 3)
    shards = max(2, int(200 * scale))
    write(folder / "whole.h5", x, y)
    names = [path.name for path in write_shards(folder, x, y, shards)]
    with serving(folder) as (url, sent):
        yield from training("one file", folder, url, ["whole.h5"], sent)
        yield from training(f"{shards} shards", folder, url, names, sent)
        yield from by_ranges(f"{url}/whole.h5")


@contextlib.contextmanager
def serving(folder):
    """The server's URL, and a function that gives the bytes sent since it was last called."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PROGRAM, folder], **pipes) as server:

        def sent():
            print(file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield server.stdout.readline().strip(), sent


def training(case, folder, url, names, sent):
    paths, urls = [folder / name for name in names], [f"{url}/{name}" for name in names]
    size, options = (
        sum(path.stat().st_size for path in paths),
        {"x": "x", "y": "y", "batch_size": 64},
    )

    def download(name):
        with (
            urllib.request.urlopen(f"{url}/{name}") as body,
            open(folder / f"{name}.copy", "wb") as f,
        ):
            shutil.copyfileobj(body, f, 2**20)

    with ThreadPoolExecutor(8) as pool:
        downloading = seconds(lambda: drain(pool.map(download, names)))
    both = downloading + seconds(first_epoch, paths, **options)
    sent()
    began = time.perf_counter()
    with H5Sequence(urls, cache=folder / "kept", **options) as loader:
        batches = iter(loader)
        next(batches)
        first = time.perf_counter() - began
        drain(batches)
        epoch = time.perf_counter() - began
    yield (
        f"remote, {case}: first batch in {first / downloading:.2f} of a download's time (target "
        f"0.1); first epoch in {epoch / both:.2f} of a download and an epoch (1.3), with "
        f"{sent() / size:.2f} of the bytes (1.1)"
    )
    with H5Sequence(urls, cache=folder / "kept", **options) as loader:
        drain(loader)
        rates = race(
            {"loader": iterating(loader), "local": iterating(H5Sequence(paths, **options))}
        )
    yield Result(f"remote, {case}, second run ({sent():,} bytes fetched)", rates, {"local": 0.9})


def by_ranges(url):
    import fsspec

    options = {"batch_size": 64, "cache": False}
    epoch_seconds = seconds(first_epoch, url, "x", **options)
    loader = H5Sequence(url, "x", **options)
    order = shuffled_rows(loader)
    case = "remote, cache=False, 27 KB rows"
    targets = {"h5py over fsspec": 20}
    # With fsspec's own block of 5 MB for each row, h5py would be slower still.
    with loader, fsspec.open(url, block_size=2**15) as stream, h5py.File(stream) as file:
        dataset = file["x"]
        plain = {"h5py over fsspec": lambda: len([dataset[row] for row in next(order)[:4]])}
        whole_epoch = {"loader": loader.num_samples / epoch_seconds, **race(plain)}
        # Short turns see only the batches that share the line with the window's first pass.
        first_batches = race({"loader": iterating(loader), **plain})
    yield Result(f"{case}, a whole epoch", whole_epoch, targets)
    yield Result(f"{case}, the first batches", first_batches, targets)


def without_a_cache(folder, scale):
    x, y = table(int(400_000 * scale), 256)
    write(folder / "rows.h5", x, y)
    os.environ[BUDGET_VARIABLE] = str(x.nbytes // 10)
    with (
        serving(folder) as (url, _),
        H5Sequence(f"{url}/rows.h5", "x", "y", batch_size=256, cache=False) as loader,
    ):
        # A release would take minutes, so the clock stops after 20 s of steady reading.
        rows, began = 0, time.perf_counter()
        for batch in loader:
            rows += len(batch[1])
            if (elapsed := time.perf_counter() - began) > 20 * scale:
                break
    del os.environ[BUDGET_VARIABLE]
    case = "remote 1 KB rows, ten times the budget, cache=False"
    yield Result(case, {"loader": rows / elapsed}, {})
