"""Readers made of other readers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.contiguous import Strided
from keras_h5seq.readers.extents import Extents
from keras_h5seq.readers.source import Source, files_of
from keras_h5seq.rows import Array, Box, Rows, as_rows, bounds_of, grouped, objects, run_of, size_of


def join(readers: Sequence[Source], dtype: np.dtype[Any]) -> Source:
    """`readers` end to end. Their rows have one shape, and dtypes that promote to `dtype`."""
    return readers[0] if len(readers) == 1 else Extents.merged(readers) or Joined(readers, dtype)


def as_one_row(reader: Source) -> Source:
    viewed = reader.viewed(lambda whole: whole[None]) if isinstance(reader, Strided) else None
    return viewed or OneRow(reader)


def through(reader: Source, view: Callable[[Array], Array], kept_axes: int = 0) -> Source:
    """Apply a NumPy view that keeps the rows: before reading if possible, else after."""
    return reader.viewed(view) or Derived([reader], view, kept_axes)


class Joined(Source):
    """With an `element`, the result is ragged, and `inputs` may be dense or ragged."""

    def __init__(
        self, inputs: Sequence[Source], dtype: np.dtype[Any], element: np.dtype[Any] | None = None
    ) -> None:
        self.inputs, self.files = list(inputs), files_of(inputs)
        self._bounds = bounds_of([each.shape[0] for each in inputs])
        self.shape = (int(self._bounds[-1]), *(inputs[0].shape[1:] if element is None else ()))
        self.dtype, self.element = dtype, element
        self.rank = len(inputs[0].shape) - 1 if inputs[0].element is None else inputs[0].rank
        self.cost = sum(each.cost * each.shape[0] for each in inputs) / max(1, self.shape[0])
        self.is_encoded = any(each.is_encoded for each in inputs)
        self.chunk = next((each.chunk for each in inputs if each.chunk), None)

    def read(self, rows: Rows) -> Array:
        if self.element is None:
            return self._each(rows, lambda part, inside, _: part.read(inside))
        values = np.empty(len(rows), self.dtype)
        for part, inside, where in self._shares(rows):
            # Rows of a dense part would otherwise be views that keep one another alive.
            is_own = part.element is not None or len(inside) == 1
            samples = part.read(inside)
            values[where] = objects(
                np.asarray(s).astype(self.element, copy=not is_own) for s in samples
            )
        return values

    def read_box(self, rows: Rows, box: Box) -> Array:
        return self._each(rows, lambda part, inside, _: part.read_box(inside, box))

    def read_boxes(self, corners: Rows, size: tuple[int, ...]) -> Array:
        rows = corners[:, 0]
        is_crossing = (rows + size[0] > self._bounds[run_of(self._bounds, rows) + 1]).any()
        if is_crossing or (self.element is not None and len(size) == 1):
            return super().read_boxes(corners, size)

        def boxes(part: Source, inside: Rows, where: Rows) -> Array:
            return part.read_boxes(np.column_stack([inside, corners[where, 1:]]), size)

        return self._each(rows, boxes)

    def shapes(self) -> Rows:
        is_ragged = self.element is not None
        return np.concatenate([p.shapes() for p in self.inputs]) if is_ragged else super().shapes()

    def ranges(self, rows: Rows | None = None) -> Ranges:
        if rows is None:
            yield from super().ranges()
        else:
            for part, inside, _ in self._shares(rows):
                yield from part.ranges(inside)

    def viewed(self, view: Callable[[Array], Array]) -> Source | None:
        parts = []
        for part in self.inputs:
            narrowed = part.viewed(view)
            if narrowed is None or narrowed.dtype != part.dtype:  # a field has its own promotion
                return None
            parts.append(narrowed)
        return Joined(parts, self.dtype) if self.element is None else None

    def blocks(self) -> Iterator[range]:
        for part, start in zip(self.inputs, self._bounds.tolist(), strict=False):
            for block in part.blocks():
                yield range(start + block.start, start + block.stop)

    def _shares(self, rows: Rows) -> Iterator[tuple[Source, Rows, Rows]]:
        """Each input under `rows`, its own numbers for them, and their positions."""
        for number, where in grouped(run_of(self._bounds, rows)):
            yield self.inputs[number], rows[where] - self._bounds[number], where

    def _each(self, rows: Rows, read: Callable[[Source, Rows, Rows], Array]) -> Array:
        values, dtype = None, self.dtype if self.element is None else self.element
        for part, inside, where in self._shares(rows):
            share = read(part, inside, where)
            values = np.empty((len(rows), *share.shape[1:]), dtype) if values is None else values
            values[where] = share
        assert values is not None
        return values


class OneRow(Source):
    """A whole dataset as a single row."""

    def __init__(self, whole: Source) -> None:
        self.inputs, self.files, self.is_encoded = (whole,), whole.files, whole.is_encoded
        self.shape, self.dtype = (1, *whole.shape), whole.dtype
        self.cost, self.chunk = self.row_bytes, whole.chunk and (1, *whole.chunk)

    def read(self, rows: Rows) -> Array:
        whole, values = self.inputs[0], np.empty((len(rows), *self.shape[1:]), self.dtype)
        for block in whole.blocks():
            values[:, block.start : block.stop] = whole.read(as_rows(block))
        return values

    def read_box(self, rows: Rows, box: Box) -> Array:
        if not box:
            return self.read(rows)
        values = self.inputs[0].read_boxes(np.array([[cut.start for cut in box]]), size_of(box))
        return values if len(rows) == 1 else values.repeat(len(rows), axis=0)

    def read_boxes(self, corners: Rows, size: tuple[int, ...]) -> Array:
        if len(size) == 1:
            return super().read_boxes(corners, size)
        return self.inputs[0].read_boxes(corners[:, 1:], size[1:])[:, None]

    def ranges(self, rows: Rows | None = None) -> Ranges:
        return self.inputs[0].ranges()


class Derived(Source):
    """A picklable function, which treats each row on its own, of the same rows of `inputs`.

    Args:
        kept_axes: How many leading axes of a sample it leaves as they are, so that it can be
            given a box of them.
    """

    def __init__(
        self, inputs: Sequence[Source], function: Callable[..., Array], kept_axes: int = 0
    ) -> None:
        self.inputs, self.files = list(inputs), files_of(inputs)
        self._function, self._kept = function, kept_axes
        empty = function(*(np.empty((0, *each.shape[1:]), each.dtype) for each in inputs))
        self.shape, self.dtype = (inputs[0].shape[0], *empty.shape[1:]), empty.dtype
        self.cost = sum(each.cost for each in inputs)
        self.is_encoded = any(each.is_encoded for each in inputs)
        if chunk := next((each.chunk for each in inputs if each.chunk), None):
            kept = chunk[: 1 + kept_axes][: len(self.shape)]
            self.chunk = (*kept, *self.shape[len(kept) :])

    def read(self, rows: Rows) -> Array:
        return self._function(*(each.read(rows) for each in self.inputs))

    def read_box(self, rows: Rows, box: Box) -> Array:
        kept = box[: self._kept]
        if not kept:
            return super().read_box(rows, box)
        values = self._function(*(each.read_box(rows, kept) for each in self.inputs))
        return values[(*[slice(None)] * (1 + len(kept)), *box[len(kept) :])]

    def read_boxes(self, corners: Rows, size: tuple[int, ...]) -> Array:
        if len(size) > 1 + self._kept:
            return super().read_boxes(corners, size)
        boxes = [each.read_boxes(corners, size) for each in self.inputs]
        values = self._function(*(b.reshape(len(b) * size[0], *b.shape[2:]) for b in boxes))
        return values.reshape(len(corners), size[0], *values.shape[1:])

    def read_spans(self, starts: Rows, lengths: Rows) -> Array:
        return self._function(*(each.read_spans(starts, lengths) for each in self.inputs))

    def blocks(self) -> Iterator[range]:
        return max(self.inputs, key=lambda each: each.row_bytes).blocks()


class Constant(Source):
    """Rows that are stored nowhere, and all hold one value."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], value: Any = 0) -> None:
        self.shape, self.dtype, self._value = shape, dtype, value

    def read(self, rows: Rows) -> Array:
        return np.full((len(rows), *self.shape[1:]), self._value, self.dtype)
