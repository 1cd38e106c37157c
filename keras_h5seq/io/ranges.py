"""Byte ranges: merging them, and copying many out of one buffer."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_h5seq import buffers
from keras_h5seq.rows import Array, Rows

# The offset of a range's first byte, and of the byte after its last.
ByteSpan = tuple[int, int]

_LARGEST_ITEM = 2**30
# Shorter ranges are copied no quicker after `_touch`: the processor overlaps their copies anyway.
_SHORTEST_TOUCHED = 1024
# The processor remembers the addresses of only so many pages. Touching more pushes out the first.
_MOST_TOUCHED = 1536
# Where rows can be copied a slice at a time, slices of 256 to 512 rows were the quickest.
_ROWS_IN_A_SLICE = 384
# New memory of this size still comes from the heap, and not from the system.
_SLICE_BYTES = buffers.SMALLEST_REUSED - 1024


def merged(starts: Rows, stops: Rows, gap: int) -> tuple[Rows, Rows]:
    """The ranges in ascending order, with those at most `gap` apart made one."""
    if not starts.size:
        return starts.ravel(), stops.ravel()
    starts = _ascending(starts.ravel())
    stops = _ascending(stops.ravel())
    is_edge = np.ones(len(starts) + 1, bool)
    is_edge[1:-1] = starts[1:] > stops[:-1] + gap
    return starts[is_edge[:-1]], stops[is_edge[1:]]


def _ascending(offsets: Rows) -> Rows:
    """`offsets`, sorted. They often are already, and checking takes a 70th of a sort's time."""
    if (offsets[:-1] <= offsets[1:]).all():
        return offsets
    return np.sort(offsets)


def sliced(buffer: memoryview, starts: Rows, sizes: Rows | int) -> Iterator[memoryview]:
    """Each range of the buffer in turn, with no copy."""
    stops = starts + sizes
    return map(buffer.__getitem__, map(slice, starts.tolist(), stops.tolist()))


def gather(buffer: Any, offsets: Rows, size: int) -> Array:
    """The `size` bytes at each offset, end to end, in a new array."""
    offsets = offsets.ravel()
    is_reused = buffers.is_reused(len(offsets) * size)
    # NumPy cannot describe a huge item, and would hold the GIL as it copies a single one.
    is_huge = size > _LARGEST_ITEM or size * len(buffer) >= 2**63
    if is_huge or len(offsets) == 1 or (is_reused and size >= _SLICE_BYTES // 2):
        ranges = [np.frombuffer(buffer, np.uint8, size, offset) for offset in offsets.tolist()]
        return np.concatenate(ranges, out=buffers.empty((len(offsets) * size,), np.uint8))
    if size >= _SHORTEST_TOUCHED:
        _touch(np.frombuffer(buffer, np.uint8), offsets[:_MOST_TOUCHED])
    # One overlapping item starts at every byte, so indexing is one memcpy per offset.
    items: Array = np.ndarray((len(buffer) - size + 1,), item_of(size), buffer, 0, (1,))
    if not is_reused:
        return items[offsets]
    # Indexing cannot fill an array that exists, so small slices pass through the processor's cache.
    gathered = buffers.empty(offsets.shape, items.dtype)
    step = _SLICE_BYTES // size
    for start in range(0, len(offsets), step):
        gathered[start : start + step] = items[offsets[start : start + step]]
    return gathered


def take_rows(table: Array, rows: Rows) -> Array:
    """`table[rows]`, for a C-contiguous table of bytes, and rows that are in range."""
    row_bytes = table.shape[1]
    if row_bytes < _SHORTEST_TOUCHED and not buffers.is_reused(len(rows) * row_bytes):
        return table.take(rows, 0)
    taken = buffers.empty((len(rows), row_bytes), np.uint8)
    # In its default mode, `take` would copy `out` twice.
    if row_bytes < _SHORTEST_TOUCHED:
        return table.take(rows, 0, out=taken, mode="wrap")
    first_bytes = table[:, 0]
    for start in range(0, len(rows), _ROWS_IN_A_SLICE):
        part = slice(start, start + _ROWS_IN_A_SLICE)
        _touch(first_bytes, rows[part])
        table.take(rows[part], 0, out=taken[part], mode="wrap")
    return taken


def _touch(data: Array, places: Rows) -> None:
    """Read these bytes, so that the ranges which start at them are quicker to copy.

    The processor must look up each page of a mapped file. Here it looks up many at once, where a
    copy would wait for one after another. Depending on the processor, shuffled rows of 3 KB are
    then copied in up to a third less time. Raises `IndexError`.
    """
    _ = data[places]


@functools.lru_cache(maxsize=256)
def item_of(size: int) -> np.dtype[Any]:
    """The dtype of `size` opaque bytes."""
    return np.dtype(f"V{size}")
