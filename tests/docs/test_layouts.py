"""The loader for each file layout trains on the right rows."""

import io
import zipfile

import anndata
import h5py
import hdf5plugin
import keras
import matplotlib.image
import netCDF4
import numpy as np
import pandas as pd
import pytest
from helpers import write
from manual import RNG, X, Y, sections
from PIL import Image
from scipy import sparse

from keras_h5seq import H5Sequence, write_h5
from keras_h5seq.testing import assert_matches_arrays

# Each of these writes the files of one recipe, and returns the `x` and `y` it should give.


def separate_files(folder):
    write("X_learn.hdf5", data=X)
    write("Y_learn.hdf5", data=Y)
    return X, Y


def shards(folder):
    (folder / "shards").mkdir()
    write("shards/2.h5", data=X[:7], label=Y[:7].astype("f4"))
    write("shards/3.h5", data=X[:0], label=Y[:0])
    write("shards/10.h5", {"compression": "gzip"}, data=X[7:], label=Y[7:].astype("u1"))
    return X, Y


def file_for_each_sample(folder):
    (folder / "runs").mkdir()
    for number in range(40):
        write(f"runs/{number}.h5", epsilon=X[number], energy=Y[number])
    return X, Y


def group_for_each_sample(folder):
    write("scans.h5", **{f"p{number}/image": X[number] for number in range(40)})
    pd.DataFrame({"name": [f"p{n}" for n in range(40)], "label": Y})[::-1].to_csv("labels.csv")
    return X, Y


def labelled(folder):
    kinds = np.arange(40) // 20
    with h5py.File("sounds.h5", "w") as file:
        for number, kind in enumerate(kinds):
            dataset = file.create_dataset(f"{('bell', 'horn')[kind]}/{number}", data=X[number])
            dataset.attrs["speaker"] = number % 5
    return X, kinds


def clips(folder):
    """Most are of the full length, so that they share a bucket and a plain model can take them."""
    with h5py.File("speech.h5", "w") as file:
        for number, row in enumerate(X):
            file[f"clips/{number}"] = row[: 4 if number else 2]
            file[f"clips/{number}"].attrs["speaker"] = "ab"[Y[number]]
    return np.vstack([X[0] * [1, 1, 0, 0], X[1:]]), Y


def pictures(folder):
    images, files = RNG.integers(40, size=(40, 8, 8, 3), dtype="u1"), {}
    for number, image in enumerate(images):
        Image.fromarray(image).save(stream := io.BytesIO(), "PNG")
        files[f"{('cat', 'dog')[number // 20]}/{number}"] = np.void(stream.getvalue())
    write("pets.h5", **files)
    return images / 255, np.arange(40) // 20


def cells(folder):
    table = anndata.AnnData(sparse.csr_matrix(X * (X > 0.5)))
    table.obs["cell_type"] = np.array(["B", "T"])[Y]
    table.write_h5ad("pbmc.h5ad")
    return X * (X > 0.5), Y


def volumes(folder):
    (folder / "ct").mkdir()
    patches = []
    for number in range(2):
        image = RNG.random((4 + number, 5, 4))
        write(f"ct/{number}.h5", image=image, mask=image > 0.5)
        patches += [
            *np.lib.stride_tricks.sliding_window_view(image, (2, 2, 2)).reshape(-1, 2, 2, 2)
        ]
    return np.array(patches), np.array(patches) > 0.5


def episodes(folder):
    parts = {"obs/object": X, "actions": Y}
    write(
        "robot.h5",
        **{
            f"data/demo_{k}/{n}": v[10 * k : 10 * k + 10]
            for k in range(4)
            for n, v in parts.items()
        },
    )
    starts = np.flatnonzero(np.arange(40) % 10 <= 5)
    return np.stack([X[start : start + 5] for start in starts]), Y[starts + 4]


def frames(folder):
    (folder / "frames").mkdir()
    frame = pd.DataFrame({"price": Y, "height": X[:, 1], "width": X[:, 0]})
    frame[:9].to_hdf("frames/1.h5", key="df")
    frame[9:].to_hdf("frames/2.h5", key="df", format="table")
    return X[:, :2], Y


def records(folder):
    events = np.empty(40, [("kind", "i1"), ("mass", "f8"), ("momentum", "f8", 3)])
    events["kind"], events["mass"], events["momentum"] = Y, X[:, 3], X[:, :3]
    write("events.h5", events=events)
    return X, Y


def matlab(folder):
    with h5py.File("data.mat", "w", userblock_size=512) as file:
        file.create_dataset("X", data=X.T, compression="gzip")
        file["y"] = Y[None] * 1.0
    return X, Y


def packed(folder):
    with netCDF4.Dataset("clouds.nc", "w") as file:
        axes = file.createDimension("time", 40), file.createDimension("place", 4)
        height = file.createVariable("height", "i2", axes, zlib=True, fill_value=-1)
        height.scale_factor = 0.001
        height[:] = np.ma.masked_less(X, 0.1)
        heights = ((height[:] - height[:].mean()) / height[:].std()).filled(0)
    return heights[:-1], heights[1:]


def indirect(folder):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    for start in (0, 20):
        write(f"part{start}.h5", x=X[start : start + 20], y=Y)
        layout[start : start + 20] = h5py.VirtualSource(f"part{start}.h5", "x", (20, 4))
    with h5py.File("index.h5", "w") as file:
        file.create_virtual_dataset("virtual_images", layout)
        file["linked_labels"] = h5py.ExternalLink("part0.h5", "y")
    return X, Y


def archived(folder):
    with zipfile.ZipFile("shards.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(write("1.h5", x=X, y=Y))
    return X, Y


def damaged(folder):
    shards(folder)
    (folder / "shards" / "5.h5").write_bytes(b"cut short")
    return X, Y


def compressed(folder):
    (folder / "compressed").mkdir()
    plugins = [getattr(hdf5plugin, n)() for n in ("Blosc", "Blosc2", "Zstd", "LZ4", "Bitshuffle")]
    built_in = [{"compression": n} for n in ("gzip", "lzf", "szip") if n in h5py.filters.encode]
    for number, options in enumerate(plugins + built_in):
        write(f"compressed/{number}.h5", options, x=X, y=Y)
    return np.tile(X, (number + 1, 1)), np.tile(Y, number + 1)


def ragged(folder):
    tokens = np.array([np.ones(n % 9, "i4") for n in range(40)], h5py.vlen_dtype("i4"))
    write("reviews.h5", tokens=tokens, mood=np.array([b"bad", b"good"])[Y])
    return np.arange(6) < (np.arange(40) % 9)[:, None], Y


def new_file(folder):
    return np.repeat(np.arange(40)[:, None] / 40, 4, axis=1), np.arange(40) % 2


RECIPES = {
    "Inputs and labels in separate files": separate_files,
    "Shards": shards,
    "One file for each sample": file_for_each_sample,
    "One dataset or group for each sample": group_for_each_sample,
    "Labels in attributes and names": labelled,
    "Samples of differing shape": clips,
    "Encoded pictures": pictures,
    "Sparse matrices and groups of columns": cells,
    "Patches of large samples": volumes,
    "Episodes and windows": episodes,
    "pandas frames": frames,
    "Compound records": records,
    "MATLAB 7.3, and samples along another axis": matlab,
    "Packed netCDF4": packed,
    "Virtual datasets and external links": indirect,
    "Compression": compressed,
    "Archives": archived,
    "Damaged files": damaged,
    "Strings and variable-length rows": ragged,
    "Writing new files": new_file,
}


def assert_trains_on(loader, x, y):
    assert_matches_arrays(loader, x, y)
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Flatten(), keras.layers.Dense(y[0].size)]
    model = keras.Sequential(layers + [keras.layers.Reshape(y.shape[1:])] * (y.ndim > 2))
    model.compile(keras.optimizers.SGD(0.02), "mse")
    first, *_, last = model.fit(loader, epochs=3, verbose=0).history["loss"]
    assert last < first


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:1 of 4 files cannot be used")
@pytest.mark.parametrize("title", list(sections("layouts.md"))[1:])
def test_each_layouts_recipe(tmp_path, title):
    x, y = RECIPES[title](tmp_path)
    code, names = sections("layouts.md"), {}
    exec(code[""] + code[title], names)
    assert_trains_on(names["loader"], x, y)


@pytest.mark.slow
def test_encoded_images_are_decoded_in_preprocess():
    def encoded(image):
        stream = io.BytesIO()
        matplotlib.image.imsave(stream, image, format="png")
        return stream.getvalue()

    class Decoded(H5Sequence):
        def preprocess(self, batch, rng, training):
            files, y = batch
            return np.stack([matplotlib.image.imread(io.BytesIO(png))[..., :3] for png in files]), y

    images = RNG.integers(256, size=(40, 2, 2, 3), dtype="u1")
    path = write_h5("png.h5", {"png": [encoded(image) for image in images], "y": Y})
    assert_trains_on(Decoded(path, "png", "y"), images / 255, Y)
    with pytest.raises(Exception, match="Keras cannot take `x`, from 'png' in .*png.h5"):
        keras.Sequential([keras.layers.Dense(1)]).predict(H5Sequence(path, "png"), verbose=0)


@pytest.mark.once
def test_a_hundred_thousand_groups():
    x = RNG.random((100_000, 2))
    write("scans.h5", **{f"p{number}/image": row for number, row in enumerate(x)})
    pd.DataFrame({"label": x[:, 0] > 0.5}).astype(int).to_csv("labels.csv")
    y = pd.read_csv("labels.csv")["label"]
    assert_trains_on(
        H5Sequence("scans.h5", "p*/image", y, stack=True, batch_size=5000), x, y.to_numpy()
    )
