"""Keeping a disk or a server busy with the rows of the next batches."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence

import numpy as np

from keras_h5seq.prefetch.order import ReadOrder, requests_to
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source

_BATCHES_AHEAD = 2


class Announcer:
    """Asks for the bytes of the coming batches, without waiting for them. It has no thread."""

    def __init__(self, order: ReadOrder, sources: Sequence[Source], end: int) -> None:
        self._order = order
        self._sources = sources
        self._end = end
        self._announced_before = 0

    def announce(self, arrays: Collection[Source], number: int) -> None:
        """Announce what batch `number` and the next few need of these stored arrays."""
        end = min(number + 1 + _BATCHES_AHEAD, self._end)
        numbers = range(max(number, self._announced_before), end)
        self._announced_before = end
        if not numbers:
            return
        rows = np.concatenate([self._order.rows_of(coming) for coming in numbers])
        # Damaged data is reported by the batch that reads it.
        with contextlib.suppress(OSError, ValueError):
            for stored, asked in requests_to(arrays, self._sources, Selection(rows)):
                for file, offsets, sizes in stored.ranges(asked):
                    file.expect(offsets, sizes)
