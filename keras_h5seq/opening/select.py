"""Applying `sample[select]` to a whole batch at once, having read only the box around it."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from keras_h5seq.arguments import is_integer
from keras_h5seq.readers.composed import Derived
from keras_h5seq.readers.cropped import Cropped
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, Wrapper
from keras_h5seq.rows import Array, Box, Rows, objects, size_of

# A row, or a run of bytes in one, that is smaller than this is quicker to read whole than to crop.
SMALLEST_CROPPED_ROW = 4096
SMALLEST_RUN = 256
_WHOLE = slice(None)


@dataclasses.dataclass(frozen=True)
class Select:
    """Indexes each sample of a batch. NumPy may put the rows on another axis: `rows_land_at`."""

    index: tuple[Any, ...]
    rows_land_at: int = 0

    def __call__(self, batch: Array) -> Array:
        picked = batch[(_WHOLE, *self.index)]
        if self.rows_land_at:
            return np.moveaxis(picked, self.rows_land_at, 0)
        return picked


class _SelectEach(Wrapper):
    """Indexes ragged rows, one by one."""

    def __init__(self, source: Source, index: tuple[Any, ...], label: str) -> None:
        super().__init__(source)
        distinct, kind_of = np.unique(source.shapes(), axis=0, return_inverse=True)
        shapes = [_shape_of(tuple(shape), index, label) for shape in distinct.tolist()]
        self._index = index
        self._shapes = np.array(shapes, np.int64)[kind_of.ravel()]
        self.rank = self._shapes.shape[1]

    def read_rows(self, rows: Rows) -> Array:
        samples = self.source.read(Selection(rows))
        return objects(np.array(sample[self._index], self.element) for sample in samples)

    def shapes(self) -> Rows:
        return self._shapes


def is_basic(index: tuple[Any, ...]) -> bool:
    """Whether NumPy answers this index with a view."""
    return all(map(_is_basic_item, index))


def _is_basic_item(item: object) -> bool:
    return item is None or item is ... or isinstance(item, slice) or is_integer(item)


def selected(reader: Source, select: Any, label: str) -> Source:
    """A source of `sample[select]` for each sample of `reader`."""
    index = select if isinstance(select, tuple) else (select,)
    if reader.is_ragged:
        return _SelectEach(reader, index, label)
    sample_shape = reader.shape[1:]
    is_empty = 0 in _shape_of(sample_shape, index, label)
    if is_basic(index) and (viewed := reader.viewed(Select(index))):
        return viewed
    if reader.row_bytes >= SMALLEST_CROPPED_ROW and not is_empty:
        box, index_in_box = box_around(index, sample_shape, reader.dtype.itemsize)
        if math.prod(size_of(box)) < math.prod(sample_shape):
            reader = Cropped(reader, box)
            index = index_in_box
    if not is_basic(index):
        return Derived([reader], Select(index, axis_of_rows(index, reader.shape[1:])))
    for untouched_axes, item in enumerate(index):
        if item != _WHOLE:
            return Derived([reader], Select(index), untouched_axes)
    return reader


def axis_of_rows(index: tuple[Any, ...], sample_shape: tuple[int, ...]) -> int:
    """Where the rows of an indexed batch land. Index lists that stand apart go ahead of them."""
    select = Select(index)
    with_no_row = select(np.broadcast_to(False, (0, *sample_shape)))
    with_one_row = select(np.broadcast_to(False, (1, *sample_shape)))
    return int(np.argmax(np.not_equal(with_no_row.shape, with_one_row.shape)))


def _shape_of(sample: tuple[int, ...], index: tuple[Any, ...], label: str) -> tuple[int, ...]:
    try:
        return tuple(np.shape(np.broadcast_to(False, sample)[index]))
    except (IndexError, TypeError, ValueError, OverflowError) as error:
        given = index[0] if len(index) == 1 else index
        raise IndexError(
            f"`select` indexes one sample, and those of {label} have shape {sample}, but got "
            f"{given!r}: {error}. Leave the sample axis out, and "
            "pick columns by name with `fields`."
        ) from None


def box_around(
    index: tuple[Any, ...], shape: tuple[int, ...], itemsize: int
) -> tuple[Box, tuple[Any, ...]]:
    """The box that holds all that `index` picks, and the same index for that box."""
    items = [item if _is_basic_item(item) else np.asarray(item) for item in index]
    axes_of_ellipsis = len(shape) - sum(map(axes_taken, items))
    box = [slice(0, size) for size in shape]
    index_in_box = []
    axis = 0
    for item in items:
        axes = axes_of_ellipsis if item is ... else axes_taken(item)
        picks_on_one_axis = item is not None and item is not ... and not _is_mask(item)
        if picks_on_one_axis and math.prod(shape[axis:]) * itemsize > SMALLEST_RUN:
            box[axis], item = _narrowed(item, shape[axis])
        index_in_box.append(item)
        axis += axes
    return tuple(box), tuple(index_in_box)


def axes_taken(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return item.ndim if _is_mask(item) else 1


def _narrowed(item: Any, length: int) -> tuple[slice, Any]:
    """The part of an axis that holds all that `item` picks, and `item` for that part alone."""
    if isinstance(item, slice):
        picked = range(length)[item]
        first, last = sorted((picked[0], picked[-1]))
        step = None if picked.step == 1 else picked.step
        return slice(first, last + 1), slice(None, None, step)
    picks = np.asarray(item, np.int64) % length
    part = slice(int(picks.min()), int(picks.max()) + 1)
    if is_integer(item):
        return part, 0
    return part, picks - part.start


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == bool
