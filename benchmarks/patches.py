"""Parts of large samples."""

import itertools
from importlib.util import find_spec

import h5py
import numpy as np

from benchmarks.contenders import first_epoch, iterating
from benchmarks.data import pictures, write
from benchmarks.timing import Result, drain, race, relay
from keras_h5seq import H5Array, H5Sequence

BATCH = 8


def crop(folder, scale):
    side = max(600, int(6000 * scale))
    x, box = np.ones((2, side, side), "f4"), np.s_[300:364, 500:564]
    for case, layout in [("tiled", {}), ("tiled, gzip", {"compression": "gzip"})]:
        path = write(folder / f"{case}.h5", x, 0, chunks=(1, 128, 128), **layout)
        array = H5Array(path, "x", select=box, cache=False)
        with h5py.File(path, rdcc_nbytes=0) as file:
            contenders = {
                "loader": lambda array=array: array[1].ndim // 2,
                "h5py": lambda dataset=file["x"]: dataset[(1, *box)].ndim // 2,
            }
            yield Result(f"a 64x64 crop, {case}", race(contenders), {"h5py": 1 / 3})


def slicing(volumes, size):
    rng = np.random.default_rng(0)

    def read():
        corners = rng.integers(0, volumes.shape[1] - size + 1, (BATCH, 3)).tolist()
        picks = zip(rng.integers(len(volumes), size=BATCH).tolist(), corners, strict=True)
        return len(np.stack([volumes[(k, *(slice(c, c + size) for c in at))] for k, at in picks]))

    return read


def patches(folder, scale):
    side = 192 if scale == 1 else 72
    x = pictures(8, side, side, side)[0].astype("f4")
    plain = write(folder / "plain.h5", x, 0)
    packed = write(folder / "gzip.h5", x, 0, chunks=(1, 32, 32, 32), compression="gzip")
    for size in (32, 64):
        yield from patches_of(size, x, plain, packed, max(2, int(2048 * scale) // size))


def patches_of(size, x, plain, packed, steps):
    def source(path):
        boxes = H5Array(path, "x").patches((size,) * 3, stride=1)
        return {"x": boxes, "batch_size": BATCH, "steps_per_epoch": steps}

    for case, path in [("contiguous", plain), ("32³ gzip chunks, later epochs", packed)]:
        with H5Sequence(**source(path)) as loader, h5py.File(plain) as file:
            drain(loader)
            contenders = {"loader": iterating(loader), "NumPy": slicing(x, size)}
            contenders["h5py, contiguous"] = slicing(file["x"], size)
            if find_spec("torchio") and path is plain:
                contenders["TorchIO's queue"] = with_torchio(file["x"], size)
            targets = {"NumPy": 0.5, "h5py, contiguous": 3, "TorchIO's queue": 1}
            yield Result(f"random {size}³ patches, {case}", race(contenders), targets)

    def with_h5py():
        with h5py.File(packed) as file:
            read = slicing(file["x"], size)
            drain(read() for _ in range(steps))

    rates = relay(
        steps * BATCH, {"loader": lambda: first_epoch(**source(packed)), "h5py": with_h5py}
    )
    yield Result(f"random {size}³ patches, 32³ gzip chunks, first epoch", rates, {"h5py": 1.5})


def with_torchio(volumes, size):
    import torch
    import torchio

    def subject(k):
        def reader(_):
            return torch.from_numpy(volumes[k][None]), np.eye(4)

        return torchio.Subject(x=torchio.ScalarImage(volumes.file.filename, reader=reader))

    subjects = torchio.SubjectsDataset([subject(k) for k in range(len(volumes))])
    queue = torchio.Queue(subjects, 256, 32, torchio.UniformSampler(size))
    loader = torchio.SubjectsLoader(queue, batch_size=BATCH)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    return lambda: len(next(batches)["x"][torchio.DATA])


def maps(folder, scale):
    import xarray as xr

    x = pictures(max(8, int(200 * scale)), 256, 512)[0].astype("f4")
    xr.Dataset({"t2m": (("time", "y", "x"), x)}).to_netcdf(path := folder / "maps.nc")
    loader = H5Sequence(x=H5Array(path, "t2m").patches((64, 64)), batch_size=32)
    contenders, rng = {"loader": iterating(loader)}, np.random.default_rng(0)
    with xr.open_dataset(path) as dataset:
        if find_spec("xbatcher"):
            import xbatcher

            tiles = xbatcher.BatchGenerator(dataset.t2m, {"time": 1, "y": 64, "x": 64})

            def read():
                picks = rng.integers(len(tiles), size=32).tolist()
                return len(np.stack([tiles[k].to_numpy() for k in picks]))

            contenders["xbatcher"] = read
        yield Result("shuffled 64x64 tiles of netCDF maps", race(contenders), {"xbatcher": 1})
