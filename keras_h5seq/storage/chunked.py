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
from keras_h5seq.storage.stored import Stored, axis_first
from keras_h5seq.storage.strided import dense_strides


class Chunked(Reader):
    """Decodes each chunk under a batch once, along any axis."""

    def __init__(self, dataset: h5py.Dataset, stored: Stored, index: ChunkIndex, axis: int) -> None:
        assert stored.chunks is not None
        self.files, self.shape, self.dtype = (
            (stored.file,),
            axis_first(stored.shape, axis),
            stored.dtype,
        )
        self.cost, self.band = stored.cost(axis), stored.chunks[axis]
        self._stored, self._index, self._axis = stored, index, axis
        self._chunk_shape = axis_first(stored.chunks, axis)
        self._chunk_strides = axis_first(dense_strides(stored.chunks, self.dtype.itemsize), axis)
        self._chunk_bytes = stored.chunk_bytes
        self._watch = ColdWatch()
        self._fill = None
        if not index.is_complete:
            # What h5py reads there settles fill values, fill times and their defaults at once.
            corner = np.multiply(index.first_unwritten(), stored.chunks)[: stored.rank].tolist()
            element = dataset[tuple(slice(start, start + 1) for start in corner)]
            self._fill = np.moveaxis(element, axis, 0)

    def read(self, rows: Rows) -> Array:
        began, index = time.perf_counter(), self._index
        bands = bands_of(rows, self.band)
        places = index.find(self._numbers(np.array([number for number, _, _ in bands]))).ravel()
        offsets, sizes = index.offsets[places], np.where(places < 0, 0, index.sizes[places])
        entries = zip(offsets.tolist(), sizes.tolist(), index.masks[places].tolist(), strict=True)
        tiles = [
            (box, tuple(slice(cut.stop - cut.start) for cut in box))
            for box in tiles_of(self.shape[1:], self._chunk_shape[1:])
        ]
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        file, encoded = self.files[0], np.empty(sizes.max(), np.uint8).data
        with open(file.path, "rb", buffering=0) as stream:
            descriptor = stream.fileno()
            if self._watch.cold:
                announce(descriptor, offsets[sizes > 0], sizes[sizes > 0])
            for number, target, inside in bands:
                for box, used in tiles:
                    offset, size, mask = next(entries)
                    if size == 0 and self._fill is not None:
                        values[(target, *box)] = self._fill
                        continue
                    file.read_into(descriptor, data := encoded[:size], offset)
                    values[(target, *box)] = self._decoded(data, mask, number)[(inside, *used)]
        self._watch.finished(began)
        return values

    def _decoded(self, data: memoryview, mask: int, band: int) -> Array:
        """One chunk, with the sample axis first."""
        try:
            raw = filters.decode(data, self._stored.filters, mask, self._chunk_bytes)
        except ValueError as error:
            raise damaged(f"Row {band * self.band:,} of {self._stored.label}", error) from None
        return np.ndarray(self._chunk_shape, self.dtype, raw, 0, self._chunk_strides)

    def _numbers(self, bands: Rows) -> Rows:
        """The number of each chunk in each band, tiles in C order."""
        grid = self._index.grid
        outer, inner = math.prod(grid[: self._axis]), math.prod(grid[self._axis + 1 :])
        across = (np.arange(outer)[:, None] * (grid[self._axis] * inner) + np.arange(inner)).ravel()
        numbers: Rows = bands[:, None] * inner + across
        return numbers
