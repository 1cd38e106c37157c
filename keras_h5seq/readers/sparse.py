"""Compressed sparse matrices, given as dense rows. The whole matrix is never made dense."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.cache.block_store import BlockStore
from keras_h5seq.cache.paths import CachePath, NoRoomError
from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.source import Source, files_of
from keras_h5seq.rows import Array, Rows, bounds_of, run_of, spanned

_ENTRIES_AT_ONCE = 2**21


class ArraySource(Source):
    """An array that is in memory."""

    def __init__(self, values: Array) -> None:
        self._values, self.shape, self.dtype = values, values.shape, values.dtype

    def read(self, rows: Rows) -> Array:
        return self._values[rows]

    def read_spans(self, starts: Rows, lengths: Rows) -> Array:
        spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        return np.concatenate([self._values[start:stop] for start, stop in spans])


class Sparse(Source):
    """Row `r` has the values `data[pointers[r]:pointers[r + 1]]` at those `indices`.

    Indices need not ascend, and values at the same index add, as in SciPy.
    """

    def __init__(
        self, pointers: Rows, indices: Source, data: Source, width: int, label: str
    ) -> None:
        self.inputs, self.files = (indices, data), files_of([indices, data])
        self.shape, self.dtype = (len(pointers) - 1, width), data.dtype.newbyteorder("=")
        self.pointers, self.label = pointers, label

    def read(self, rows: Rows) -> Array:
        from scipy.sparse import csr_matrix  # it takes a while to import, and few need it

        bounds, columns, data = self.entries(rows)
        data = data.astype(np.float32) if data.dtype == np.float16 else data
        matrix = csr_matrix((data, columns, bounds), (len(rows), self.shape[1]))
        values: Array = matrix.toarray().astype(self.dtype, copy=False)
        return values

    def entries(self, rows: Rows) -> tuple[Rows, Array, Array]:
        """The bounds of each row's stored values, their columns, and the values."""
        starts = self.pointers[rows]
        lengths = self.pointers[rows + 1] - starts
        columns, data = (each.read_spans(starts, lengths) for each in self.inputs)
        bounds = bounds_of(lengths)
        # SciPy trusts the indices, and would write wherever they point.
        if len(columns) and not 0 <= columns.min() <= columns.max() < self.shape[1]:
            bad = ((columns < 0) | (columns >= self.shape[1])).argmax()
            raise ValueError(
                f"The sparse matrix {self.label} has the index {columns[bad]:,} in its stored row "
                f"{rows[run_of(bounds, bad)]:,}, which has only {self.shape[1]:,} places. Write it "
                "again."
            )
        index = np.int32 if self.shape[1] < 2**31 else np.int64
        return bounds, columns.astype(index, copy=False), data.astype(self.dtype, copy=False)

    def stretches(self) -> Iterator[Rows]:
        """All rows, a bounded number of stored values at a time."""
        cuts = self.pointers.searchsorted(
            np.arange(0, self.pointers[-1], _ENTRIES_AT_ONCE), "right"
        )
        cuts = np.unique([0, *(cuts - 1).clip(0), self.shape[0]])
        return map(np.arange, cuts[:-1], cuts[1:])

    def ranges(self, rows: Rows | None = None) -> Ranges:
        if rows is not None:  # a value in every so many, and each row's last, finds all the pages
            starts, stops = self.pointers[rows], self.pointers[rows + 1]
            counts = -(-(stops - starts) // 512)
            steps = spanned(0 * starts, counts) * 512
            rows = np.concatenate([np.repeat(starts, counts) + steps, stops[counts > 0] - 1])
        return super().ranges(rows) if rows is None or len(rows) else iter(())


class Transposed(Source):
    """The columns of `source`. It is converted once, into the cache or else into memory."""

    def __init__(self, source: Sparse, place: CachePath | None) -> None:
        self.inputs, self.files, self._source, self._place = (source,), source.files, source, place
        self.shape, self.dtype = source.shape[::-1], source.dtype
        count, index = int(source.pointers[-1]), np.dtype("i4" if source.shape[0] < 2**31 else "i8")
        self._parts = [(np.dtype("i8"), self.shape[0] + 1), (self.dtype, count), (index, count)]
        self._bounds = bounds_of([-(-kind.itemsize * n // 16) * 16 for kind, n in self._parts])
        self._converted: tuple[Sparse, BlockStore | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_converted": None}

    def read(self, rows: Rows) -> Array:
        return self._matrix().read(rows)

    def ranges(self, rows: Rows | None = None) -> Ranges:
        return iter(())

    def prepare(self, share: float) -> None:
        self._matrix()

    def close(self) -> None:
        super().close()
        self._converted = None
        if self._place:
            self._place.release()

    def _matrix(self) -> Sparse:
        converted = self._converted
        if converted is None or (converted[1] and not converted[1].is_intact()):
            raw, ledger = self._filled()
            pointers, data, indices = self._views(raw)
            matrix = Sparse(
                pointers, ArraySource(indices), ArraySource(data), self.shape[1], self._source.label
            )
            converted = self._converted = matrix, ledger
        return converted[0]

    def _filled(self) -> tuple[Array, BlockStore | None]:
        size, only = int(self._bounds[-1]), np.zeros(1, np.int64)
        try:
            if self._place:
                ledger = BlockStore(self._place, size, 1)
                with self._place.locked():
                    if len(ledger.missing(only, lambda _: ledger.data)):
                        self._convert(ledger.data)
                        ledger.record(only, lambda _: ledger.data)
                return ledger.data, ledger
        except NoRoomError as error:
            notify.log.info("Converting %s in memory: %s", self._source.label, error)
        what = f"Converting {self._source.label}, whose samples lie across its compressed axis,"
        machine.require_memory(2 * size, what, "Pass cache=<a folder with room>.")
        self._convert(raw := np.empty(size, np.uint8))
        return raw, None

    def _views(self, raw: Array) -> list[Array]:
        starts = self._bounds.tolist()
        return [
            np.ndarray(n, kind, raw, at) for (kind, n), at in zip(self._parts, starts, strict=False)
        ]

    def _convert(self, raw: Array) -> None:
        """Count the values of each column in one pass, and put them in their places in another."""
        source, (pointers, data, indices) = self._source, self._views(raw)
        counts = np.zeros(self.shape[0], np.int64)
        with notify.progress("Converting a sparse matrix", 2 * source.shape[0]) as advance:
            for rows in source.stretches():
                np.add.at(counts, source.entries(rows)[1], 1)
                advance(len(rows))
            pointers[:] = bounds_of(counts)
            free = pointers[:-1].copy()
            for rows in source.stretches():
                bounds, columns, values = source.entries(rows)
                order = columns.argsort(kind="stable")
                distinct, counts = np.unique(columns[order], return_counts=True)
                places = spanned(free[distinct], counts)
                data[places], indices[places] = values[order], rows.repeat(np.diff(bounds))[order]
                free[distinct] += counts
                advance(len(rows))
