"""Loading whole arrays in file order: into the page cache, or from a server into the mirror.

A disk or a server streams many times faster than it serves scattered rows.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from keras_h5seq import machine, notify, system
from keras_h5seq.io.file import DISK_REQUEST_BYTES, ByteSource
from keras_h5seq.io.range_reader import FileRanges
from keras_h5seq.io.ranges import merged
from keras_h5seq.prefetch.threads import BackgroundThreads
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Rows, grouped, spanned

_LOCAL_THREADS = 4
_REMOTE_THREADS = 8
_SMALLEST_STEP = 2**18
_LARGEST_STEP = 2**22
# Loading what is in the page cache already is quick, but not free: it opens every file. So short
# loops that follow one another, as those of validation do, do not each load an array again.
_FRESH_SECONDS = 60

_loaded_at: weakref.WeakKeyDictionary[Source, float] = weakref.WeakKeyDictionary()
# The first rows are never held back, so that a look at a few batches is quick.
_FREE_ROWS = 1024
# Rows that lie this far apart leave most of the preload's requests whole.
_LOADED_BYTES_PER_ROW = 2**20
_LONGEST_WAIT_SECONDS = 1.0


def was_just_loaded(stored: Source) -> bool:
    return stored in _loaded_at and time.monotonic() - _loaded_at[stored] < _FRESH_SECONDS


def forget_loading(stored: Source) -> None:
    _loaded_at.pop(stored, None)


class Preload:
    """Loads the byte ranges of some stored arrays in the background, while a loop reads them."""

    def __init__(self, ranges: dict[Source, list[FileRanges]]) -> None:
        self.arrays = list(ranges)
        self.threads = BackgroundThreads("preload")
        self.throttle = Throttle()
        self._ranges = [part for parts in ranges.values() for part in parts]
        self._is_remote = any(file.is_remote for file, _, _ in self._ranges)
        self._thread_count = _REMOTE_THREADS if self._is_remote else _LOCAL_THREADS
        self._lock = threading.Lock()
        self._threads_left = self._thread_count
        self._progress_bar = contextlib.ExitStack()

    def start(self) -> None:
        total = sum(sizes.sum().item() for _, _, sizes in self._ranges)
        # A batch may have to wait for what is in flight, which must be a small part of the whole.
        step_bytes = total // (32 * self._thread_count)
        step_bytes = min(max(step_bytes, _SMALLEST_STEP), _LARGEST_STEP)
        self._steps = _in_steps(self._ranges, step_bytes)
        progress = notify.progress(f"Fetching {machine.format_size(total)}", total)
        self._show_progress = self._progress_bar.enter_context(progress)
        for _ in range(self._thread_count):
            self.threads.start(self._load, self._note_end_of_thread)

    def is_reading_disk(self) -> bool:
        """Whether the bytes now being loaded come from a local disk, and not from memory."""
        if self._is_remote or not self.threads.are_running:
            return False
        return self.throttle.is_disk_busy()

    def close(self) -> None:
        self.threads.stop.set()
        self.threads.join()

    def _load(self) -> None:
        while not self.threads.stop.is_set():
            with self._lock:
                step = next(self._steps, None)
                if step is None:
                    return
                file, offsets, sizes = step
                if self._is_remote:
                    self._show_progress(int(sizes.sum()))
            disk_reads = system.disk_reads()
            file.load(offsets, sizes)
            was_on_disk = not file.is_remote and system.disk_reads() > disk_reads
            self.throttle.note_step(int(sizes.sum()), was_on_disk=was_on_disk)

    def _note_end_of_thread(self) -> None:
        with self._lock:
            self._threads_left -= 1
            if self._threads_left:
                return
        self.throttle.note_end()
        self._progress_bar.close()
        if not self.threads.stop.is_set():
            _loaded_at.update(dict.fromkeys(self.arrays, time.monotonic()))


def _in_steps(ranges: Sequence[FileRanges], step_bytes: int) -> Iterator[FileRanges]:
    """The same bytes file by file, with neighbours merged, about `step_bytes` at a time."""
    by_file: dict[ByteSource, list[tuple[Rows, Rows]]] = {}
    for file, offsets, sizes in ranges:
        by_file.setdefault(file, []).append((offsets, offsets + sizes))
    for file, parts in by_file.items():
        starts, stops = map(np.concatenate, zip(*parts, strict=True))
        if file.size <= step_bytes:
            yield file, starts, stops - starts
            continue
        starts, sizes = _cut(*merged(starts, stops, DISK_REQUEST_BYTES), step_bytes)
        bytes_before = sizes.cumsum() - sizes
        for _, where in grouped(bytes_before // step_bytes):
            yield file, starts[where], sizes[where]


def _cut(starts: Rows, stops: Rows, most_bytes: int) -> tuple[Rows, Rows]:
    """The offsets and sizes of the ranges, with the long ones cut into pieces."""
    counts = (stops - starts + most_bytes - 1) // most_bytes
    piece_numbers = spanned(np.zeros_like(counts), counts)
    offsets = starts.repeat(counts) + piece_numbers * most_bytes
    return offsets, np.minimum(most_bytes, stops.repeat(counts) - offsets)


class Throttle:
    """Allows a loop rows in proportion to the bytes that the preload has read from the disk.

    Each row that is read ahead of the preload is a request of its own, and breaks up one of the
    preload's large ones. A loop that does little else than read makes both several times slower.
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
