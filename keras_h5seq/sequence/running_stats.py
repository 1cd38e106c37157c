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
    """Accumulates in float64 about running means, so a large offset costs no precision.

    Attributes:
        kept_axes: The axes that hold separate features, counted from the rows.
    """

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype, axis: Axis) -> None:
        if dtype.kind not in "biuf":
            raise TypeError(
                f"`stats` needs real numbers, but `{name}` holds {dtype}. Pick numeric columns "
                "with H5Array(..., fields=[...])."
            )
        rank = len(shape)
        kept = [arguments.integer("axis", number) for number in _as_list(axis)]
        if rank == 1 and kept == [-1]:  # one number a row is one feature
            kept = []
        if any(not -rank < number < rank or number == 0 for number in kept):
            raise ValueError(
                f"`axis` must name feature axes of `{name}`, which has shape {shape} with rows "
                f"first, but got {axis!r}. Pass None for one value over all features."
            )
        self.kept_axes = sorted({number % rank for number in kept})
        self._reduced_axes = tuple(number for number in range(rank) if number not in self.kept_axes)
        self._count = 0
        self._mean = np.zeros(())
        self._squares = np.zeros(())  # the sum of squared distances from the mean
        self._range: tuple[Array, Array] | None = None

    def add(self, values: Array) -> None:
        axes = self._reduced_axes
        count = math.prod(values.shape[axis] for axis in axes)
        if not count:
            return
        centred = values.astype(np.float64)
        mean = centred.mean(axis=axes, keepdims=True)
        centred -= mean
        squares = np.square(centred, out=centred).sum(axis=axes)
        shift = mean.reshape(squares.shape) - self._mean
        total = self._count + count
        self._squares = self._squares + squares + shift**2 * (self._count * count / total)
        self._mean = self._mean + shift * (count / total)
        self._count = total
        lowest = values.min(axis=axes)
        highest = values.max(axis=axes)
        if self._range is not None:
            lowest = np.minimum(self._range[0], lowest)
            highest = np.maximum(self._range[1], highest)
        self._range = (lowest, highest)

    def result(self) -> Stats:
        assert self._range is not None
        return Stats(self._mean, self._squares / self._count, *self._range)


def _as_list(axis: Axis) -> list[int]:
    if axis is None:
        return []
    if isinstance(axis, Sequence):
        return list(axis)
    return [axis]
