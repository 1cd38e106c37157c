"""Row numbers, and the few things that every layer does with them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Rows = NDArray[np.int64]
# A part of one sample: a plain `start:stop` for each of its leading axes.
Box = tuple[slice, ...]

# How much a pass over many rows takes into memory at a time.
BLOCK_BYTES = 16 * 2**20

_MOST_CELLS_FOR_A_RUN = 4


def ceil_div(dividend: Any, divisor: Any) -> Any:
    """Division that rounds up, exactly, for integers or arrays of them."""
    return (dividend + divisor - 1) // divisor


def round_up(number: int, step: int) -> int:
    """The least multiple of `step` that is not below `number`."""
    return (number + step - 1) // step * step


def as_rows(rows: range | Rows) -> Rows:
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step, dtype=np.int64)
    return rows


def is_run(rows: range | Rows) -> bool:
    """Whether each row follows the one before it."""
    if isinstance(rows, range):
        return rows.step == 1
    return bool(rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all())


def bounds_of(counts: ArrayLike) -> Rows:
    """Where each of several runs begins when they are laid end to end, and where the last ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def run_of(bounds: Rows, rows: ArrayLike) -> Rows:
    """The number of the run that holds each row."""
    numbers: Rows = bounds.searchsorted(rows, side="right") - 1
    return numbers


class RunFinder:
    """Finds the run that holds each row, as `run_of` does, for rows that are known to be in range.

    Where the runs are of like length, a table with a cell for every few rows replaces the binary
    search, and takes a fifth of its time.

    Attributes:
        stops: The row after the last of each run.
    """

    def __init__(self, counts: ArrayLike) -> None:
        counts = np.asarray(counts, np.int64)
        self.stops = np.cumsum(counts)
        num_rows = int(counts.sum())
        # Cells are as short as the shortest run, so that at most one run ends inside each.
        self._cell_rows = int(counts[:-1].min(initial=num_rows))
        has_equal_runs = bool((counts[:-1] == self._cell_rows).all())
        self._is_regular = has_equal_runs and 0 < num_rows <= self._cell_rows * len(counts)
        self._first_runs: Rows | None = None
        most_rows = self._cell_rows * _MOST_CELLS_FOR_A_RUN * len(counts)
        if not self._is_regular and 0 < num_rows <= most_rows:
            cell_starts = np.arange(0, num_rows, self._cell_rows)
            self._first_runs = self.stops.searchsorted(cell_starts, side="right")

    def run_of(self, rows: Rows) -> Rows:
        if self._is_regular:
            return rows // self._cell_rows
        if self._first_runs is None:
            return self.stops.searchsorted(rows, side="right")
        runs: Rows = self._first_runs[rows // self._cell_rows]
        runs += rows >= self.stops[runs]
        return runs


def spanned(starts: Rows, lengths: Rows) -> Rows:
    """`arange(start, start + length)` for each pair, end to end."""
    stops = np.cumsum(lengths)
    shifts = starts - (stops - lengths)
    rows: Rows = np.repeat(shifts, lengths) + np.arange(lengths.sum())
    return rows


def grouped(labels: NDArray[np.integer[Any]]) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Each distinct label, ascending, with the positions that hold it."""
    if not len(labels):
        return
    order = labels.argsort(kind="stable")
    sorted_labels = labels[order]
    changes = np.flatnonzero(sorted_labels[1:] != sorted_labels[:-1]) + 1
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(order)]):
        yield int(sorted_labels[start]), order[start:stop]


def objects(items: Iterable[Any]) -> Array:
    """A 1-D object array of `items`, even if they are arrays of one shape."""
    return np.fromiter(items, object)


def bytes_in(values: Array) -> int:
    """The memory that an array takes, with that of any objects in it."""
    if values.dtype != object:
        return values.nbytes
    sizes = (getattr(item, "nbytes", 0) or item.__sizeof__() for item in values.flat)
    return values.nbytes + sum(sizes)


def copy_into(out: Array, values: Array) -> None:
    """`out[...] = values`. Records go as bytes, since field by field takes ten times as long."""
    if values.dtype.names and values.dtype == out.dtype and not values.dtype.hasobject:
        out = out.view(f"V{out.itemsize}")
        values = values.view(out.dtype)
    out[...] = values


def native_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype` in this machine's byte order. NumPy's strings of any length have no other."""
    if dtype.isnative:
        return dtype
    return dtype.newbyteorder("=")


def in_native_order(values: Array) -> Array:
    """`values` in this machine's byte order."""
    return values.astype(native_dtype(values.dtype), copy=False)


def with_trailing_axes(values: Array, rank: int) -> Array:
    """`values` with axes of length 1 added at the end, so that it has `rank` in all."""
    return values.reshape(values.shape + (1,) * (rank - values.ndim))


def box_at(corner: Iterable[int], size: Iterable[int]) -> Box:
    return tuple(slice(start, start + length) for start, length in zip(corner, size, strict=True))


def size_of(box: Box) -> tuple[int, ...]:
    return tuple(cut.stop - cut.start for cut in box)
