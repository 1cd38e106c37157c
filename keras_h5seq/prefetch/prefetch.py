"""What a loop does to have its rows ready. Each loop has one `Prefetch`, and closes it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy as np

from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.prefetch.order import ReadOrder, requests_to
from keras_h5seq.prefetch.preload import Preload
from keras_h5seq.prefetch.slots import WindowMemory
from keras_h5seq.prefetch.window import ShuffleWindow
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Rows

# A batch number that no loop reaches.
ENDLESS = 2**62


# A batch that has been read: its row numbers, and its values in each of the lazy arrays.
ReadyBatch = tuple[Rows, tuple[Array, ...]]
_BATCHES_AHEAD = 2


class Prefetch(Protocol):
    """The loop calls `start`, `advance` and `close`. Whoever makes a batch calls the other two."""

    @property
    def order(self) -> ReadOrder: ...

    @property
    def is_outdated(self) -> bool:
        """Whether a loop that goes on should replace this prefetch with a new one."""

    def start(self) -> None:
        """Start the threads. Until now there are none, so that workers can be forked first."""

    def leads_to(self, number: int) -> bool:
        """Whether this prefetch can serve a loop that goes on from batch `number`."""

    def advance(self, number: int, depth: int, *, has_processes: bool = False) -> int:
        """Get batch `number` ready, for a loop whose workers ask up to `depth` batches ahead.

        `has_processes` says whether those workers are processes.
        Returns the first batch that they should not begin yet.
        """

    def close(self) -> None:
        """End the threads and free the memory."""

    def take_batch(self, number: int) -> ReadyBatch | None:
        """A batch that has been read whole. Each is handed out only once."""

    def context_for(self, number: int) -> BatchContext:
        """The context in which to read a batch. It never waits."""


@dataclasses.dataclass(eq=False)
class RowPrefetch:
    """Brings the rows of stored arrays near. With none of its parts given, it does nothing.

    A pickled copy, as a worker process gets, only serves from the window's memory.

    Attributes:
        announced: The arrays whose coming rows are announced in every case.
        announced_while_loading: Those whose rows are announced until the preload is done.
        is_stale: Whether what the choice rested on has changed since.
    """

    order: ReadOrder
    preload: Preload | None = None
    announcer: Announcer | None = None
    announced: Sequence[Source] = ()
    announced_while_loading: Sequence[Source] = ()
    window: ShuffleWindow | None = None
    window_memory: WindowMemory | None = None
    is_stale: Callable[[], bool] | None = None
    is_closed: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RowPrefetch, (self.order,), {"window_memory": self.window_memory}

    @property
    def is_outdated(self) -> bool:
        if self.is_closed or (self.window and self.window.was_closed):
            return True
        return self.is_stale is not None and self.is_stale()

    def start(self) -> None:
        if self.preload:
            self.preload.start()
        if self.window:
            self.window.start()

    def leads_to(self, number: int) -> bool:
        return not self.is_outdated and (self.window is None or self.window.leads_to(number))

    def advance(self, number: int, depth: int, *, has_processes: bool = False) -> int:
        arrays = self.announced
        if self.preload:
            self.preload.threads.raise_any_bug()
        if self.preload and self.preload.threads.are_running:
            arrays = [*arrays, *self.announced_while_loading]
            if self.order.is_random:
                self.preload.throttle.wait_to_read(len(self.order.rows_of(number)))
        # Workers keep the disk busy between them.
        if arrays and self.announcer and not depth:
            self.announcer.announce(arrays, number)
        if self.window is None:
            return ENDLESS
        self.window.advance(number)
        if self.window.is_filling:
            return self.window.memory.end
        return ENDLESS

    def close(self) -> None:
        self.is_closed = True
        if self.preload:
            self.preload.close()
        if self.window:
            self.window.close()
        self.window = None
        self.window_memory = None

    def take_batch(self, number: int) -> None:
        return None

    def context_for(self, number: int) -> BatchContext:
        memory = self.window_memory
        if memory is None:
            return BatchContext(is_in_loop=True)
        return BatchContext(memory.rows_for(number), is_in_loop=True)


class Announcer:
    """Keeps a disk or a server busy with the bytes of the coming batches. It has no thread."""

    def __init__(self, order: ReadOrder, sources: Sequence[Source], end: int) -> None:
        self._order = order
        self._sources = sources
        self._end = end
        self._announced_before = 0

    def announce(self, arrays: Collection[Source], number: int) -> None:
        """Announce what batch `number` and the next few need of these stored arrays."""
        end = min(number + 1 + _BATCHES_AHEAD, self._end)
        numbers = range(max(number, self._announced_before), end)
        self._announced_before = end
        if not numbers:
            return
        rows = np.concatenate([self._order.rows_of(coming) for coming in numbers])
        # Damaged data is reported by the batch that reads it.
        with contextlib.suppress(OSError, ValueError):
            for stored, asked in requests_to(arrays, self._sources, Selection(rows)):
                for file, offsets, sizes in stored.ranges(asked):
                    file.expect(offsets, sizes)
