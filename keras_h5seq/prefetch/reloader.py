"""Keeping small arrays, such as labels, in the page cache while a shuffle window reads past them.

Linux does not count reads through a map whose read-ahead is off as use of its pages. So a pass over
a file larger than memory pushes out even labels that every batch reads, and the loop then waits
for their pages one by one, from a disk that the pass keeps busy.
"""

from __future__ import annotations

from collections.abc import Iterable

from keras_h5seq.io.range_reader import FileRanges, load_ranges

# The window streams this many times what a reload costs between one reload and the next.
_STREAMED_PER_RELOAD = 16


class Reloader:
    """Loads byte ranges again and again, so that Linux sees their pages as used.

    Ranges in remote files are left out, since loading one again would not touch its pages.
    """

    def __init__(self, ranges: Iterable[FileRanges]) -> None:
        self._ranges = [
            (file, offsets, sizes) for file, offsets, sizes in ranges if not file.is_remote
        ]
        cost = sum(file.request_bytes + sizes.sum().item() for file, _, sizes in self._ranges)
        self._bytes_between_reloads = _STREAMED_PER_RELOAD * cost
        self._bytes_since_reload = 0

    def note_streamed(self, nbytes: int) -> None:
        """Count bytes that the window has read, and reload the ranges if they are due."""
        self._bytes_since_reload += nbytes
        if self._bytes_since_reload >= self._bytes_between_reloads:
            self._bytes_since_reload = 0
            load_ranges(self._ranges)
