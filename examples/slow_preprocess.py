"""Slow Python code in `preprocess`, which is where worker processes pay.

Threads take turns at running Python code, so they gain nothing here. Processes run side by side.
"""

import tempfile
import zlib
from pathlib import Path

import keras
import numpy as np

from keras_h5seq import H5Sequence, write_h5

FEATURES = 256
WORD_LENGTH = 6


class WordCounts(H5Sequence):
    """Turns each DNA sequence into the counts of its short words, hashed into a fixed number."""

    def preprocess(self, batch, rng, training):
        sequences, labels = batch
        counts = np.zeros((len(sequences), FEATURES), "float32")
        for row, sequence in enumerate(sequences):
            for start in range(len(sequence) - WORD_LENGTH + 1):
                word = sequence[start : start + WORD_LENGTH]
                counts[row, zlib.crc32(word) % FEATURES] += 1
        return counts / counts.mean() - 1, labels


def samples(count):
    """Random sequences, of which every second one is rich in C and G."""
    rng = np.random.default_rng(0)
    for number in range(count):
        label = number % 2
        chances = [0.15, 0.35, 0.35, 0.15] if label else [0.35, 0.15, 0.15, 0.35]
        yield {"sequence": "".join(rng.choice(list("ACGT"), 1000, p=chances)), "label": label}


def train_with(path, **workers):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((FEATURES,)), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    with WordCounts(path, "sequence", "label", **workers) as data:
        train, validation = data.split(0.1)
        model.fit(train, epochs=2, verbose=0)
        print(workers, train.timings)
        return model.evaluate(validation, verbose=0)[1]


def main(folder):
    path = write_h5(folder / "dna.h5", samples(2000))
    train_with(path, workers=1)
    train_with(path, workers=2)
    accuracy = train_with(path, workers=2, use_multiprocessing=True)
    print(f"validation accuracy: {accuracy:.3f}")


if __name__ == "__main__":  # worker processes may import this file
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
