"""I/O counters, for tests and benchmarks. They include the work of forked workers."""

from __future__ import annotations

import mmap
import os
from typing import NamedTuple

from keras_h5seq import system

BYTES_READ, BYTES_FETCHED, CHUNKS_DECODED = range(3)
# Each process adds to a line of its own in memory that forks share, so no lock is needed.
_LINES, _WIDTH = 251, 8
_table = memoryview(mmap.mmap(-1, _LINES * _WIDTH * 8)).cast("q")
_line = 0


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
    _table[_line + counter] += amount


def own(counter: int) -> int:
    """The count of this process alone."""
    return _table[_line + counter]


def totals() -> Counts:
    return Counts(*(sum(_table[counter::_WIDTH]) for counter in range(len(Counts._fields))))


@system.after_fork
def _take_a_new_line() -> None:
    global _line
    _line = (1 + os.getpid() % (_LINES - 1)) * _WIDTH
