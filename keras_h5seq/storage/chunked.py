"""Chunks read straight from the file and decoded here: gzip, byte shuffle and checksums."""

from __future__ import annotations

import math
import time

import h5py
import numpy as np

from keras_h5seq.storage import filters
from keras_h5seq.storage.bands import bands_of, tiles_of
from keras_h5seq.storage.chunk_index import ChunkIndex
from keras_h5seq.storage.opening import damaged
from keras_h5seq.storage.prefetch import ColdWatch, announce
from keras_h5seq.storage.reader import Array, Reader, Rows
from keras_h5seq.storage.stored import Stored
from keras_h5seq.storage.strided import dense_strides


class Chunked(Reader):
    """Decodes each chunk under a batch once, along any axis."""

    def __init__(self, dataset: h5py.Dataset, stored: Stored, index: ChunkIndex, axis: int) -> None:
        assert stored.chunks is not None
        self.files, self.shape, self.dtype = (stored.file,), stored.rows_first(axis), stored.dtype
        self.cost, self.band = stored.cost(axis), stored.chunks[axis]
        self._stored, self._index, self._axis = stored, index, axis
        self._watch = ColdWatch()
        self._fill = None
        if not index.is_complete:
            # What h5py reads there settles fill values, fill times and their defaults at once.
            corner = np.multiply(index.first_unwritten(), stored.chunks)[: stored.rank].tolist()
            element = dataset[tuple(slice(start, start + 1) for start in corner)]
            self._fill = np.moveaxis(element, axis, 0)

    def read(self, rows: Rows) -> Array:
        began = time.perf_counter()
        stored, index = self._stored, self._index
        assert stored.chunks is not None
        axes = [self._axis, *(k for k in range(len(self.shape)) if k != self._axis)]
        strides = dense_strides(stored.chunks, self.dtype.itemsize)
        chunk_shape, chunk_strides = [stored.chunks[k] for k in axes], [strides[k] for k in axes]
        tiles = [
            (box, tuple(slice(cut.stop - cut.start) for cut in box))
            for box in tiles_of(self.shape[1:], chunk_shape[1:])
        ]
        bands = bands_of(rows, self.band)
        places = index.find(self._numbers(np.array([band.number for band in bands])))
        entries = np.stack(
            [places, index.offsets[places], index.sizes[places], index.masks[places]]
        )
        size = stored.chunk_bytes

        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        with stored.file.stream() as stream:
            if self._watch.cold:
                written = places[places >= 0]
                announce(stream.fileno(), index.offsets[written], index.sizes[written])
            for band, listed in zip(bands, np.moveaxis(entries, 0, -1).tolist(), strict=True):
                for (box, used), (place, offset, length, mask) in zip(tiles, listed, strict=True):
                    if place < 0:
                        values[(band.target, *box)] = self._fill
                        continue
                    stream.seek(offset)
                    try:
                        data = filters.decode(stream.read(length), stored.filters, mask, size)
                    except ValueError as error:
                        what = f"Row {band.number * self.band:,} of {stored.label}"
                        raise damaged(what, error) from None
                    chunk: Array = np.ndarray(chunk_shape, self.dtype, data, 0, chunk_strides)
                    values[(band.target, *box)] = chunk[(band.inside, *used)]
        self._watch.finished(began)
        return values

    def _numbers(self, bands: Rows) -> Rows:
        """The number of each chunk in each band, tiles in C order."""
        grid = self._index.grid
        outer, inner = math.prod(grid[: self._axis]), math.prod(grid[self._axis + 1 :])
        across = (np.arange(outer)[:, None] * (grid[self._axis] * inner) + np.arange(inner)).ravel()
        numbers: Rows = bands[:, None] * inner + across
        return numbers
