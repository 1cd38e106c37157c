"""The shuffle window: a full shuffle at close to the cost of reading in order.

The order of an epoch is known before it starts. So a thread takes the next stretch of that order,
reads its rows in file order into shared memory, and all workers serve batches from there.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

from keras_h5seq import machine, waits
from keras_h5seq.io import pages
from keras_h5seq.io.changes import require_unchanged
from keras_h5seq.io.range_reader import FileRanges, load_ranges
from keras_h5seq.prefetch import budget
from keras_h5seq.prefetch.order import ReadOrder
from keras_h5seq.prefetch.slots import WindowMemory
from keras_h5seq.prefetch.stretch import Stretch
from keras_h5seq.prefetch.threads import BackgroundThreads
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import BLOCK_BYTES

# Threads that wait for the disk leave the cores to those that copy, so there are more than cores.
_LEAST_THREADS = 4
_MOST_THREADS = 8
# How far through the batches that are held a loop may be when a pass begins, and when it has
# listed its rows. From there, the loop may go on as fast as the pass does.
_HEAD_START = 0.05
_SHARE_WHEN_LISTED = 0.15
# How often a filling thread that waits for its loop asks whether that loop still exists.
_CHECK_SECONDS = 0.1
# The window streams this many times what a reload costs between one reload and the next.
_STREAMED_PER_RELOAD = 16


@dataclasses.dataclass(frozen=True)
class Schedule:
    """What the loop of a window will do.

    Attributes:
        batches: The numbers of the batches that the loop will take, as far as is known.
        depth: How many batches ahead of the loop its workers ask.
        is_abandoned: Whether the loop has ended without closing its window.
    """

    order: ReadOrder
    batches: range
    depth: int
    is_abandoned: Callable[[], bool]


class ShuffleWindow:
    """Fills `memory` ahead of a loop, on a thread of its own.

    The loop's batches before `memory.first` are read in place, while the first pass is under way.

    Attributes:
        was_closed: Whether the window ended for a reason other than a failed read. If its loop
            goes on, another window is then worth opening.
    """

    def __init__(
        self,
        memory: WindowMemory,
        sources: Sequence[Source],
        schedule: Schedule,
        reloader: Reloader,
        *,
        is_in_order: bool,
    ) -> None:
        self.memory = memory
        self.nbytes = memory.nbytes
        self.is_in_order = is_in_order
        self.was_closed = False
        self.threads = BackgroundThreads("shuffle window")
        self._sources = sources
        self._schedule = schedule
        self._reloader = reloader
        self._pace = Pace(schedule.batches.start, self.threads.stop, schedule.is_abandoned)
        self._files = [file for table in memory.tables for file in table.array.stored.files]
        self._thread_count = min(max(machine.usable_cores(), _LEAST_THREADS), _MOST_THREADS)

    @property
    def is_filling(self) -> bool:
        return not self.threads.stop.is_set()

    def start(self) -> None:
        first = self._schedule.batches.start
        self._pace.allow_before(first + _HEAD_START * (self.memory.first - first))
        self.threads.start(self._fill, self._free)

    def leads_to(self, number: int) -> bool:
        """Whether a loop that goes on from this batch would be served from here."""
        reach = min(self._schedule.batches.stop, self.memory.end + self.memory.capacity)
        return self.is_filling and self._pace.loop_at <= number < reach

    def advance(self, position: float) -> None:
        """Free the slots of the batches before `position`, and wait until that position is due."""
        if self.threads.are_ours:
            self._pace.arrive(position)
            self.threads.raise_any_bug()

    def close(self) -> None:
        if self.threads.are_ours:
            self.was_closed = True
            self._pace.stop()
            self.threads.join()
            self._free()

    def _fill(self) -> None:
        memory = self.memory
        # A stretch leaves some slots spare, so that its pass can end before the loop needs it.
        spare = max(self._schedule.depth + 1, memory.capacity // 64)
        length = memory.capacity - min(spare, memory.capacity // 4)
        end = self._schedule.batches.stop
        being_served = range(self._schedule.batches.start, memory.first)
        with waits.ThreadPool(self._thread_count, "keras_h5seq shuffle window") as pool:
            for turn, first in enumerate(range(memory.first, end, length)):
                batches = range(first, min(first + length, end))
                # Each pass turns round, and so starts with what the page cache still holds.
                is_backwards = turn % 2 == 1 and not self.is_in_order
                if not self._read_pass(batches, being_served, is_backwards, pool):
                    break
                memory.note_read(batches.stop)
                self._pace.allow_before(batches.start + 1)
                being_served = batches
            else:
                self._pace.wait_for_loop(end)
        self.was_closed = True

    def _read_pass(
        self, batches: range, being_served: range, is_backwards: bool, pool: waits.ThreadPool
    ) -> bool:
        """Read the rows of `batches` into the slots that the loop frees. False if it has ended."""

        def let_loop_reach(share: float) -> None:
            self._pace.allow_before(being_served.start + share * len(being_served))

        stretch = Stretch(self.memory, self._schedule.order, self._sources, batches)
        for done, number in enumerate(batches):
            if not self.is_filling:
                return False
            let_loop_reach(_between(_HEAD_START, _SHARE_WHEN_LISTED, done / len(batches)))
            stretch.add_batch(number)

        require_unchanged(self._files)
        reads: collections.deque[Future[None]] = collections.deque()
        block_bytes = self._block_bytes()
        for block in stretch.blocks(block_bytes, is_backwards=is_backwards):
            first_kept = batches.start + block.batches_filled - self.memory.capacity
            if first_kept > self.memory.first and not self._pace.wait_for_loop(first_kept):
                return False
            if not self.is_filling:
                return False
            self.memory.give_up_before(first_kept)
            reads.append(pool.submit(block.read, self.threads.stop))
            self._reloader.note_streamed(block_bytes)
            if len(reads) > self._thread_count:
                reads.popleft().result()
                let_loop_reach(_between(_SHARE_WHEN_LISTED, 1, block.batches_filled / len(batches)))
        let_loop_reach(1)
        for read in reads:
            read.result()
        require_unchanged(self._files)
        return self.is_filling

    def _block_bytes(self) -> int:
        if not any(file.is_remote for file in self._files):
            return BLOCK_BYTES
        # Without a mirror, the pages that all threads have fetched must fit in memory at once.
        return min(BLOCK_BYTES, pages.capacity() // (2 * self._thread_count))

    def _free(self) -> None:
        self.memory.free()
        budget.release(self)
        self._pace.stop()


def _between(low: float, high: float, fraction: float) -> float:
    return low + (high - low) * fraction


class Pace:
    """Keeps a loop and the thread that fills its window in step. Stopping wakes both.

    The filling thread waits for the loop to free slots. The loop waits for the pass to get on: one
    that raced through all that is held would then stand still for most of a pass.

    A position is a batch's number, with a fraction if the loop takes the batch in parts.

    Args:
        first: The batch at which the loop starts.
        is_abandoned: Whether the loop has ended without closing its window.
    """

    def __init__(self, first: int, stop: threading.Event, is_abandoned: Callable[[], bool]) -> None:
        self.loop_at = first
        self._allowed_before: float = first
        self._awaited_by_filler: int | None = None
        self._stop = stop
        self._is_abandoned = is_abandoned
        self._condition = threading.Condition()

    def arrive(self, position: float) -> None:
        """Note that the loop has had everything before `position`, and wait until it may go on."""
        with self._condition:
            self.loop_at = max(self.loop_at, int(position))
            if self._awaited_by_filler is not None and position >= self._awaited_by_filler:
                self._condition.notify_all()
            while position >= self._allowed_before and not self._stop.is_set():
                self._condition.wait()

    def allow_before(self, position: float) -> None:
        """Let the loop take everything before `position`."""
        with self._condition:
            if position > self._allowed_before:
                self._allowed_before = position
                self._condition.notify_all()

    def wait_for_loop(self, number: int) -> bool:
        """Wait until the loop has had the batches before `number`. False if it never will."""
        with self._condition:
            self.allow_before(number)
            self._awaited_by_filler = number
            while self.loop_at < number and not self._stop.is_set():
                was_woken = self._condition.wait(_CHECK_SECONDS)
                if not was_woken and self._is_abandoned():
                    return False
            self._awaited_by_filler = None
        return not self._stop.is_set()

    def stop(self) -> None:
        with self._condition:
            self._stop.set()
            self._condition.notify_all()


class Reloader:
    """Keeps small arrays, such as labels, in the page cache by loading them again and again.

    Linux does not count reads through a map whose read-ahead is off as use of its pages. So a pass
    over a file larger than memory pushes out even labels that every batch reads, and the loop then
    waits for their pages one by one, from a disk that the pass keeps busy.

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
