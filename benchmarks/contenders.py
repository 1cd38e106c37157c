"""The ways to read a shuffled batch. Each returns a function that reads one and counts its rows."""

import contextlib
import itertools
import os

import h5py
import numpy as np

from benchmarks.timing import drain
from keras_h5seq import H5Sequence


def batch_order(loader):
    """Batch numbers in random order, without end, as Keras asks any PyDataset for them."""
    return itertools.cycle(np.random.default_rng(0).permutation(len(loader)).tolist())


def shuffled_rows(loader):
    """The loader's own batches of row numbers, worked out before the clock starts."""
    return itertools.cycle(
        [loader.rows(i) for i in itertools.islice(batch_order(loader), len(loader))]
    )


def with_loader(loader):
    order = batch_order(loader) if loader.training else itertools.cycle(range(len(loader)))
    return lambda: len(loader[next(order)][0])


def iterating(batches):
    """`batches` can be iterated again and again, and gives tuples."""
    endless = itertools.chain.from_iterable(itertools.repeat(batches))
    return lambda: len(next(endless)[0])


def first_epoch(*arguments, **options):
    with H5Sequence(*arguments, **options) as loader:
        drain(loader)


def with_numpy(loader, *arrays):
    rows = shuffled_rows(loader)

    def read():
        batch = next(rows)
        for array in arrays:
            array[batch]
        return len(batch)

    return read


def sorted_list(dataset, rows):
    order = rows.argsort()
    values = np.empty((len(rows), *dataset.shape[1:]), dataset.dtype)
    values[order] = dataset[rows[order]]
    return values


def row_by_row(dataset, rows):
    return np.stack([dataset[row] for row in rows.tolist()])


def with_h5py(loader, files, keys, gather):
    """`files` are open, and hold equal shares of the rows."""
    datasets, rows = [[file[key] for key in keys] for file in files], shuffled_rows(loader)

    def read():
        batch = next(rows)
        owners, inside = np.divmod(batch, loader.num_samples // len(files))
        for owner in np.unique(owners):
            for dataset in datasets[owner]:
                gather(dataset, inside[owners == owner])
        return len(batch)

    return read


@contextlib.contextmanager
def plain_loaders(loader, paths, keys):
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(h5py.File(path)) for path in paths]
        yield {
            "h5py, sorted list": with_h5py(loader, files, keys, sorted_list),
            "h5py, row by row": with_h5py(loader, files, keys, row_by_row),
        }


def better_h5py(rates):
    """`rates` with the two plain h5py loaders replaced by the faster."""
    plain = [rates.pop(name) for name in list(rates) if name.startswith("h5py, ")]
    return {**rates, "h5py": max(plain)} if plain else rates


def with_tf_data(loader, paths, keys, stack=False):
    """The pipelines that people write with tf.data, or none without tensorflow-io installed."""
    try:
        import tensorflow_io as tfio
    except ImportError:
        return {}
    import tensorflow as tf

    size, count = loader.batch_size, loader.num_samples
    specs = tuple(tf.TensorSpec((None, *part.shape[1:]), tf.float32) for part in loader[0])
    files = [] if stack else [h5py.File(path) for path in paths]

    def gathered(rows):
        rows = np.asarray(rows)
        if stack:
            samples = []
            for row in rows:
                with h5py.File(paths[row]) as file:
                    samples.append([file[key][()] for key in keys])
            return tuple(np.stack(part).astype("f4") for part in zip(*samples, strict=True))
        owners, inside = np.divmod(rows, count // len(files))
        pieces = [
            [sorted_list(files[owner][key], inside[owners == owner]) for owner in np.unique(owners)]
            for key in keys
        ]
        return tuple(np.concatenate(piece).astype("f4") for piece in pieces)

    def stored(path):
        parts = [tfio.IODataset.from_hdf5(os.fspath(path), f"/{key}") for key in keys]
        return tf.data.Dataset.zip(tuple(parts))

    rows = shuffled_rows(loader)
    indices = tf.data.Dataset.from_tensor_slices(np.random.default_rng(0).permutation(count))
    pipelines = {
        "from_generator": tf.data.Dataset.from_generator(
            lambda: map(gathered, rows), output_signature=specs
        ),
        "py_function": indices.batch(size).map(
            lambda i: tf.py_function(gathered, [i], [tf.float32] * len(keys))
        ),
    }
    # tensorflow-io reads only in stored order, so it is timed with no shuffle at all.
    if stack:
        spec = {f"/{key}": tf.float64 for key in keys}

        def sample(path):
            opened = tfio.IOTensor.from_hdf5(path, spec=spec)
            return tuple(opened(name).to_tensor() for name in spec)

        names = tf.data.Dataset.from_tensor_slices([os.fspath(path) for path in paths])
        pipelines["tensorflow-io"] = names.map(sample).batch(size)
    else:
        joined = stored(paths[0])
        for path in paths[1:]:
            joined = joined.concatenate(stored(path))
        pipelines["tensorflow-io"] = joined.batch(size)

    def reading(pipeline):
        # Without this, tf.data reads ahead on threads of its own, during the others' turns.
        options = tf.data.Options()
        options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
        batches = iter(pipeline.repeat().with_options(options))
        return lambda: len(next(batches)[0])

    return {name: reading(pipeline) for name, pipeline in pipelines.items()}
