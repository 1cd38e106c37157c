"""From the constructor's call to a loader, over three datasets for each sample."""

import gc
import time

import h5py
import numpy as np

from benchmarks.timing import Result, relay
from keras_h5seq import H5Sequence

SAMPLE = {"x": np.ones((8, 8), "f4"), "y": 1, "w": 0.5}


def startup(folder, scale):
    (folder / "files").mkdir()
    paths = [folder / "files" / f"{k}.h5" for k in range(int(20_000 * scale))]
    for path in paths:
        with h5py.File(path, "w") as file:
            file.update(SAMPLE)

    def each_file():
        for path in paths:
            with h5py.File(path) as file:
                [file[key].shape for key in SAMPLE]

    yield from timed(f"{len(paths):,} files", len(paths), folder / "files", "", each_file)

    count, path = int(100_000 * scale), folder / "groups.h5"
    with h5py.File(path, "w") as file:
        for k in range(count):
            file.create_group(f"sample{k}").update(SAMPLE)

    def each_group():
        with h5py.File(path) as file:
            for group in file.values():
                [group[key].shape for key in SAMPLE]

    yield from timed(f"{count:,} groups", count, path, "sample*/", each_group)


def timed(case, count, files, prefix, plain):
    def opening(cache):
        return lambda: H5Sequence(files, *(prefix + key for key in SAMPLE), stack=True, cache=cache)

    kept = opening(files.with_suffix(".kept"))
    time.sleep(0.05)  # a file that has only just changed is not vouched for
    kept()
    contenders = {"loader": opening("auto"), "kept": kept, "an h5py loop": plain}
    rates = relay(count, contenders, before_each=gc.collect, rounds=1)
    again = {**rates, "loader": rates.pop("kept")}
    del again["kept"]
    yield Result(f"start-up on {case}", rates, {"an h5py loop": 1 / 1.5}, "samples")
    yield Result(f"start-up on {case}, kept manifest", again, {"an h5py loop": 4}, "samples")
