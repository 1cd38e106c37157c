"""A sparse matrix whose samples lie across its compressed axis, converted once."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.cache.copies import CachedSource, StoreSize
from keras_h5seq.io.block_store import BlockStore
from keras_h5seq.io.cache_paths import CachePath
from keras_h5seq.readers.composed import ArraySource
from keras_h5seq.readers.contiguous import Contiguous
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, SourceReads
from keras_h5seq.readers.sparse import Sparse
from keras_h5seq.rows import Array, bounds_of, round_up, spanned

_ALIGNMENT = 16


class _Section(NamedTuple):
    """Where one of a sparse matrix's three arrays lies in the copy."""

    dtype: np.dtype[Any]
    length: int
    offset: int

    @property
    def end(self) -> int:
        return self.offset + round_up(self.length * self.dtype.itemsize, _ALIGNMENT)

    def array_in(self, raw: Array) -> Array:
        return np.ndarray(self.length, self.dtype, raw, self.offset)

    def source_in(self, store: BlockStore) -> Source:
        return Contiguous.at(store, self.offset, (self.length,), self.dtype)


class TransposedCopy(CachedSource):
    """The columns of `source`, from a copy on disk or else in memory. The copy is one block."""

    source: Sparse
    shapes = Source.shapes
    blocks = Source.blocks

    def __init__(self, source: Sparse, path: CachePath | None) -> None:
        super().__init__(source, path, source.label)
        self.shape = source.shape[::-1]
        value_count = int(source.pointers[-1])
        index_dtype = np.dtype("i4" if source.shape[0] < 2**31 else "i8")
        self._pointers = _Section(np.dtype("i8"), self.shape[0] + 1, offset=0)
        self._data = _Section(self.dtype, value_count, offset=self._pointers.end)
        self._indices = _Section(index_dtype, value_count, offset=self._data.end)

    def store_size(self) -> StoreSize:
        return StoreSize(1, self._indices.end)

    def fill(self, store: BlockStore) -> Source:
        only_block = np.zeros(1, np.int64)
        with store.path.locked():
            if len(store.missing(only_block)):
                self._convert(store.data)
                store.record(only_block)
        pointers = self._pointers.array_in(store.data).copy()
        indices = self._indices.source_in(store)
        return Sparse(pointers, indices, self._data.source_in(store), self.shape[1], self.label)

    def prepare(self, share: float) -> None:
        self._matrix()

    def read(self, selection: Selection) -> Array:
        return self._matrix().read(selection)

    def translate(self, selection: Selection) -> SourceReads:
        return []

    def _matrix(self) -> Source:
        """The converted matrix. No column can be read without it, so the first read makes it."""
        matrix = self._reader
        store = self._store
        if matrix is None or (store and not store.is_intact()):
            self._build()
            matrix = self._reader = self._reader or self._in_memory()
        return matrix

    def _in_memory(self) -> Source:
        what = f"Converting {self.label}, whose samples lie across its compressed axis,"
        machine.require_memory(2 * self._indices.end, what, "Pass cache=<a folder with room>.")
        raw = np.empty(self._indices.end, np.uint8)
        self._convert(raw)
        indices = ArraySource(self._indices.array_in(raw))
        data = ArraySource(self._data.array_in(raw))
        return Sparse(self._pointers.array_in(raw), indices, data, self.shape[1], self.label)

    def _convert(self, raw: Array) -> None:
        """Count the values of each column in one pass, and put them in their places in another."""
        pointers = self._pointers.array_in(raw)
        data = self._data.array_in(raw)
        indices = self._indices.array_in(raw)
        counts = np.zeros(self.shape[0], np.int64)
        with notify.progress("Converting a sparse matrix", 2 * self.source.shape[0]) as advance:
            for rows in self.source.row_blocks():
                _, columns, _ = self.source.entries(rows)
                np.add.at(counts, columns, 1)
                advance(len(rows))
            pointers[:] = bounds_of(counts)
            next_free = pointers[:-1].copy()
            for rows in self.source.row_blocks():
                bounds, columns, values = self.source.entries(rows)
                by_column = columns.argsort(kind="stable")
                distinct, counts = np.unique(columns[by_column], return_counts=True)
                places = spanned(next_free[distinct], counts)
                data[places] = values[by_column]
                indices[places] = rows.repeat(np.diff(bounds))[by_column]
                next_free[distinct] += counts
                advance(len(rows))
