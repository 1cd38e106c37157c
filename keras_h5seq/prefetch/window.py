"""The shuffle window: a full shuffle at close to the cost of reading in order.

The order of an epoch is known before it starts. So a thread takes the next stretch of that order,
reads its rows in file order into shared memory, and all workers serve batches from there.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from keras_h5seq import machine, waits
from keras_h5seq.io import pages
from keras_h5seq.io.changes import require_unchanged
from keras_h5seq.prefetch import budget
from keras_h5seq.prefetch.order import ReadOrder
from keras_h5seq.prefetch.pace import Pace
from keras_h5seq.prefetch.reloader import Reloader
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


@dataclasses.dataclass(frozen=True)
class Course:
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
        course: Course,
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
        self._course = course
        self._reloader = reloader
        self._pace = Pace(course.batches.start, self.threads.stop, course.is_abandoned)
        self._files = [file for table in memory.tables for file in table.array.stored.files]
        self._thread_count = min(max(machine.usable_cores(), _LEAST_THREADS), _MOST_THREADS)

    @property
    def is_filling(self) -> bool:
        return not self.threads.stop.is_set()

    def start(self) -> None:
        first = self._course.batches.start
        self._pace.allow_before(first + _HEAD_START * (self.memory.first - first))
        self.threads.start(self._fill, self._free)

    def leads_to(self, number: int) -> bool:
        """Whether a loop that goes on from this batch would be served from here."""
        reach = min(self._course.batches.stop, self.memory.end + self.memory.capacity)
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
        spare = max(self._course.depth + 1, memory.capacity // 64)
        length = memory.capacity - min(spare, memory.capacity // 4)
        end = self._course.batches.stop
        being_served = range(self._course.batches.start, memory.first)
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

        stretch = Stretch(self.memory, self._course.order, self._sources, batches)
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
