"""Getting byte ranges into the system's page cache before they are copied.

A plain memory map reads ahead around every row, many times the bytes needed, so maps are opened
with read-ahead off. Each row then waits for the disk in turn, unless all are announced first.
Announcing costs more than copying a row that is in memory, so it is done only while reads are
seen to reach the disk.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import threading
import time
from collections.abc import Iterator

import numpy as np

from keras_h5seq import counters, system
from keras_h5seq.io.file import DISK_REQUEST_BYTES, ByteSource
from keras_h5seq.io.ranges import merged
from keras_h5seq.rows import Rows

# A read that is quicker than this did not wait for a disk.
_SLOW_SECONDS = 300e-6
# After a read that waited, this many must go by without waiting before announcing stops.
_READS_TO_WARM_UP = 3
# Linux cuts each announcement down to the device's read-ahead size, which is often this.
_LONGEST_ANNOUNCEMENT = 128 * 1024


class ColdReadDetector:
    """Tracks whether recent reads waited for a disk or a server. Only speed depends on it."""

    __slots__ = ("_waits", "cold")

    def __init__(self) -> None:
        self.cold = 1  # reads still to announce; the first is announced, in case
        # By thread, so that one which loads other data in the background is not counted.
        self._waits: dict[int, int] = {}

    def update(self, began: float = -math.inf) -> None:
        """Take note of a read that started at `time.perf_counter() == began`."""
        if self.cold or time.perf_counter() - began > _SLOW_SECONDS:
            # A slow read may only have waited for the GIL; the counters say if it was I/O.
            waits = system.disk_reads() + counters.own(counters.BYTES_FETCHED)
            before = self._waits.get(threading.get_ident())
            self._waits[threading.get_ident()] = waits
            if waits != before:
                self.cold = _READS_TO_WARM_UP
            elif self.cold > 0:
                self.cold -= 1


@contextlib.contextmanager
def opened(source: ByteSource) -> Iterator[int]:
    descriptor = source.open()
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def is_cut_short(view: memoryview) -> bool:
    """Whether `view` is a map of a file that has shrunk. Reading it could end the process."""
    mapping = view.obj
    return isinstance(mapping, mmap.mmap) and mapping.size() < len(mapping)


def announce_mapped(view: memoryview, offsets: Rows, sizes: Rows | int) -> None:
    """Announce through a map, which unlike a descriptor keeps the GIL for all the calls."""
    mapping = getattr(view.obj, "base", view.obj)
    if isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_WILLNEED"):
        for start, length in announcements(offsets, offsets + sizes):
            mapping.madvise(mmap.MADV_WILLNEED, start, length)


def announce(descriptor: int, offsets: Rows, sizes: Rows | int) -> None:
    for start, length in announcements(offsets, offsets + sizes):
        system.advise_file(descriptor, "POSIX_FADV_WILLNEED", start, length)


def announcements(starts: Rows, stops: Rows) -> Iterator[tuple[int, int]]:
    """The (start, length) of the pages under some ranges, ascending, with neighbours merged."""
    firsts, lasts = merged(starts // mmap.PAGESIZE * mmap.PAGESIZE, stops, DISK_REQUEST_BYTES)
    for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
        for start in range(first, last, _LONGEST_ANNOUNCEMENT):
            yield start, min(_LONGEST_ANNOUNCEMENT, last - start)


def load(
    source: ByteSource, offsets: Rows, sizes: Rows | int, mapped: memoryview | None = None
) -> None:
    """Announce the short ranges, all at once, and stream the long ones.

    Args:
        mapped: The map of `source` from which the ranges will be copied. The long ones are entered
            in it, which spares whoever copies them a page fault for every few rows.
    """
    starts, stops = merged(offsets, offsets + sizes, DISK_REQUEST_BYTES)
    counters.add(counters.BYTES_READ, int((stops - starts).sum()))
    is_short = stops - starts <= _LONGEST_ANNOUNCEMENT
    with opened(source) as descriptor:
        announce(descriptor, starts[is_short], stops[is_short] - starts[is_short])
        for start, stop in zip(starts[~is_short].tolist(), stops[~is_short].tolist(), strict=True):
            system.read_into_page_cache(descriptor, start, stop)
            if mapped:
                _populate(mapped, start, stop)


def _populate(mapped: memoryview, start: int, stop: int) -> None:
    page_start = start // mmap.PAGESIZE * mmap.PAGESIZE
    pages = np.frombuffer(mapped, np.uint8)[page_start:stop]
    system.populate(pages.ctypes.data, pages.nbytes)
