"""Rows that lie unencoded in files: contiguous datasets, chunks of whole rows, views of either."""

from __future__ import annotations

import mmap
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_h5seq import counters, machine
from keras_h5seq.io.file import ByteSource, File
from keras_h5seq.io.range_reader import Owners, RangeReader, Ranges
from keras_h5seq.io.ranges import gather, take_rows
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.execute import Layout
from keras_h5seq.readers.plans import CopyPlan, ReadPlan, SpanPlan, dense_strides, footprint
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Rows, RunFinder, copy_into, spanned

# Loading ahead skips data of which less than one part in this many is wanted.
_MOST_OVERREAD = 8


class Extents(NamedTuple):
    """Extent `i` holds `counts[i]` consecutive rows, from `offsets[i]` in file `owners[i]`."""

    owners: Rows
    offsets: Rows
    counts: Rows


class Contiguous(Layout):
    """Rows at regular strides, in one or more extents of one or more files.

    Args:
        strides: The strides within every extent, rows first. By default it is dense, in C order.
    """

    def __init__(
        self,
        files: Sequence[ByteSource],
        extents: Extents,
        row_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self._byte_sources = tuple(files)
        self._extents = extents
        self.files = tuple(file for file in files if isinstance(file, File))
        self.shape = (int(extents.counts.sum()), *row_shape)
        self.dtype = dtype
        self.has_one_extent = len(extents.counts) == 1

        dense = dense_strides(self.shape, dtype.itemsize)
        longest_extent = int(extents.counts.max())
        # The stride of an axis of length 1 means nothing, so it is taken to be the usual one.
        axes = zip((longest_extent, *row_shape), strides or dense, dense, strict=True)
        self._strides = tuple(usual if length == 1 else stride for length, stride, usual in axes)
        self._is_dense = self._strides == dense
        self._row_stride = self._strides[0]
        # A row's first byte, counted from its first value, and the bytes that it spans.
        self._row_start, self._row_span = footprint(row_shape, self._strides[1:], dtype.itemsize)

        # With samples along an inner axis, each row is spread over the whole dataset. That is as
        # fast as NumPy from memory, but from disk it reads a page for every few bytes.
        self._is_interleaved = longest_extent > 1 and self._row_span > self._row_stride
        is_out_of_memory = files[0].is_remote or self._row_span > machine.memory_limit() / 2
        if self._is_interleaved and is_out_of_memory:
            self.cost = self.row_bytes * max(1, mmap.PAGESIZE / self._row_stride)

    @staticmethod
    def at(
        file: ByteSource, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Contiguous:
        """A dense array at one offset."""
        owners, offsets, counts = np.array([[0], [offset], [shape[0]]], np.int64)
        return Contiguous([file], Extents(owners, offsets, counts), shape[1:], dtype)

    @staticmethod
    def merged(sources: Sequence[Source]) -> Contiguous | None:
        """One layout for all of `sources` end to end, if all are dense ones of one dtype."""
        first = sources[0]
        numbers: dict[File, int] = {}
        parts = []
        for source in sources:
            if not isinstance(source, Contiguous):
                return None
            if not source._is_dense or source.dtype != first.dtype:
                return None
            new_numbers = np.array(
                [numbers.setdefault(file, len(numbers)) for file in source.files]
            )
            parts.append(source._extents._replace(owners=new_numbers[source._extents.owners]))
        columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        return Contiguous(list(numbers), Extents(*columns), first.shape[1:], first.dtype)

    def plan(self, selection: Selection) -> ReadPlan:
        if not selection.has_one_length and self._is_dense and not selection.size:
            return self._span_plan(selection.starts, selection.starts + selection.lengths)
        if selection.has_spans:
            extent_stops = self._stops[self._extent_of(selection.starts)]
            if not selection.has_like_spans_within(extent_stops):
                selection = selection.by_row()
        owners, offsets = self._places(selection.starts)
        box = selection.size
        if box:
            offsets += selection.corners @ np.array(self._strides[1 : 1 + len(box)])
        item_shape = (selection.lengths, *box, *self.shape[1 + len(box) :])
        uses_most_bytes = not box and 2 * self._row_span > self._row_stride
        uses_most_pages = uses_most_bytes or self._row_stride <= mmap.PAGESIZE
        is_in_order = selection.is_one_span or _is_in_order(selection.starts)
        is_sequential = self._is_interleaved or (uses_most_pages and is_in_order)
        return CopyPlan(owners, offsets, item_shape, self._strides, self.dtype, is_sequential)

    def read(self, selection: Selection) -> Array:
        # Whole rows of warm, dense data are the commonest read. Skipping the plan for them makes
        # small batches 1.4 times as quick.
        detector = self.range_reader.detector
        if self._is_dense and selection.is_rows and not detector.cold:
            began = time.perf_counter()
            rows = selection.starts
            raw = self._from_one_extent(rows) if self.has_one_extent else self._from_extents(rows)
            if raw is not None:
                detector.update(began)
                counters.add(counters.BYTES_READ, raw.nbytes)
                return np.ndarray((len(rows), *self.shape[1:]), self.dtype, raw)
        return super().read(selection)

    def read_into(self, out: Array, rows: range | Rows) -> None:
        is_span = isinstance(rows, range) and rows.step == 1
        if is_span and self._is_dense and self.has_one_extent:
            first = np.array([self._origin + rows[0] * self._row_stride])
            if located := self.range_reader.mapped(None, first, random=False):
                buffer, _ = located
                copy_into(out, np.ndarray(out.shape, self.dtype, buffer, first[0]))
                counters.add(counters.BYTES_READ, out.nbytes)
                return
        super().read_into(out, rows)

    def _from_one_extent(self, rows: Rows) -> Array | None:
        """The bytes of the rows; None if their file cannot be mapped."""
        located = self.range_reader.mapped(None, rows, random=not _is_in_order(rows))
        if located is None:
            return None
        buffer, _ = located
        # As bytes, since `take` would first copy a whole dataset that is not aligned.
        table: Array = np.ndarray((self.shape[0], self._row_stride), "u1", buffer, self._origin)
        return take_rows(table, rows)

    def _from_extents(self, rows: Rows) -> Array | None:
        """The bytes of the rows; None if their files cannot be mapped."""
        located = self.range_reader.mapped(*self._places(rows), random=not _is_in_order(rows))
        if located is None:
            return None
        return gather(*located, self._row_stride)

    def ranges(self, selection: Selection | None = None) -> Ranges:
        """The bytes worth loading ahead: none where only a small part of them would be used."""
        if selection is not None and selection.size:
            return super().ranges(selection)
        if self._is_interleaved:  # any row touches all of the dataset
            return super().ranges() if selection is None else iter(())
        if self._row_span > _MOST_OVERREAD * max(mmap.PAGESIZE, self.row_bytes):
            return iter(())
        if selection is None:
            if self._row_stride <= _MOST_OVERREAD * max(mmap.PAGESIZE, self._row_span):
                return super().ranges()
            rows = np.arange(self.shape[0])
        elif self._is_dense:
            return super().ranges(selection)
        else:
            rows = selection.rows
        owners, offsets = self._places(rows)
        return self.range_reader.by_file(owners, offsets + self._row_start, self._row_span)

    def viewed(self, view: Callable[[Array], Array]) -> Source | None:
        """As `Source.viewed`. With one extent, `view` may also change the rows."""
        # Only the addresses of this array are looked at, never its contents.
        first = np.empty(1, f"V{self.dtype.itemsize}")
        whole = np.lib.stride_tricks.as_strided(first, self.shape, self._strides).view(self.dtype)
        part = view(whole)
        if part.size == 0:
            return None
        owners, offsets, counts = self._extents
        shift = part.ctypes.data - whole.ctypes.data
        if self.has_one_extent:
            counts = np.array([len(part)], np.int64)
        extents = Extents(owners, offsets + shift, counts)
        return Contiguous(self._byte_sources, extents, part.shape[1:], part.dtype, part.strides)

    # Most layouts are merged with others before any read, so these are worked out when first used.

    @cached_property
    def range_reader(self) -> RangeReader:
        owners, offsets, counts = self._extents
        sizes = (counts - 1) * self._row_stride + self._row_span
        return RangeReader(self._byte_sources, owners, offsets + self._row_start, sizes)

    @cached_property
    def _extent_finder(self) -> RunFinder:
        return RunFinder(self._extents.counts)

    @cached_property
    def _stops(self) -> Rows:
        """The row after the last of each extent."""
        return self._extent_finder.stops

    @cached_property
    def _origins(self) -> Rows:
        """Where row 0 would lie if each extent reached back that far."""
        first_rows = self._stops - self._extents.counts
        origins: Rows = self._extents.offsets - first_rows * self._row_stride
        return origins

    @cached_property
    def _origin(self) -> int:
        return int(self._origins[0])

    def _extent_of(self, rows: Rows) -> Rows:
        return self._extent_finder.run_of(rows)

    def _places(self, rows: Rows) -> tuple[Owners, Rows]:
        """The file and the offset of each row."""
        offsets = rows * self._row_stride
        if self.has_one_extent:
            return None, offsets + self._origin
        extents = self._extent_of(rows)
        offsets += self._origins[extents]
        if len(self._byte_sources) == 1:
            return None, offsets
        return self._extents.owners[extents], offsets

    def _span_plan(self, starts: Rows, stops: Rows) -> SpanPlan:
        if not self.has_one_extent:  # each span is cut where it passes from one extent to the next
            first_extents = self._extent_of(starts)
            piece_counts = self._extent_of(stops - 1) - first_extents + 1
            extents = spanned(first_extents, piece_counts)
            extent_stops = self._stops[extents]
            extent_starts = extent_stops - self._extents.counts[extents]
            starts = np.maximum(starts.repeat(piece_counts), extent_starts)
            stops = np.minimum(stops.repeat(piece_counts), extent_stops)
        return SpanPlan(*self._places(starts), (stops - starts) * self._row_stride)


def _is_in_order(rows: Rows) -> bool:
    """A quick guess that these rows are part of a pass in stored order."""
    return len(rows) > 2 and rows.item(-1) - rows.item(0) == len(rows) - 1
