"""Rows that are each encoded on their own: kept in a copy as they are first read."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from keras_h5seq.cache import policy
from keras_h5seq.cache.copies import LEAST_SHARE, CachedSource, StoreSize
from keras_h5seq.io.block_store import BlockStore
from keras_h5seq.io.cache_paths import NoRoomError
from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.io.ranges import take_rows
from keras_h5seq.readers.selection import Selection
from keras_h5seq.rows import Array, Rows, is_run

ReadRows = Callable[[Rows], Array]


class RowCache(CachedSource):
    """A copy whose blocks are rows. Without room for all rows, it holds the first."""

    _rows_read_in_order = 0

    def store_size(self) -> StoreSize:
        count = min(self.shape[0], policy.most_cached_bytes() // self.row_bytes)
        least = math.ceil(LEAST_SHARE * self.shape[0])
        if count < least:
            raise NoRoomError("too little of it would fit in half of the memory")
        return StoreSize(count, self.row_bytes, least)

    def is_earned_by(self, selection: Selection) -> bool:
        """A single row earns no copy, nor does one pass in order. Any other read does."""
        if self._rows_read_in_order >= self.shape[0] or not is_run(selection.rows):
            return True
        self._rows_read_in_order += len(selection)
        return False

    def prepare(self, share: float) -> None:
        if share and not self._store:
            self._build()

    def read_rows(self, rows: Rows) -> Array:
        return self.rows_through(rows, self.source.__getitem__)

    def rows_through(self, rows: Rows, read: ReadRows) -> Array:
        """The rows from the copy. Those that it lacks come from `read`, and are then kept."""
        store = self._store_for(Selection(rows))
        if store is None:
            return read(rows)
        if store.count == self.shape[0] or rows.max() < store.count:
            return self._through(store, rows, read)
        has_place = rows < store.count
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        values[~has_place] = read(rows[~has_place])
        if has_place.any():
            values[has_place] = self._through(store, rows[has_place], read)
        return values

    def ranges(self, selection: Selection | None = None) -> Ranges:
        if not self._store and self._was_begun():
            self._build()
        store = self._store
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

    def _through(self, store: BlockStore, rows: Rows, read: ReadRows) -> Array:
        """As `rows_through`, for rows that all have a place in the store."""
        lacking = store.missing(rows)
        if len(lacking) == len(rows):
            values = np.ascontiguousarray(read(rows))
            self._keep(store, rows, values)
            return values
        if len(lacking):
            lacking = np.unique(lacking)
            if not self._keep(store, lacking, np.ascontiguousarray(read(lacking))):
                return read(rows)
        raw = take_rows(store.data.reshape(store.count, -1), rows)
        return np.ndarray((len(rows), *self.shape[1:]), self.dtype, raw)

    def _keep(self, store: BlockStore, rows: Rows, values: Array) -> bool:
        """Write rows into the store. If that fails, give the copy up and return False."""
        offsets = rows * store.block_bytes
        raw = values.reshape(len(rows), -1).view(np.uint8)
        try:
            store.write(list(zip(offsets.tolist(), raw, strict=True)))
        except NoRoomError as error:
            self._refuse(str(error))
            return False
        store.record(rows)
        return True
