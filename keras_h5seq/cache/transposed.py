"""A sparse matrix whose samples lie across its compressed axis, converted once."""

from __future__ import annotations

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.cache.copies import Copy
from keras_h5seq.io.block_store import BlockStore
from keras_h5seq.io.cache_paths import CachePath
from keras_h5seq.readers.composed import ArraySource
from keras_h5seq.readers.contiguous import Contiguous
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, SourceReads
from keras_h5seq.readers.sparse import Sparse
from keras_h5seq.rows import Array, bounds_of, spanned


class TransposedCopy(Copy):
    """The columns of `source`, from a copy in the cache or else in memory."""

    source: Sparse
    shapes, blocks = Source.shapes, Source.blocks

    def __init__(self, source: Sparse, path: CachePath | None) -> None:
        super().__init__(source, path, source.label)
        self.shape = source.shape[::-1]
        count, index = int(source.pointers[-1]), np.dtype("i4" if source.shape[0] < 2**31 else "i8")
        # The type and the length of the new pointers, values and indices, and where each starts.
        self._parts = [(np.dtype("i8"), self.shape[0] + 1), (self.dtype, count), (index, count)]
        self._starts = bounds_of([-(-kind.itemsize * n // 16) * 16 for kind, n in self._parts])

    def read(self, selection: Selection) -> Array:
        return self._matrix().read(selection)

    def translate(self, selection: Selection) -> SourceReads:
        return []

    def prepare(self, share: float) -> None:
        self._matrix()

    def _matrix(self) -> Source:
        matrix, store = self._copy, self._store
        if matrix is None or (store and not store.is_intact()):
            size = int(self._starts[-1])
            store = self._opened(1, size)
            pointers, data, indices = self._on_disk(store) if store else self._in_memory(size)
            matrix = self._copy = Sparse(pointers, indices, data, self.shape[1], self.label)
        return matrix

    def _on_disk(self, store: BlockStore) -> tuple[Array, Source, Source]:
        only = np.zeros(1, np.int64)
        with store.path.locked():
            if len(store.missing(only)):
                self._convert(store.data)
                store.record(only)
        parts = zip(self._parts[1:], self._starts[1:].tolist(), strict=False)
        data, indices = (Contiguous.at(store, start, (n,), kind) for (kind, n), start in parts)
        return self._views(store.data)[0].copy(), data, indices

    def _in_memory(self, size: int) -> tuple[Array, Source, Source]:
        what = f"Converting {self.label}, whose samples lie across its compressed axis,"
        machine.require_memory(2 * size, what, "Pass cache=<a folder with room>.")
        self._convert(raw := np.empty(size, np.uint8))
        pointers, data, indices = self._views(raw)
        return pointers, ArraySource(data), ArraySource(indices)

    def _views(self, raw: Array) -> list[Array]:
        parts = zip(self._parts, self._starts.tolist(), strict=False)
        return [np.ndarray(n, kind, raw, start) for (kind, n), start in parts]

    def _convert(self, raw: Array) -> None:
        """Count the values of each column in one pass, and put them in their places in another."""
        source, (pointers, data, indices) = self.source, self._views(raw)
        counts = np.zeros(self.shape[0], np.int64)
        with notify.progress("Converting a sparse matrix", 2 * source.shape[0]) as advance:
            for rows in source.row_blocks():
                np.add.at(counts, source.entries(rows)[1], 1)
                advance(len(rows))
            pointers[:] = bounds_of(counts)
            free = pointers[:-1].copy()
            for rows in source.row_blocks():
                bounds, columns, values = source.entries(rows)
                order = columns.argsort(kind="stable")
                distinct, counts = np.unique(columns[order], return_counts=True)
                places = spanned(free[distinct], counts)
                data[places], indices[places] = values[order], rows.repeat(np.diff(bounds))[order]
                free[distinct] += counts
                advance(len(rows))
