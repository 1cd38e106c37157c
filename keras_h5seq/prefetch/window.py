"""The shuffle window: a full shuffle at close to the cost of reading in order.

The order of an epoch is known before it starts. So a thread takes the next stretch of that order,
reads its rows in file order into shared memory, and all workers serve batches from there.

The next stretch needs no second buffer. Each row has a slot, and the k-th row that is read for the
next stretch takes the slot of the k-th row that was served from this one. So a stretch is nearly
the whole budget, and reading keeps pace with serving.
"""

from __future__ import annotations

import collections
import contextvars
import dataclasses
import itertools
import mmap
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.io import page_cache, pages
from keras_h5seq.io.changes import require_unchanged
from keras_h5seq.io.ranges import item_of
from keras_h5seq.prefetch.loading import load_ranges
from keras_h5seq.prefetch.order import Order, requests_to
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows
from keras_h5seq.system import SharedMemory

# The first page of the memory. Batches from `_LOW` up to `_HIGH` are held. The consumer is at batch
# `_CURSOR`. `_BLOCKED_AT` is the time, in seconds, since which filling has waited for it.
_LOW, _HIGH, _CURSOR, _BLOCKED_AT, _IS_FILLING = range(5)
_POLL_SECONDS, _LONGEST_BLOCK_SECONDS = 0.001, 2
_LEAST_THREADS, _MOST_THREADS = 4, 8
_LOW_BITS = 2**32 - 1


@dataclasses.dataclass(slots=True)
class HeldRows:
    """One batch's rows of one stored array: the low 32 bits of their numbers, and their bytes."""

    reader: Source
    rows: Array
    values: Array

    def take(self, selection: Selection) -> Array | None:
        """The next rows, if they are those that were asked for."""
        rows = selection.rows
        if self.rows[: len(rows)].tobytes() != rows.astype(np.uint32).tobytes():
            return None
        values = self.values
        self.rows = self.rows[len(rows) :]
        self.values = self.values[len(rows) :]
        return np.ndarray((len(rows), *self.reader.shape[1:]), self.reader.dtype, values)


# While a batch is read: what the window holds for it, by stored array.
held_rows: contextvars.ContextVar[dict[Source, HeldRows] | None]
held_rows = contextvars.ContextVar("held_rows", default=None)


@dataclasses.dataclass(frozen=True)
class Buffer:
    """The window's part for one stored array.

    Attributes:
        reader: Reads the array without a look at the window.
        width: The slots for each batch. The rows of a batch that needs more are read in place.
    """

    source: Source
    reader: Source
    width: int


class ShuffleWindow:
    """Holds `capacity` batches of `order`, from batch `first` on. A pickled copy can serve them.

    Args:
        sources: The loader's own, whose requests lead to the `buffers`.
        depth: How far ahead of the consumer the workers may ask.
    """

    def __init__(
        self,
        order: Order,
        sources: Sequence[Source],
        buffers: Sequence[Buffer],
        capacity: int,
        first: int,
        depth: int,
    ) -> None:
        self.order, self._sources, self._buffers = order, sources, buffers
        self._capacity, self._first, self.depth = capacity, first, depth
        # Only a shuffled order is sure to be followed into the next epoch.
        self._end = 2**62 if order.is_random else (first // order.per_epoch + 1) * order.per_epoch
        self._files = [file for buffer in buffers for file in buffer.source.files]
        sizes = [-(-capacity * b.width * (16 + b.reader.row_bytes) // 64) * 64 for b in buffers]
        self._offsets = list(itertools.accumulate(sizes, initial=mmap.PAGESIZE))
        self._memory = SharedMemory(self._offsets[-1])

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_header", "_tables", "_thread")}

    @property
    def is_filled_here(self) -> bool:
        """False in a fork and in a pickled copy, which only serve."""
        return hasattr(self, "_thread") and self._thread.is_alive()

    def start(self, cursor: int) -> None:
        header = self._header
        header[_LOW] = header[_HIGH] = self._first
        header[_CURSOR], header[_IS_FILLING] = cursor, 1
        self._thread = threading.Thread(target=self._fill, name="keras_h5seq window", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        if self.is_filled_here:
            self._header[_IS_FILLING] = 0

    def leads_to(self, number: int) -> bool:
        """Whether a consumer that goes on from this batch would be served from here."""
        header = self._header
        reach = min(self._end, header[_HIGH] + self._capacity)
        return self.is_filled_here and header[_IS_FILLING] > 0 and header[_CURSOR] <= number < reach

    def advance(self, number: int) -> None:
        """Note that the consumer has had all batches before this one, so their slots are free."""
        if self.leads_to(number):
            self._header[_CURSOR] = number

    def take(self, number: int) -> dict[Source, HeldRows] | None:
        """What is held for a batch. It waits only for a batch that is soon due."""
        header = self._header
        while number >= header[_HIGH]:
            is_blocked = 0 < header[_BLOCKED_AT] < time.time() - _LONGEST_BLOCK_SECONDS
            is_soon = number <= header[_CURSOR] + self.depth and number < self._end
            if is_blocked or not (is_soon and header[_IS_FILLING]):
                return None
            time.sleep(_POLL_SECONDS)
        if number < header[_LOW]:
            return None
        line, held = (number - self._first) % (2 * self._capacity), {}
        for buffer, (rows, slots, values) in zip(self._buffers, self._tables, strict=True):
            held[buffer.source] = HeldRows(
                buffer.reader, rows[line].copy(), values.take(slots[line], mode="clip")
            )
        # The slots may have been given away during the copy.
        return held if number >= header[_LOW] and header[_IS_FILLING] else None

    @cached_property
    def _header(self) -> memoryview:
        return memoryview(self._memory.map)[: mmap.PAGESIZE].cast("q")

    @cached_property
    def _tables(self) -> list[tuple[Array, Array, Array]]:
        """For each buffer: the rows and slots of two stretches of batches, and the slots' bytes."""
        tables = []
        for buffer, offset in zip(self._buffers, self._offsets, strict=False):
            shape, slot = (2 * self._capacity, buffer.width, 2), item_of(buffer.reader.row_bytes)
            entries: Array = np.ndarray(shape, "<u4", self._memory.map, offset)
            count = self._capacity * buffer.width
            values: Array = np.ndarray(count, slot, self._memory.map, offset + entries.nbytes)
            tables.append((entries[..., 1], entries[..., 0], values))
        return tables

    def _fill(self) -> None:
        header = self._header
        # Workers ask ahead of the consumer, so a stretch leaves the slots of so many batches alone.
        length = self._capacity - min(self.depth + 1, self._capacity // 4)
        threads = min(max(machine.usable_cores(), _LEAST_THREADS), _MOST_THREADS)
        try:
            with ThreadPoolExecutor(threads, "keras_h5seq window") as pool:
                for turn, first in enumerate(range(self._first, self._end, length)):
                    stretch = range(first, min(first + length, self._end))
                    require_unchanged(self._files)
                    # Each pass turns round, and so starts with what the page cache still holds.
                    self._read(stretch, turn % 2 == 1, pool, threads)
                    require_unchanged(self._files)
                    header[_HIGH] = stretch.stop
            self._wait_for(self._end)
        except _Stopped:
            pass
        except Exception as error:  # reading in place meets it again, with the batch at fault
            notify.log.info("The shuffle window has stopped: %s", error)
        finally:
            self.stop()
            self._memory.discard(mmap.PAGESIZE)

    def _read(
        self, stretch: range, is_reversed: bool, pool: ThreadPoolExecutor, threads: int
    ) -> None:
        # Without a mirror, the pages that all threads have fetched must fit in memory at once.
        is_remote = any(file.is_remote for file in self._files)
        nbytes = min(BLOCK_BYTES, pages.capacity() // (2 * threads)) if is_remote else BLOCK_BYTES
        steps = [
            (-(-(done + len(part)) // buffer.width), n, done, part)
            for n, (buffer, keys) in enumerate(zip(self._buffers, self._keys(stretch), strict=True))
            for done, part in _in_blocks(
                keys, self._shift(buffer), buffer.reader, nbytes, is_reversed
            )
        ]
        running: collections.deque[Future[None]] = collections.deque()
        for batches, n, done, keys in sorted(steps, key=lambda step: step[:3]):
            self._wait_for(freed := stretch.start - self._capacity + batches)
            self._header[_LOW] = max(self._header[_LOW], freed)
            running.append(pool.submit(self._read_block, stretch.start, n, done, keys))
            if len(running) > threads:
                running.popleft().result()
        for future in running:
            future.result()

    def _keys(self, stretch: range) -> list[Rows]:
        """For each buffer, sorted: each row's number, with its position in the stretch below it."""
        keys = {b.source: np.full((len(stretch), b.width), -1, np.int64) for b in self._buffers}
        for line, number in enumerate(stretch):
            self._wait_for(0)
            used = dict.fromkeys(keys, 0)
            for source, asked in requests_to(
                keys, self._sources, Selection(self.order.rows_of(number))
            ):
                rows = asked.rows[: keys[source].shape[1] - used[source]]
                keys[source][line, used[source] : used[source] + len(rows)] = rows
                used[source] += len(rows)
        for buffer in self._buffers:
            table = keys[buffer.source]
            table <<= self._shift(buffer)
            table |= np.arange(buffer.width)
            table += np.arange(len(stretch))[:, None] * buffer.width
            table.ravel().sort()
        return [table.ravel() for table in keys.values()]

    def _shift(self, buffer: Buffer) -> int:
        return (self._capacity * buffer.width).bit_length()

    def _read_block(self, first: int, n: int, done: int, keys: Rows) -> None:
        """Read the rows of `keys`, which follow `done` others in the stretch from batch `first`."""
        buffer, values, shift = self._buffers[n], self._tables[n][2], self._shift(self._buffers[n])
        entries: Array = np.ndarray(2 * len(values), "<i8", self._memory.map, self._offsets[n])
        start = (first - self._first) * buffer.width
        # Slots are at first all free. Later each is that of the row one capacity earlier.
        slots = np.arange(start + done, start + done + len(keys))
        used = slots[max(0, len(values) - start - done) :]
        used[:] = entries.take((used - len(values)) % len(entries)) & _LOW_BITS
        rows = keys >> shift
        if rows[0] >= 0:  # else these only pad batches that are narrower than the buffer
            is_new = np.concatenate([[True], rows[1:] != rows[:-1]])
            selection = Selection(rows[is_new])
            page_cache.is_preloaded.set(True)
            load_ranges(buffer.reader.ranges(selection))
            raw = np.ascontiguousarray(buffer.reader.read(selection))
            items: Array = np.ndarray(len(raw), values.dtype, raw)
            if len(items) == len(rows):
                values[slots] = items
            else:  # a little at a time, since one row may have been drawn very often
                places, step = is_new.cumsum() - 1, max(len(items), BLOCK_BYTES // values.itemsize)
                for at in range(0, len(rows), step):
                    values[slots[at : at + step]] = items[places[at : at + step]]
        entries[(start + (keys & (2**shift - 1))) % len(entries)] = rows << 32 | slots

    def _wait_for(self, number: int) -> None:
        """Wait until the consumer has reached a batch."""
        header, pause = self._header, _POLL_SECONDS
        while header[_IS_FILLING] and header[_CURSOR] < number:
            header[_BLOCKED_AT] = header[_BLOCKED_AT] or int(time.time())
            time.sleep(pause := min(2 * pause, 0.02))
        header[_BLOCKED_AT] = 0
        if not header[_IS_FILLING]:
            raise _Stopped


class _Stopped(Exception):
    pass


def _in_blocks(
    keys: Rows, shift: int, reader: Source, nbytes: int, is_reversed: bool
) -> Iterator[tuple[int, Rows]]:
    """Sorted keys, cut so that no chunk is decoded twice, each part with the count before it."""
    starts = np.array([block.start for block in reader.blocks(nbytes)])
    parts = [part for part in np.split(keys, keys.searchsorted(starts << shift)) if len(part)]
    done = 0
    for part in reversed(parts) if is_reversed else parts:
        yield done, part
        done += len(part)
