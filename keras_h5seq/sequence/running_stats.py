"""Mean, variance and range in one streaming pass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.rows import Array

Axis = int | Sequence[int] | None


@dataclasses.dataclass(frozen=True)
class Stats:
    """Statistics of each feature. `mean` and `variance` suit `keras.layers.Normalization`."""

    mean: Array
    variance: Array
    min: Array
    max: Array


class RunningStats:
    """Accumulates in float64 about running means, so a large offset costs no precision."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype, axis: Axis) -> None:
        if dtype.kind not in "biuf":
            raise TypeError(
                f"`stats` needs real numbers, but `{name}` holds {dtype}. Pick numeric columns "
                "with H5Array(..., fields=[...])."
            )
        listed = [] if axis is None else list(axis) if isinstance(axis, Sequence) else [axis]
        kept = [arguments.integer("axis", each) for each in listed]
        if len(shape) == 1 and kept == [-1]:  # one number a row is one feature
            kept = []
        if any(not -len(shape) < each < len(shape) or each == 0 for each in kept):
            raise ValueError(
                f"`axis` must name feature axes of `{name}`, which has shape {shape} with rows "
                f"first, but got {axis!r}. Pass None for one value over all features."
            )
        self._reduced = tuple(k for k in range(len(shape)) if not {k, k - len(shape)} & set(kept))
        self.kept = [k for k in range(len(shape)) if k not in self._reduced]
        self._count = 0
        self._mean = self._squares = np.zeros(())
        self._lows: list[Array] = []
        self._highs: list[Array] = []

    def add(self, values: Array) -> None:
        count = math.prod(values.shape[k] for k in self._reduced)
        if not count:
            return
        centred = values.astype(np.float64)
        mean = centred.mean(axis=self._reduced, keepdims=True)
        centred -= mean
        squares = np.square(centred, out=centred).sum(axis=self._reduced)
        shift, total = mean.reshape(squares.shape) - self._mean, self._count + count
        self._squares = self._squares + squares + shift**2 * (self._count * count / total)
        self._mean = self._mean + shift * (count / total)
        self._count = total
        self._lows = [np.min([*self._lows, values.min(axis=self._reduced)], axis=0)]
        self._highs = [np.max([*self._highs, values.max(axis=self._reduced)], axis=0)]

    def result(self) -> Stats:
        return Stats(self._mean, self._squares / self._count, self._lows[0], self._highs[0])
