"""Readers made of other readers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_h5seq.storage.extents import Extents
from keras_h5seq.storage.reader import Array, Reader, Rows, as_rows, grouped
from keras_h5seq.storage.strided import Strided


def join(readers: Sequence[Reader], dtype: np.dtype[Any]) -> Reader:
    """`readers` end to end. Their rows have one shape, and dtypes that promote to `dtype`."""
    return readers[0] if len(readers) == 1 else Extents.merged(readers) or Joined(readers, dtype)


def as_one_row(reader: Reader) -> Reader:
    viewed = reader.viewed(lambda whole: whole[None]) if isinstance(reader, Strided) else None
    return viewed or OneRow(reader)


def through(reader: Reader, view: Callable[[Array], Array]) -> Reader:
    """Apply a NumPy view that keeps the rows: before reading if possible, else after."""
    return reader.viewed(view) or Derived([reader], view)


class Joined(Reader):
    def __init__(self, parts: Sequence[Reader], dtype: np.dtype[Any]) -> None:
        counts = [part.shape[0] for part in parts]
        self._parts = list(parts)
        self._bounds = np.cumsum([0, *counts])
        self.shape, self.dtype = (sum(counts), *parts[0].shape[1:]), dtype
        self.cost = sum(part.cost * part.shape[0] for part in parts) / sum(counts)

    def read(self, rows: Rows) -> Array:
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for number, where in grouped(self._parts_of(rows)):
            values[where] = self._parts[number].read(rows[where] - self._bounds[number])
        return values

    def read_runs(self, starts: Rows, length: int) -> Array:
        numbers = self._parts_of(starts)
        if (starts + length > self._bounds[numbers + 1]).any():
            return super().read_runs(starts, length)
        values = np.empty((len(starts), length, *self.shape[1:]), self.dtype)
        for number, where in grouped(numbers):
            inside = starts[where] - self._bounds[number]
            values[where] = self._parts[number].read_runs(inside, length)
        return values

    def viewed(self, view: Callable[[Array], Array]) -> Reader | None:
        parts = []
        for part in self._parts:
            narrowed = part.viewed(view)
            if narrowed is None or narrowed.dtype != part.dtype:  # a field has its own promotion
                return None
            parts.append(narrowed)
        return Joined(parts, self.dtype)

    def blocks(self) -> Iterator[range]:
        for part, start in zip(self._parts, self._bounds.tolist(), strict=False):
            for block in part.blocks():
                yield range(start + block.start, start + block.stop)

    def _parts_of(self, rows: Rows) -> Rows:
        return self._bounds.searchsorted(rows, side="right") - 1


class OneRow(Reader):
    """A whole dataset as a single row."""

    def __init__(self, whole: Reader) -> None:
        self._whole = whole
        self.shape, self.dtype = (1, *whole.shape), whole.dtype
        self.cost = self.row_bytes

    def read(self, rows: Rows) -> Array:
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for block in self._whole.blocks():
            values[:, block.start : block.stop] = self._whole.read(as_rows(block))
        return values


class Derived(Reader):
    """A picklable function, which treats each row on its own, of the same rows of `inputs`."""

    def __init__(self, inputs: Sequence[Reader], function: Callable[..., Array]) -> None:
        self._inputs, self._function = list(inputs), function
        empty = function(*(np.empty((0, *each.shape[1:]), each.dtype) for each in inputs))
        self.shape, self.dtype = (inputs[0].shape[0], *empty.shape[1:]), empty.dtype
        self.cost = sum(each.cost for each in inputs)

    def read(self, rows: Rows) -> Array:
        return self._function(*(each.read(rows) for each in self._inputs))

    def read_runs(self, starts: Rows, length: int) -> Array:
        count = len(starts) * length
        runs = (e.read_runs(starts, length).reshape(count, *e.shape[1:]) for e in self._inputs)
        return self._function(*runs).reshape(len(starts), length, *self.shape[1:])

    def blocks(self) -> Iterator[range]:
        return max(self._inputs, key=lambda each: each.row_bytes).blocks()
