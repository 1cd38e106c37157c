"""The time of `fit`, on the Keras backend that is in use."""

import contextlib
import functools
import gc
import itertools
import statistics
import time
import urllib.request

import h5py
import keras

from benchmarks import workers
from benchmarks.data import table, write, write_shards
from benchmarks.mount import CannotMount, SlowMount
from benchmarks.remote import serving
from benchmarks.scoreboard.scores import NOW, Score, paired_ratios, ratios_to
from benchmarks.timing import evict
from benchmarks.training import InMemory

BATCH_SIZE = 256
ROUNDS = 5
# An epoch's time varies by a third, and the closest target is 10%.
ROUNDS_ON_MANY_FILES = 25
# The releases and the bare `PyDataset` have no target.
ROUNDS_OF_A_COMPARISON = 3


def small_dense_model(width):
    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((width,)), *layers])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def fit(model, *data, **options):
    model.fit(*data, batch_size=BATCH_SIZE, verbose=0, **options)


def seconds_of_epochs(model, load, epochs=1):
    """The time of each epoch of a `fit` on `load()`. The first includes loading and start-up.

    What follows the last epoch is left out. There TensorFlow frees its iterator, which at random
    waits for a timer that doubles: a `fit` of 1.3 s, on arrays too, may then take 2.6.
    """
    marks = [time.perf_counter()]

    def mark_end(epoch, logs):
        marks.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_epoch_end=mark_end)
    fit(model, *load(), epochs=epochs, callbacks=[clock])
    return [end - start for start, end in itertools.pairwise(marks)]


def fit_on_many_files(folder, scale, packages):
    x, y = table(int(200_000 * scale), 64)
    targets = {60: 1.1, int(2000 * scale): 1.3}
    contenders = {"arrays": (x, y), "PyDataset": (InMemory(x, y, BATCH_SIZE),)}
    for count in targets:
        (shard_folder := folder / str(count)).mkdir()
        paths = write_shards(shard_folder, x, y, count)
        for name, package in packages.items():
            contenders[count, name] = (package.H5Sequence(paths, "x", "y", batch_size=BATCH_SIZE),)

    model = small_dense_model(64)
    fit(model, x, y)  # builds the model's graphs
    times = {name: [] for name in contenders}
    judged = ["arrays", *((count, NOW) for count in targets)]
    for turn in range(ROUNDS_ON_MANY_FILES if scale == 1 else 1):
        for name, data in contenders.items():
            if name in judged or turn < ROUNDS_OF_A_COMPARISON:
                times[name] += seconds_of_epochs(model, lambda data=data: data)
    over_arrays = paired_ratios("arrays", times, contenders)
    for count, target in targets.items():
        ratios = {name: over_arrays[count, name] for name in packages}
        case = f"`fit` on 200,000 rows of 64 floats in {count:,} files, time over arrays"
        yield Score(case, ratios, target)
    case = "the same from a bare `PyDataset` over the arrays, for comparison"
    yield Score(case, {NOW: over_arrays["PyDataset"]})


def fit_in_each_place(folder, scale, packages):
    """Each side starts from the file. The arrays are loaded whole first, as their users must."""
    (source := folder / "source").mkdir()
    x, y = table(int(120_000 * scale), 625)
    path = write(source / "train.h5", x, y)
    model = small_dense_model(625)
    fit(model, x, y)

    def as_arrays(file):
        if str(file).startswith("http"):
            file = urllib.request.urlretrieve(file, folder / "downloaded.h5")[0]
        with h5py.File(file) as root:
            return root["x"][:], root["y"][:]

    def as_loader(file):
        return (packages[NOW].H5Sequence(file, "x", "y", batch_size=BATCH_SIZE),)

    rounds = 3 if scale == 1 else 1
    for name, place in PLACES.items():
        with contextlib.suppress(CannotMount):
            measure = functools.partial(_first_and_later, model, place, path)
            turns = [(measure(as_loader), measure(as_arrays)) for _ in range(rounds)]
            for part, epoch in enumerate(["start-up and first epoch", "later epochs"]):
                ratio = statistics.median(ours[part] / theirs[part] for ours, theirs in turns)
                yield Score(f"`fit` on 300 MB {name}, {epoch}, time over arrays", {NOW: ratio})


def _first_and_later(model, place, path, load):
    """The seconds until the first epoch's end, and those of a later epoch."""
    gc.collect()  # a loader that is still alive would keep its file's pages in memory
    with place(path) as file:
        first, *later = seconds_of_epochs(model, functools.partial(load, file), epochs=3)
        return first, statistics.mean(later)


@contextlib.contextmanager
def _on_a_cold_disk(path):
    evict(path)
    yield path


@contextlib.contextmanager
def _on_a_mount(path):
    with SlowMount(path.parent) as mount:
        yield mount.folder / path.name


@contextlib.contextmanager
def _on_a_server(path):
    with serving(path.parent) as (url, _):
        yield f"{url}/{path.name}"


PLACES = {
    "on a cold disk": _on_a_cold_disk,
    "on a mount": _on_a_mount,
    "on a web server": _on_a_server,
}


def automatic_workers(folder, scale, packages):
    """The first two epochs, in which "auto" times batches and workers start, are left out."""
    for job in workers.jobs(folder, scale / 2):
        train = workers.trainer_for(job)
        loaders = {name: job.loader(package, workers="auto") for name, package in packages.items()}
        for name, setting in workers.FIXED.items():
            loaders[name] = job.loader(**setting)
        for loader in loaders.values():
            train(loader, epochs=2)
        times = {name: [] for name in loaders}
        for _ in range(ROUNDS if scale == 1 else 1):
            for name, loader in loaders.items():
                times[name] += train(loader)
        for loader in loaders.values():
            loader.close()
        medians = {name: statistics.median(taken) for name, taken in times.items()}
        best_fixed = min(medians[name] for name in workers.FIXED)
        case = f'`workers="auto"`, {job.name}, time over the best fixed choice'
        yield Score(case, ratios_to(best_fixed, medians, packages), target=1.15)
