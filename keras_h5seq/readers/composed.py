"""Sources made of other sources."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.contiguous import Contiguous
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, SourceReads, files_of
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, as_rows, bounds_of, grouped, objects, run_of


def join(sources: Sequence[Source], dtype: np.dtype[Any]) -> Source:
    """`sources` end to end. Their rows have one shape, and dtypes that promote to `dtype`."""
    return sources[0] if len(sources) == 1 else Contiguous.merged(sources) or Joined(sources, dtype)


def as_one_row(source: Source) -> Source:
    is_one_extent = isinstance(source, Contiguous) and source.extents.shape[1] == 1
    return (source.viewed(lambda whole: whole[None]) if is_one_extent else None) or OneRow(source)


def through(source: Source, view: Callable[[Array], Array], kept_axes: int = 0) -> Source:
    """Apply a NumPy view that keeps the rows: before reading if possible, else after."""
    return source.viewed(view) or Derived([source], view, kept_axes)


class Joined(Source):
    """Sources end to end. With an `element`, the result is ragged, and any input may be."""

    def __init__(
        self, inputs: Sequence[Source], dtype: np.dtype[Any], element: np.dtype[Any] | None = None
    ) -> None:
        self.inputs, self.files = list(inputs), files_of(inputs)
        self.bounds = bounds_of([each.shape[0] for each in inputs])
        self.shape = (int(self.bounds[-1]), *(inputs[0].shape[1:] if element is None else ()))
        self.dtype, self.element = dtype, element
        self.rank = len(inputs[0].shape) - 1 if inputs[0].element is None else inputs[0].rank
        self.cost = sum(each.cost * each.shape[0] for each in inputs) / max(1, self.shape[0])
        self.is_encoded = any(each.is_encoded for each in inputs)
        self.chunk = next((each.chunk for each in inputs if each.chunk), None)

    def read(self, selection: Selection) -> Array:
        return self.read_with(lambda part, asked: part.read(asked), selection)

    def read_with(self, read: Callable[[Any, Selection], Array], selection: Selection) -> Array:
        """Put together what `read` gives for each input and its share of the selection."""
        values, is_ragged = None, self.element is not None and not selection.size
        dtype = self.dtype if self.element is None or is_ragged else self.element
        for part, asked, where in self._shares(selection):
            share = read(part, asked)
            if is_ragged:
                # Rows of a dense part would otherwise be views that keep one another alive.
                is_own = part.element is not None or len(share) == 1
                share = objects(np.asarray(s).astype(self.element, copy=not is_own) for s in share)
            if values is None:
                values = np.empty((len(selection), *share.shape[1:]), dtype)
            # Items have one length, so each is a line of the result.
            lines = values.reshape(len(values) // asked.lengths, asked.lengths, *share.shape[1:])
            lines[where] = share.reshape(len(where), *lines.shape[1:])
        assert values is not None
        return values

    def translate(self, selection: Selection) -> SourceReads:
        return [(part, asked) for part, asked, _ in self._shares(selection)]

    def shapes(self) -> Rows:
        is_ragged = self.element is not None
        return np.concatenate([p.shapes() for p in self.inputs]) if is_ragged else super().shapes()

    def viewed(self, view: Callable[[Array], Array]) -> Source | None:
        parts = []
        for part in self.inputs:
            narrowed = part.viewed(view)
            if narrowed is None or narrowed.dtype != part.dtype:  # a field has its own promotion
                return None
            parts.append(narrowed)
        return Joined(parts, self.dtype) if self.element is None else None

    def blocks(self, nbytes: int = BLOCK_BYTES) -> Iterator[range]:
        for part, start in zip(self.inputs, self.bounds.tolist(), strict=False):
            for block in part.blocks(nbytes):
                yield range(start + block.start, start + block.stop)

    def _shares(self, selection: Selection) -> Iterator[tuple[Source, Selection, Rows]]:
        """Each input under the selection, what is asked of it, and the items that this serves."""
        numbers = run_of(self.bounds, selection.starts)
        if selection.has_spans and (
            type(selection.lengths) is not int
            or (selection.starts + selection.lengths > self.bounds[numbers + 1]).any()
        ):
            selection = selection.by_row()
            numbers = run_of(self.bounds, selection.starts)
        for number, where in grouped(numbers):
            starts = selection.starts[where] - self.bounds[number]
            yield self.inputs[number], selection.moved(starts, where), where


class OneRow(Source):
    """A whole dataset as a single row."""

    def __init__(self, whole: Source) -> None:
        self.inputs, self.files, self.is_encoded = (whole,), whole.files, whole.is_encoded
        self.shape, self.dtype = (1, *whole.shape), whole.dtype
        self.cost, self.chunk = self.row_bytes, whole.chunk and (1, *whole.chunk)

    def read(self, selection: Selection) -> Array:
        whole, shape = self.inputs[0], selection.shape_from(self.shape)
        if selection.size:
            return whole.read(_spans_of_boxes(selection)).reshape(shape)
        values = np.empty(shape, self.dtype)
        for block in whole.blocks():
            values[:, block.start : block.stop] = whole[as_rows(block)]
        return values

    def ranges(self, selection: Selection | None = None) -> Ranges:
        is_boxes = selection is not None and selection.size
        return self.inputs[0].ranges(_spans_of_boxes(selection) if selection and is_boxes else None)


def _spans_of_boxes(selection: Selection) -> Selection:
    """Boxes in the only row, as a selection from the dataset that is that row."""
    corners, (length, *size) = selection.corners, selection.size
    return Selection(corners[:, 0], length, corners[:, 1:] if size else None, tuple(size))


class Derived(Source):
    """A picklable function, which treats each row on its own, of the same rows of `inputs`.

    Args:
        kept_axes: How many leading axes of a sample the function leaves as they are, so that it
            can be given a box of them.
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

    def read(self, selection: Selection) -> Array:
        values = self._function(*(each.read(asked) for each, asked in self.translate(selection)))
        return selection.crop(values, self._kept)

    def translate(self, selection: Selection) -> SourceReads:
        return super().translate(selection.limited(self._kept))

    def blocks(self, nbytes: int = BLOCK_BYTES) -> Iterator[range]:
        return max(self.inputs, key=lambda each: each.row_bytes).blocks(nbytes)


class Constant(Source):
    """Rows that are stored nowhere, and all hold one value."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], value: Any = 0) -> None:
        self.shape, self.dtype, self._value = shape, dtype, value

    def read(self, selection: Selection) -> Array:
        return np.full(selection.shape_from(self.shape), self._value, self.dtype)


class ArraySource(Source):
    """An array that is in memory."""

    def __init__(self, values: Array) -> None:
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def read(self, selection: Selection) -> Array:
        if type(selection.lengths) is int:
            return selection.crop(self.values[selection.rows])
        spans = zip(selection.starts.tolist(), selection.lengths.tolist(), strict=True)
        parts = [self.values[at : at + n] for at, n in spans]
        return selection.crop(np.concatenate(parts, dtype=self.values.dtype))
