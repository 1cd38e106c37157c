"""Independent random streams, all keyed on the one seed."""

from __future__ import annotations

import enum

import numpy as np

from keras_h5seq.rows import Array, Rows


class Stream(enum.IntEnum):
    SHUFFLE = 1
    DRAW = 2
    PREPROCESS = 3
    SPLIT = 4
    BUCKETS = 5
    MIX = 6


def generator(seed: int, stream: Stream, *key: int) -> np.random.Generator:
    """The generator for a seed and a key, such as an epoch.

    The two are hashed together, so seed 1 in epoch 0 is unrelated to seed 0 in epoch 1.
    """
    entropy = np.random.SeedSequence(seed, spawn_key=(stream, *key))
    return np.random.Generator(np.random.PCG64(entropy))


def order_by_class(classes: Array, rng: np.random.Generator | None) -> Rows:
    """All positions, class by class. Inside a class they ascend, or with `rng` are shuffled."""
    order = np.arange(len(classes)) if rng is None else rng.permutation(len(classes))
    by_class: Rows = order[classes[order].argsort(kind="stable")]
    return by_class
