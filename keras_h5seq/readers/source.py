"""The one interface of stored data and of lazy views."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_h5seq import machine
from keras_h5seq.io.file import File
from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.selection import Selection
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, copy_into, objects

# What one read asks of other sources.
SourceReads = Iterable[tuple["Source", Selection]]

_ROWS_READ_FOR_SHAPES = 256


class Source:
    """Turns selections into values. Picklable, and safe to share between threads.

    A subclass overrides `read`, or only `read_rows` if it has no quicker way to spans and boxes.

    Attributes:
        shape: The number of rows, and then the shape of a sample. Ragged rows have only the first.
        element: The dtype of each row if rows are ragged, which means that they differ in shape.
        rank: How many axes each ragged row has.
        files: The files that the values depend on. The caller checks that they are unchanged.
        inputs: The sources that this one is made of.
        cost: The bytes decoded to get one row on its own; 0 if rows are read in place.
        chunk: The shape that is decoded together, rows first, if there is one.
        is_encoded: Whether rows must be decompressed.
        meanings: What each name and number stands for, if the values came from an enum.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    element: np.dtype[Any] | None = None
    rank = 1
    files: tuple[File, ...] = ()
    inputs: Sequence[Source] = ()
    cost: float = 0
    chunk: tuple[int, ...] | None = None
    is_encoded = False
    meanings: Sequence[tuple[Any, Any]] = ()

    @property
    def is_ragged(self) -> bool:
        return self.element is not None

    @property
    def value_dtype(self) -> np.dtype[Any]:
        """The dtype of the values in a row. For ragged rows, `dtype` itself is `object`."""
        return self.dtype if self.element is None else self.element

    @property
    def sample_rank(self) -> int:
        """How many axes one row has, whether or not rows are ragged."""
        return self.rank if self.is_ragged else len(self.shape) - 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def band(self) -> int:
        """How many neighbouring rows share their chunks."""
        return self.chunk[0] if self.chunk else 1

    @property
    def waste(self) -> float:
        """How many times its own size one shuffled row takes to decode."""
        if not self.row_bytes:
            return 0
        return self.cost / self.row_bytes

    def read(self, selection: Selection) -> Array:
        """A new array. Ragged rows in it may be read-only views of a map, in any byte order."""
        whole_rows = self.read_rows(selection.rows)
        return selection.crop(whole_rows, is_ragged=self.is_ragged)

    def read_rows(self, rows: Rows) -> Array:
        raise NotImplementedError

    def __getitem__(self, rows: range | Rows) -> Array:
        """One or more whole rows, which the caller may keep."""
        return owned(self.read(Selection.of(rows)), self.element)

    def read_into(self, out: Array, rows: range | Rows) -> None:
        """`out[...] = self[rows]`. A source may do it with one copy fewer."""
        copy_into(out, self[rows])

    def translate(self, selection: Selection) -> SourceReads:
        """What `read` asks of the inputs, in its order. Prefetching follows the same requests."""
        return [(source, selection) for source in self.inputs]

    def ranges(self, selection: Selection | None = None) -> Ranges:
        """The bytes under a selection, or under all rows, as far as they are known."""
        if selection is None:
            for source in self.inputs:
                yield from source.ranges(None)
        else:
            for source, part in self.translate(selection):
                yield from source.ranges(part)

    def shapes(self) -> Rows:
        """The shape of each row. By default, ragged rows are all read to find that out."""
        count = self.shape[0]
        if not self.is_ragged:
            shape = np.array(self.shape[1:], np.int64)
            return np.broadcast_to(shape, (count, len(shape)))
        shapes = []
        for start in range(0, count, _ROWS_READ_FOR_SHAPES):
            rows = np.arange(start, min(start + _ROWS_READ_FOR_SHAPES, count))
            shapes += [sample.shape for sample in self[rows]]
        return np.array(shapes, np.int64)

    def viewed(self, view: Callable[[Array], Array]) -> Source | None:
        """A source of `view(dataset)` that touches only those bytes, if the layout allows one.

        `view` must return a NumPy view of its argument, not a copy, with the same rows.
        """
        return None

    def blocks(self, nbytes: int = BLOCK_BYTES) -> Iterator[range]:
        """All rows, in pieces of about `nbytes` that decode nothing twice."""
        row_bytes = max(self.row_bytes, 8)  # a row number takes 8 bytes as well
        bands_in_block = max(1, nbytes // (row_bytes * self.band))
        rows_that_fit = max(1, int(machine.memory_limit() / 8 / row_bytes))
        step = min(bands_in_block * self.band, rows_that_fit)
        for start in range(0, self.shape[0], step):
            yield range(start, min(start + step, self.shape[0]))

    def close(self) -> None:
        """Let go of maps and temporary copies."""
        for source in self.inputs:
            source.close()


class Wrapper(Source):
    """A source with the rows of one other, and by default with its shape and type."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.inputs = (source,)
        self.files = source.files
        self.shape = source.shape
        self.dtype = source.dtype
        self.element = source.element
        self.rank = source.rank
        self.cost = source.cost
        self.chunk = source.chunk
        self.is_encoded = source.is_encoded

    def translate(self, selection: Selection) -> SourceReads:
        return [(self.source, selection.limited(0))]

    def shapes(self) -> Rows:
        return self.source.shapes()

    def blocks(self, nbytes: int = BLOCK_BYTES) -> Iterator[range]:
        return self.source.blocks(nbytes)


def owned(values: Array, element: np.dtype[Any] | None) -> Array:
    """The result of `read`, with ragged rows copied out of maps and into native byte order."""
    if element is None:
        return values
    samples = []
    for sample in values:
        if not sample.flags.writeable or sample.dtype != element:
            sample = sample.astype(element)
        samples.append(sample)
    return objects(samples)


def read_spans(source: Source, starts: Rows, lengths: Rows) -> Array:
    """`lengths[i]` neighbouring rows from each `starts[i]`, end to end. Any span may be empty."""
    selection = _without_empty_spans(starts, lengths)
    if selection is None:
        return np.empty((0, *source.shape[1:]), source.dtype)
    return source.read(selection)


def span_requests(sources: Sequence[Source], starts: Rows, lengths: Rows) -> SourceReads:
    """What `read_spans` would ask of each source."""
    selection = _without_empty_spans(starts, lengths)
    if selection is None:
        return []
    return [(source, selection) for source in sources]


def _without_empty_spans(starts: Rows, lengths: Rows) -> Selection | None:
    if not lengths.all():
        starts = starts[lengths > 0]
        lengths = lengths[lengths > 0]
    if not len(starts):
        return None
    return Selection(starts, lengths)


def descendants(sources: Iterable[Source], leaves: Container[Source] = ()) -> Iterator[Source]:
    """The sources and all that they are made of, inputs first, without looking into `leaves`."""
    for source in sources:
        if source not in leaves:
            yield from descendants(source.inputs, leaves)
        yield source


def files_of(sources: Sequence[Source]) -> tuple[File, ...]:
    return tuple(dict.fromkeys(file for source in sources for file in source.files))
