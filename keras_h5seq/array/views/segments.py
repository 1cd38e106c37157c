"""Ragged rows cut from a flat array at offsets."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_h5seq.array.lazy import Lazy, RegionsBeneath, View
from keras_h5seq.array.regions import Regions
from keras_h5seq.formats.sparse import require_ascending
from keras_h5seq.io.cache_paths import digest_of_arrays
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads, span_requests
from keras_h5seq.rows import Array, Rows, objects


class Segments(View):
    """Row `i` is `base[starts[i]:stops[i]]`. If rows overlap, a split treats them as windows."""

    keeps_row_numbers = False
    traces_boxes = True

    def __init__(self, base: Lazy, starts: Rows, stops: Rows) -> None:
        self.digest = digest_of_arrays(starts, stops)
        super().__init__(base, self.digest)
        self.has_pieces = self.slides = _overlap(starts, stops)
        self._starts = starts
        self._stops = stops
        self.shape = (len(starts),)
        self.dtype = np.dtype(object)
        self.element = base.dtype
        self.rank = len(base.shape)
        if base.catalog and (np.diff(starts) >= 0).all():
            self.catalog = base.catalog.renumbered(self._count_before)
        elif base.catalog:
            self.catalog = base.catalog.take(np.minimum(starts, base.shape[0] - 1))

    def shapes(self) -> Rows:
        rest = np.tile(np.array(self.base.shape[1:], np.int64), (self.shape[0], 1))
        return np.column_stack([self._stops - self._starts, rest])

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        starts, lengths = self._spans(rows)
        values = np.empty((0, *self.base.shape[1:]), self.base.dtype)
        for _, spans in span_requests(self.inputs, starts, lengths):  # none if all rows are empty
            values = self.base.read(spans, context)
        return objects(np.split(values, lengths.cumsum()[:-1]))

    def translate(self, selection: Selection) -> SourceReads:
        return span_requests(self.inputs, *self._spans(selection.rows))

    def regions_beneath(self, regions: Regions) -> RegionsBeneath:
        regions = regions.by_row().with_box_rank(1)
        starts, lengths = self._spans(regions.starts)
        stops = starts + np.minimum(lengths, regions.highs[:, 0])
        starts = starts + regions.lows[:, 0]
        return [(self.base, regions.with_box_axes(slice(1, None)).moved(starts, stops))]

    def _spans(self, rows: Rows) -> tuple[Rows, Rows]:
        """Where each row starts in `base`, and its length."""
        starts = self._starts[rows]
        return starts, self._stops[rows] - starts

    def _count_before(self, base_rows: Rows) -> Rows:
        """How many segments start before each row of `base`. At its end, that is all of them."""
        counts = self._starts.searchsorted(base_rows)
        return np.where(base_rows == self.base.shape[0], self.shape[0], counts)


def _overlap(starts: Rows, stops: Rows) -> bool:
    has_values = starts < stops
    return bool((np.sort(starts[has_values])[1:] < np.sort(stops[has_values])[:-1]).any())


def segments_of(base: Lazy, offsets: Any, lengths: Any) -> Segments:
    """What `H5Array.segments` gives, with its arguments checked."""
    if base.is_ragged:
        raise TypeError(f"segments() cuts a dense array, but {base.label} is ragged already.")
    if lengths is not None:
        return _from_lengths(base, np.asarray(offsets), np.asarray(lengths))
    offsets = np.asarray(offsets)
    if not _is_column_of_integers(offsets) or len(offsets) < 2:
        raise ValueError(
            "`offsets` must be integers: where each row starts, and then where the last ends. "
            f"But for {base.label} it is {offsets.dtype} of shape {offsets.shape}."
        )
    offsets = offsets.astype(np.int64)
    require_ascending(offsets, base.shape[0], f"The offsets into {base.label}")
    return Segments(base, offsets[:-1], offsets[1:])


def _from_lengths(base: Lazy, starts: Array, lengths: Array) -> Segments:
    are_integers = _is_column_of_integers(starts) and _is_column_of_integers(lengths)
    if not are_integers or not 0 < len(starts) == len(lengths):
        raise ValueError(
            "With `lengths`, both it and `offsets` must hold one integer for each row. But for "
            f"{base.label}, `offsets` is {starts.dtype} of shape {starts.shape}, and `lengths` is "
            f"{lengths.dtype} of shape {lengths.shape}."
        )
    starts = starts.astype(np.int64)
    lengths = lengths.astype(np.int64)
    is_outside = (starts < 0) | (lengths < 0) | (lengths > base.shape[0] - starts)
    if is_outside.any():
        row = int(is_outside.argmax())
        raise ValueError(
            f"Segments must lie within the {base.shape[0]:,} rows of {base.label}, but number "
            f"{row:,} starts at {starts[row]:,} and has length {lengths[row]:,}. Starts count "
            "rows, from 0."
        )
    stops = starts + lengths
    has_several_datasets = base.catalog is not None and len(base.catalog.keys) > 1
    if has_several_datasets and (starts[1:] < stops[:-1]).any():
        raise ValueError(
            f"The segments of {base.label} go back, as they would if each file counted its starts "
            "from 0. If so, call segments() on each file, and join the results with concatenate(). "
            "If the starts count through all files, sort them."
        )
    return Segments(base, starts, stops)


def _is_column_of_integers(values: Array) -> bool:
    return values.ndim == 1 and values.dtype.kind in "iu"
