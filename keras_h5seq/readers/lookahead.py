"""Where no copy can be made: decoding each large chunk once for many batches.

The order of an epoch is known, so one pass over the chunks can pick out the rows of all the batches
that a memory budget holds. On Linux they are held in a file with no name, which worker processes
share. It starts with what it holds: the stretch of batches, and how many rows.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_h5seq import machine
from keras_h5seq.cache.config import Front
from keras_h5seq.cache.paths import digest_of
from keras_h5seq.io.changes import require_unchanged
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Box, Coming, Rows

if sys.platform != "win32":
    import fcntl

BUDGET_VARIABLE = "KERAS_H5SEQ_LOOKAHEAD_BYTES"
# Workers finish out of turn, so a stretch takes in so many batches before its own.
_STRAGGLERS = 16
_HEAD = np.dtype([("order", "S24"), ("first", "i8"), ("stop", "i8"), ("count", "i8")])
_ROWS_AT = 64


def budget() -> float:
    given = os.environ.get(BUDGET_VARIABLE)
    if given is not None and not given.isdigit():
        raise ValueError(f"{BUDGET_VARIABLE} must be a number of bytes, but is {given!r}.")
    return min(machine.memory_limit(), 2**40) / 8 if given is None else int(given)


class Lookahead(Front):
    def __init__(self, source: Source, shared: str | None = None) -> None:
        super().__init__(source)
        self._shared, self._own = shared, os.getpid()
        self._memory: _Memory | None = None
        self._notices = threading.local()
        self._lock, self._wasted, self._latest = threading.Lock(), 0.0, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookahead, (self.source, self._shared)

    def expect(self, coming: Coming) -> None:
        self._notices.coming = coming

    def prepare(self, share: float) -> None:
        self._wasted += share * self.shape[0] * self.cost
        with self._locked():  # so that workers will find the memory
            pass

    def close(self) -> None:
        self._memory, self._shared, self._wasted = None, None, 0.0

    def read(self, rows: Rows) -> Array:
        coming = vars(self._notices).pop("coming", None)
        values = None
        if coming is not None or self._memory is not None:
            with self._locked() as memory:
                values = self._held(memory, rows)
                if values is None and coming and (batches := self._stretch(memory, coming)):
                    self._fill(memory, coming, batches)
                    values = self._held(memory, rows)
        if values is None:
            self._wasted += min(len(rows) * self.cost, self.shape[0] * self.row_bytes)
        return self.source.read(rows) if values is None else values

    def read_box(self, rows: Rows, box: Box) -> Array:
        return self.source.read_box(rows, box)

    def _stretch(self, memory: _Memory, coming: Coming) -> range | None:
        """The batches to hold next; None for a glance, or for batches asked for in no order."""
        is_in_turn = abs(coming.index - self._latest) <= 2 * _STRAGGLERS
        self._latest, whole = coming.index, self.shape[0] * self.row_bytes
        if self._wasted + self.cost * coming.batch_size < whole / 8:
            return None
        # Beside its values, a row takes its number, here and twice over while being sorted.
        count = int(budget() // (coming.batch_bytes + 24 * coming.batch_size))
        if count >= coming.count:
            return range(coming.count)
        behind, head = min(_STRAGGLERS, count // 8), memory.head()
        is_same_pass = head["order"] == digest_of(coming.order).encode()
        # Other processes may have carried the pass on to the end of what is held.
        is_in_turn |= is_same_pass and abs(coming.index - head["stop"]) <= 2 * _STRAGGLERS
        is_late = is_same_pass and 0 < head["first"] - coming.index <= 2 * _STRAGGLERS
        is_new_pass = not is_same_pass and coming.index <= _STRAGGLERS
        if count < 2 or is_late or not (is_in_turn or is_new_pass):
            return None
        first = max(0, coming.index - behind)
        return range(first, min(coming.count, first + count))

    def _fill(self, memory: _Memory, coming: Coming, batches: range) -> None:
        rows = np.unique(coming.rows_of(batches))
        if not memory.resize(_ROWS_AT + len(rows) * (8 + self.row_bytes)):
            return
        memory.head()["count"] = 0
        numbers, values = self._parts(memory, len(rows))
        numbers[:] = rows
        require_unchanged(self.files)
        for block in self.source.blocks():
            low, high = rows.searchsorted([block.start, block.stop])
            if high > low:
                values[low:high] = self.source.read(rows[low:high])
        require_unchanged(self.files)
        memory.head()[...] = digest_of(coming.order), batches.start, batches.stop, len(rows)

    def _held(self, memory: _Memory, rows: Rows) -> Array | None:
        numbers, values = self._parts(memory, int(memory.head()["count"]))
        if not len(numbers):
            return None
        places = numbers.searchsorted(rows).clip(max=len(numbers) - 1)
        return values.take(places, axis=0) if (numbers[places] == rows).all() else None

    def _parts(self, memory: _Memory, count: int) -> tuple[Rows, Array]:
        buffer = memory.mapped(_ROWS_AT + count * (8 + self.row_bytes))
        values: Array = np.ndarray(
            (count, *self.shape[1:]), self.dtype, buffer, _ROWS_AT + 8 * count
        )
        return np.ndarray(count, np.int64, buffer, _ROWS_AT), values

    @contextlib.contextmanager
    def _locked(self) -> Iterator[_Memory]:
        if self._own != os.getpid():  # a fork needs a descriptor of its own to lock with
            self._own, self._lock, self._memory = os.getpid(), threading.Lock(), None
        with self._lock:
            memory = self._memory = self._memory or _Memory(self._shared)
            self._shared = memory.path
            with memory.locked():
                yield memory


class _Memory:
    """Opened at `path` if its owner still has it, and else new."""

    def __init__(self, path: str | None) -> None:
        self.path, self._descriptor = None, -1
        self._map = mmap.mmap(-1, _ROWS_AT)
        with contextlib.suppress(OSError, AttributeError):
            place, _, name = (path or "").partition(" ")
            if name and os.path.exists(place) and name in os.readlink(place):
                self.path, self._descriptor = path, os.open(place, os.O_RDWR)
            else:
                name = f"keras_h5seq-rows-{os.urandom(8).hex()}"
                descriptor = os.memfd_create(name)
                os.write(descriptor, bytes(_ROWS_AT))
                self.path, self._descriptor = (
                    f"/proc/{os.getpid()}/fd/{descriptor} {name}",
                    descriptor,
                )
            weakref.finalize(self, os.close, self._descriptor)
            self._map = mmap.mmap(self._descriptor, 0)

    def head(self) -> Array:
        return np.ndarray((), _HEAD, self._map)

    def mapped(self, size: int) -> mmap.mmap:
        if len(self._map) < size:
            self._map = mmap.mmap(self._descriptor, size if self._descriptor < 0 else 0)
        return self._map

    def resize(self, size: int) -> bool:
        try:
            if self._descriptor >= 0:
                os.posix_fallocate(self._descriptor, 0, size)
            self.mapped(size)
        except OSError:
            return False
        return True

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if self._descriptor < 0:
            yield
            return
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
