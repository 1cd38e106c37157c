"""Reading batches before the loop takes them: small ones several at once, slow ones on a thread.

The batches of a group share the fixed costs of a read, the largest of which is checking each file
for changes. Every row is still read just after its file was checked; a change is only reported some
batches later.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from typing import Any

import numpy as np

from keras_h5seq import machine, waits
from keras_h5seq.prefetch.arrays import LoaderArrays
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.prefetch.order import Grouping, ReadOrder
from keras_h5seq.prefetch.prefetch import ENDLESS, ReadyBatch, RowPrefetch
from keras_h5seq.prefetch.preload import Throttle
from keras_h5seq.prefetch.threads import BackgroundThreads

# Smaller groups spend longer in Python, but stay in the processor's cache. With half of this, rows
# of 3 KB came a sixth slower on one machine, and a tenth quicker on another.
_GROUP_BYTES = 2**23
# A batch is a view of its group, and so keeps the memory of this many batches alive.
_MOST_BATCHES = 64
# Over this many local files, one `stat` for each takes longer than copying a group's rows.
_MANY_FILES = 512
_GROWTH_FOR_MANY_FILES = 4
# A group is the unit of the shuffle window, which must hold many.
_LEAST_GROUPS_IN_BUDGET = 64
# Handing a read to a thread takes about 0.2 ms. It pays if the read takes this long, and if the
# loop spends this part of that time elsewhere.
_LEAST_SECONDS_FOR_A_THREAD = 0.001
_LEAST_SHARE_ELSEWHERE = 1 / 4
# A step begins with work for every core, even if it then waits for a GPU. torch's threads spin
# until all of them have had one. So a read with time to spare starts up to this much later.
_LONGEST_DELAY_SECONDS = 0.01


def can_read_early(arrays: LoaderArrays) -> bool:
    """Whether a batch is sure to be the same if it is read sooner, or along with others."""
    is_being_written = any(file.writer for stored in arrays.labels for file in stored.files)
    return not is_being_written and not arrays.depends_on_batch


def group_size(arrays: LoaderArrays, order: ReadOrder, number: int, *, has_workers: bool) -> int:
    """How many batches to read at once, going by batch `number`. 1 if groups do not suit."""
    files = {file for stored in arrays.labels for file in stored.files}
    rows = order.rows_of(number)
    requests = arrays.requests_for(rows)
    readers = [stored.inputs[0] for stored in requests]
    has_unknown_size = any(source.dtype.hasobject for source in [*arrays.sources, *readers])
    if has_unknown_size:
        return 1
    needs_decoding = any(reader.cost or reader.is_encoded for reader in readers)
    if has_workers and (needs_decoding or arrays.copies_of_views):
        return 1  # a group is read by one thread, and this work is worth sharing out

    result_bytes = len(rows) * sum(source.row_bytes for source in arrays.sources)
    stored_bytes = sum(
        math.prod(selection.shape_from(stored.shape)) * stored.dtype.itemsize
        for stored, selections in requests.items()
        for selection in selections
    )
    has_many_local_files = sum(not file.is_remote for file in files) >= _MANY_FILES
    growth = _GROWTH_FOR_MANY_FILES if has_many_local_files else 1
    group_bytes = min(growth * _GROUP_BYTES, machine.memory_budget() // _LEAST_GROUPS_IN_BUDGET)
    size = group_bytes // max(1, result_bytes, stored_bytes)
    return max(1, min(size, growth * _MOST_BATCHES, order.per_epoch))


class BatchGroups:
    """A `Prefetch` that reads a group of batches at a time. A group may be a single batch.

    Where that pays, a thread reads the next group while the loop works through the present one.

    Args:
        rows: Brings the rows near for the order in which each group is one batch.
        end: The batch before which the loop ends, as far as is known.
        floatx: The type in which floats may come, if any.
    """

    def __init__(
        self,
        grouping: Grouping,
        arrays: LoaderArrays,
        rows: RowPrefetch,
        end: int,
        floatx: str | None,
    ) -> None:
        self.order = grouping.batches
        self._grouping = grouping
        self._arrays = arrays
        self._rows = rows
        self._end = end
        self._ready: dict[int, ReadyBatch] = {}
        self._read_batches = range(0)
        self._floatx = floatx
        self._thread: BackgroundThreads | None = None
        self._loop_is_waiting = threading.Event()
        # The batches of the group that was read last, by their numbers, and how long it took.
        self._latest_group: dict[int, ReadyBatch] = {}
        self._read_seconds = 0.0
        self._handed_over_at = -math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        return RowPrefetch, (self.order,)  # a worker process reads its batches one by one

    @property
    def is_outdated(self) -> bool:
        return self._rows.is_outdated

    def start(self) -> None:
        self._rows.start()

    def leads_to(self, number: int) -> bool:
        next_unread = self._read_batches.stop if number in self._read_batches else number
        return number < self._end and self._rows.leads_to(self._grouping.group_of(next_unread))

    def advance(self, number: int, depth: int, *, has_processes: bool = False) -> int:
        if has_processes:  # `workers="auto"` has chosen them, and they read their own batches
            group = self._grouping.group_of(number)
            if number == self._grouping.batches_in(group).start:
                self._rows.advance(group, depth)
            return ENDLESS
        if not self._read_batches.start <= number <= self._read_batches.stop:
            self._read_batches = range(number, number)
        while self._read_batches.stop <= number + depth:
            # The next epoch is read when it begins: its hooks may yet change the loader.
            unread = self._read_batches.stop
            if unread >= self.order.end_of_epoch(number) or self.is_outdated:
                break
            if throttle := self._throttle_in_force():
                # No group is read, since one may hold far more rows than the throttle allows.
                is_for_this_batch = unread == number  # and not for a later one that workers ask for
                if is_for_this_batch:
                    throttle.wait_to_read(len(self.order.rows_of(number)))
                break
            self._drop_batches_before(number)
            self._read_batches = range(number, self._fetch_group_from(unread, depth))
        if self._rows.window:
            # A loop that was paced by whole groups would race through each, and then wait long.
            self._rows.window.advance(self._grouping.position_of(number))
        return ENDLESS

    def close(self) -> None:
        if thread := self._thread:
            thread.stop.set()
            self._loop_is_waiting.set()
            thread.join()
        self._rows.close()
        self._ready.clear()
        self._latest_group = {}
        self._read_batches = range(0)

    def take_batch(self, number: int) -> ReadyBatch | None:
        return self._ready.pop(number, None)

    def context_for(self, number: int) -> BatchContext:
        return BatchContext(is_in_loop=True)

    def _throttle_in_force(self) -> Throttle | None:
        """The preload's throttle, if it now holds this loop back to one batch at a time."""
        preload = self._rows.preload
        if preload is None or not self.order.is_random:
            return None
        if self._rows.window:  # what a window holds answers only whole groups
            return None
        if not preload.is_reading_disk():
            return None
        return preload.throttle

    def _drop_batches_before(self, number: int) -> None:
        """Drop what the loop has passed without taking, as a subclass's `__getitem__` may."""
        for passed in [ready for ready in list(self._ready) if ready < number]:
            self._ready.pop(passed, None)

    def _fetch_group_from(self, number: int, depth: int) -> int:
        """Make ready the group that holds batch `number`. Returns the number of the batch after."""
        seconds_elsewhere = time.perf_counter() - self._handed_over_at
        self._wait_for_thread()
        if number not in self._latest_group:
            self._read_group_from(number)
        self._ready.update(self._latest_group)
        self._latest_group = {}
        stop = self._grouping.batches_in(self._grouping.group_of(number)).stop
        is_slow = self._read_seconds >= _LEAST_SECONDS_FOR_A_THREAD
        has_time = seconds_elsewhere >= _LEAST_SHARE_ELSEWHERE * self._read_seconds
        has_more = stop < min(self._end, self.order.end_of_epoch(number))
        # Workers and the shuffle window read ahead themselves.
        if is_slow and has_time and has_more and not depth and not self._rows.window:
            spare_seconds = seconds_elsewhere - self._read_seconds
            self._start_thread(stop, delay=min(spare_seconds / 2, _LONGEST_DELAY_SECONDS))
        self._handed_over_at = time.perf_counter()
        return stop

    def _start_thread(self, number: int, delay: float) -> None:
        """Read from batch `number` after `delay` seconds, or as soon as the loop waits for it."""

        def read() -> None:
            self._loop_is_waiting.wait(delay)
            self._read_group_from(number)

        self._loop_is_waiting.clear()
        self._thread = BackgroundThreads("read-ahead")
        self._thread.start(read)

    def _wait_for_thread(self) -> None:
        thread = self._thread
        if thread is None:
            return
        self._loop_is_waiting.set()
        wait = waits.Wait()
        while thread.are_running:
            thread.join()
            wait.check()
        self._thread = None
        thread.raise_any_bug()

    def _read_group_from(self, number: int) -> None:
        """Read the group that holds batch `number` into `_latest_group`, from that batch on."""
        group = self._grouping.group_of(number)
        numbers = self._grouping.batches_in(group)
        self._latest_group = {}
        self._rows.advance(group, 0)
        began = time.perf_counter()
        context = self._rows.context_for(group)
        if not context.prefetched:  # what a window holds answers only the whole group
            numbers = range(number, numbers.stop)
        batch_rows = self.order.rows_of_batches(numbers)
        try:
            values = self._arrays.read(np.concatenate(batch_rows), context, self._floatx)
        except (OSError, ValueError):
            self._read_seconds = 0
            return  # these batches are read one by one, and the one at fault raises
        bounds = itertools.accumulate(map(len, batch_rows), initial=0)
        cuts = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        columns = [map(array.__getitem__, cuts) for array in values]
        batches = zip(batch_rows, zip(*columns, strict=True), strict=True)
        self._latest_group = dict(zip(numbers, batches, strict=True))
        self._read_seconds = time.perf_counter() - began
