"""The speed of a loop over files that are in the page cache."""

import contextlib

import h5py

from benchmarks.contenders import iterating, row_by_row, with_h5py, with_numpy
from benchmarks.data import CODECS, photographs, pictures, table, write
from benchmarks.scoreboard.scores import NOW, Score, paired_ratios
from benchmarks.timing import drain, rates_by_turn

# The release that decoded straight from a memory map, which was quick but not safe.
DECODING_RECORD = "e5f3818"
# Targets here are as close as 5%, which the usual seven turns cannot tell.
ROUNDS = 25
SECONDS_A_TURN = 0.1


@contextlib.contextmanager
def warm_loaders(packages, path, **options):
    with contextlib.ExitStack() as stack:
        loaders = {}
        for name, package in packages.items():
            loaders[name] = stack.enter_context(package.H5Sequence(path, "x", "y", **options))
            drain(loaders[name])
        yield loaders


def loops_over(loaders):
    return {name: iterating(loader) for name, loader in loaders.items()}


def take_turns(contenders):
    return rates_by_turn(contenders, rounds=ROUNDS, seconds_a_turn=SECONDS_A_TURN)


def dense_rows(folder, scale, packages):
    digits = pictures(int(60_000 * scale), 28, 28)
    vectors = table(int(100_000 * scale), 768)
    for case, (x, y), batch_size, chunks in [
        ("28 x 28 images in batches of 32", digits, 32, None),
        ("unfiltered chunks of 64 rows of 3 KB", vectors, 128, (64, 768)),
    ]:
        path = write(folder / f"{batch_size}.h5", x, y, chunks=chunks)
        with warm_loaders(packages, path, batch_size=batch_size) as loaders:
            rates = take_turns({**loops_over(loaders), "NumPy": with_numpy(loaders[NOW], x, y)})
        ratios = paired_ratios("NumPy", rates, packages)
        yield Score(f"{case}, speed over NumPy's", ratios, target=0.7, is_speed=True)


def each_codec(folder, scale, packages):
    x, y = photographs(int(6_400 * scale), 96, 96)
    for codec, filters in CODECS.items():
        path = write(folder / f"{codec}.h5", x, y, chunks=(1, 96, 96, 3), **filters)
        with (
            warm_loaders(packages, path, batch_size=64, cache=False) as loaders,
            h5py.File(path) as file,
        ):
            plain_loop = with_h5py(loaders[NOW], [file], "xy", row_by_row)
            rates = take_turns({**loops_over(loaders), "h5py": plain_loop})
        ratios = paired_ratios("h5py", rates, packages)
        case = f"{codec} with `cache=False`, speed over"
        yield Score(f"{case} a plain h5py loop's", ratios, target=1, is_speed=True)
        if DECODING_RECORD in packages:
            ratios = paired_ratios(DECODING_RECORD, rates, packages)
            yield Score(f"{case} {DECODING_RECORD}'s", ratios, target=0.95, is_speed=True)
