"""Independent random streams, all keyed on the one seed."""

from __future__ import annotations

import enum

import numpy as np


class Stream(enum.IntEnum):
    SHUFFLE = 1
    DRAW = 2
    PREPROCESS = 3
    SPLIT = 4
    BUCKETS = 5


def generator(seed: int, stream: Stream, *key: int) -> np.random.Generator:
    """Seed and key are hashed together, so seed 1 in epoch 0 is unrelated to seed 0 in epoch 1."""
    return np.random.Generator(
        np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(stream, *key)))
    )
