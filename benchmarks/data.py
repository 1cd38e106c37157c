"""Inputs and labels to measure with, and files that hold them."""

import h5py
import hdf5plugin
import numpy as np

CODECS = {
    "gzip": {"compression": "gzip"},
    "LZF": {"compression": "lzf"},
    "Zstd": hdf5plugin.Zstd(),
    "LZ4": hdf5plugin.LZ4(),
    "Blosc": hdf5plugin.Blosc(),
    "Blosc2": hdf5plugin.Blosc2(),
    "bitshuffle": hdf5plugin.Bitshuffle(),
}


def table(count, *shape):
    rng = np.random.default_rng(0)
    return rng.random((count, *shape), "f4"), rng.integers(10, size=count)


def pictures(count, *shape):
    """Noise that compresses to about two thirds. With no repeats, it is the slowest to decode."""
    rng = np.random.default_rng(0)
    return rng.integers(32, size=(count, *shape), dtype="u1"), rng.integers(10, size=count)


def photographs(count, height, width):
    """Crops of the photograph of a temple that comes with scikit-learn."""
    from sklearn.datasets import load_sample_image

    photo = load_sample_image("china.jpg")
    rng = np.random.default_rng(0)
    corners = rng.integers(np.subtract(photo.shape[:2], (height, width)), size=(count, 2))
    crops = [photo[top : top + height, left : left + width] for top, left in corners]
    return np.stack(crops), rng.integers(10, size=count)


def write(path, x, y, **layout):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, **layout)
        file["y"] = y
    return path


def write_shards(folder, x, y, count):
    shares = np.array_split(np.arange(len(x)), count)
    return [write(folder / f"part{k}.h5", x[rows], y[rows]) for k, rows in enumerate(shares)]


def write_growing(path, x, y):
    """A file as a logger writes it: rows are appended, in the chunks that h5py chooses."""
    with h5py.File(path, "w") as file:
        for name, values in {"x": x, "y": y}.items():
            row_shape = values.shape[1:]
            dataset = file.create_dataset(
                name, (0, *row_shape), values.dtype, maxshape=(None, *row_shape)
            )
            dataset.resize(len(values), axis=0)
            dataset[:] = values
    return path


def load(*paths):
    """The inputs and the labels of these files, in memory."""
    parts = []
    for path in paths:
        with h5py.File(path) as file:
            parts.append((file["x"][:], file["y"][:]))
    if len(parts) == 1:
        return parts[0]
    return tuple(map(np.concatenate, zip(*parts, strict=True)))
