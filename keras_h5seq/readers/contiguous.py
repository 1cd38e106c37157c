"""Rows that lie unencoded in files: contiguous datasets, chunks of whole rows, views of either."""

from __future__ import annotations

import mmap
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_h5seq import counters, machine
from keras_h5seq.io.file import ByteSource, File
from keras_h5seq.io.range_reader import RangeReader, Ranges
from keras_h5seq.io.ranges import gather
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.execute import Layout
from keras_h5seq.readers.plans import CopyPlan, ReadPlan, SpanPlan, dense_strides
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Rows, RunFinder, spanned


class Contiguous(Layout):
    """Extent `e` holds `counts[e]` consecutive rows from `offsets[e]` in `files[owners[e]]`.

    Args:
        extents: The owners, the offsets and the counts.
        strides: Those of every extent, rows first. By default it is dense, in C order.
    """

    def __init__(
        self,
        files: Sequence[ByteSource],
        extents: Any,
        row_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self._byte_sources, self.extents = tuple(files), np.asarray(extents, np.int64)
        self.files = tuple(file for file in files if isinstance(file, File))
        self.shape, self.dtype = (int(self.extents[2].sum()), *row_shape), dtype
        dense = dense_strides(self.shape, dtype.itemsize)
        lengths = (self.extents[2].max(), *row_shape)
        self._strides = tuple(
            usual if length == 1 else stride  # the stride of a lone element means nothing
            for length, stride, usual in zip(lengths, strides or dense, dense, strict=True)
        )
        self._is_dense, self._step = self._strides == dense, self._strides[0]
        self._is_table = self._is_dense and self.extents.shape[1] == 1
        reaches = [(n - 1) * stride for n, stride in zip(row_shape, self._strides[1:], strict=True)]
        self._row_start = sum(reach for reach in reaches if reach < 0)
        self._row_span = sum(map(abs, reaches)) + dtype.itemsize
        # With samples along an inner axis, each row is spread over the whole dataset. That is as
        # fast as NumPy from memory, but from disk it reads a page for every few bytes.
        self._is_interleaved = lengths[0] > 1 and self._row_span > self._step
        is_far = files[0].is_remote or self._row_span > machine.memory_limit() / 2
        if self._is_interleaved and is_far:
            self.cost = self.row_bytes * max(1, mmap.PAGESIZE / self._step)

    @staticmethod
    def at(
        file: ByteSource, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Contiguous:
        """A dense array at one offset."""
        return Contiguous([file], [[0], [offset], shape[:1]], shape[1:], dtype)

    @staticmethod
    def merged(sources: Sequence[Source]) -> Contiguous | None:
        """One layout for all of `sources` end to end, if all are dense ones of one dtype."""
        numbers, tables = dict[File, int](), []
        for each in sources:
            if not (
                isinstance(each, Contiguous) and each._is_dense and each.dtype == sources[0].dtype
            ):
                return None
            owners = np.array([numbers.setdefault(file, len(numbers)) for file in each.files])
            tables.append([owners[each.extents[0]], *each.extents[1:]])
        table = [np.concatenate(column) for column in zip(*tables, strict=True)]
        return Contiguous(list(numbers), table, sources[0].shape[1:], sources[0].dtype)

    def plan(self, selection: Selection) -> ReadPlan:
        if type(selection.lengths) is not int and self._is_dense and not selection.size:
            return self._spans(selection.starts, selection.starts + selection.lengths)
        if selection.has_spans and (
            type(selection.lengths) is not int
            or (
                selection.starts + selection.lengths
                > self._stops[self._extent_of(selection.starts)]
            ).any()
        ):
            selection = selection.by_row()
        owners, offsets = self._places(selection.starts)
        size = selection.size
        if size:
            offsets += selection.corners @ np.array(self._strides[1 : 1 + len(size)])
        shape = (selection.lengths, *size, *self.shape[1 + len(size) :])
        is_pass = not size and 2 * self._row_span > self._step and _is_in_order(selection.starts)
        return CopyPlan(
            owners, offsets, shape, self._strides, self.dtype, self._is_interleaved or is_pass
        )

    def read(self, selection: Selection) -> Array:
        """Whole rows of warm, dense data are the commonest read, and need no plan."""
        detector = self.range_reader.detector
        if self._is_dense and selection.is_rows and not detector.cold:
            began = time.perf_counter()
            rows = selection.starts
            raw = self._from_table(rows) if self._is_table else self._from_extents(rows)
            if raw is not None:
                detector.update(began)
                counters.add(counters.BYTES_READ, raw.nbytes)
                return np.ndarray((len(rows), *self.shape[1:]), self.dtype, raw)
        return super().read(selection)

    def _from_table(self, rows: Rows) -> Array | None:
        """The bytes of rows that all lie in one extent; None if that cannot be mapped."""
        located = self.range_reader.mapped(None, rows, not _is_in_order(rows))
        if located is None:
            return None
        # As bytes, since `take` would first copy a whole dataset that is not aligned.
        table: Array = np.ndarray((self.shape[0], self._step), "u1", located[0], self._origin)
        return table.take(rows, 0)

    def _from_extents(self, rows: Rows) -> Array | None:
        located = self.range_reader.mapped(*self._places(rows), not _is_in_order(rows))
        return None if located is None else gather(*located, self._step)

    def ranges(self, selection: Selection | None = None) -> Ranges:
        """Nothing where a small part of each row is in use, and so only the plan's own runs pay."""
        if selection is not None and selection.size:
            return super().ranges(selection)
        is_sparse = self._row_span > 8 * max(mmap.PAGESIZE, self.row_bytes)
        if self._is_interleaved or is_sparse:
            return super().ranges() if self._is_interleaved and selection is None else iter(())
        if selection is None and self._step <= 8 * max(mmap.PAGESIZE, self._row_span):
            return super().ranges()
        if selection is not None and self._is_dense:
            return super().ranges(selection)
        owners, offsets = self._places(selection.rows if selection else np.arange(self.shape[0]))
        return self.range_reader.by_file(owners, offsets + self._row_start, self._row_span)

    def viewed(self, view: Callable[[Array], Array]) -> Source | None:
        """With one extent, `view` may also change the rows."""
        # Only the addresses of this array are looked at, never its contents.
        first = np.empty(1, f"V{self.dtype.itemsize}")
        whole = np.lib.stride_tricks.as_strided(first, self.shape, self._strides).view(self.dtype)
        part = view(whole)
        if part.size == 0:
            return None
        owners, offsets, counts = self.extents
        offsets = offsets + (part.ctypes.data - whole.ctypes.data)
        extents = owners, offsets, counts if len(counts) > 1 else part.shape[:1]
        return Contiguous(self._byte_sources, extents, part.shape[1:], part.dtype, part.strides)

    # Most layouts are merged with others before any read, so these are worked out at need.

    @cached_property
    def range_reader(self) -> RangeReader:
        owners, offsets, counts = self.extents
        sizes = (counts - 1) * self._step + self._row_span
        return RangeReader(self._byte_sources, owners, offsets + self._row_start, sizes)

    @cached_property
    def _extent_finder(self) -> RunFinder:
        return RunFinder(self.extents[2])

    @cached_property
    def _stops(self) -> Rows:
        return self._extent_finder.stops

    @cached_property
    def _origins(self) -> Rows:
        """Where row 0 would lie if each extent reached back that far."""
        origins: Rows = self.extents[1] - (self._stops - self.extents[2]) * self._step
        return origins

    @cached_property
    def _origin(self) -> int:
        return int(self._origins[0])

    def _extent_of(self, rows: Rows) -> Rows:
        return self._extent_finder.run_of(rows)

    def _places(self, rows: Rows) -> tuple[Rows | None, Rows]:
        """The file and the offset of each row."""
        offsets = rows * self._step
        if len(self._stops) == 1:
            return None, offsets + self._origin
        extents = self._extent_of(rows)
        offsets += self._origins[extents]
        return self.extents[0][extents] if len(self._byte_sources) > 1 else None, offsets

    def _spans(self, starts: Rows, stops: Rows) -> SpanPlan:
        if len(self._stops) > 1:  # each span is cut where it passes from one extent to the next
            firsts = self._extent_of(starts)
            counts = self._extent_of(stops - 1) - firsts + 1
            extents = spanned(firsts, counts)
            ends = self._stops[extents]
            starts = np.maximum(starts.repeat(counts), ends - self.extents[2][extents])
            stops = np.minimum(stops.repeat(counts), ends)
        return SpanPlan(*self._places(starts), (stops - starts) * self._step)


def _is_in_order(rows: Rows) -> bool:
    """A quick guess that these rows are part of a pass in stored order."""
    return len(rows) > 2 and rows.item(-1) - rows.item(0) == len(rows) - 1
