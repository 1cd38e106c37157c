"""The time of `fit` and `predict` with a tiny model, so that the loader's cost shows."""

import contextlib
import itertools
import time
import urllib.request
from functools import partial
from importlib.util import find_spec

import keras
import numpy as np

from benchmarks.data import load, photographs, pictures, table, write, write_shards
from benchmarks.remote import serving
from benchmarks.scoreboard.races import Race, calls
from benchmarks.scoreboard.storage import can_mount, on_a_cold_disk, on_a_new_mount
from keras_h5seq import H5Array, H5Sequence

BACKEND_NAMES = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "torch"}
# An epoch of small batches takes several times as long on torch, and varies less.
ROUNDS_ON_TORCH = 3


def dense_model():
    model = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def image_model():
    """A model that looks at one pixel, and so costs next to nothing."""
    corner = keras.layers.Lambda(lambda images: images[:, 0, 0])
    model = keras.Sequential([corner, keras.layers.Dense(10, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def seconds_of_epochs(model, load_data, batch_size, epochs, callbacks=()):
    """The time of each epoch of a `fit` on `load_data()`. The first includes that call.

    What follows the last epoch is left out. There TensorFlow frees its iterator, which at random
    waits for a timer that doubles: a `fit` of 1.3 s, on arrays too, may then take 2.6.
    """
    marks = [time.perf_counter()]

    def mark_end(epoch, logs):
        marks.append(time.perf_counter())

    callbacks = [*callbacks, keras.callbacks.LambdaCallback(on_epoch_end=mark_end)]
    model.fit(*load_data(), batch_size=batch_size, epochs=epochs, callbacks=callbacks, verbose=0)
    return [end - start for start, end in itertools.pairwise(marks)]


def fits(new_model, load_data, batch_size, step_seconds=0):
    """Turns of one epoch each. A step then waits for `step_seconds`, as for an accelerator."""
    model = new_model()
    data = load_data()
    callbacks = []
    if step_seconds:
        callbacks.append(Waiting(step_seconds))
    while True:
        yield from seconds_of_epochs(model, lambda: data, batch_size, 1, callbacks)


class Waiting(keras.callbacks.Callback):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def on_train_batch_end(self, batch, logs=None):
        time.sleep(self.seconds)


def loader_of(files, kind=H5Sequence, **options):
    return (kind(files, "x", "y", **options),)


def scaled_loader(path, **options):
    images = H5Array(path, "x", **options)
    return (H5Sequence(x=images / 255, y=H5Array(path, "y"), batch_size=64),)


def scaled_arrays(path):
    x, y = load(path)
    return (x / 255).astype("f4"), y


def on_each_backend(title, ours, theirs, target, rounds=7, rounds_on_torch=ROUNDS_ON_TORCH):
    for backend in filter(find_spec, BACKEND_NAMES):
        full_title = f"{title}, on {BACKEND_NAMES[backend]}"
        own_rounds = rounds_on_torch if backend == "torch" else rounds
        yield Race(full_title, ours, [theirs], target, backend, own_rounds)


def fit_on_a_table(folder, scale):
    path = write(folder / "table.h5", *table(int(20_000 * scale), 64))
    ours = partial(fits, dense_model, partial(loader_of, path), 32)
    theirs = partial(fits, dense_model, partial(load, path), 32)
    title = "`fit` on rows of 64 floats in batches of 32, over arrays"
    yield from on_each_backend(title, ours, theirs, 1.2, rounds=5)


def fit_on_images(folder, scale):
    path = write(folder / "images.h5", *pictures(int(12_800 * scale), 64, 64, 3))
    ours = partial(fits, image_model, partial(scaled_loader, path), 64)
    theirs = partial(fits, image_model, partial(scaled_arrays, path), 64)
    title = "`fit` on `uint8` images `/ 255`, over float32 arrays"
    # One full collection by Python doubles an epoch this short, and would sway a median of three.
    yield from on_each_backend(title, ours, theirs, 1.2, rounds_on_torch=7)


class ReadyMade(keras.utils.PyDataset):
    """The least that any `PyDataset` can do."""

    def __init__(self, x, y, batch_size):
        super().__init__()
        cuts = range(batch_size, len(x), batch_size)
        self.batches = list(zip(np.split(x, cuts), np.split(y, cuts), strict=True))

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def fit_on_wide_rows(folder, scale):
    path = write(folder / "wide.h5", *table(int(76_800 * scale), 1024))
    ours = partial(fits, dense_model, partial(loader_of, path, batch_size=256), 256)
    theirs = partial(fits, dense_model, lambda: [ReadyMade(*load(path), 256)], 256)
    title = "`fit` on batches of 1 MB, over a `PyDataset` of ready-made batches, on TensorFlow"
    yield Race(title, ours, [theirs], 1.15, rounds=5)


class Centred(H5Sequence):
    def preprocess(self, batch, rng, training):
        x, y = batch
        return x - 0.5, y


def predictions(load_data):
    model = dense_model()
    x, *_ = load_data()
    return calls(model.predict, x, verbose=0)


def small_batches_of_a_subclass(folder, scale):
    path = write(folder / "table.h5", *table(int(20_000 * scale), 64))
    loader = partial(loader_of, path, Centred)
    arrays = partial(load, path)
    ours = partial(fits, dense_model, loader, 32)
    theirs = partial(fits, dense_model, arrays, 32)
    title = "`fit` of a subclass on batches of 32, over arrays"
    yield from on_each_backend(title, ours, theirs, 1.2, rounds=5)
    ours = partial(predictions, loader)
    theirs = partial(predictions, arrays)
    title = "`predict` of a subclass on batches of 32, over arrays"
    yield from on_each_backend(title, ours, theirs, 1.2, rounds=5)


def fit_with_slow_steps(folder, scale):
    x, y = photographs(int(3_200 * scale), 96, 96)
    path = write(folder / "gzip.h5", x, y, chunks=(1, 96, 96, 3), compression="gzip")
    ours = partial(fits, image_model, partial(scaled_loader, path, cache=False), 64, 0.02)
    theirs = partial(fits, image_model, partial(scaled_arrays, path), 64, 0.02)
    title = "`fit` on gzip rows with `cache=False` and a step of 20 ms, over arrays"
    yield from on_each_backend(title, ours, theirs, 1.1, rounds=3)


def fit_on_many_files(folder, scale):
    x, y = table(int(200_000 * scale), 64)
    for count, target in {60: 1.1, int(2000 * scale): 1.3}.items():
        (shard_folder := folder / str(count)).mkdir()
        paths = write_shards(shard_folder, x, y, count)
        ours = partial(fits, dense_model, partial(loader_of, paths, batch_size=256), 256)
        theirs = partial(fits, dense_model, partial(load, *paths), 256)
        title = f"`fit` on 200,000 rows of 64 floats in {count:,} files, over arrays"
        yield Race(title, ours, [theirs], target, rounds=7)


@contextlib.contextmanager
def on_a_server(paths):
    with serving(paths[0].parent) as (url, _):
        yield [f"{url}/{path.name}" for path in paths]


def downloaded_arrays(file):
    if str(file).startswith("http"):
        file, _ = urllib.request.urlretrieve(file)
    arrays = load(file)
    urllib.request.urlcleanup()
    return arrays


def fits_from_a_file(place, load_data):
    """Turns that each begin with a new `place()`, and train for two epochs."""
    model = dense_model()
    while True:
        with place() as (file,):
            epochs = seconds_of_epochs(model, partial(load_data, file), 256, epochs=2)
        yield sum(epochs)


def fit_in_each_place(folder, scale):
    """Each side starts from the file. The arrays are loaded whole first, as their users must."""
    path = write(folder / "train.h5", *table(int(120_000 * scale), 625))
    places = {"a cold disk": on_a_cold_disk, "a web server": on_a_server}
    if can_mount(folder):
        places["a mount"] = on_a_new_mount
    for name, place in places.items():
        ours = partial(fits_from_a_file, partial(place, [path]), partial(loader_of, batch_size=256))
        theirs = partial(fits_from_a_file, partial(place, [path]), downloaded_arrays)
        title = f"start-up and two epochs of `fit` on 300 MB on {name}, over arrays"
        yield Race(title, ours, [theirs], rounds=2)
