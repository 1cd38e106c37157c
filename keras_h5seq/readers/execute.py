"""The executor, which reads the bytes of a plan, and the base of the layouts that make plans."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from typing import Any

import numpy as np

from keras_h5seq import counters, system
from keras_h5seq.io import page_cache
from keras_h5seq.io.range_reader import RangeReader, Ranges
from keras_h5seq.io.ranges import gather
from keras_h5seq.readers import filters
from keras_h5seq.readers.plans import ChunkPlan, CopyPlan, Plan, SpanPlan, run_length
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array

# Shorter runs of bytes are copied faster by NumPy's own strided loops.
_SHORTEST_RUN = 16
_CPU_CACHE_BYTES = 2**18

# Threads that decode quick chunks side by side spend longer handing the GIL over than decoding.
_quick_decoding = threading.Lock()


class Layout(Source):
    """Stored data. A subclass sets `range_reader`, and does the arithmetic in `plan`."""

    range_reader: RangeReader

    def plan(self, selection: Selection) -> Plan:
        raise NotImplementedError

    def read(self, selection: Selection) -> Array:
        raw = execute(self.plan(selection), self.range_reader)
        return np.ndarray(selection.shape_from(self.shape), self.dtype, raw)

    def ranges(self, selection: Selection | None = None) -> Ranges:
        if selection is None:
            return self.range_reader.extents()
        return self.range_reader.by_file(*self.plan(selection).ranges())

    def close(self) -> None:
        self.range_reader.close()


class DamagedChunk(Exception):
    """Its arguments are the chunk's position in the plan, and the cause."""


def execute(plan: Plan, reader: RangeReader) -> Any:
    """A new buffer with the result, in C order."""
    began = time.perf_counter()
    if isinstance(plan, CopyPlan):
        raw: Any = _copy(plan, reader)
    else:
        raw = _decode(plan, reader) if isinstance(plan, ChunkPlan) else _join(plan, reader)
    reader.detector.update(began)
    return raw


def views(plan: SpanPlan, reader: RangeReader) -> list[memoryview]:
    """Each range, perhaps in a map, for a caller that copies it to a place of its own."""
    buffer, offsets = reader.view(*plan.ranges())
    reader.detector.update()
    buffer, stops = buffer.toreadonly(), offsets + plan.sizes
    counters.add(counters.BYTES_READ, int(plan.sizes.sum()))
    return [buffer[a:b] for a, b in zip(offsets.tolist(), stops.tolist(), strict=True)]


def _join(plan: SpanPlan, reader: RangeReader) -> bytearray:
    return bytearray().join(views(plan, reader))


def _copy(plan: CopyPlan, reader: RangeReader) -> Array:
    outer_axes, size = run_length(plan.shape, plan.strides, plan.dtype.itemsize)
    if not outer_axes:
        raw = gather(*reader.view(plan.owners, plan.offsets, size, not plan.is_sequential), size)
    elif (size < _SHORTEST_RUN or plan.is_sequential) and (
        located := reader.mapped(plan.owners, plan.offsets, not plan.is_sequential)
    ):
        raw = _copy_strided(plan, *located, reader.detector.cold and not plan.is_sequential)
    else:
        raw = gather(*reader.view(*plan.ranges()), size)
    counters.add(counters.BYTES_READ, raw.nbytes)
    return raw


def _copy_strided(plan: CopyPlan, buffer: memoryview, offsets: Array, is_cold: object) -> Array:
    shape, strides = plan.shape, plan.strides
    values = np.empty((len(offsets), *shape), plan.dtype)
    at_once = _CPU_CACHE_BYTES // values[0].nbytes
    if at_once < 8:
        for item, offset in zip(values, offsets.tolist(), strict=True):
            item[...] = np.ndarray(shape, plan.dtype, buffer, offset, strides)
        return values
    if is_cold:
        reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        span = min(sum(map(abs, reaches)) + values.itemsize, _CPU_CACHE_BYTES)
        page_cache.announce_mapped(buffer, offsets + sum(min(0, each) for each in reaches), span)
    # An item starts at every byte. Indexing keeps the file's order of axes; put into C order a
    # little at a time, each piece is still in the processor's cache.
    low = int(offsets.min())
    count = int(offsets.max()) - low + 1
    items: Array = np.ndarray((count, *shape), plan.dtype, buffer, low, (1, *strides))
    for first in range(0, len(offsets), at_once):
        values[first : first + at_once] = items[offsets[first : first + at_once] - low]
    return values


def _decode(plan: ChunkPlan, reader: RangeReader) -> Array:
    dataset, (file,), (_, offsets, sizes) = plan.dataset, reader.files, plan.ranges()
    assert dataset.index is not None
    steps, values = dataset.filters, np.empty(plan.shape, dataset.dtype)
    for _, target in plan.unwritten:
        extra = dataset.shape[dataset.rank :]
        values[target] = np.frombuffer(dataset.index.fill, values.dtype, math.prod(extra)).reshape(
            extra
        )
    if not len(offsets):
        return values
    is_cold = reader.detector.cold and not file.is_remote
    if is_cold and len(offsets) > 1:
        file.expect(offsets, sizes)
    if steps:
        pieces = file.pieces(offsets, sizes)
        counters.add(counters.BYTES_READ, int(sizes.sum()))
        counters.add(counters.CHUNKS_DECODED, len(offsets))
    else:  # only the parts wanted are touched
        buffer, starts = reader.mapped(None, offsets) or file.view(offsets, sizes)
        counters.add(counters.BYTES_READ, values.nbytes)
        pieces = (buffer[start:] for start in starts.tolist())
    stored, done = zip(pieces, dataset.index.masks[plan.places].tolist(), strict=True), 0
    with _quick_decoding if filters.is_quick(dataset) else contextlib.nullcontext():
        try:
            if plan.parts is None:
                rows = np.ndarray((len(offsets), dataset.chunk_bytes), np.uint8, values)
                for row, (data, mask) in zip(rows, stored, strict=True):
                    filters.decode(data, steps, mask, row)
                    done += 1
                return values
            scratch = np.empty(dataset.chunk_bytes if steps else 0, np.uint8)
            for parts, (data, mask) in zip(plan.parts, stored, strict=True):
                if steps:
                    filters.decode(data, steps, mask, scratch)
                shape, strides = plan.chunk
                chunk: Array = np.ndarray(
                    shape, values.dtype, scratch if steps else data, 0, strides
                )
                for inside, target in parts:
                    values[target] = chunk[inside]
                done += 1
        except ValueError as error:
            raise DamagedChunk(done, error) from None
    return values


@system.after_fork
def _renew_lock() -> None:
    global _quick_decoding
    _quick_decoding = threading.Lock()
