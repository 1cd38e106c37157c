"""Rows that are each encoded on their own: kept in a copy as they are first read."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.cache.block_store import BlockStore
from keras_h5seq.cache.config import Front
from keras_h5seq.cache.paths import CachePath, NoRoomError
from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.readers.bands import is_run
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Box, Rows


class Gradual(Front):
    """A copy that is filled cell by cell. It is begun only if all of it would fit."""

    def __init__(self, source: Source, place: CachePath | None, label: str) -> None:
        super().__init__(source)
        self._place, self._label = place, label
        self._ledger: BlockStore | None = None
        self._is_declined = place is None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ledger": None}

    def close(self) -> None:
        super().close()
        self._ledger, self._is_declined = None, self._place is None
        if self._place:
            self._place.release()

    def ledger(self, size: int, cells: int, *, may_begin: bool) -> BlockStore | None:
        ledger, place = self._ledger, self._place
        if ledger and ledger.is_intact():
            return ledger
        self._ledger = None
        if place and not self._is_declined and (may_begin or ledger or place.exists()):
            try:
                if size > machine.memory_limit() / 2:
                    raise NoRoomError("it would not fit in half of the memory")
                ledger = self._ledger = BlockStore(place, size, cells)
                size_text = machine.format_size(size)
                notify.log.info(
                    "Keeping decoded rows of %s in %s (%s)", self._label, place.path, size_text
                )
                return ledger
            except NoRoomError as error:
                self.decline(error)
        return None

    def decline(self, error: NoRoomError) -> None:
        notify.log.info("Keeping no decoded rows of %s: %s", self._label, error)
        self._is_declined, self._ledger = True, None


class RowCopy(Gradual):
    """A single row, or one pass in order, begins no copy."""

    _served = 0

    def read(self, rows: Rows) -> Array:
        may_begin = self._ledger is None and (self._served >= self.shape[0] or not is_run(rows))
        ledger = self._opened(may_begin)
        if ledger is None:
            self._served += len(rows)
            return self.source.read(rows)
        table = ledger.data.reshape(self.shape[0], -1)
        lacking = ledger.missing(rows, table.__getitem__)
        if len(lacking):
            is_all = len(lacking) == len(rows)
            lacking = rows if is_all else np.unique(lacking)
            values = np.ascontiguousarray(self.source.read(lacking))
            raw = values.reshape(len(lacking), -1).view(np.uint8)
            try:
                ledger.write(zip((lacking * self.row_bytes).tolist(), raw, strict=True))
            except NoRoomError as error:
                self.decline(error)
                return self.source.read(rows)
            ledger.record(lacking, table.__getitem__)
            if is_all:
                return values
        return np.ndarray((len(rows), *self.shape[1:]), self.dtype, table.take(rows, axis=0))

    def read_box(self, rows: Rows, box: Box) -> Array:
        return self.source.read_box(rows, box)

    def read_boxes(self, corners: Rows, size: tuple[int, ...]) -> Array:
        read = self.source.read_boxes if len(size) > 1 else super().read_boxes
        return read(corners, size)

    def ranges(self, rows: Rows | None = None) -> Ranges:
        ledger = self._opened(False)
        if ledger and rows is not None:
            rows = ledger.missing(rows, ledger.data.reshape(self.shape[0], -1).__getitem__)
        is_done = len(rows) == 0 if rows is not None else ledger and ledger.count() == self.shape[0]
        return iter(()) if is_done else super().ranges(rows)

    def prepare(self, share: float) -> None:
        super().prepare(share)
        self._served = self.shape[0]
        self._opened(may_begin=share > 0)

    def _opened(self, may_begin: bool) -> BlockStore | None:
        return self.ledger(self.shape[0] * self.row_bytes, self.shape[0], may_begin=may_begin)
