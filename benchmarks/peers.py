"""Against torch's DataLoader and Grain over h5py, where installed, with the same workers."""

import contextlib
from importlib.util import find_spec

import numpy as np

from benchmarks.contenders import iterating
from benchmarks.data import photographs, table, write
from benchmarks.decoding import CODECS
from benchmarks.samples import Samples
from benchmarks.timing import Result, race
from keras_h5seq import H5Sequence

BATCH = 64


def peers(folder, scale):
    x, y = table(int(50_000 * scale), 768)
    photos, few = photographs(int(6_400 * scale), 96, 96), int(2000 * scale)
    shares = enumerate(zip(np.split(x, 50), np.split(y, 50), strict=True))
    layouts = {
        "contiguous": [write(folder / "plain.h5", x, y)],
        "50 files": [write(folder / f"part{k}.h5", *share) for k, share in shares],
        "a file a sample": [write(folder / f"one{k}.h5", x[k], y[k]) for k in range(few)],
        "automatic gzip chunks": [write(folder / "auto.h5", x, y, compression="gzip")],
        **{
            f"{name} rows": [
                write(folder / f"{name}.h5", *photos, chunks=(1, 96, 96, 3), **CODECS[name])
            ]
            for name in ("gzip", "LZ4")
        },
    }
    for case, paths in layouts.items():
        for workers in (0, 2) if scale == 1 else (0,):
            yield against_peers(case, paths, workers)


def against_peers(case, paths, workers):
    stack = case == "a file a sample"
    options = {"workers": workers, "use_multiprocessing": workers > 0, "cache": "rows" not in case}
    with contextlib.ExitStack() as running:
        loader = H5Sequence(paths, "x", "y", batch_size=BATCH, stack=stack, **options)
        samples = Samples(paths, loader.num_samples, stack)
        contenders = {"loader": iterating(running.enter_context(loader))}
        if find_spec("torch"):
            from torch.utils.data import DataLoader

            # Forked beside TensorFlow, its workers crash.
            lasting = {"persistent_workers": True, "multiprocessing_context": "spawn"}
            theirs = DataLoader(
                samples, BATCH, True, num_workers=workers, **lasting if workers else {}
            )
            contenders["DataLoader"] = iterating(theirs)
        if find_spec("grain"):
            batches = running.enter_context(contextlib.closing(with_grain(samples, workers)))
            contenders["Grain"] = lambda: len(next(batches)[0])
        for read in contenders.values():
            read()
        rates = race(contenders, rounds=3)
    return Result(f"{case}, {workers or 'no'} workers", rates, {"DataLoader": 1, "Grain": 1})


def with_grain(samples, workers):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    rows = grain.MapDataset.source(samples).shuffle(seed=0).repeat().batch(BATCH)
    # Its threads would only wait for h5py's lock, and read ahead during the others' turns.
    batches = rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    if workers:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers))
    return iter(batches)
