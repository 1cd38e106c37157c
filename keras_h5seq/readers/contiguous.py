"""Contiguous datasets: map the file and let NumPy gather the rows."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_h5seq import machine
from keras_h5seq.io.file import File
from keras_h5seq.io.prefetch import ColdReadDetector, announce_mapped, is_in_order
from keras_h5seq.io.range_reader import RangeReader, Ranges
from keras_h5seq.readers.boxes import dense_strides, runs_of
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Box, Rows, size_of

_PAGE = 4096
_CACHED_BYTES = 2**18
# Shorter runs of bytes are copied faster by NumPy's own strided loops.
_SHORTEST_RUN = 16


class Strided(Source):
    """A strided array that lies in a file: a contiguous dataset, or any NumPy view of one."""

    def __init__(
        self,
        file: File,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...] | None = None,
    ) -> None:
        dense = dense_strides(shape, dtype.itemsize)
        self.files, self.offset, self.shape, self.dtype = (file,), offset, shape, dtype
        self._strides = tuple(
            usual if length == 1 else stride  # the stride of a lone element means nothing
            for length, stride, usual in zip(shape, strides or dense, dense, strict=True)
        )
        self.is_dense = self._strides == dense
        reaches = [(n - 1) * stride for n, stride in zip(shape, self._strides, strict=True)]
        self._row_start = offset + sum(reach for reach in reaches[1:] if reach < 0)
        self._row_span = sum(map(abs, reaches[1:])) + dtype.itemsize
        self._span = self._row_span + reaches[0]
        self._shelves: list[RangeReader] = []
        self._watch = ColdReadDetector()
        # With samples along an inner axis, each row is spread over the whole dataset. That is as
        # fast as NumPy from memory, but from disk it reads a page for every few bytes.
        self._interleaved = shape[0] > 1 and self._row_span > self._strides[0]
        if self._interleaved and (file.is_remote or self._row_span > machine.memory_limit() / 2):
            self.cost = self.row_bytes * max(1, _PAGE / self._strides[0])

    def read(self, rows: Rows) -> Array:
        buffer, step = self._mapped(rows), self._strides[0]
        if buffer is None or not self.is_dense:
            return self._boxes(buffer, rows[:, None], (1,))[:, 0]
        began = time.perf_counter()
        if self._watch.cold and not is_in_order(rows):
            announce_mapped(buffer, self.offset + rows * step, step)
        # As bytes, since `take` would first copy a whole dataset that is not aligned.
        table: Array = np.ndarray((self.shape[0], step), np.uint8, buffer, self.offset)
        raw = table.take(rows, axis=0)
        self._watch.finished(began)
        return np.ndarray((len(rows), *self.shape[1:]), self.dtype, raw)

    def read_box(self, rows: Rows, box: Box) -> Array:
        return self.read_boxes(corners_of(rows, box), (1, *size_of(box)))[:, 0]

    def read_boxes(self, corners: Rows, size: tuple[int, ...]) -> Array:
        return self._boxes(self._shelf.mapped(random=not self._interleaved), corners, size)

    def read_spans(self, starts: Rows, lengths: Rows) -> Array:
        if not self.is_dense:
            return super().read_spans(starts, lengths)
        step = self._strides[0]
        views = self._shelf.views(0 * starts, self.offset + starts * step, lengths * step)
        return np.ndarray((lengths.sum(), *self.shape[1:]), self.dtype, bytearray().join(views))

    def ranges(self, rows: Rows | None = None) -> Ranges:
        if self._row_span > 8 * max(_PAGE, self.row_bytes) and not self._interleaved:
            return  # a small part of each row
        if rows is None and (
            self._interleaved or self._strides[0] <= 8 * max(_PAGE, self._row_span)
        ):
            yield from self._shelf.ranges()
        elif not self._interleaved:
            rows = np.arange(self.shape[0]) if rows is None else rows
            starts = self._row_start + rows * self._strides[0]
            yield from self._shelf.ranges((0 * rows, starts, self._row_span))

    def viewed(self, view: Callable[[Array], Array]) -> Source | None:
        # Only its addresses are looked at, never its contents.
        first = np.empty(1, f"V{self.dtype.itemsize}")
        whole = np.lib.stride_tricks.as_strided(first, self.shape, self._strides).view(self.dtype)
        part = view(whole)
        if part.size == 0:
            return None
        offset = self.offset + part.ctypes.data - whole.ctypes.data
        return Strided(self.files[0], offset, part.shape, part.dtype, part.strides)

    @property
    def _shelf(self) -> RangeReader:
        if not self._shelves:  # most are merged with others before any read
            self._shelves.append(RangeReader.of(self.files[0], self._row_start, self._span))
        return self._shelves[0]

    def _mapped(self, rows: Rows) -> memoryview | None:
        is_pass = is_in_order(rows) and self._row_span * 2 > self._strides[0]
        return self._shelf.mapped(random=not (self._interleaved or is_pass))

    def _boxes(self, buffer: memoryview | None, corners: Rows, size: tuple[int, ...]) -> Array:
        shape, itemsize = (*size, *self.shape[len(size) :]), self.dtype.itemsize
        starts = (
            corners @ np.array(self._strides[: len(size)])
            if len(size) > 1
            else corners[:, 0] * self._strides[0]
        )
        innermost = [(n, s) for n, s in zip(shape, self._strides, strict=True) if n > 1][-1:]
        is_broken = any(stride != itemsize for _, stride in innermost)
        if buffer is not None and (is_broken or self._interleaved):
            return self._from_view(buffer, starts, shape)
        runs, run = runs_of(shape, self._strides, itemsize)
        if buffer is not None and run < _SHORTEST_RUN and len(runs) > 1:
            return self._from_view(buffer, starts, shape)
        raw = self._shelf.gather(0 * starts, (self.offset + starts)[:, None] + runs, run)
        return np.ndarray((len(starts), *shape), self.dtype, raw)

    def _from_view(self, buffer: memoryview, starts: Rows, shape: tuple[int, ...]) -> Array:
        """`starts` count bytes from the first element."""
        values = np.empty((len(starts), *shape), self.dtype)
        at_once = _CACHED_BYTES // values[0].nbytes
        if at_once < 8:
            for box, start in zip(values, (self.offset + starts).tolist(), strict=True):
                box[...] = np.ndarray(shape, self.dtype, buffer, start, self._strides)
            return values
        began, low = time.perf_counter(), int(starts.min())
        if self._watch.cold and not self._interleaved:
            span = self._row_span + (shape[0] - 1) * self._strides[0]
            announce_mapped(buffer, self._row_start + starts, min(span, _CACHED_BYTES))
        # A box starts at every byte. Indexing keeps the file's order of axes; put into C order a
        # little at a time, each piece is still in the processor's cache.
        count, strides = int(starts.max()) - low + 1, (1, *self._strides)
        boxes: Array = np.ndarray((count, *shape), self.dtype, buffer, self.offset + low, strides)
        for first in range(0, len(starts), at_once):
            values[first : first + at_once] = boxes[starts[first : first + at_once] - low]
        self._watch.finished(began)
        return values


def corners_of(rows: Rows, box: Box) -> Rows:
    corners = np.empty((len(rows), 1 + len(box)), np.int64)
    corners[:, 0], corners[:, 1:] = rows, [cut.start for cut in box]
    return corners
