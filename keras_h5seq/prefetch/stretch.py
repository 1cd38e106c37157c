"""One pass of the shuffle window: the rows of a stretch of batches, read in file order."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Sequence

import numpy as np

from keras_h5seq.io.changes import require_unchanged
from keras_h5seq.io.file import File
from keras_h5seq.io.range_reader import load_ranges
from keras_h5seq.prefetch.order import ReadOrder, requests_to
from keras_h5seq.prefetch.slots import NO_ROW, SlotTable, WindowMemory
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows


@dataclasses.dataclass(frozen=True)
class Block:
    """Rows of one array that lie near each other, and so are read together.

    Attributes:
        first_position: The position of the stretch's first row.
        rows_before: How many of the array's rows the pass reads before these.
        keys: Each row packed with its place in the stretch, ascending.
    """

    table: SlotTable
    first_position: int
    rows_before: int
    keys: Rows

    @property
    def batches_filled(self) -> int:
        """For how many batches the pass has taken slots, once this block is read."""
        return math.ceil((self.rows_before + len(self.keys)) / self.table.array.width)

    def read(self, stop: threading.Event) -> None:
        table = self.table
        rows, places = table.unpack(self.keys)
        slots = table.free_slots(self.first_position + self.rows_before, len(rows))
        if rows[0] != NO_ROW:
            is_new = np.concatenate([[True], rows[1:] != rows[:-1]])
            selection = Selection(rows[is_new])
            ranges = list(table.array.reader.ranges(selection))
            load_ranges(ranges)
            if stop.is_set():
                return
            # A pass takes long, and reading a mapped file that has shrunk ends the process.
            require_unchanged(file for file, _, _ in ranges if isinstance(file, File))
            self._store(table.array.reader.read(selection), is_new, slots)
        table.enter(self.first_position + places, rows, slots)

    def _store(self, values: Array, is_new: Array, slots: Rows) -> None:
        target = self.table.slots
        distinct: Array = np.ndarray(len(values), target.dtype, np.ascontiguousarray(values))
        if len(distinct) == len(slots):
            target.put(slots, distinct)
            return
        # A little at a time, since one row may have been drawn very often.
        picks = is_new.cumsum() - 1
        step = max(len(distinct), BLOCK_BYTES // target.itemsize)
        for start in range(0, len(slots), step):
            part = slice(start, start + step)
            target[slots[part]] = distinct[picks[part]]


class Stretch:
    """Works out which rows some consecutive batches need, and cuts them into blocks."""

    def __init__(
        self, memory: WindowMemory, order: ReadOrder, sources: Sequence[Source], batches: range
    ) -> None:
        self._order = order
        self._sources = sources
        self._batches = batches
        self._batches_before = batches.start - memory.first
        self._tables = {table.array.stored: table for table in memory.tables}
        self._keys = {
            stored: np.empty((len(batches), table.array.width), np.int64)
            for stored, table in self._tables.items()
        }

    def add_batch(self, number: int) -> None:
        """Note the rows that a batch will ask for. Call it for each batch, before `blocks`."""
        line = number - self._batches.start
        wanted: dict[Source, list[Rows]] = {stored: [] for stored in self._tables}
        selection = Selection(self._order.rows_of(number))
        for stored, asked in requests_to(self._tables, self._sources, selection):
            if not asked.size:  # boxes are read in place
                wanted[stored].append(asked.rows)
        for stored, table in self._tables.items():
            width = table.array.width
            rows = np.concatenate([*wanted[stored], np.full(width, NO_ROW)])[:width]
            places = np.arange(line * width, (line + 1) * width)
            self._keys[stored][line] = table.pack(rows, places)

    def blocks(self, nbytes: int, *, is_backwards: bool) -> list[Block]:
        """The blocks of all arrays, in an order in which they need their slots at one pace."""
        blocks = []
        for stored, table in self._tables.items():
            parts = _sorted_and_cut(self._keys[stored].ravel(), table, nbytes)
            if is_backwards:
                parts.reverse()
            first_position = self._batches_before * table.array.width
            rows_before = 0
            for keys in parts:
                blocks.append(Block(table, first_position, rows_before, keys))
                rows_before += len(keys)
        return sorted(blocks, key=lambda block: block.batches_filled)


def _sorted_and_cut(keys: Rows, table: SlotTable, nbytes: int) -> list[Rows]:
    """The keys in file order, in parts that decode no chunk twice. `NO_ROW` has its own part."""
    keys.sort()
    first_rows = np.array([block.start for block in table.array.reader.blocks(nbytes)])
    cuts = keys.searchsorted(table.pack(first_rows, 0))
    return [part for part in np.split(keys, cuts) if len(part)]
