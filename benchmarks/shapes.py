"""Padded clips, encoded pictures and sparse matrices."""

import io
from importlib.util import find_spec

import h5py
import numpy as np
from PIL import Image

from benchmarks.contenders import first_epoch, iterating, shuffled_rows, with_numpy
from benchmarks.data import photographs
from benchmarks.timing import Result, drain, race, relay
from keras_h5seq import H5Array, H5Sequence, write_h5


def clips(folder, scale):
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(4, 0.6, int(10_000 * scale)).astype(int) + 1
    with h5py.File(folder / "clips.h5", "w") as file:
        for k, length in enumerate(lengths):
            file[str(k)] = rng.random((length, 40), "f4")
    loader = H5Sequence(x=H5Array(folder / "clips.h5", "*", stack=True, ragged=True).pad())
    order = shuffled_rows(loader)
    with h5py.File(folder / "clips.h5") as file:

        def padding():
            rows = next(order).tolist()
            batch = np.zeros((len(rows), lengths.max(), 40), "f4")
            for target, row in zip(batch, rows, strict=True):
                target[: lengths[row]] = file[str(row)][()]
            return len(batch)

        rates = race({"loader": iterating(loader), "h5py": padding})
    yield Result("a dataset for each clip, padded", rates, {"h5py": 5})
    bucketed, padded = (sum(x.size for (x,) in view) for view in (loader.bucket(8), loader))
    yield f"bucket(8): {bucketed / padded:.2f} of the values of pad() alone, target under 0.5"


def jpeg(folder, scale):
    def encoded(photo):
        Image.fromarray(photo).save(stream := io.BytesIO(), "JPEG", quality=90)
        return stream.getvalue()

    files = list(map(encoded, photographs(max(64, int(1024 * scale)), 375, 500)[0]))
    path, size = write_h5(folder / "jpeg.h5", {"x": files}), (224, 224)

    def with_pillow():
        with h5py.File(path) as file:
            dataset = file["x"]
            for rows in np.random.default_rng(0).permutation(len(files)).reshape(-1, 32):
                opened = (Image.open(io.BytesIO(dataset[row])).convert("RGB") for row in rows)
                np.stack([np.asarray(each.resize(size, Image.BILINEAR)) for each in opened])

    def ours(workers):
        return lambda: first_epoch(x=H5Array(path).images(size), workers=workers)

    rates = relay(len(files), {"loader": ours(1), "two": ours(2), "h5py": with_pillow})
    threads = {"loader": rates.pop("two"), "one thread": rates["loader"]}
    yield Result("JPEG to 224x224, first epoch", rates, {"h5py": 1.2})
    yield Result("JPEG to 224x224, two threads", threads, {"one thread": 1.6})
    with H5Sequence(x=(pictures := H5Array(path).images(size))) as loader:
        drain(loader)
        rates = race({"loader": iterating(loader), "NumPy": with_numpy(loader, pictures[:])})
    yield Result("JPEG to 224x224, later epochs", rates, {"NumPy": 0.7})


def sparse(folder, scale):
    import anndata
    import scipy.sparse

    rng, count = np.random.default_rng(0), max(512, int(20_000 * scale))
    columns = np.concatenate([np.sort(rng.choice(20_000, 1000, False)) for _ in range(count)])
    parts = rng.random(len(columns), "f4"), columns.astype("i4"), np.arange(count + 1) * 1000
    matrix = scipy.sparse.csr_matrix(parts, (count, 20_000))
    anndata.AnnData(matrix).write_h5ad(path := folder / "cells.h5ad")
    loader, backed = H5Sequence(path, "X", batch_size=128), anndata.read_h5ad(path, backed="r")
    order, stored = shuffled_rows(loader), backed.X
    contenders = {
        "loader": iterating(loader),
        "SciPy in memory": lambda: len(matrix[next(order)].toarray()),
        "anndata, backed": lambda: len(stored[next(order)].toarray()),
    }
    if find_spec("annbatch"):
        contenders |= with_annbatch(path)
    rates = race(contenders)
    backed.file.close()
    targets = {"SciPy in memory": 0.7, "anndata, backed": 5}
    yield Result("sparse rows, 20,000 columns at 5%", rates, targets)


def with_annbatch(path):
    """On its own converted store, which is shuffled once and then read in runs of rows."""
    import annbatch
    import zarr

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    collection = annbatch.DatasetCollection(str(path.with_suffix(".zarr")))
    collection.add_adatas(adata_paths=[str(path)], shuffle=True)

    def reading(run):
        options = {"shuffle": True, "preload_to_gpu": False, "to": None}
        loader = annbatch.Loader(batch_size=128, chunk_size=run, preload_nchunks=256, **options)
        loader = loader.use_collection(collection)

        def endless():
            while True:
                yield from loader

        batches = endless()
        return lambda: len(next(batches)["X"].toarray())

    return {"annbatch, runs of 32": reading(32), "annbatch, single rows": reading(1)}
