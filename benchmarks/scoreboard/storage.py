"""Start-up and the first epoch on slow storage, over the time to read the files there."""

import contextlib
import gc
import sys
from functools import partial

import keras_h5seq
from benchmarks.data import table, write, write_shards
from benchmarks.mount import CannotMount, SlowMount
from benchmarks.scoreboard.races import Race
from benchmarks.timing import drain, evict, read_in_order, seconds

FLOATS_IN_A_ROW = 625


@contextlib.contextmanager
def on_a_cold_disk(paths):
    gc.collect()  # a loader that is still alive would keep its file's pages in memory
    for path in paths:
        evict(path)
    yield paths


@contextlib.contextmanager
def on_a_new_mount(paths, is_direct=False):
    with SlowMount(paths[0].parent, is_direct=is_direct) as mount:
        yield [mount.folder / path.name for path in paths]


def can_mount(folder):
    try:
        with SlowMount(folder):
            return True
    except CannotMount as error:
        print(f"The cases on a mount are left out: {error}", file=sys.stderr)
        return False


def first_epoch(paths):
    with keras_h5seq.H5Sequence(paths, "x", "y", batch_size=256) as loader:
        drain(loader)


def turns_in(place, function):
    """The seconds of `function(paths)`, for the paths that each new `place()` gives."""
    while True:
        with place() as paths:
            taken = seconds(function, paths)
        yield taken


def first_epoch_over_reading(title, place, target, rounds):
    ours = partial(turns_in, place, first_epoch)
    return Race(title, ours, [partial(turns_in, place, read_in_order)], target, rounds=rounds)


def cold_disk(folder, scale):
    path = write(folder / "cold.h5", *table(int(1_200_000 * scale), FLOATS_IN_A_ROW))
    title = "first epoch of a cold 3 GB file of 2.5 KB rows, over a read in order"
    yield first_epoch_over_reading(title, partial(on_a_cold_disk, [path]), 1.5, rounds=3)


def mounts(folder, scale):
    if not can_mount(folder):
        return
    x, y = table(int(120_000 * scale), FLOATS_IN_A_ROW)
    whole = [write(folder / "whole.h5", x, y)]
    shards = write_shards(folder, x, y, 40)
    for title, paths, is_direct in [
        ("first epoch of 300 MB on a mount, over reading the file there", whole, False),
        ("the same in 40 shards", shards, False),
        ("the same in one file, on a mount with no page cache", whole, True),
    ]:
        place = partial(on_a_new_mount, paths, is_direct)
        yield first_epoch_over_reading(title, place, 1.3, rounds=1)
