"""Boxes of an array that lies unencoded in a file, as runs of bytes."""

from __future__ import annotations

import functools
import math

import numpy as np

from keras_h5seq.rows import Rows


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def runs_of(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[Rows, int]:
    """Where each unbroken run of a strided box starts, in C order, and the bytes in a run."""
    return (_remembered if math.prod(shape[:-1]) <= 2**14 else _runs)(shape, strides, itemsize)


def _runs(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> tuple[Rows, int]:
    rank = len(shape)
    while rank and (strides[rank - 1] == size or shape[rank - 1] == 1):
        rank, size = rank - 1, size * shape[rank - 1]
    starts = np.zeros(1, np.int64)
    for length, stride in zip(shape[:rank], strides, strict=False):
        starts = (starts[:, None] + np.arange(length) * stride).ravel()
    return starts, size


_remembered = functools.lru_cache(maxsize=64)(_runs)
