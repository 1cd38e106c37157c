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
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, objects

SourceReads = Iterable[tuple["Source", Selection]]


class Source:
    """Turns selections into values. Picklable, and safe to share between threads.

    A subclass overrides `read`, or only `read_rows` if it has no quicker way to spans and boxes.

    Attributes:
        shape: Rows first.
        element: The dtype of each row if rows are ragged: arrays that differ in shape.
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
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def band(self) -> int:
        """How many neighbouring rows share their chunks."""
        return self.chunk[0] if self.chunk else 1

    @property
    def waste(self) -> float:
        """How many times its own size one shuffled row takes to decode."""
        return self.cost / self.row_bytes if self.row_bytes else 0

    def read(self, selection: Selection) -> Array:
        """A new array. Ragged rows in it may be read-only views of a map, in any byte order."""
        return selection.crop(self.read_rows(selection.rows), 0, self.element is not None)

    def read_rows(self, rows: Rows) -> Array:
        raise NotImplementedError

    def __getitem__(self, rows: Rows) -> Array:
        """One or more whole rows, which the caller may keep."""
        return owned(self.read(Selection(rows)), self.element)

    def translate(self, selection: Selection) -> SourceReads:
        """What `read` asks of the inputs, in its order. Prefetching follows the same requests."""
        return [(each, selection) for each in self.inputs]

    def ranges(self, selection: Selection | None = None) -> Ranges:
        """The bytes under a selection, or under all rows, as far as they are known."""
        requests = self.translate(selection) if selection else [(e, None) for e in self.inputs]
        for source, part in requests:
            yield from source.ranges(part)

    def shapes(self) -> Rows:
        """The shape of each row."""
        if self.element is None:
            shape = np.array(self.shape[1:], np.int64)
            return np.broadcast_to(shape, (self.shape[0], len(shape)))
        rows = (np.arange(at, min(at + 256, self.shape[0])) for at in range(0, self.shape[0], 256))
        return np.array([each.shape for some in rows for each in self[some]], np.int64)

    def viewed(self, view: Callable[[Array], Array]) -> Source | None:
        """A source of `view(dataset)` that touches only those bytes, if the layout allows one.

        `view` must return a NumPy view of its argument, not a copy, with the same rows.
        """
        return None

    def blocks(self, nbytes: int = BLOCK_BYTES) -> Iterator[range]:
        """All rows, in pieces of about `nbytes` that decode nothing twice."""
        row_bytes = max(self.row_bytes, 8)  # a row number takes 8 bytes as well
        step = max(1, nbytes // (row_bytes * self.band)) * self.band
        step = max(1, int(min(step, machine.memory_limit() / 8 / row_bytes)))
        for start in range(0, self.shape[0], step):
            yield range(start, min(start + step, self.shape[0]))

    def close(self) -> None:
        """Let go of maps and temporary copies."""
        for each in self.inputs:
            each.close()


class Wrapper(Source):
    """A source with the rows of one other, and by default with its shape and type."""

    def __init__(self, source: Source) -> None:
        self.source, self.inputs, self.files = source, (source,), source.files
        self.shape, self.dtype = source.shape, source.dtype
        self.element, self.rank = source.element, source.rank
        self.cost, self.chunk, self.is_encoded = source.cost, source.chunk, source.is_encoded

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
    return objects(
        row if row.flags.writeable and row.dtype == element else row.astype(element)
        for row in values
    )


def read_spans(source: Source, starts: Rows, lengths: Rows) -> Array:
    """So many neighbouring rows from each start, all end to end. Any span may be empty."""
    for _, selection in span_requests([source], starts, lengths):
        return source.read(selection)
    return np.empty((0, *source.shape[1:]), source.dtype)


def span_requests(sources: Sequence[Source], starts: Rows, lengths: Rows) -> SourceReads:
    if not lengths.all():
        starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    return [(each, Selection(starts, lengths)) for each in sources] if len(starts) else []


def descendants(sources: Iterable[Source], leaves: Container[Source] = ()) -> Iterator[Source]:
    """The sources and all that they are made of, inputs first, without looking into `leaves`."""
    for source in sources:
        if source not in leaves:
            yield from descendants(source.inputs, leaves)
        yield source


def files_of(sources: Sequence[Source]) -> tuple[File, ...]:
    return tuple(dict.fromkeys(file for source in sources for file in source.files))
