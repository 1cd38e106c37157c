"""Unfiltered chunks, read in place."""

from __future__ import annotations

import math
import time

import numpy as np

from keras_h5seq.storage.chunk_index import ChunkIndex
from keras_h5seq.storage.extents import Extents
from keras_h5seq.storage.prefetch import ColdWatch, announce_mapped
from keras_h5seq.storage.reader import Array, Reader, Rows
from keras_h5seq.storage.stored import Stored
from keras_h5seq.storage.strided import gather


def read_in_place(stored: Stored, index: ChunkIndex) -> Reader:
    """A reader along the first axis, for a dataset whose chunks were all written."""
    assert stored.chunks is not None
    if stored.chunks[1:] != stored.shape[1:]:
        return Tiles(stored, index)
    starts = index.numbers * stored.chunks[0]
    counts = np.minimum(stored.chunks[0], stored.shape[0] - starts)
    owners = np.zeros_like(counts)
    return Extents([stored.file], owners, index.offsets, counts, stored.shape[1:], stored.dtype)


class Tiles(Reader):
    """Each row is cut into tiles, one in each chunk that it passes through."""

    def __init__(self, stored: Stored, index: ChunkIndex) -> None:
        assert stored.chunks is not None
        self.files, self.shape, self.dtype = (stored.file,), stored.shape, stored.dtype
        self.band, self._tile, self._grid = stored.chunks[0], stored.chunks[1:], index.grid[1:]
        self._tile_bytes = math.prod(self._tile) * self.dtype.itemsize
        self._offsets = index.offsets.reshape(index.grid[0], -1)
        self._watch = ColdWatch()
        # Nothing is decoded, but small tiles are slow to piece together and waste most of each
        # page read from disk.
        self.cost = self._offsets.shape[1] * max(self._tile_bytes, 1024)

    def read(self, rows: Rows) -> Array:
        began = time.perf_counter()
        bands, inside = np.divmod(rows, self.band)
        offsets = (self._offsets[bands] + (inside * self._tile_bytes)[:, None]).ravel()
        buffer = self.files[0].mapped()
        if self._watch.cold:
            announce_mapped(buffer, offsets, self._tile_bytes)
        raw = gather(buffer, offsets, self._tile_bytes)
        self._watch.finished(began)

        # (row, grid..., tile...) becomes (row, grid 0, tile 0, grid 1, tile 1, ...).
        tiles: Array = np.ndarray((len(rows), *self._grid, *self._tile), self.dtype, raw)
        rank = len(self._tile)
        paired = tiles.transpose(0, *(1 + k + side for k in range(rank) for side in (0, rank)))
        padded = paired.reshape(len(rows), *np.multiply(self._grid, self._tile))
        return np.ascontiguousarray(padded[(slice(None), *map(slice, self.shape[1:]))])
