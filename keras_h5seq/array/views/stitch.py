"""Putting patches together again, one sample at a time."""

from __future__ import annotations

import itertools
import math
import uuid
from typing import Any

import numpy as np

from keras_h5seq import machine
from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.array.views.patches import Patches
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, box_at, objects


class Stitched(View):
    def __init__(self, patches: Patches, values: Lazy) -> None:
        super().__init__(patches.base, uuid.uuid4())  # no copy of it could be known to be true
        self._patches, self._values, self.inputs = patches, values, (values,)
        wanted = patches.shape[: 1 + len(patches.size)]
        if values.shape[: len(wanted)] != wanted or values.dtype.kind not in "biufc":
            raise ValueError(
                f"`values` must hold numbers for each patch of {patches.base.label}, of shape "
                f"{wanted} and then any channels, but is {values.dtype} of shape {values.shape}."
            )
        self._channels = values.shape[len(wanted) :]
        self._result: np.dtype[Any] = np.result_type(values.dtype, np.float32)
        if patches.base.element is None:
            self.shape = (self.shape[0], *self.shapes_of(0), *self._channels)
            self.dtype = self._result
        else:
            self.element, self.rank = self._result, len(patches.size) + len(self._channels)

    def shapes_of(self, sample: int) -> list[int]:
        shape: list[int] = self._patches.shape_of(sample).tolist()
        return shape

    def shapes(self) -> Rows:
        leading = self._patches.shape_of(np.arange(self.shape[0]))
        return np.column_stack(
            [leading, np.tile(np.array(self._channels, np.int64), (len(leading), 1))]
        )

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        samples = map(self._sample, rows.tolist())
        if self.element is not None:
            return objects(samples)
        return next(samples)[None] if len(rows) == 1 else np.stack(list(samples))

    def translate(self, selection: Selection) -> SourceReads:
        return []  # the values are read in order, a block at a time

    def _sample(self, number: int) -> Array:
        patches, size = self._patches, self._patches.size
        shape = (*self.shapes_of(number), *self._channels)
        wide = np.result_type(self._result, float)
        needed = math.prod(shape) * (wide.itemsize + self._result.itemsize)
        machine.require_memory(
            needed, f"Stitching {self.locate(number)}", "Stitch a `select` of it."
        )
        # In double precision, so that the mean of equal values is that value.
        total, positions = np.zeros(shape, wide), patches.positions(number)
        first, stop = patches.first_of(np.array([number, number + 1])).tolist()
        step = max(1, BLOCK_BYTES // max(1, self._values.row_bytes))
        blocks = (
            self._values[np.arange(at, min(at + step, stop))] for at in range(first, stop, step)
        )
        corners = itertools.product(*(each.tolist() for each in positions))
        for corner, value in zip(corners, itertools.chain.from_iterable(blocks), strict=True):
            total[box_at(corner, size)] += value
        covers = []
        for starts, length, extent in zip(positions, size, shape, strict=False):
            places = np.arange(extent)
            covers.append(
                starts.searchsorted(places, "right") - starts.searchsorted(places - length, "right")
            )
        across = math.prod(np.ix_(*covers[1:]), start=np.ones((), np.int64))
        with np.errstate(invalid="ignore"):  # NaN where a stride longer than a patch leaves gaps
            for layer, count in enumerate(covers[0].tolist()):
                total[layer] /= (across * count).reshape(across.shape + (1,) * len(self._channels))
        return total.astype(self._result, copy=False)
