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

# Rows smaller than the first, and runs smaller than the second, are quicker to read whole.
_SMALLEST_CROPPED_ROW, _SMALLEST_RUN = 4096, 256
_WHOLE = slice(None)


@dataclasses.dataclass(frozen=True)
class _Select:
    index: tuple[Any, ...]
    rows_land_at: int = 0

    def __call__(self, batch: Array) -> Array:
        picked = batch[(_WHOLE, *self.index)]
        return np.moveaxis(picked, self.rows_land_at, 0) if self.rows_land_at else picked


class _SelectEach(Wrapper):
    """For ragged rows."""

    def __init__(self, source: Source, index: tuple[Any, ...], label: str) -> None:
        super().__init__(source)
        distinct, kinds = np.unique(source.shapes(), axis=0, return_inverse=True)
        shapes = [_shape_of(tuple(each), index, label) for each in distinct.tolist()]
        self._index, self._shapes = index, np.array(shapes, np.int64)[kinds.ravel()]
        self.rank = self._shapes.shape[1]

    def read_rows(self, rows: Rows) -> Array:
        return objects(
            np.array(each[self._index], self.element) for each in self.source.read(Selection(rows))
        )

    def shapes(self) -> Rows:
        return self._shapes


def is_basic(index: tuple[Any, ...]) -> bool:
    """Whether NumPy answers this index with a view."""
    return all(i is None or i is ... or isinstance(i, slice) or is_integer(i) for i in index)


def selected(reader: Source, select: Any, label: str) -> Source:
    index = select if isinstance(select, tuple) else (select,)
    if reader.element is not None:
        return _SelectEach(reader, index, label)
    is_empty = 0 in _shape_of(reader.shape[1:], index, label)
    if is_basic(index) and (viewed := reader.viewed(_Select(index))):
        return viewed
    if reader.row_bytes >= _SMALLEST_CROPPED_ROW and not is_empty:
        box, inside = _boxed(index, reader.shape[1:], reader.dtype.itemsize)
        if math.prod(size_of(box)) < math.prod(reader.shape[1:]):
            reader, index = Cropped(reader, box), inside
    if is_basic(index):
        kept = next((n for n, each in enumerate(index) if each != _WHOLE), None)
        return reader if kept is None else Derived([reader], _Select(index), kept)
    # Index lists that stand apart put their axes first, ahead of the rows.
    none, one = (_Select(index)(np.broadcast_to(False, (n, *reader.shape[1:]))) for n in (0, 1))
    return Derived([reader], _Select(index, int(np.argmax(np.not_equal(none.shape, one.shape)))))


def _shape_of(sample: tuple[int, ...], index: tuple[Any, ...], label: str) -> tuple[int, ...]:
    try:
        return tuple(np.shape(np.broadcast_to(False, sample)[index]))
    except (IndexError, TypeError, ValueError, OverflowError) as error:
        raise IndexError(
            f"`select` indexes one sample, and those of {label} have shape {sample}, but got "
            f"{index[0] if len(index) == 1 else index!r}: {error}. Leave the sample axis out, and "
            "pick columns by name with `fields`."
        ) from None


def _boxed(
    index: tuple[Any, ...], shape: tuple[int, ...], itemsize: int
) -> tuple[Box, tuple[Any, ...]]:
    """The box that holds all that `index` picks, and the same index for that box."""
    items = [i if is_basic((i,)) else np.asarray(i) for i in index]
    widths = [0 if i is None or i is ... else i.ndim if _is_mask(i) else 1 for i in items]
    box, inside, axis = [slice(0, size) for size in shape], [], 0
    for item, width in zip(items, widths, strict=True):
        if width and not _is_mask(item) and math.prod(shape[axis:]) * itemsize > _SMALLEST_RUN:
            if isinstance(item, slice):
                picked = range(shape[axis])[item]
                low, high = sorted((picked[0], picked[-1]))
                item = _WHOLE if picked.step == 1 else slice(None, None, picked.step)
            else:
                picks = np.asarray(item, np.int64) % shape[axis]
                low, high = int(picks.min()), int(picks.max())
                item = 0 if is_integer(item) else picks - low
            box[axis] = slice(low, high + 1)
        inside.append(item)
        axis += len(shape) - sum(widths) if item is ... else width
    return tuple(box), tuple(inside)


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == bool
