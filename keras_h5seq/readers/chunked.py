"""Chunks read straight from the file and decoded here."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_h5seq.index.dataset import Dataset, axis_first
from keras_h5seq.io.opening import damaged
from keras_h5seq.io.prefetch import ColdReadDetector
from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers import filters
from keras_h5seq.readers.bands import bands_of, cuts_of
from keras_h5seq.readers.boxes import dense_strides
from keras_h5seq.readers.codecs import Unfamiliar
from keras_h5seq.readers.fallback import Fallback
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Box, Rows, size_of


class Chunked(Source):
    """Decodes each chunk under a batch once, along any axis."""

    chunk: tuple[int, ...]

    def __init__(self, dataset: Dataset, axis: int) -> None:
        assert dataset.index is not None
        self.files, self.dtype, self.cost = (dataset.file,), dataset.dtype, dataset.cost(axis)
        self.shape, self.chunk = axis_first(dataset.shape, axis), axis_first(dataset.chunk, axis)
        self.is_encoded = any(map(filters.compresses, dataset.used_filters))
        self._dataset, self._index, self._axis = dataset, dataset.index, axis
        self._chunk_strides = axis_first(dense_strides(dataset.chunk, self.dtype.itemsize), axis)
        # How far apart neighbouring chunks are in the index, along each axis.
        self._steps = axis_first(dense_strides(dataset.grid, 1), axis)
        self._chunk_bytes, self._watch = dataset.chunk_bytes, ColdReadDetector()
        self._is_row_a_chunk = self.chunk == (1, *self.shape[1:]) and self._index.is_complete

    def read(self, rows: Rows) -> Array:
        if not self._is_row_a_chunk:
            return self.read_box(rows, ())
        began, raw = time.perf_counter(), np.empty((len(rows), self._chunk_bytes), np.uint8)
        steps, decode, done = self._dataset.filters, filters.decode, 0
        try:
            for out, (data, mask) in zip(raw, self._stored(rows), strict=True):
                decode(data, steps, mask, out)
                done += 1
        except Unfamiliar:
            return Fallback(self._dataset, self._axis).read(rows)
        except ValueError as error:
            raise self._damaged(int(rows[done]), error) from None
        self._watch.finished(began)
        return np.ndarray((len(rows), *self.shape[1:]), self.dtype, raw)

    def read_box(self, rows: Rows, box: Box) -> Array:
        began, bands = time.perf_counter(), bands_of(rows, self.band)
        box = (*box, *(slice(0, size) for size in self.shape[1 + len(box) :]))
        values = np.empty((len(rows), *size_of(box)), self.dtype)
        # For each chunk that a band has in the box: its place, the part wanted, and where that
        # goes.
        tiles = [
            tuple(zip(*cuts, strict=True)) or ((), (), ())
            for cuts in itertools.product(*map(cuts_of, box, self.chunk[1:]))
        ]
        across = np.array([place for place, _, _ in tiles], np.int64) @ np.array(
            self._steps[1:], np.int64
        )
        firsts = np.array([number for number, _, _ in bands]) * self._steps[0]
        places = self._index.find((firsts[:, None] + across).ravel())
        stored, written = self._stored(places[places >= 0]), iter((places >= 0).tolist())
        scratch = np.empty(self._chunk_bytes if self._dataset.filters else 0, np.uint8)
        for _, target, inside in bands:
            for _, used, part in tiles:
                if not next(written):
                    values[(target, *part)] = self._fill()
                    continue
                data, mask = next(stored)
                if self._dataset.filters:
                    try:
                        filters.decode(data, self._dataset.filters, mask, data := scratch)
                    except Unfamiliar:
                        return Fallback(self._dataset, self._axis).read_box(rows, box)
                    except ValueError as error:
                        raise self._damaged(int(rows[target][0]), error) from None
                chunk: Array = np.ndarray(self.chunk, self.dtype, data, 0, self._chunk_strides)
                values[(target, *part)] = chunk[(inside, *used)]
        self._watch.finished(began)
        return values

    def ranges(self, rows: Rows | None = None) -> Ranges:
        places: Any = slice(None)
        if rows is not None:
            numbers = np.unique(rows // self.band) * self._steps[0]
            for size, chunk, step in zip(
                self.shape[1:], self.chunk[1:], self._steps[1:], strict=True
            ):
                numbers = (numbers[:, None] + np.arange(-(-size // chunk)) * step).ravel()
            places = self._index.find(numbers)
            places = places[places >= 0]
        yield self.files[0], self._index.offsets[places], self._index.sizes[places]

    def _stored(self, places: Rows) -> Iterator[tuple[Any, int]]:
        """The bytes and the filter mask of the chunk at each place in the index."""
        file, offsets, sizes = self.files[0], self._index.offsets[places], self._index.sizes[places]
        if self._watch.cold and len(places) > 1 and not file.is_remote:
            file.expect(offsets, sizes)
        return zip(file.pieces(offsets, sizes), self._index.masks[places].tolist(), strict=True)

    def _fill(self) -> Array:
        extra = self._dataset.shape[self._dataset.rank :]
        return np.frombuffer(self._index.fill, self.dtype, math.prod(extra)).reshape(extra)

    def _damaged(self, row: int, cause: Exception) -> OSError:
        return damaged(f"Row {row:,} of {self._dataset.label}", cause)
