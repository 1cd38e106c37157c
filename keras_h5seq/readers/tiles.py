"""Unfiltered chunks, read in place."""

from __future__ import annotations

import math

import numpy as np

from keras_h5seq.index.dataset import Dataset
from keras_h5seq.io.ranges import item_of
from keras_h5seq.readers.bands import untiled
from keras_h5seq.readers.chunked import Chunked
from keras_h5seq.readers.contiguous import Contiguous, Extents
from keras_h5seq.readers.execute import execute
from keras_h5seq.readers.plans import CopyPlan, ReadPlan
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, ceil_div

# Planning for each chunk takes longer than copying one of this size.
_SMALL_CHUNK_BYTES = 2**15


def read_in_place(dataset: Dataset) -> Source:
    """A layout along the first axis, for a dataset whose chunks were all written."""
    assert dataset.index is not None
    height, *tile = dataset.chunk
    if tuple(tile) != dataset.shape[1:]:
        return Tiles(dataset)
    counts = np.minimum(height, dataset.shape[0] - dataset.index.numbers * height)
    extents = Extents(np.zeros_like(counts), dataset.index.offsets, counts)
    return Contiguous([dataset.file], extents, dataset.shape[1:], dataset.dtype)


class Tiles(Chunked):
    """Each row is cut into tiles, one in each chunk that it passes through.

    It gathers all the tiles of a batch in one NumPy call, where `Chunked` copies them one by one.
    With `chunks=True` and no decoded copy, that was 4 to 12 times as quick. Boxes, and spans of
    rows in large chunks, are left to `Chunked`.
    """

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset, 0)
        self._tile = self.chunk[1:]
        self._grid = dataset.grid[1:]
        self._tile_bytes = math.prod(self._tile) * self.dtype.itemsize
        self._chunk_bytes = dataset.chunk_bytes
        self._offsets = self._index.offsets.reshape(dataset.grid[0], -1)
        # Nothing is decoded, but small tiles are slow to piece together and waste most of each
        # page read from disk.
        self.cost = self._offsets.shape[1] * max(self._tile_bytes, 1024)

    def plan(self, selection: Selection) -> ReadPlan:
        if selection.size or selection.is_one_span:
            return super().plan(selection)
        bands, inside = np.divmod(selection.rows, self.band)
        offsets = self._offsets[bands] + (inside * self._tile_bytes)[:, None]
        return CopyPlan(None, offsets, self._tile, self._chunk_strides[1:], self.dtype)

    def read(self, selection: Selection) -> Array:
        if self._is_span_of_small_chunks(selection):
            start = int(selection.starts[0])
            return self._read_span(start, start + len(selection))
        if selection.size or selection.is_one_span:
            return super().read(selection)
        raw = execute(self.plan(selection), self.range_reader)
        return self._as_rows(raw, len(selection))

    def _is_span_of_small_chunks(self, selection: Selection) -> bool:
        if selection.size or not selection.is_one_span:
            return False
        return len(selection) >= self.band and self._chunk_bytes <= _SMALL_CHUNK_BYTES

    def _read_span(self, start: int, stop: int) -> Array:
        """Gather all the chunks under these rows in one call."""
        offsets = self._offsets[start // self.band : ceil_div(stop, self.band)]
        shape = (self._chunk_bytes,)
        plan = CopyPlan(None, offsets, shape, (1,), np.dtype(np.uint8), is_sequential=True)
        raw = execute(plan, self.range_reader)
        tiles: Array = np.ndarray((*offsets.shape, self.band), item_of(self._tile_bytes), raw)
        by_row = np.ascontiguousarray(tiles.swapaxes(1, 2))
        return self._as_rows(by_row, len(offsets) * self.band)[start % self.band :][: stop - start]

    def _as_rows(self, raw: Array, count: int) -> Array:
        """Rows from their tiles, which lie end to end."""
        tiles: Array = np.ndarray((count, *self._grid, *self._tile), self.dtype, raw)
        padded = untiled(tiles, len(self._tile), first_axis=1)
        return np.ascontiguousarray(padded[(slice(None), *map(slice, self.shape[1:]))])
