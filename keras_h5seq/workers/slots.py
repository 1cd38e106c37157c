"""Shared memory in which a worker leaves a batch, and from which the consumer uses it in place.

A slot is a file with no name. So /dev/shm and its size play no part, and the system takes the
memory back when the last process that holds it ends, however it ends.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import mmap
import os
import pickle
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from keras_h5seq import machine, system
from keras_h5seq.buffers import ALIGNMENT
from keras_h5seq.rows import round_up

# Where each buffer of a batch lies in its slot, and its length.
Spans = list[tuple[int, int]]

# Smaller arrays go through the pipe, with the rest of the pickle.
_SMALLEST_SHARED = 2**14
_numbers = itertools.count()


class Slot:
    """One end of a slot. The worker makes it grow, and the consumer follows."""

    def __init__(self, descriptor: int) -> None:
        self.number = next(_numbers)
        self.descriptor = descriptor
        self._map: mmap.mmap | None = None
        weakref.finalize(self, os.close, descriptor)

    def mapped(self, size: int) -> mmap.mmap:
        if self._map is None or len(self._map) < size:
            self._map = mmap.mmap(self.descriptor, 0)
        return self._map

    def store(self, buffers: Sequence[memoryview]) -> Spans:
        """Copy the buffers into the slot. Raises `OSError` if there is no room."""
        spans = []
        size = 0
        for buffer in buffers:
            spans.append((size, len(buffer)))
            size += round_up(len(buffer), ALIGNMENT)
        if self._map is None or len(self._map) < size:
            # Written, not just made longer: touching a page with no room behind it is a bus error.
            zeros = memoryview(bytes(min(size, 2**20)))
            while (held := os.fstat(self.descriptor).st_size) < size:
                os.pwrite(self.descriptor, zeros[: size - held], held)
        target = np.frombuffer(self.mapped(size), np.uint8)
        for (start, length), buffer in zip(spans, buffers, strict=True):
            target[start : start + length] = np.frombuffer(buffer, np.uint8)
        return spans


class PackedBatch(NamedTuple):
    """A pickle, and where its large arrays lie in the slot."""

    body: bytes
    spans: Spans


def pack(batch: Any, slot: Slot | None) -> PackedBatch:
    """In a worker: the batch as a pickle, with its large arrays in `slot` if they fit."""
    buffers: list[memoryview] = []

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _SMALLEST_SHARED:
            return True
        buffers.append(buffer.raw())
        return False

    if slot is not None:
        with contextlib.suppress(OSError):
            body = cloudpickle.dumps(batch, protocol=5, buffer_callback=is_inline)
            spans = slot.store(buffers) if buffers else []
            return PackedBatch(body, spans)
    return PackedBatch(cloudpickle.dumps(batch, protocol=5), spans=[])


class Slots:
    """The consumer's slots: those that workers are filling, those lent out, and free ones."""

    def __init__(self) -> None:
        # Only appended to and popped, since finalizers run on any thread and at any time.
        self._free: collections.deque[Slot] = collections.deque()
        self._lent: set[Slot] = set()
        self._count = 0

    def acquire(self) -> Slot | None:
        """A free slot. None if the system has none to give: the batch then goes through a pipe."""
        with contextlib.suppress(IndexError):
            return self._free.pop()
        if system.IS_WINDOWS or self._count >= machine.handle_budget() // 2:
            return None
        try:
            slot = Slot(system.nameless_file())
        except OSError:
            return None
        self._count += 1
        return slot

    def release(self, slot: Slot) -> None:
        self._lent.discard(slot)
        self._free.append(slot)

    def unpack(self, packed: PackedBatch, slot: Slot | None, most_lent: int) -> Any:
        """The batch that a worker packed. Its slot is not reused while anything refers to it."""
        body, spans = packed
        if slot is None:
            return pickle.loads(body)
        if not spans:
            self.release(slot)
            return pickle.loads(body)
        last_start, last_length = spans[-1]
        size = last_start + last_length
        # JAX keeps only the root of a view alive, so each batch needs a root of its own.
        root = np.frombuffer(slot.mapped(size), np.uint8, size)
        if len(self._lent) < most_lent:
            self._lent.add(slot)
            weakref.finalize(root, self.release, slot).atexit = False
            buffers = [root[start : start + length] for start, length in spans]
        else:  # `predict` and `list(loader)` keep every batch, so no slot would come back
            buffers = [root[start : start + length].copy() for start, length in spans]
            self.release(slot)
        return pickle.loads(body, buffers=buffers)
