"""The executor, which reads the bytes of a plan, and the base of the layouts that make plans."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_h5seq import buffers, counters, system
from keras_h5seq.index.dataset import Dataset
from keras_h5seq.io import page_cache
from keras_h5seq.io.file import ByteSource
from keras_h5seq.io.range_reader import RangeReader, Ranges
from keras_h5seq.io.ranges import gather, sliced
from keras_h5seq.readers import filters
from keras_h5seq.readers.plans import ChunkPlan, CopyPlan, ReadPlan, SpanPlan, footprint, run_length
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Rows, ceil_div

# Shorter runs of bytes are copied faster by NumPy's own strided loops.
_SHORTEST_RUN = 16
_CPU_CACHE_BYTES = 2**18
# Strided items are gathered several at a time if at least this many fit in the processor's cache.
_FEWEST_GATHERED = 8
# Stored chunks are copied for about this many bytes of rows at a time. Copying for 8 MB at once was
# up to 4% slower, as the copies had left the processor's cache before they were decoded.
_COPIED_BYTES = 2**19

# Threads that decode quick chunks side by side spend longer handing the GIL over than decoding.
_quick_decoding = threading.Lock()


class Layout(Source):
    """The base of stored data. A subclass sets `range_reader`, and implements `plan`."""

    range_reader: RangeReader

    def plan(self, selection: Selection) -> ReadPlan:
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
    """A chunk cannot be decoded. The arguments are its position in the plan, and the cause."""


def execute(plan: ReadPlan, reader: RangeReader) -> Any:
    """A new buffer with the result of `plan`, in C order."""
    began = time.perf_counter()
    raw: Array | bytearray
    if isinstance(plan, CopyPlan):
        raw = _copy(plan, reader)
    elif isinstance(plan, ChunkPlan):
        raw = _decode(plan, reader)
    else:
        raw = bytearray().join(views(plan, reader))
    reader.detector.update(began)
    return raw


def views(plan: SpanPlan, reader: RangeReader) -> list[memoryview]:
    """Each range, perhaps in a map, for a caller that copies it to a place of its own."""
    buffer, starts = reader.view(*plan.ranges())
    reader.detector.update()
    counters.add(counters.BYTES_READ, int(plan.sizes.sum()))
    return list(sliced(buffer.toreadonly(), starts, plan.sizes))


def _copy(plan: CopyPlan, reader: RangeReader) -> Array:
    outer_axes, run_bytes = run_length(plan.shape, plan.strides, plan.dtype.itemsize)
    is_random = not plan.is_sequential
    suits_numpy = run_bytes < _SHORTEST_RUN or plan.is_sequential
    if not outer_axes:  # each item is one run of bytes
        raw = gather(*reader.view(plan.owners, plan.offsets, run_bytes, is_random), run_bytes)
    elif suits_numpy and (located := reader.mapped(plan.owners, plan.offsets, is_random)):
        raw = _copy_strided(plan, *located, announce=is_random and reader.detector.cold > 0)
    else:
        raw = gather(*reader.view(*plan.ranges()), run_bytes)
    counters.add(counters.BYTES_READ, raw.nbytes)
    return raw


def _copy_strided(plan: CopyPlan, buffer: memoryview, offsets: Rows, announce: bool) -> Array:
    """Copy the items out of a map with NumPy's strided loops."""
    values = buffers.empty((len(offsets), *plan.shape), plan.dtype)
    at_once = _CPU_CACHE_BYTES // values[0].nbytes
    if at_once < _FEWEST_GATHERED:
        for item, offset in zip(values, offsets.tolist(), strict=True):
            item[...] = np.ndarray(plan.shape, plan.dtype, buffer, offset, plan.strides)
        return values
    if announce:
        first_byte, span = footprint(plan.shape, plan.strides, values.itemsize)
        page_cache.announce_mapped(buffer, offsets + first_byte, min(span, _CPU_CACHE_BYTES))
    # An item starts at every byte. Indexing keeps the file's order of axes; put into C order a
    # little at a time, each piece is still in the processor's cache.
    lowest = int(offsets.min())
    count = int(offsets.max()) - lowest + 1
    items: Array = np.ndarray((count, *plan.shape), plan.dtype, buffer, lowest, (1, *plan.strides))
    for first in range(0, len(offsets), at_once):
        values[first : first + at_once] = items[offsets[first : first + at_once] - lowest]
    return values


def _decode(plan: ChunkPlan, reader: RangeReader) -> Array:
    dataset = plan.dataset
    assert dataset.index is not None
    values = buffers.empty(plan.shape, dataset.dtype)
    for part in plan.unwritten:
        extra_axes = dataset.shape[dataset.rank :]
        fill = np.frombuffer(dataset.index.fill, values.dtype, math.prod(extra_axes))
        values[part.in_result] = fill.reshape(extra_axes)
    (file,) = reader.files
    _, offsets, sizes = plan.ranges()
    if not len(offsets):
        return values
    if reader.detector.cold and not file.is_remote and len(offsets) > 1:
        file.expect(offsets, sizes)
    if not dataset.filters:  # only the parts wanted are touched
        buffer, starts = reader.mapped(None, offsets) or file.view(offsets, sizes)
        counters.add(counters.BYTES_READ, values.nbytes)
        _copy_parts(plan, (buffer[start:] for start in starts.tolist()), values)
        return values
    counters.add(counters.BYTES_READ, int(sizes.sum()))
    counters.add(counters.CHUNKS_DECODED, len(offsets))
    masks = dataset.index.masks[plan.places]
    turn = _quick_decoding if filters.is_quick(dataset) else contextlib.nullcontext()
    with turn:
        if plan.parts is None:
            _decode_rows(plan, file, masks, values)
        else:
            _copy_parts(plan, _decoded_chunks(plan, file, masks), values)
    return values


def _decode_rows(plan: ChunkPlan, file: ByteSource, masks: Array, values: Array) -> None:
    """Decode chunks that are each one whole row of `values`."""
    dataset = plan.dataset
    _, offsets, sizes = plan.ranges()
    row_bytes = dataset.chunk_bytes
    rows: Array = np.ndarray((len(offsets), row_bytes), np.uint8, values)
    buffer, starts = file.view(offsets, sizes)
    # HDF5 stores a chunk as it is if no filter can shrink it, and marks all filters as skipped.
    all_skipped = 2 ** len(dataset.filters) - 1
    is_plain = (masks == all_skipped) & (sizes == row_bytes)
    plain = np.flatnonzero(is_plain)
    for number, row in zip(plain.tolist(), sliced(buffer, starts[plain], row_bytes), strict=True):
        rows[number].data[:] = row

    encoded = np.flatnonzero(~is_plain)
    chunks = _copied_out(dataset, buffer, starts[encoded], sizes[encoded])
    decode = filters.decoder_for(dataset.filters)
    for number, data, mask in zip(encoded.tolist(), chunks, masks[encoded].tolist(), strict=True):
        try:
            decode(data, mask, rows[number])
        except ValueError as error:
            raise DamagedChunk(number, error) from None


def _copied_out(dataset: Dataset, buffer: memoryview, starts: Rows, sizes: Rows) -> Iterator[bytes]:
    """A copy of each stored chunk in `buffer`, which may be a map.

    Decoding is slow, and reading a mapped file that was cut short meanwhile would end the process.
    So several chunks leave the map at once, just after a check. A `pread` of each took 6 us longer.
    """
    chunks = list(sliced(buffer, starts, sizes))
    at_once = ceil_div(_COPIED_BYTES, dataset.chunk_bytes)
    for first in range(0, len(chunks), at_once):
        if page_cache.is_cut_short(buffer):
            raise dataset.file.change_error()
        yield from [bytes(chunk) for chunk in chunks[first : first + at_once]]


def _decoded_chunks(plan: ChunkPlan, file: ByteSource, masks: Array) -> Iterator[Array]:
    """The bytes of each chunk in turn, in one buffer that the next writes over."""
    _, offsets, sizes = plan.ranges()
    decode = filters.decoder_for(plan.dataset.filters)
    scratch = np.empty(plan.dataset.chunk_bytes, np.uint8)
    stored = zip(file.pieces(offsets, sizes), masks.tolist(), strict=True)
    for number, (data, mask) in enumerate(stored):
        try:
            decode(data, mask, scratch)
        except ValueError as error:
            raise DamagedChunk(number, error) from None
        yield scratch


def _copy_parts(plan: ChunkPlan, chunks: Iterator[Any], values: Array) -> None:
    assert plan.parts is not None
    for parts, buffer in zip(plan.parts, chunks, strict=True):
        chunk: Array = np.ndarray(plan.chunk_shape, values.dtype, buffer, 0, plan.chunk_strides)
        for in_chunk, in_result in parts:
            values[in_result] = chunk[in_chunk]


@system.after_fork
def _renew_lock() -> None:
    global _quick_decoding
    _quick_decoding = threading.Lock()
