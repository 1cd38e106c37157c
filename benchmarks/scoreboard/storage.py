"""Start-up and the first epoch on slow storage, over the time to read the files there."""

import functools
import gc
import statistics
import time

import numpy as np

from benchmarks.data import table, write, write_shards
from benchmarks.mount import CannotMount, SlowMount
from benchmarks.scoreboard.scores import NOW, Score, Unfinished
from benchmarks.timing import evict, read_in_order, seconds

BATCH_SIZE = 256
FLOATS_IN_A_ROW = 625
COLD_ROUNDS = 5
# A slow release takes several times as long for each round.
COLD_ROUNDS_OF_A_RELEASE = 1


def first_epoch_over(reading_seconds, package, files, most):
    """The ratio of the two times. The epoch is stopped once the ratio passes `most`."""
    gc.collect()  # a loader that is still alive would keep its file's pages in memory
    began = time.perf_counter()
    with package.H5Sequence(files, "x", "y", batch_size=BATCH_SIZE) as loader:
        for _ in loader:
            ratio = (time.perf_counter() - began) / reading_seconds
            if ratio > most:
                return Unfinished(most)
    return ratio


def cold_disk(folder, scale, packages):
    path = write(folder / "cold.h5", *table(int(1_200_000 * scale), FLOATS_IN_A_ROW))
    rounds = {name: [] for name in packages}
    for _ in range(COLD_ROUNDS):
        evict(path)
        reading_seconds = seconds(read_in_order, [path])
        for name, package in packages.items():
            if name != NOW and len(rounds[name]) == COLD_ROUNDS_OF_A_RELEASE:
                continue
            evict(path)
            rounds[name].append(first_epoch_over(reading_seconds, package, path, most=4))
    ratios = {name: statistics.median_low(ratios) for name, ratios in rounds.items()}
    case = "first epoch of a cold 3 GB file of 2.5 KB rows, time over a read in order"
    yield Score(case, ratios, target=1.5)


def mounts(folder, scale, packages):
    x, y = table(int(120_000 * scale), FLOATS_IN_A_ROW)
    (source := folder / "source").mkdir()
    whole = [write(source / "whole.h5", x, y)]
    shards = write_shards(source, x, y, 40)
    for case, paths, is_direct in [
        ("first epoch of 300 MB on a mount, time over reading the file there", whole, False),
        ("the same in 40 shards", shards, False),
        ("the same in one file, on a mount with no page cache", whole, True),
    ]:
        on_a_new_mount = functools.partial(_on_a_new_mount, source, paths, is_direct)
        try:
            reading_seconds = on_a_new_mount(functools.partial(seconds, read_in_order))
        except CannotMount as error:
            yield Score(f"{case} (not measured: {error})", dict.fromkeys(packages, np.inf), 1.3)
            continue
        ratios = {}
        for name, package in packages.items():
            epoch = functools.partial(first_epoch_over, reading_seconds, package, most=1.5)
            ratios[name] = on_a_new_mount(epoch)
        yield Score(case, ratios, target=1.3)


def _on_a_new_mount(source, paths, is_direct, measure):
    with SlowMount(source, is_direct=is_direct) as mount:
        return measure([mount.folder / path.name for path in paths])
