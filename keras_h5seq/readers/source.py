"""The interface that every storage layout, and every lazy transformation, implements."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_h5seq import machine
from keras_h5seq.io.file import File
from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.rows import BLOCK_BYTES, Array, Box, Coming, Rows, box_at, spanned


class Source(abc.ABC):
    """Turns row numbers into values. Picklable, and safe to share between threads.

    Rows that are asked for are one or more, in range, in any order, with any repeats. Results are
    new arrays.

    Attributes:
        shape: Rows first.
        element: The dtype of each row if rows are ragged: arrays that differ in shape.
        files: The files that it depends on. The caller checks that they are unchanged.
        inputs: The readers that it is made of.
        cost: The bytes decoded to get one row on its own; 0 if rows are read in place.
        chunk: The shape that is decoded together, rows first, if there is one.
        rank: How many axes each ragged row has.
        meanings: What each name and number stands for, if its values came from an enum.
        is_encoded: Whether rows must be decompressed.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    element: np.dtype[Any] | None = None
    files: tuple[File, ...] = ()
    inputs: Sequence[Source] = ()
    cost: float = 0
    chunk: tuple[int, ...] | None = None
    is_encoded = False
    rank = 1
    meanings: Sequence[tuple[Any, Any]] = ()

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def band(self) -> int:
        """How many neighbouring rows are decoded together."""
        return self.chunk[0] if self.chunk else 1

    @abc.abstractmethod
    def read(self, rows: Rows) -> Array: ...

    def peek(self, rows: Rows) -> Sequence[Any] | Array:
        """Each row, only to be copied from at once: it may lie in a map, in any byte order."""
        return self.read(rows)

    def read_box(self, rows: Rows, box: Box) -> Array:
        """The same box of each row, which lies inside all of them."""
        values = self.read(rows)
        if self.element is not None:
            return np.stack([sample[box] for sample in values])
        return np.ascontiguousarray(values[(slice(None), *box)])

    def read_boxes(self, corners: Rows, size: tuple[int, ...]) -> Array:
        """A box of `size` from each corner, over the leading axes, the rows' own included."""
        if len(size) == 1:
            rows = corners + np.arange(size[0])
            return self.read(rows.ravel()).reshape(*rows.shape, *self.shape[1:])
        steps, values = np.arange(size[0]), None
        for number, (first, *corner) in enumerate(corners.tolist()):
            box = self.read_box(first + steps, box_at(corner, size[1:]))
            values = np.empty((len(corners), *box.shape), box.dtype) if values is None else values
            values[number] = box
        assert values is not None
        return values

    def read_spans(self, starts: Rows, lengths: Rows) -> Array:
        """So many neighbouring rows from each start, all end to end. Any may be empty."""
        rows = spanned(starts, lengths)
        return self.read(rows) if len(rows) else np.empty((0, *self.shape[1:]), self.dtype)

    def shapes(self) -> Rows:
        """The shape of each row."""
        if self.element is None:
            shape = np.array(self.shape[1:], np.int64)
            return np.broadcast_to(shape, (self.shape[0], len(shape)))
        rows = (np.arange(at, min(at + 256, self.shape[0])) for at in range(0, self.shape[0], 256))
        return np.array([each.shape for some in rows for each in self.read(some)], np.int64)

    def ranges(self, rows: Rows | None = None) -> Ranges:
        """The bytes under these rows, or under all, as far as that is known. It is for hints."""
        for each in self.inputs:
            yield from each.ranges(rows)

    def viewed(self, view: Callable[[Array], Array]) -> Source | None:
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

    def expect(self, coming: Coming) -> None:  # noqa: B027
        """Take notice of the rows that will be asked for."""

    def prepare(self, share: float) -> None:
        """Do now, once, what each worker would do in reading this fraction of the rows."""
        for each in self.inputs:
            each.prepare(share)

    def close(self) -> None:
        """Let go of maps and temporary copies."""
        for each in self.inputs:
            each.close()


def files_of(readers: Sequence[Source]) -> tuple[File, ...]:
    return tuple(dict.fromkeys(file for reader in readers for file in reader.files))
