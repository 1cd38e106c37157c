"""I/O counters, for tests and benchmarks. They include the work of forked workers."""

from __future__ import annotations

import mmap
import os
from typing import NamedTuple

from keras_h5seq import system

BYTES_READ, BYTES_FETCHED, CHUNKS_DECODED = range(3)
# The counters are a table in memory that forks share. Each process adds to a line of its own, so
# no lock is needed. A line fills one cache line of the processor.
_LINES = 251
_LINE_WIDTH = 8
_table = memoryview(mmap.mmap(-1, _LINES * _LINE_WIDTH * 8)).cast("q")
_line_start = 0


class Counts(NamedTuple):
    """Totals since the package was imported.

    Attributes:
        bytes_read: Copied or streamed from local files and from cached copies.
        bytes_fetched: Received from servers.
    """

    bytes_read: int
    bytes_fetched: int
    chunks_decoded: int


def add(counter: int, amount: int) -> None:
    _table[_line_start + counter] += amount


def own(counter: int) -> int:
    """The count of this process alone."""
    return _table[_line_start + counter]


def totals() -> Counts:
    """The counts of this process and of all its forks together."""
    columns = [_table[counter::_LINE_WIDTH] for counter in range(len(Counts._fields))]
    return Counts(*map(sum, columns))


@system.after_fork
def _take_a_new_line() -> None:
    global _line_start
    line = 1 + os.getpid() % (_LINES - 1)  # line 0 belongs to the first process
    _line_start = line * _LINE_WIDTH
