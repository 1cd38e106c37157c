"""Rows stored whole and unencoded in many pieces: chunks of rows, many datasets, many files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_h5seq.io.file import File
from keras_h5seq.io.prefetch import is_in_order
from keras_h5seq.io.range_reader import RangeReader, Ranges
from keras_h5seq.readers.boxes import dense_strides, runs_of
from keras_h5seq.readers.contiguous import Strided, corners_of
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Box, Rows, size_of, spanned


class Extents(Source):
    """Extent `e` holds `counts[e]` consecutive rows at `offsets[e]` in `files[owners[e]]`."""

    def __init__(
        self,
        files: Sequence[File],
        table: Sequence[Rows],
        row_shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> None:
        """`table` holds the owners, the offsets and the counts."""
        self.table = self._owners, offsets, counts = table
        self.files, self.dtype, self.shape = tuple(files), dtype, (int(counts.sum()), *row_shape)
        self._size, self._stops = self.row_bytes, np.cumsum(counts)
        # Where row 0 would lie if the extent reached back that far.
        self._origins = offsets - (self._stops - counts) * self._size
        is_regular = (counts[:-1] == counts[0]).all() and counts[-1] <= counts[0]
        self._every = int(counts[0]) if is_regular else 0
        self._shelf = RangeReader(files, self._owners, offsets, counts * self._size)

    @staticmethod
    def merged(readers: Sequence[Source]) -> Extents | None:
        """One reader for all of `readers` end to end, if all are of this kind and one dtype."""
        numbers: dict[File, int] = {}
        tables = []
        for reader in readers:
            if reader.dtype != readers[0].dtype:
                return None
            own = [numbers.setdefault(file, len(numbers)) for file in reader.files]
            if isinstance(reader, Strided) and reader.is_dense:
                tables.append(np.array([own, [reader.offset], reader.shape[:1]], np.int64))
            elif isinstance(reader, Extents):
                tables.append(np.stack([np.take(own, reader.table[0]), *reader.table[1:]]))
            else:
                return None
        table = list(np.concatenate(tables, axis=1))
        return Extents(list(numbers), table, readers[0].shape[1:], readers[0].dtype)

    def read(self, rows: Rows) -> Array:
        raw = self._shelf.gather(*self._places(rows), self._size, is_in_order(rows))
        return np.ndarray((len(rows), *self.shape[1:]), self.dtype, raw)

    def read_box(self, rows: Rows, box: Box) -> Array:
        return self.read_boxes(corners_of(rows, box), (1, *size_of(box)))[:, 0]

    def read_boxes(self, corners: Rows, size: tuple[int, ...]) -> Array:
        rows = corners[:, 0]
        if size[0] > 1 and (rows + size[0] > self._stops[self._extents_of(rows)]).any():
            return super().read_boxes(corners, size)
        shape = (*size, *self.shape[len(size) :])
        strides = dense_strides(self.shape, self.dtype.itemsize)
        owners, starts = self._places(rows)
        starts += corners[:, 1:] @ np.array(strides[1 : len(size)], np.int64)
        runs, run = runs_of(shape, strides, self.dtype.itemsize)
        raw = self._shelf.gather(owners, starts[:, None] + runs, run)
        return np.ndarray((len(rows), *shape), self.dtype, raw)

    def read_spans(self, starts: Rows, lengths: Rows) -> Array:
        starts, stops = starts[lengths > 0], (starts + lengths)[lengths > 0]
        if not len(starts):
            return super().read_spans(starts, starts)
        # Each span is cut where it passes from one extent to the next.
        firsts = self._extents_of(starts)
        counts = self._extents_of(stops - 1) - firsts + 1
        extents = spanned(firsts, counts)
        lows = np.maximum(np.repeat(starts, counts), self._stops[extents] - self.table[2][extents])
        highs = np.minimum(np.repeat(stops, counts), self._stops[extents])
        views = self._shelf.views(*self._places(lows), (highs - lows) * self._size)
        return np.ndarray((lengths.sum(), *self.shape[1:]), self.dtype, bytearray().join(views))

    def ranges(self, rows: Rows | None = None) -> Ranges:
        return self._shelf.ranges(None if rows is None else (*self._places(rows), self._size))

    def close(self) -> None:
        self._shelf.close()

    def _extents_of(self, rows: Rows) -> Rows:
        return rows // self._every if self._every else self._stops.searchsorted(rows, side="right")

    def _places(self, rows: Rows) -> tuple[Rows, Rows]:
        """The file and the offset of each row."""
        extents = self._extents_of(rows)
        return self._owners[extents], self._origins[extents] + rows * self._size
