"""Cold files larger than memory. Each measurement is a process of its own. They need Linux."""

import json
import shutil
import subprocess
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path

import h5py
import numpy as np

import keras_h5seq
from benchmarks.samples import Samples
from benchmarks.timing import evict, read_in_order, seconds

BATCH_SIZE = 256
# The others would take up to hours, so they are stopped after this long and their rate counts.
OTHERS_SECONDS = 30


def probe(function, path, *arguments):
    evict(path)
    command = [sys.executable, "-m", __name__, function.__name__, *map(str, (path, *arguments))]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def write_large(path, gigabytes, row_bytes):
    if shutil.disk_usage(path.parent).free < 1.2e9 * gigabytes:
        raise SystemExit(f"{path.parent} has too little room for a file of {gigabytes} GB.")
    block = np.random.default_rng(0).random((2**26 // row_bytes, row_bytes // 4), "f4")
    count = len(block) * int(np.ceil(gigabytes * 1e9 / block.nbytes))
    with h5py.File(path, "w") as file:
        file["y"] = np.resize(np.arange(10, dtype="u1"), count)
        dataset = file.create_dataset("x", (count, block.shape[1]), "f4")
        for start in range(0, count, len(block)):
            dataset[start : start + len(block)] = block
    return count


def sequential(path):
    return seconds(read_in_order, [path])


def watch_memory():
    """A list that fills with this process's anonymous and shared memory, in GB."""
    readings = []

    def watch():
        while True:
            status = Path("/proc/self/status").read_text()
            sizes = (status.split(name)[1].split()[0] for name in ("RssAnon:", "RssShmem:"))
            readings.append(sum(map(int, sizes)) * 1024 / 1e9)
            time.sleep(0.5)

    threading.Thread(target=watch, daemon=True).start()
    return readings


def loader_of(path, **options):
    return keras_h5seq.H5Sequence(path, "x", "y", batch_size=BATCH_SIZE, **options)


def timed(batches, most_seconds=float("inf")):
    memory = watch_memory()
    rows = 0
    first = None
    longest_wait = 0
    began = latest = time.perf_counter()
    for batch in batches:
        now = time.perf_counter()
        rows += len(batch[1])
        first = first or now - began
        longest_wait = max(longest_wait, now - latest)
        latest = now
        if now - began > most_seconds:
            break
    rate = rows / (latest - began)
    return {"rate": rate, "first": first, "longest wait": longest_wait, "memory": max(memory)}


def epoch(path):
    return timed(loader_of(path))


def peer(path, name, count):
    samples = Samples([path], int(count))
    if name == "DataLoader":
        from torch.utils.data import DataLoader

        return timed(DataLoader(samples, BATCH_SIZE, shuffle=True, num_workers=2), OTHERS_SECONDS)
    import grain

    return timed(
        grain.MapDataset.source(samples).shuffle(seed=0).batch(BATCH_SIZE).to_iter_dataset(),
        OTHERS_SECONDS,
    )


def fit(path):
    import keras

    loader = loader_of(path, workers=2)
    x, _ = loader[0]
    model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Dense(10, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    memory = watch_memory()
    return {"seconds": seconds(model.fit, loader, verbose=0), "memory": max(memory)}


def beyond_memory(folder, gigabytes):
    """Yields a line for each measurement."""
    path = folder / "large.h5"
    for row_bytes, target in [(256, 7), (3072, 7), (150_000, 1.6)]:
        count = write_large(path, gigabytes, row_bytes)
        in_order = probe(sequential, path)
        ours = probe(epoch, path)
        ratio = count / ours["rate"] / in_order
        yield (
            f"{gigabytes} GB of {row_bytes:,}-byte rows: {ours['rate']:,.0f} rows/s. An epoch "
            f"takes {ratio:.1f} x one read in order ({in_order:.0f} s), target {target}: "
            f"{'met' if ratio <= target else 'MISSED'}. First batch {ours['first']:.2f} s, "
            f"longest wait {ours['longest wait']:.1f} s (target 5), peak "
            f"anonymous and shared memory {ours['memory']:.1f} GB."
        )
        for name, module in {"DataLoader": "torch", "Grain": "grain"}.items():
            if row_bytes == 256 and find_spec(module):
                rate = probe(peer, path, name, count)["rate"]
                yield f"    {ours['rate'] / rate:8.2f} x {name} ({rate:,.0f} rows/s)"
        if row_bytes == 3072:
            ours = probe(fit, path)
            yield f"    fit on two threads: {ours['seconds']:.0f} s, {ours['memory']:.1f} GB"
        path.unlink()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
