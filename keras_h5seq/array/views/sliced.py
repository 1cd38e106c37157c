"""`array[:, ...]`: a part of each sample, of which only the box around it is read."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from keras_h5seq.array.lazy import Lazy, RegionsBeneath
from keras_h5seq.array.regions import WHOLE, Regions
from keras_h5seq.array.views.row_wise import RowWise
from keras_h5seq.opening.meaning import Meaning
from keras_h5seq.opening.select import (
    SMALLEST_CROPPED_ROW,
    SMALLEST_RUN,
    Select,
    axes_taken,
    axis_of_rows,
    box_around,
    is_basic,
)
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads
from keras_h5seq.rows import Array, Rows


def index_samples(base: Lazy, index: tuple[Any, ...]) -> Lazy | None:
    """A lazy `base[:, *index]`; None if NumPy would put the rows on a later axis."""
    if is_basic(index):
        return Sliced(base, index)
    index = tuple(item if is_basic((item,)) else np.array(item) for item in index)
    if axis_of_rows(index, base.shape[1:]):
        return None
    base, index = _with_slices_first(base, index)
    if base.row_bytes >= SMALLEST_CROPPED_ROW and all(map(np.size, index)):
        box, index = box_around(index, base.shape[1:], base.dtype.itemsize)
        base = Sliced(base, box)
    whole_axes = 0
    for item in index:
        if item is ...:
            whole_axes += base.sample_rank - sum(map(axes_taken, index))
        elif isinstance(item, slice) and item == slice(None):
            whole_axes += 1
        else:
            break
    return RowWise(Select(index), [base], whole_axes)


def _with_slices_first(base: Lazy, index: tuple[Any, ...]) -> tuple[Lazy, tuple[Any, ...]]:
    """`base` with the slices of an index applied, and what is left of the index."""
    if not any(isinstance(item, slice) and item != slice(None) for item in index):
        return base, index
    slices = []
    for item in index:
        is_slice = isinstance(item, slice) or item is ...
        slices += [item] if is_slice else [slice(None)] * axes_taken(item)
    rest = tuple(slice(None) if isinstance(item, slice) else item for item in index)
    return Sliced(base, tuple(slices)), rest


class Sliced(RowWise):
    """`base[:, *index]`, for an index of integers, slices, None and `...`."""

    traces_boxes = True

    def __init__(self, base: Lazy, index: tuple[Any, ...]) -> None:
        np.broadcast_to(False, base.shape)[(slice(None), *index)]  # which raises as NumPy does
        self._index = _spelt_out(index, base.shape[1:])
        super().__init__(Select(self._index), [base])
        self.classes = base.classes
        items = [item for item in self._index if item is not None]
        # The positions that are picked on each axis of `base`.
        self._picks = [_picked(*pair) for pair in zip(items, base.shape[1:], strict=True)]
        # For each axis of a sample here, the axis of `base`; None for a new one.
        self._axes: list[int | None] = []
        axes_of_base = iter(range(len(items)))
        for item in self._index:
            axis = None if item is None else next(axes_of_base)
            if not isinstance(item, int):
                self._axes.append(axis)
        self._boxed_axes = self._axes_worth_boxing()
        lengths = enumerate(zip(self._picks, base.shape[1:], strict=True), 1)
        cut_axes = [count for count, (picks, length) in lengths if _span(picks) < length]
        self._axes_to_last_cut = max(cut_axes, default=0) if self.row_bytes else 0

    @cached_property
    def working_bytes(self) -> int:
        pairs = zip(self._picks, self.base.shape[1 : 1 + self._boxed_axes], strict=False)
        share = math.prod(_span(picks) / length for picks, length in pairs)
        is_passed_down = all(source.traces_boxes for source in self.base.views_beneath())
        return math.ceil(self.base.working_bytes * (share if is_passed_down else 1))

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        in_base = self._in_base(selection)
        values = self.base.read(in_base, context)
        if not in_base.size:
            return selection.crop(self._call([values]))
        return self._call_on_boxes(values, len(in_base.size))

    def translate(self, selection: Selection) -> SourceReads:
        return [(self.base, self._in_base(selection))]

    def regions_beneath(self, regions: Regions) -> RegionsBeneath:
        """Axes that no box names count as whole, so that channels of one pixel belong together."""
        axes = self._axes[: regions.lows.shape[1]]
        rank = 1 + max((axis for axis in axes if axis is not None), default=-1)
        lows = np.zeros((len(regions), rank), np.int64)
        highs = np.full((len(regions), rank), WHOLE)
        for own, axis in enumerate(axes):
            if axis is not None:
                picks = self._picks[axis]
                last = np.minimum(regions.highs[:, own], len(picks)) - 1
                ends = picks.start + picks.step * np.array([regions.lows[:, own], last])
                lows[:, axis] = ends.min(axis=0)
                highs[:, axis] = ends.max(axis=0) + 1
        return [(self.base, regions.replace(lows=lows, highs=highs))]

    def meaning(self) -> Meaning:
        meaning = self.base.meaning()
        # Units go by the position of their column, which a slice may change.
        return meaning.without_axes() if len(meaning.units) < 2 else Meaning()

    def _with_narrowed_inputs(self, rows: Rows) -> Sliced:
        return Sliced(self.base.narrowed(rows), self._index)

    def _axes_worth_boxing(self) -> int:
        """How many leading axes of `base` the box has, when whole rows are asked for."""
        shape = self.base.shape[1:]
        count = 0
        for axis, picks in enumerate(self._picks):
            is_long = math.prod(shape[axis:]) * self.base.dtype.itemsize > SMALLEST_RUN
            if is_long and _span(picks) < shape[axis]:
                count = axis + 1
        share = math.prod(map(_span, self._picks[:count])) / math.prod(shape[:count])
        # Below that size, a row is worth cutting only if no more than that many bytes are left.
        is_small_part = self.base.row_bytes * share <= min(SMALLEST_RUN, self.base.row_bytes / 8)
        is_worth_it = self.base.row_bytes >= SMALLEST_CROPPED_ROW or is_small_part
        return count if is_worth_it and self.row_bytes else 0

    def _in_base(self, selection: Selection) -> Selection:
        cut = {
            axis: own
            for own, axis in enumerate(self._axes[: len(selection.size)])
            if axis is not None
        }
        # A box costs time for each item. A long span is only one, so it is worth cutting in full.
        boxed_axes = self._axes_to_last_cut if selection.is_one_span else self._boxed_axes
        rank = max(boxed_axes, 1 + max(cut, default=-1))
        if not rank:
            return selection.limited(0)
        corners = np.empty((len(selection.starts), rank), np.int64)
        size = []
        for axis, picks in enumerate(self._picks[:rank]):
            first = 0
            if axis in cut:
                first = selection.corners[:, cut[axis]]
                picks = picks[: selection.size[cut[axis]]]
            corners[:, axis] = min(picks[0], picks[-1]) + first * picks.step
            size.append(_span(picks))
        return Selection(selection.starts, selection.lengths, corners, tuple(size))

    def _call_on_boxes(self, values: Array, rank: int) -> Array:
        """Index values whose first `rank` axes were cut to the span of their picks already."""
        index: list[Any] = [slice(None)]
        axes = iter(range(len(self._picks)))
        for item in self._index:
            if item is not None and next(axes) < rank:
                item = 0 if isinstance(item, int) else slice(None, None, item.step)
            index.append(item)
        picked: Array = values[tuple(index)]
        return picked


def _spelt_out(index: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
    """The index with an item for each axis. Its positions count from the start, as padding does."""
    if ... not in index:
        index += (...,)
    place = index.index(...)
    whole_axes = (slice(None),) * (len(shape) - sum(map(axes_taken, index)))
    lengths = iter(shape)
    items: list[Any] = []
    for item in (*index[:place], *whole_axes, *index[place + 1 :]):
        if item is not None:
            item = range(next(lengths))[item]
        if isinstance(item, range):
            item = (
                slice(item.start, item.stop if item.stop >= 0 else None, item.step)
                if item
                else slice(0, 0, 1)
            )
        items.append(item)
    return tuple(items)


def _picked(item: int | slice, length: int) -> range:
    return range(item, item + 1) if isinstance(item, int) else range(length)[item]


def _span(picks: range) -> int:
    """The length of the part of an axis that holds all the picks."""
    return abs(picks[-1] - picks[0]) + 1 if picks else 0
