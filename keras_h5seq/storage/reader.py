"""The interface that every storage layout implements."""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_h5seq import machine
from keras_h5seq.storage.files import File

Array = NDArray[Any]
Rows = NDArray[np.int64]

BLOCK_BYTES = 16 * 2**20


class Reader(abc.ABC):
    """Turns row numbers into values. Picklable, and safe to share between threads.

    Attributes:
        shape: Rows first.
        files: The files that a reader of one dataset depends on. The caller checks that they are
            unchanged before each read.
        cost: The bytes decoded to get one row on its own; 0 if rows are read in place.
        band: How many neighbouring rows are decoded together.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    files: tuple[File, ...] = ()
    cost: float = 0
    band: int = 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @abc.abstractmethod
    def read(self, rows: Rows) -> Array:
        """A new array of `rows`: one or more, in range, in any order, with any repeats."""

    def read_runs(self, starts: Rows, length: int) -> Array:
        """`length` neighbouring rows from each start, as `(len(starts), length, ...)`."""
        rows = starts[:, None] + np.arange(length)
        return self.read(rows.ravel()).reshape(*rows.shape, *self.shape[1:])

    def fetch(self, starts: Rows, length: int | None) -> Array:
        """Single rows, or with a `length`, runs."""
        return self.read(starts) if length is None else self.read_runs(starts, length)

    def viewed(self, view: Callable[[Array], Array]) -> Reader | None:
        """A reader of `view(dataset)` that touches only those bytes, if the layout allows one.

        `view` must return a NumPy view of its argument, not a copy, with the same rows.
        """
        return None

    def blocks(self) -> Iterator[range]:
        """All rows, in pieces that fit in memory and decode nothing twice."""
        row_bytes = max(self.row_bytes, 8)  # a row number takes 8 bytes as well
        step = max(1, BLOCK_BYTES // (row_bytes * self.band)) * self.band
        step = max(1, int(min(step, machine.memory_limit() / 8 / row_bytes)))
        for start in range(0, self.shape[0], step):
            yield range(start, min(start + step, self.shape[0]))


def as_rows(rows: range | Rows) -> Rows:
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step, dtype=np.int64)
    return rows


def grouped(labels: NDArray[np.integer[Any]]) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Each distinct label, ascending, with the positions that hold it."""
    order = labels.argsort(kind="stable")
    ranked = labels[order]
    cuts = [0, *(np.flatnonzero(ranked[1:] != ranked[:-1]) + 1).tolist(), len(order)]
    for low, high in itertools.pairwise(cuts):
        yield int(ranked[low]), order[low:high]
