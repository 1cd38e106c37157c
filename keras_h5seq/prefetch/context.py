"""What the reads of one batch share, on their way from the loader down to the stored arrays."""

from __future__ import annotations

import dataclasses

import numpy as np

from keras_h5seq.io.changes import FileChangeDetector
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Rows


@dataclasses.dataclass(slots=True)
class HeldRows:
    """The whole rows that one batch needs of one stored array, in the order of its requests.

    Attributes:
        reader: What the rows were read with. A rescan of the files gives the array another.
        values: The bytes of each of `rows`.
    """

    reader: Source
    rows: Rows
    values: Array

    def take(self, selection: Selection) -> Array | None:
        """The next rows, if they are exactly what the selection asks for; otherwise None."""
        if selection.size:
            return None
        wanted = selection.rows
        count = len(wanted)
        if not np.array_equal(self.rows[:count], wanted):
            return None
        taken = self.values[:count]
        self.rows = self.rows[count:]
        self.values = self.values[count:]
        return np.ndarray((count, *self.reader.shape[1:]), self.reader.dtype, taken)


@dataclasses.dataclass(slots=True)
class BatchContext:
    """One is made for each batch, and passed to each lazy array that the batch reads.

    Attributes:
        prefetched: What the shuffle window holds for the batch, by stored array.
        checked: The selections whose files have been checked for changes, and by which detector.
            `x` and `y` mostly lie in the same files, which then need only one check.
        is_in_loop: Whether a loop is under way, which does not wait for a mount at each batch.
    """

    prefetched: dict[Source, HeldRows] = dataclasses.field(default_factory=dict)
    checked: set[tuple[FileChangeDetector, Selection]] = dataclasses.field(default_factory=set)
    is_in_loop: bool = False
