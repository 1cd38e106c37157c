"""Seismic traces, a dataset each, with their labels in a CSV that has another order and gaps."""

import tempfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pandas as pd

from keras_h5seq import H5Array, H5Sequence


def write_files(folder, count=1500):
    """Noise on three channels, and in half of the traces a burst. The CSV lacks a tenth."""
    rng, records = np.random.default_rng(0), []
    with h5py.File(folder / "waves.h5", "w") as file:
        for number in range(count):
            trace, is_quake = rng.normal(0, 100, (3, 200)), rng.random() < 0.5
            onset = rng.integers(150)
            trace[:, onset : onset + 50] += is_quake * 300 * np.sin(np.arange(50))
            file[f"data/trace_{number}"] = trace.astype("int16")
            records.append((f"trace_{number}", "earthquake" if is_quake else "noise", number % 30))
    table = pd.DataFrame(records, columns=["trace_name", "kind", "station"])
    table.sample(frac=0.9, random_state=0).to_csv(folder / "labels.csv", index=False)


def main(folder):
    write_files(folder)
    table = pd.read_csv(folder / "labels.csv", index_col="trace_name")
    traces = H5Array(folder / "waves.h5", "data/*", stack=True)
    traces = traces.take(np.flatnonzero(pd.Index(traces.names("data/(.+)")[:]).isin(table.index)))
    names = traces.names("data/(.+)")
    kinds = names.lookup(table["kind"]).encode()

    data = H5Sequence(x=traces.transpose(0, 2, 1).astype("float32") / 100, y=kinds)
    train, val = data.split(0.2, shuffle=True, groups=names.lookup(table["station"]))

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((200, 3)),
            keras.layers.Conv1D(8, 9, activation="relu"),
            keras.layers.GlobalMaxPooling1D(),
            keras.layers.Dense(len(kinds.classes), "softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(train, epochs=3, verbose=2)
    print(f"validation accuracy: {model.evaluate(val, verbose=0)[1]:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
