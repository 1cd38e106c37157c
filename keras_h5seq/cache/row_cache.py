"""Rows that are each encoded on their own: kept in a copy as they are first read."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from keras_h5seq.cache import policy
from keras_h5seq.cache.copies import LEAST_SHARE, Copy
from keras_h5seq.io.block_store import BlockStore
from keras_h5seq.io.cache_paths import NoRoomError
from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.bands import is_run
from keras_h5seq.readers.selection import Selection
from keras_h5seq.rows import Array, Rows

ReadRows = Callable[[Rows], Array]


class RowCache(Copy):
    """A single row, or one pass in order, begins no copy. Short of room, it keeps the first."""

    _served = 0

    def read_rows(self, rows: Rows) -> Array:
        return self.rows_through(rows, self.source.__getitem__)

    def rows_through(self, rows: Rows, read: ReadRows) -> Array:
        """The rows from the copy. Those that it lacks come from `read`, and are then kept."""
        store = self._store
        if store is None or not store.is_intact():
            store = self._begun(bool(store) or self._served >= self.shape[0] or not is_run(rows))
        if store is None:
            self._served += len(rows)
            return read(rows)
        if store.count == self.shape[0] or (is_kept := rows < store.count).all():
            return self._through(store, rows, read)
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        values[~is_kept] = read(rows[~is_kept])
        if is_kept.any():
            values[is_kept] = self._through(store, rows[is_kept], read)
        return values

    def ranges(self, selection: Selection | None = None) -> Ranges:
        store = self._store or self._begun(False)
        if store and selection:
            rows = selection.rows
            kept = store.recorded(rows[rows < store.count])
            yield store, kept * store.block_bytes, np.full(len(kept), store.block_bytes)
            if len(kept) < len(rows):
                yield from self.source.ranges(Selection(rows[~np.isin(rows, kept)]))
        elif store and store.filled() == self.shape[0]:
            yield store, np.zeros(1, np.int64), np.array([store.size])
        else:
            yield from super().ranges(selection)

    def prepare(self, share: float) -> None:
        if share and not self._store:
            self._begun(True)

    def _begun(self, may_begin: bool) -> BlockStore | None:
        if self.refusal or not (may_begin or (self.path and self.path.exists())):
            return None
        count = min(self.shape[0], policy.most_cached_bytes() // self.row_bytes)
        least = math.ceil(LEAST_SHARE * self.shape[0])
        if count < least:
            self._refuse("too little of it would fit in half of the memory")
        return self._opened(count, self.row_bytes, least)

    def _through(self, store: BlockStore, rows: Rows, read: ReadRows) -> Array:
        if len(lacking := store.missing(rows)):
            is_all = len(lacking) == len(rows)
            lacking = rows if is_all else np.unique(lacking)
            values = np.ascontiguousarray(read(lacking))
            raw = values.reshape(len(lacking), -1).view(np.uint8)
            try:
                store.write(list(zip((lacking * store.block_bytes).tolist(), raw, strict=True)))
            except NoRoomError as error:
                self._refuse(str(error))
                return read(rows)
            store.record(lacking)
            if is_all:
                return values
        raw = store.data.reshape(store.count, -1).take(rows, 0)
        return np.ndarray((len(rows), *self.shape[1:]), self.dtype, raw)
