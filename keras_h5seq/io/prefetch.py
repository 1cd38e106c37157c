"""Asking the system for a whole batch at once, when the data is not in memory.

A plain memory map reads ahead around every row, many times the bytes needed, so maps are opened
with read-ahead off. Each row then waits for the disk in turn, unless all are announced first.
Announcing costs more than copying a row that is in memory, so it is done only while reads are
seen to reach the disk.
"""

from __future__ import annotations

import math
import mmap
import os
import sys
import time
from collections.abc import Iterator

from keras_h5seq.io.ranges import merged
from keras_h5seq.rows import Rows

if sys.platform != "win32":
    import resource

_SLOW_SECONDS = 300e-6
_PATIENCE = 3
# Linux cuts each request down to the device's read-ahead size, which is often this.
_LONGEST_REQUEST = 128 * 1024


class ColdReadDetector:
    """Tracks whether a reader's recent batches came from disk. Only speed depends on it."""

    __slots__ = ("_disk_reads", "cold")

    def __init__(self) -> None:
        self.cold = 1  # batches still to announce; the first is, in case
        self._disk_reads = 0

    def look(self) -> None:
        """Take note of a read whose time is not known."""
        self.finished(-math.inf)

    def finished(self, began: float) -> None:
        """Take note of a read that started at `time.perf_counter() == began`."""
        if self.cold or time.perf_counter() - began > _SLOW_SECONDS:
            # A slow batch may only have waited for the GIL; the counters say if it was the disk.
            before, self._disk_reads = self._disk_reads, _disk_reads()
            self.cold = _PATIENCE if self._disk_reads != before else max(0, self.cold - 1)


def _disk_reads() -> int:
    if sys.platform == "win32":
        return 0
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock


def is_in_order(rows: Rows) -> bool:
    """A quick guess that this is a pass in stored order, which the system's read-ahead suits."""
    return len(rows) > 2 and rows.item(-1) - rows.item(0) == len(rows) - 1


def announce_mapped(view: memoryview, offsets: Rows, size: Rows | int) -> None:
    if hasattr(mmap, "MADV_WILLNEED") and isinstance(view.obj, mmap.mmap):
        for start, length in _requests(offsets, offsets + size):
            view.obj.madvise(mmap.MADV_WILLNEED, start, length)


def announce(descriptor: int, offsets: Rows, sizes: Rows | int) -> None:
    if hasattr(os, "posix_fadvise") and len(offsets):
        for start, length in _requests(offsets, offsets + sizes):
            os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_WILLNEED)


def _requests(starts: Rows, stops: Rows) -> Iterator[tuple[int, int]]:
    """The byte ranges as whole pages, ascending, with neighbours merged."""
    firsts, lasts = merged(starts // mmap.PAGESIZE * mmap.PAGESIZE, stops, mmap.PAGESIZE - 1)
    for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
        for start in range(first, last, _LONGEST_REQUEST):
            yield start, min(_LONGEST_REQUEST, last - start)
