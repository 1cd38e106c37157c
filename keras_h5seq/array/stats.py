"""Reductions across rows, block by block: sums, extremes, and the mean with the variance."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

import numpy as np

from keras_h5seq import machine, waits
from keras_h5seq.rows import Array

T = TypeVar("T")
U = TypeVar("U")

# What a reduction knows of some values: one or more arrays, all of one shape.
Partial = tuple[Array, ...]
Axes = tuple[int, ...]

# A pass takes blocks of this size. With 16 MiB it was no quicker.
PASS_BYTES = 2**21
# NumPy reduces rows of 3 values 20 times as slowly as long ones, so short rows are joined.
_LEAST_WIDTH = 1024
# So many float64 values stay in the processor's cache from one operation to the next.
_VALUES_IN_CACHE = 2**16
_MOST_THREADS = 16


@dataclasses.dataclass(frozen=True)
class Stats:
    """Statistics of each feature. `mean` and `variance` suit `keras.layers.Normalization`."""

    mean: Array
    variance: Array
    min: Array
    max: Array

    @property
    def std(self) -> Array:
        """The standard deviation, `np.sqrt(variance)`."""
        return np.asarray(np.sqrt(self.variance))


class Reduction(Protocol):
    def of_rows(self, rows: Array) -> Partial:
        """Reduce the first axis of some values."""

    def fold(self, partial: Partial, axes: Axes) -> Partial:
        """Reduce some axes of a partial result."""


@dataclasses.dataclass(frozen=True)
class ByUfunc:
    """The reduction of a ufunc, such as `np.minimum`. Its partial result is the result alone."""

    ufunc: np.ufunc
    dtype: Any = None

    def of_rows(self, rows: Array) -> Partial:
        return (self.ufunc.reduce(rows, 0, self.dtype),)

    def fold(self, partial: Partial, axes: Axes) -> Partial:
        return (self.ufunc.reduce(partial[0], axes, self.dtype),)


@dataclasses.dataclass(frozen=True)
class Total:
    """Gives the count and the sum."""

    dtype: Any
    skipna: bool = False

    def of_rows(self, rows: Array) -> Partial:
        count = np.full(rows.shape[1:], len(rows))
        if self.skipna and rows.dtype.kind in "fc":
            is_nan = np.isnan(rows)
            count -= is_nan.sum(axis=0)
            rows = np.where(is_nan, 0, rows)
        return count, rows.sum(axis=0, dtype=self.dtype)

    def fold(self, partial: Partial, axes: Axes) -> Partial:
        count, total = partial
        return count.sum(axes), total.sum(axes, self.dtype)


@dataclasses.dataclass(frozen=True)
class Moments:
    """Gives the count, the sum, and the sum of squared distances from the mean, in float64.

    Values are measured from one of their own, so that a large offset costs no precision.
    """

    skipna: bool = False

    def of_rows(self, rows: Array) -> Partial:
        has_nan = self.skipna and rows.dtype.kind == "f"
        origin = (np.fmin.reduce(rows) if has_nan else rows[0]).astype(np.float64)
        origin[~np.isfinite(origin)] = 0
        count = np.full(origin.shape, len(rows))
        total = np.zeros(origin.shape)
        squares = np.zeros(origin.shape)
        step = max(1, _VALUES_IN_CACHE // max(1, origin.size))
        for start in range(0, len(rows), step):
            distances = rows[start : start + step].astype(np.float64)
            distances -= origin
            if has_nan:
                is_nan = np.isnan(distances)
                count -= is_nan.sum(axis=0)
                distances[is_nan] = 0
            total += distances.sum(axis=0)
            squares += np.einsum("i...,i...->...", distances, distances)
        squares -= total * _mean(total, count)
        return count, total + count * origin, np.maximum(squares, 0)

    def fold(self, partial: Partial, axes: Axes) -> Partial:
        count, total, squares = partial
        overall = _mean(total.sum(axes, keepdims=True), count.sum(axes, keepdims=True))
        squares = squares + count * (_mean(total, count) - overall) ** 2
        return count.sum(axes), total.sum(axes), squares.sum(axes)


@dataclasses.dataclass(frozen=True)
class Summary:
    """Gives what `Moments` gives, and then the lowest and the highest value."""

    skipna: bool

    def of_rows(self, rows: Array) -> Partial:
        lowest, highest = self._extremes()
        moments = Moments(self.skipna).of_rows(rows)
        return (*moments, lowest.reduce(rows), highest.reduce(rows))

    def fold(self, partial: Partial, axes: Axes) -> Partial:
        lowest, highest = self._extremes()
        moments = Moments(self.skipna).fold(partial[:3], axes)
        return (*moments, lowest.reduce(partial[3], axes), highest.reduce(partial[4], axes))

    def stats(self, partial: Partial) -> Stats:
        count, total, squares, lowest, highest = partial
        with np.errstate(invalid="ignore"):  # a feature that is NaN throughout
            return Stats(total / count, squares / count, lowest, highest)

    def _extremes(self) -> tuple[np.ufunc, np.ufunc]:
        return (np.fmin, np.fmax) if self.skipna else (np.minimum, np.maximum)


def reduce_block(reduction: Reduction, block: Array, axes: Axes) -> Partial:
    """Reduce some axes of a block, which ascend and begin with the first. None is empty."""
    leading = sum(axis == place for place, axis in enumerate(axes))
    row_shape = block.shape[leading:]
    rows = block.reshape(math.prod(block.shape[:leading]), *row_shape)
    folded = (0, *(axis - leading + 1 for axis in axes[leading:]))
    joined = max(1, _LEAST_WIDTH // max(1, math.prod(row_shape)))
    count = len(rows) // joined
    parts = [
        rows[: count * joined].reshape(count, joined, *row_shape),
        rows[None, count * joined :],
    ]
    with np.errstate(invalid="ignore"):  # infinite values give NaN, as in NumPy
        partials = [reduction.of_rows(part) for part in parts if math.prod(part.shape[:2])]
        return combine(reduction, [reduction.fold(partial, folded) for partial in partials])


def combine(reduction: Reduction, partials: Iterable[Partial]) -> Partial:
    def join(one: Partial, other: Partial) -> Partial:
        with np.errstate(invalid="ignore"):
            return reduction.fold(tuple(map(np.stack, zip(one, other, strict=True))), (0,))

    return functools.reduce(join, partials)


def on_all_cores(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map(function, items)`, with only a few results held at a time."""
    threads = min(machine.usable_cores(), _MOST_THREADS)
    running: collections.deque[Future[U]] = collections.deque()
    with waits.ThreadPool(threads, "keras_h5seq pass") as pool:
        try:
            for item in items:
                running.append(pool.submit(function, item))
                if len(running) > 2 * threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            for future in running:
                future.cancel()


def _mean(total: Array, count: Array) -> Array:
    """0 where there are no values."""
    return np.asarray(total / np.maximum(count, 1))
