"""Sources made of other sources."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.contiguous import Contiguous
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, SourceReads, files_of
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, bounds_of, grouped, objects, run_of


def join(sources: Sequence[Source], dtype: np.dtype[Any]) -> Source:
    """`sources` end to end. Their rows have one shape, and dtypes that promote to `dtype`."""
    if len(sources) == 1:
        return sources[0]
    return Contiguous.merged(sources) or Joined(sources, dtype)


def as_one_row(source: Source) -> Source:
    """A source whose only row is all of `source`."""
    if isinstance(source, Contiguous) and source.has_one_extent:
        return source.viewed(lambda whole: whole[None]) or OneRow(source)
    return OneRow(source)


def through(source: Source, view: Callable[[Array], Array], kept_axes: int = 0) -> Source:
    """Apply a NumPy view that keeps the rows: before reading if possible, else after."""
    return source.viewed(view) or Derived([source], view, kept_axes)


class Joined(Source):
    """Sources end to end. With an `element`, the result is ragged, and any input may be."""

    def __init__(
        self, inputs: Sequence[Source], dtype: np.dtype[Any], element: np.dtype[Any] | None = None
    ) -> None:
        self.inputs = tuple(inputs)
        self.files = files_of(inputs)
        self.bounds = bounds_of([part.shape[0] for part in inputs])
        self.dtype = dtype
        self.element = element
        self.shape = (int(self.bounds[-1]),)
        if not self.is_ragged:
            self.shape += inputs[0].shape[1:]
        self.rank = inputs[0].sample_rank
        self.cost = sum(part.cost * part.shape[0] for part in inputs) / max(1, self.shape[0])
        self.is_encoded = any(part.is_encoded for part in inputs)
        self.chunk = _first_chunk_of(inputs)

    def read(self, selection: Selection) -> Array:
        return self.read_with(lambda part, asked: part.read(asked), selection)

    def read_with(self, read: Callable[[Any, Selection], Array], selection: Selection) -> Array:
        """Put together what `read` gives for each input and its share of the selection."""
        gives_ragged_rows = self.is_ragged and not selection.size  # boxes all have one shape
        dtype = self.dtype if gives_ragged_rows else self.value_dtype
        values = None
        for part, asked, items in self._shares(selection):
            share = read(part, asked)
            if gives_ragged_rows:
                share = self._as_ragged(share, part)
            if values is None:
                values = np.empty((len(selection), *share.shape[1:]), dtype)
            # Items have one length, so each is a line of the result.
            lines = values.reshape(len(values) // asked.lengths, asked.lengths, *share.shape[1:])
            lines[items] = share.reshape(len(items), *lines.shape[1:])
        assert values is not None
        return values

    def translate(self, selection: Selection) -> SourceReads:
        return [(part, asked) for part, asked, _ in self._shares(selection)]

    def shapes(self) -> Rows:
        if self.is_ragged:
            return np.concatenate([part.shapes() for part in self.inputs])
        return super().shapes()

    def viewed(self, view: Callable[[Array], Array]) -> Source | None:
        if self.is_ragged:
            return None
        parts = []
        for part in self.inputs:
            narrowed = part.viewed(view)
            if narrowed is None or narrowed.dtype != part.dtype:  # a field has its own promotion
                return None
            parts.append(narrowed)
        return Joined(parts, self.dtype)

    def blocks(self, nbytes: int = BLOCK_BYTES) -> Iterator[range]:
        for part, start in zip(self.inputs, self.bounds.tolist(), strict=False):
            for block in part.blocks(nbytes):
                yield range(start + block.start, start + block.stop)

    def _as_ragged(self, rows: Array, part: Source) -> Array:
        # Rows of a dense part are copied: as views, they would keep one another alive.
        must_copy = not part.is_ragged and len(rows) > 1
        return objects(np.asarray(row).astype(self.element, copy=must_copy) for row in rows)

    def _shares(self, selection: Selection) -> Iterator[tuple[Source, Selection, Rows]]:
        """Each input under the selection, what is asked of it, and the items that this serves."""
        numbers = run_of(self.bounds, selection.starts)
        if selection.has_spans and not selection.has_like_spans_within(self.bounds[numbers + 1]):
            selection = selection.by_row()
            numbers = run_of(self.bounds, selection.starts)
        for number, items in grouped(numbers):
            starts = selection.starts[items] - self.bounds[number]
            yield self.inputs[number], selection.moved(starts, items), items


def _first_chunk_of(sources: Sequence[Source]) -> tuple[int, ...] | None:
    return next((source.chunk for source in sources if source.chunk), None)


class OneRow(Source):
    """A whole dataset as a single row."""

    def __init__(self, whole: Source) -> None:
        self._whole = whole
        self.inputs = (whole,)
        self.files = whole.files
        self.is_encoded = whole.is_encoded
        self.shape = (1, *whole.shape)
        self.dtype = whole.dtype
        self.cost = self.row_bytes
        if whole.chunk:
            self.chunk = (1, *whole.chunk)

    def read(self, selection: Selection) -> Array:
        shape = selection.shape_from(self.shape)
        if selection.size:
            return self._whole.read(_spans_of_boxes(selection)).reshape(shape)
        values = np.empty(shape, self.dtype)
        for block in self._whole.blocks():
            values[:, block.start : block.stop] = self._whole[block]
        return values

    def ranges(self, selection: Selection | None = None) -> Ranges:
        if selection is not None and selection.size:
            return self._whole.ranges(_spans_of_boxes(selection))
        return self._whole.ranges(None)


def _spans_of_boxes(selection: Selection) -> Selection:
    """Boxes in the only row, as a selection from the dataset that is that row."""
    starts = selection.corners[:, 0]
    length, *size = selection.size
    if not size:
        return Selection(starts, length)
    return Selection(starts, length, selection.corners[:, 1:], tuple(size))


class Derived(Source):
    """A picklable function, which treats each row on its own, of the same rows of `inputs`.

    Args:
        kept_axes: How many leading axes of a sample the function leaves as they are, so that it
            can be given a box of them.
    """

    def __init__(
        self, inputs: Sequence[Source], function: Callable[..., Array], kept_axes: int = 0
    ) -> None:
        self.inputs = list(inputs)
        self.files = files_of(inputs)
        self._function = function
        self._kept_axes = kept_axes
        no_rows = function(*(np.empty((0, *source.shape[1:]), source.dtype) for source in inputs))
        self.shape = (inputs[0].shape[0], *no_rows.shape[1:])
        self.dtype = no_rows.dtype
        self.cost = sum(source.cost for source in inputs)
        self.is_encoded = any(source.is_encoded for source in inputs)
        if chunk := _first_chunk_of(inputs):
            kept = chunk[: min(1 + kept_axes, len(self.shape))]
            self.chunk = (*kept, *self.shape[len(kept) :])

    def read(self, selection: Selection) -> Array:
        arguments = [source.read(asked) for source, asked in self.translate(selection)]
        return selection.crop(self._function(*arguments), self._kept_axes)

    def translate(self, selection: Selection) -> SourceReads:
        return super().translate(selection.limited(self._kept_axes))

    def blocks(self, nbytes: int = BLOCK_BYTES) -> Iterator[range]:
        return max(self.inputs, key=lambda source: source.row_bytes).blocks(nbytes)


class Constant(Source):
    """Rows that are stored nowhere, and all hold one value."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], value: Any = 0) -> None:
        self.shape = shape
        self.dtype = dtype
        self._value = value

    def read(self, selection: Selection) -> Array:
        return np.full(selection.shape_from(self.shape), self._value, self.dtype)


class ArraySource(Source):
    """An array that is in memory."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self.shape = values.shape
        self.dtype = values.dtype

    def read(self, selection: Selection) -> Array:
        if selection.has_one_length:
            return selection.crop(self.values[selection.rows])
        spans = zip(selection.starts.tolist(), selection.lengths.tolist(), strict=True)
        parts = [self.values[start : start + length] for start, length in spans]
        return selection.crop(np.concatenate(parts, dtype=self.values.dtype))
