"""What a release's users can see of its row order, and the program that records it.

The files in `tests/released/` were written by running this program on the release itself:

    PYTHONPATH=<a checkout of the release> python tests/released_runs.py

A later change must give the same results. Never record them again to make a test pass.
"""

import itertools
import json
import tempfile
from pathlib import Path

import keras
import numpy as np

from keras_h5seq import H5Array, H5Sequence, write_h5

FOLDER = Path(__file__).parent / "released"
IDS = np.arange(60)
CLASSES = IDS * 7 % 11 % 3
GROUPS = IDS // 4
CLIP_LENGTHS = 1 + IDS * 5 % 13
# Above 4,194,304 rows the shuffle is computed, and not stored.
MANY_ROWS = 5_000_000


class Drawing(H5Sequence):
    """Gives the row numbers, and a draw from the `rng` of `preprocess` for each row."""

    def preprocess(self, batch, rng, training):
        ids = batch[0][1] if isinstance(batch[0], tuple) else batch[0]
        return ids, rng.integers(1000, size=len(ids))


def plain(folder, **options):
    return Drawing(x=IDS, y=CLASSES, **{"batch_size": 8, "seed": 3, **options})


def labelled(folder, **options):
    """Without `preprocess`, so that the classes are the stored ones."""
    return H5Sequence(x=IDS, y=CLASSES, **{"batch_size": 8, "seed": 3, **options})


def clips(folder, **options):
    path = Path(folder) / "clips.h5"
    if not path.exists():
        write_h5(path, {"x": [np.ones(length, "f4") for length in CLIP_LENGTHS]})
    return Drawing(x=(H5Array(path).pad(), IDS), **{"batch_size": 8, "seed": 3, **options})


def many(folder, **options):
    return Drawing(x=np.arange(MANY_ROWS), **{"batch_size": 8, "seed": 3, **options})


def windowed(folder, **options):
    path = Path(folder) / "series.h5"
    if not path.exists():
        write_h5(path, {"x": IDS})
    ends = H5Array(path).windows(4, steps=-1)
    return Drawing(x=ends, **{"batch_size": 8, "seed": 3, **options})


def whole(loader):
    return loader


def mixed(loader):
    return loader.mix(CLASSES, {0: 2, 1: 1, 2: 1})


def weighted(loader):
    return loader.resample(IDS % 5)


def second_shard(loader):
    return loader.shard(1, 2)


def bucketed(loader):
    return loader.bucket(3)


# For each name: the data, the loader's options, and the view.
ORDERS = {
    "shuffled": (plain, {}, whole),
    "another seed": (plain, {"seed": 2**40}, whole),
    "unshuffled": (plain, {"shuffle": False}, whole),
    "ordered": (plain, {}, lambda loader: loader.ordered()),
    "drop_remainder": (plain, {"drop_remainder": True}, whole),
    "steps_per_epoch": (plain, {"steps_per_epoch": 5}, whole),
    "block_size": (plain, {"batch_size": 16, "block_size": 2}, whole),
    "block_size with a short run": (plain, {"batch_size": 56, "block_size": 7}, whole),
    "block_size in a chain": (
        plain,
        {"batch_size": 16, "block_size": 2, "steps_per_epoch": 3},
        whole,
    ),
    "many rows": (many, {}, whole),
    "many rows in runs": (many, {"batch_size": 16, "block_size": 2}, whole),
    "many rows, a shard": (many, {}, second_shard),
    "subset": (plain, {}, lambda loader: loader.subset(IDS[::-3])),
    "shard": (plain, {}, second_shard),
    "shard of a shard": (plain, {"batch_size": 4}, lambda loader: loader.shard(0, 2).shard(1, 3)),
    "shard in a chain": (plain, {"steps_per_epoch": 5}, second_shard),
    "shard, ordered": (plain, {}, lambda loader: loader.shard(1, 3).ordered()),
    "resample": (plain, {}, weighted),
    "resample, balanced": (labelled, {}, lambda loader: loader.resample("balanced")),
    "resample, a shard": (plain, {}, lambda loader: second_shard(weighted(loader))),
    "mix": (plain, {}, mixed),
    "mix, balanced": (plain, {}, lambda loader: loader.mix(CLASSES)),
    "mix, together": (plain, {}, lambda loader: loader.mix(GROUPS, together=2)),
    "mix, a shard": (plain, {}, lambda loader: second_shard(mixed(loader))),
    "mix in a chain": (plain, {"steps_per_epoch": 5}, mixed),
    "bucket": (clips, {}, bucketed),
    "bucket, unshuffled": (clips, {"shuffle": False}, bucketed),
    "bucket, drop_remainder": (clips, {"drop_remainder": True}, bucketed),
    "bucket in a chain": (clips, {"steps_per_epoch": 5}, bucketed),
    "bucket, a shard": (clips, {"batch_size": 4}, lambda loader: second_shard(bucketed(loader))),
    "bucket, resampled": (clips, {}, lambda loader: bucketed(weighted(loader))),
}

# For each name: the data, and the options of `split` and `folds`.
SPLITS = {
    "plain": (labelled, {}),
    "shuffled": (labelled, {"shuffle": True}),
    "stratified": (labelled, {"stratify": True}),
    "shuffled and stratified": (labelled, {"shuffle": True, "stratify": True}),
    "stratified by other labels": (labelled, {"shuffle": True, "stratify": IDS % 2}),
    "grouped": (labelled, {"groups": GROUPS}),
    "shuffled groups": (labelled, {"shuffle": True, "groups": GROUPS}),
    "stratified groups": (labelled, {"shuffle": True, "stratify": GROUPS % 2, "groups": GROUPS}),
    "windows": (windowed, {}),
}

# For each name: the order whose state is saved, and the batch size at which it goes on.
RESUMED = {
    "shuffled": ("shuffled", 8),
    "smaller batches": ("shuffled", 5),
    "larger batches": ("shuffled", 11),
    "unshuffled, smaller batches": ("unshuffled", 5),
    "a chain, smaller batches": ("steps_per_epoch", 5),
    "runs, larger batches": ("block_size", 18),
    "a shard, smaller batches": ("shard", 3),
    "resample, smaller batches": ("resample", 5),
    "mix": ("mix", 8),
    "bucket": ("bucket", 8),
}

MOST_BATCHES = 12
BACKUP_STEP = 11


def view_of(name, folder, **changes):
    make, options, view = ORDERS[name]
    return view(make(folder, **{**options, **changes}))


def batches_of(loader, epochs=2):
    """The first batches of the next epochs, as lists."""
    return [
        [[part.tolist() for part in batch] for batch in itertools.islice(batches, MOST_BATCHES)]
        for batches in loader.epochs(epochs)
    ]


def order_of(name, folder):
    return batches_of(view_of(name, folder))


def splits_of(name, folder):
    make, options = SPLITS[name]
    loader = make(folder)
    pairs = [loader.split(0.25, **options), *loader.folds(3, **options)]
    return [
        {
            "train": train.rows().tolist(),
            "validation": validation.rows().tolist(),
            "first batch": train.rows(0).tolist(),
        }
        for train, validation in pairs
    ]


def state_of(name, folder):
    """The state three batches into the second epoch."""
    loader = view_of(RESUMED[name][0], folder)
    loader.epoch = 1
    batches = next(loader.epochs(1))
    for _ in range(3):
        next(batches)
    return loader.get_state()


def batches_after(state, name, folder):
    order, batch_size = RESUMED[name]
    loader = view_of(order, folder, batch_size=batch_size)
    loader.set_state(state)
    return batches_of(loader)


def model_and_loader():
    """A model whose weights are set by hand, so that every backend starts alike."""
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, "softmax")])
    model.set_weights([np.linspace(-1, 1, 6, dtype="f4").reshape(2, 3), np.zeros(3, "f4")])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "sparse_categorical_crossentropy")
    x = np.stack([IDS / 60, IDS % 7 / 7], axis=1).astype("f4")
    return model, H5Sequence(x=x, y=CLASSES, batch_size=8, seed=3)


class Interrupt(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if int(self.model.optimizer.iterations.numpy()) == BACKUP_STEP:
            raise KeyboardInterrupt


def record_backup():
    model, loader = model_and_loader()
    model.fit(loader, epochs=3, verbose=0)
    weights = [values.tolist() for values in model.get_weights()]
    (FOLDER / "weights_after_backup.json").write_text(json.dumps(weights) + "\n")

    model, loader = model_and_loader()
    backup = loader.backup(FOLDER / "backup_version_2", save_freq=1)
    try:
        model.fit(loader, epochs=3, callbacks=[backup, Interrupt()], verbose=0)
    except KeyboardInterrupt:
        return
    raise AssertionError("The run was not interrupted.")


def save(name, results):
    """As JSON, with a line for each case."""
    lines = [f" {json.dumps(case)}: {json.dumps(result)}" for case, result in results.items()]
    (FOLDER / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(folder):
    save("orders.json", {name: order_of(name, folder) for name in ORDERS})
    save("splits.json", {name: splits_of(name, folder) for name in SPLITS})
    resumed = {}
    for name in RESUMED:
        state = state_of(name, folder)
        resumed[name] = {"state": state, "rest": batches_after(state, name, folder)}
    save("states_version_2.json", resumed)
    record_backup()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(scratch)
