"""Ragged rows cut from a flat array at offsets."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_h5seq.array.lazy import Lazy, RegionsBeneath, View
from keras_h5seq.array.regions import Regions
from keras_h5seq.formats.sparse import require_ascending
from keras_h5seq.io.cache_paths import digest_of
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads, span_requests
from keras_h5seq.rows import Array, Rows, objects


class Segments(View):
    """Row `i` is `base[offsets[i]:offsets[i + 1]]`."""

    keeps_row_numbers = False
    traces_boxes = True

    def __init__(self, base: Lazy, offsets: Any) -> None:
        offsets = np.asarray(offsets)
        if offsets.ndim != 1 or len(offsets) < 2 or offsets.dtype.kind not in "iu":
            raise ValueError(
                "`offsets` must be integers: where each row starts, and then where the last ends. "
                f"But for {base.label} it is {offsets.dtype} of shape {offsets.shape}."
            )
        if base.is_ragged:
            raise TypeError(f"segments() cuts a dense array, but {base.label} is ragged already.")
        self._offsets = offsets = offsets.astype(np.int64)
        require_ascending(offsets, base.shape[0], f"The offsets into {base.label}")
        super().__init__(base, digest_of(offsets.tobytes()))
        self.shape = (len(offsets) - 1,)
        self.dtype = np.dtype(object)
        self.element = base.dtype
        self.rank = len(base.shape)
        self.catalog = base.catalog and base.catalog.renumbered(self._count_before)

    def shapes(self) -> Rows:
        rest = np.tile(np.array(self.base.shape[1:], np.int64), (self.shape[0], 1))
        return np.column_stack([np.diff(self._offsets), rest])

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
        starts = self._offsets[rows]
        return starts, self._offsets[rows + 1] - starts

    def _count_before(self, base_rows: Rows) -> Rows:
        """How many segments start before each row of `base`. At its end, that is all of them."""
        counts = self._offsets[:-1].searchsorted(base_rows)
        return np.where(base_rows == self.base.shape[0], self.shape[0], counts)
