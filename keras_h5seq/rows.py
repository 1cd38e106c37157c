"""Row numbers, and the few things that every layer does with them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Rows = NDArray[np.int64]
# A part of one sample: a plain `start:stop` for each of its leading axes.
Box = tuple[slice, ...]

# How much a pass over many rows takes into memory at a time.
BLOCK_BYTES = 16 * 2**20


@dataclasses.dataclass(slots=True)
class Coming:
    """Notice that batch `index` of `count` is about to be read. Only speed depends on it.

    Attributes:
        order: Equal for notices of the same pass, in any process.
        batch_size: About how many of this array's rows a batch takes.
        batch_bytes: The size of a batch, over all of the loader's arrays.
        share: The fraction of the array's rows that the loader draws from.
        rows_of: The rows of a range of batches.
    """

    order: Hashable
    index: int
    count: int
    batch_size: int
    batch_bytes: int
    share: float
    rows_of: Callable[[range], Rows]

    def through(
        self,
        convert: Callable[[Rows], Rows],
        rows_each: int = 1,
        share: float = 1,
        extra_bytes: int = 0,
    ) -> Coming:
        """The same notice for the array under a view, whose rows `convert` gives."""
        return Coming(
            *(self.order, self.index, self.count, self.batch_size * rows_each),
            self.batch_bytes + self.batch_size * extra_bytes,
            self.share * share,
            lambda batches: convert(self.rows_of(batches)),
        )


def as_rows(rows: range | Rows) -> Rows:
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step, dtype=np.int64)
    return rows


def bounds_of(counts: Any) -> Rows:
    """Where each of several runs begins when they are laid end to end, and where the last ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def run_of(bounds: Rows, rows: Any) -> Rows:
    """The number of the run that holds each row."""
    numbers: Rows = bounds.searchsorted(rows, side="right") - 1
    return numbers


def spanned(starts: Rows, lengths: Rows) -> Rows:
    """`arange(start, start + length)` for each pair, end to end."""
    stops = np.cumsum(lengths)
    rows: Rows = np.repeat(starts - (stops - lengths), lengths) + np.arange(lengths.sum())
    return rows


def grouped(labels: NDArray[np.integer[Any]]) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Each distinct label, ascending, with the positions that hold it."""
    order = labels.argsort(kind="stable")
    ranked = labels[order]
    cuts = [0, *(np.flatnonzero(ranked[1:] != ranked[:-1]) + 1).tolist(), len(order)]
    for low, high in itertools.pairwise(cuts if len(order) else ()):
        yield int(ranked[low]), order[low:high]


def objects(items: Any) -> Array:
    """A 1-D object array of `items`, even if they are arrays of one shape."""
    return np.fromiter(items, object)


def box_at(corner: Any, size: Any) -> Box:
    return tuple(slice(start, start + length) for start, length in zip(corner, size, strict=True))


def size_of(box: Box) -> tuple[int, ...]:
    return tuple(cut.stop - cut.start for cut in box)
