"""Contiguous datasets: map the file and let NumPy gather the rows."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_h5seq import machine
from keras_h5seq.storage.files import File
from keras_h5seq.storage.prefetch import ColdWatch, announce_mapped, is_in_order
from keras_h5seq.storage.reader import Array, Reader, Rows

_LARGEST_ITEM = 2**30
_PAGE = 4096
_CACHED_BYTES = 2**18


def gather(buffer: memoryview, offsets: Rows, size: int) -> Array:
    """The `size` bytes at each offset, end to end."""
    if size > _LARGEST_ITEM or size * len(buffer) >= 2**63:  # more than NumPy can describe
        return np.concatenate([np.frombuffer(buffer, np.uint8, size, at) for at in offsets.flat])
    # One overlapping item starts at every byte, so indexing is one memcpy per offset.
    items: Array = np.ndarray((len(buffer) - size + 1,), f"V{size}", buffer, strides=(1,))
    return items[offsets].reshape(-1).view(np.uint8)


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Strided(Reader):
    """A strided array that lies in a file: a contiguous dataset, or any NumPy view of one."""

    def __init__(
        self,
        file: File,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...] | None = None,
    ) -> None:
        dense = dense_strides(shape, dtype.itemsize)
        self.files, self.offset, self.shape, self.dtype = (file,), offset, shape, dtype
        self._strides = tuple(
            usual if length == 1 else stride  # the stride of a lone element means nothing
            for length, stride, usual in zip(shape, strides or dense, dense, strict=True)
        )
        self.is_dense = self._strides == dense
        self._has_dense_rows = self._strides[1:] == dense[1:]
        reaches = [(n - 1) * stride for n, stride in zip(shape, self._strides, strict=True)][1:]
        self._row_start = offset + sum(reach for reach in reaches if reach < 0)
        self._row_span = sum(map(abs, reaches)) + dtype.itemsize
        self._size = self.row_bytes
        self._watch = ColdWatch()
        # With samples along an inner axis, each row is spread over the whole dataset. That is as
        # fast as NumPy from memory, but from disk it reads a page for every few bytes.
        self._interleaved = shape[0] > 1 and self._row_span > self._strides[0]
        if self._interleaved and self._row_span > machine.memory_limit() / 2:
            self.cost = self._size * max(1, _PAGE / self._strides[0])

    def read(self, rows: Rows) -> Array:
        return self.fetch(rows, None)

    def read_runs(self, starts: Rows, length: int) -> Array:
        return self.fetch(starts, length)

    def viewed(self, view: Callable[[Array], Array]) -> Reader | None:
        whole = self._on(self.files[0].mapped())
        part = view(whole)
        if part.size == 0:
            return None
        offset = self.offset + part.ctypes.data - whole.ctypes.data
        return Strided(self.files[0], offset, part.shape, part.dtype, part.strides)

    def _on(self, buffer: memoryview) -> Array:
        return np.ndarray(self.shape, self.dtype, buffer, self.offset, self._strides)

    def fetch(self, starts: Rows, length: int | None) -> Array:
        if self._interleaved or (is_in_order(starts) and self._row_span * 2 > self._strides[0]):
            return self._gather(self.files[0].mapped(random=False), starts, length)
        buffer, began = self.files[0].mapped(), time.perf_counter()
        if self._watch.cold:
            span = self._row_span + ((length or 1) - 1) * self._strides[0]
            announce_mapped(buffer, self._row_start + starts * self._strides[0], span)
        values = self._gather(buffer, starts, length)
        self._watch.finished(began)
        return values

    def _gather(self, buffer: memoryview, starts: Rows, length: int | None) -> Array:
        step = self._strides[0]
        if length is None:
            if self.is_dense:
                # As bytes, since `take` would first copy a whole dataset that is not aligned.
                table: Array = np.ndarray((self.shape[0], step), np.uint8, buffer, self.offset)
                raw = table.take(starts, axis=0)
            elif self._has_dense_rows:
                raw = gather(buffer, self.offset + starts * step, self._size)
            else:
                return self._on(buffer)[starts]
            return np.ndarray((len(starts), *self.shape[1:]), self.dtype, raw)
        shape = (length, *self.shape[1:])
        if self.is_dense:
            raw = gather(buffer, self.offset + starts * step, length * step)
            return np.ndarray((len(starts), *shape), self.dtype, raw)
        count, strides = self.shape[0] - length + 1, (step, *self._strides)
        runs: Array = np.ndarray((count, *shape), self.dtype, buffer, self.offset, strides)
        # Indexing keeps the file's order of axes. Put into C order a little at a time, each piece
        # is still in the processor's cache.
        values = np.empty((len(starts), *shape), self.dtype)
        at_once = max(1, _CACHED_BYTES // (length * self._size))
        for first in range(0, len(starts), at_once):
            values[first : first + at_once] = runs[starts[first : first + at_once]]
        return values
