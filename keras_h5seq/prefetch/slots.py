"""The shuffle window's memory: a slot for each row, and tables that say which row is where.

The window is refilled while it is served, and needs no second buffer for that. The k-th row that
is read for the next stretch of batches takes the slot of the k-th row that was served from the
present one.

A row's position is its place in the order of serving, counted from the window's first batch. Each
batch has the same number of positions, and those that it does not need hold the row `NO_ROW`.
"""

from __future__ import annotations

import dataclasses
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_h5seq.io.ranges import item_of
from keras_h5seq.prefetch.context import HeldRows
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Rows
from keras_h5seq.system import SharedMemory

NO_ROW = -1
_ENTRY_BYTES = 8
_ALIGNMENT = 64
# The memory's first page starts with two batch numbers: the first that is held, and the first
# beyond those that are held.
_LOW, _HIGH = range(2)


@dataclasses.dataclass(frozen=True)
class HeldArray:
    """A stored array in the window.

    Attributes:
        reader: Reads the array without a look at the window.
        width: The positions for each batch. Rows of a batch that needs more are read in place.
    """

    stored: Source
    reader: Source
    width: int


class SlotTable:
    """The slots of one array, and an entry for each position that gives its row and its slot.

    Entries lie in a ring with room for two windows: the one being served and the one being read.
    """

    def __init__(self, array: HeldArray, capacity: int, memory: mmap.mmap, offset: int) -> None:
        self.array = array
        count = capacity * array.width
        self._entries: Rows = np.ndarray(2 * count, np.int64, memory, offset)
        slot_type = item_of(array.reader.row_bytes)
        self.slots: Array = np.ndarray(count, slot_type, memory, offset + self._entries.nbytes)
        self._shift = count.bit_length()

    @staticmethod
    def size_of(array: HeldArray, capacity: int) -> int:
        nbytes = capacity * array.width * (2 * _ENTRY_BYTES + array.reader.row_bytes)
        return math.ceil(nbytes / _ALIGNMENT) * _ALIGNMENT

    def pack(self, rows: Rows, numbers: Rows | int) -> Rows:
        """One integer for each row and its number, a slot or a position. They sort by row."""
        packed: Rows = rows << self._shift | numbers
        return packed

    def unpack(self, packed: Rows) -> tuple[Rows, Rows]:
        return packed >> self._shift, packed & (2**self._shift - 1)

    def free_slots(self, first: int, count: int) -> Rows:
        """The slots for so many rows that are read after `first` others."""
        slots = np.arange(first, first + count)
        # The first rows find slots that were never used. Each later one takes over the slot of
        # the row whose position is one window before.
        reused = slots[max(0, len(self.slots) - first) :]
        earlier_entries = self._entries.take(reused - len(self.slots), mode="wrap")
        _, reused[:] = self.unpack(earlier_entries)
        return slots

    def enter(self, positions: Rows, rows: Rows, slots: Rows) -> None:
        self._entries[positions % len(self._entries)] = self.pack(rows, slots)

    def copy_of_batch(self, batches_before: int) -> HeldRows:
        start = batches_before * self.array.width % len(self._entries)
        rows, slots = self.unpack(self._entries[start : start + self.array.width])
        return HeldRows(self.array.reader, rows, self.slots.take(slots, mode="clip"))


class WindowMemory:
    """Room for `capacity` batches, from batch `first` on. A pickled copy shares the memory."""

    def __init__(self, arrays: Sequence[HeldArray], capacity: int, first: int) -> None:
        self.capacity = capacity
        self.first = first
        self.nbytes = sum(SlotTable.size_of(array, capacity) for array in arrays)
        self._arrays = arrays
        self._memory = SharedMemory(mmap.PAGESIZE + self.nbytes)
        self._lay_out()
        self._bounds[_LOW] = first
        self._bounds[_HIGH] = first

    def __getstate__(self) -> dict[str, Any]:
        views = ("tables", "_bounds")
        return {name: value for name, value in vars(self).items() if name not in views}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lay_out()

    @property
    def end(self) -> int:
        """The first batch that has not been read yet."""
        return self._bounds[_HIGH]

    def rows_for(self, number: int) -> dict[Source, HeldRows]:
        """Copies of the rows of a batch, or nothing if it is not held. It never waits."""
        if not self._holds(number):
            return {}
        held = {
            table.array.stored: table.copy_of_batch(number - self.first) for table in self.tables
        }
        if not self._holds(number):  # its slots were given to other rows during the copy
            return {}
        return held

    def note_read(self, end: int) -> None:
        self._bounds[_HIGH] = end

    def give_up_before(self, number: int) -> None:
        """Call this before writing over the slots of the batches before `number`."""
        self._bounds[_LOW] = max(self._bounds[_LOW], number)

    def free(self) -> None:
        """Hold nothing from now on, and give the memory back, though workers may still map it."""
        self.give_up_before(2**62)
        self._memory.discard(mmap.PAGESIZE)

    def _holds(self, number: int) -> bool:
        return self._bounds[_LOW] <= number < self._bounds[_HIGH]

    def _lay_out(self) -> None:
        self._bounds = memoryview(self._memory.map)[: mmap.PAGESIZE].cast("q")
        self.tables: list[SlotTable] = []
        offset = mmap.PAGESIZE
        for array in self._arrays:
            self.tables.append(SlotTable(array, self.capacity, self._memory.map, offset))
            offset += SlotTable.size_of(array, self.capacity)
