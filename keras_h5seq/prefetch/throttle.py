"""Holding back a loop whose scattered reads would take the disk away from the preload.

Each row that is read ahead of the preload is a request of its own, and breaks up one of the
preload's large ones. A loop that does little else than read makes both several times slower.
"""

from __future__ import annotations

import threading

# The first rows are never held back, so that a look at a few batches is quick.
_FREE_ROWS = 1024
# Rows that lie this far apart leave most of the preload's requests whole.
_LOADED_BYTES_PER_ROW = 2**20
_LONGEST_WAIT_SECONDS = 1.0


class Throttle:
    """Allows a loop rows in proportion to the bytes that the preload has read from the disk.

    A loop that is slower than its allowance never waits, nor does one over data in memory.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._rows_allowed: float = _FREE_ROWS
        self._is_disk_busy = False
        self._is_first_step_done = False

    def note_step(self, size: int, *, was_on_disk: bool) -> None:
        """Take note that the preload has loaded `size` more bytes."""
        with self._changed:
            self._rows_allowed += size / _LOADED_BYTES_PER_ROW
            self._is_disk_busy = was_on_disk
            self._is_first_step_done = True
            self._changed.notify_all()

    def note_end(self) -> None:
        self.note_step(0, was_on_disk=False)

    def is_disk_busy(self) -> bool:
        """Whether the preload's latest step came from the disk. It waits for the first step."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_first_step_done, _LONGEST_WAIT_SECONDS)
            return self._is_disk_busy

    def wait_to_read(self, row_count: int) -> None:
        with self._changed:
            self._changed.wait_for(self._may_read, _LONGEST_WAIT_SECONDS)
            self._rows_allowed = max(self._rows_allowed, 0) - row_count

    def _may_read(self) -> bool:
        return self._rows_allowed > 0 or not self._is_disk_busy
