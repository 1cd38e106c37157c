"""Putting patches together again, one sample at a time."""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Iterator

import numpy as np

from keras_h5seq import machine
from keras_h5seq.array.lazy import Lazy, RegionsBeneath, View
from keras_h5seq.array.regions import Regions
from keras_h5seq.array.views.patches import Patches
from keras_h5seq.opening.meaning import Meaning
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, box_at, objects, with_trailing_axes


class Stitched(View):
    """The samples that `patches` were cut from, made of `values` for each patch."""

    traces_boxes = True

    def __init__(self, patches: Patches, values: Lazy) -> None:
        super().__init__(patches.base, uuid.uuid4())  # no copy of it could be known to be true
        self.patches = patches
        self._values = values
        self.inputs = (values,)
        wanted = patches.shape[: 1 + len(patches.size)]
        if values.shape[: len(wanted)] != wanted or values.dtype.kind not in "biufc":
            raise ValueError(
                f"`values` must hold numbers for each patch of {patches.base.label}, of shape "
                f"{wanted} and then any channels, but is {values.dtype} of shape {values.shape}."
            )
        self._channels = values.shape[len(wanted) :]
        dtype = np.result_type(values.dtype, np.float32)
        if patches.base.is_ragged:
            self.element = dtype
            self.rank = len(patches.size) + len(self._channels)
        else:
            self.shape = (self.shape[0], *self._shape_of(0))
            self.dtype = dtype

    def shapes(self) -> Rows:
        leading = self.patches.shape_of(np.arange(self.shape[0]))
        channels = np.tile(np.array(self._channels, np.int64), (len(leading), 1))
        return np.column_stack([leading, channels])

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        samples = [self._stitch(sample) for sample in rows.tolist()]
        if self.is_ragged:
            return objects(samples)
        if len(samples) == 1:  # it may be huge, so it is not copied
            return samples[0][None]
        return np.stack(samples)

    def translate(self, selection: Selection) -> SourceReads:
        return []  # the values are read in order, a block at a time

    def regions_beneath(self, regions: Regions) -> RegionsBeneath:
        """The values rest on the samples too, since they are most often predictions from them."""
        yield self.base, regions.with_box_axes(slice(len(self.patches.size)))
        yield self._values, self.patches.lying_over(regions)

    def meaning(self) -> Meaning:
        return Meaning()

    def keeps_samples_of(self, source: Lazy) -> bool:
        return source is self.base

    def _shape_of(self, sample: int) -> tuple[int, ...]:
        return (*self.patches.shape_of(sample).tolist(), *self._channels)

    def _stitch(self, sample: int) -> Array:
        shape = self._shape_of(sample)
        # Sums are in double precision, so that the mean of equal values is that value.
        sum_dtype = np.result_type(self.value_dtype, float)
        needed = math.prod(shape) * (sum_dtype.itemsize + self.value_dtype.itemsize)
        machine.require_memory(
            needed, f"Stitching {self.locate(sample)}", "Stitch a `select` of it."
        )
        total = np.zeros(shape, sum_dtype)
        size = self.patches.size
        positions = self.patches.positions(sample)
        corners = itertools.product(*(starts.tolist() for starts in positions))
        for corner, value in zip(corners, self._values_of(sample), strict=True):
            total[box_at(corner, size)] += value

        # The patches over a value are the product of those over its position on each axis.
        first_axis, *other_axes = map(_coverage, positions, size, shape)
        in_layer = math.prod(np.ix_(*other_axes), start=np.ones((), np.int64))
        in_layer = with_trailing_axes(in_layer, total.ndim - 1)
        with np.errstate(invalid="ignore"):  # NaN where a stride longer than a patch leaves gaps
            for layer, count in enumerate(first_axis.tolist()):
                total[layer] /= in_layer * count
        return total.astype(self.value_dtype, copy=False)

    def _values_of(self, sample: int) -> Iterator[Array]:
        """The value of each of a sample's patches, read a block at a time."""
        first, stop = self.patches.first_of(np.array([sample, sample + 1])).tolist()
        step = max(1, BLOCK_BYTES // max(1, self._values.row_bytes))
        for start in range(first, stop, step):
            yield from self._values[np.arange(start, min(start + step, stop))]


def _coverage(starts: Rows, patch_length: int, axis_length: int) -> Rows:
    """How many patches lie over each position along one axis."""
    positions = np.arange(axis_length)
    begun = starts.searchsorted(positions, "right")
    ended = starts.searchsorted(positions - patch_length, "right")
    return begun - ended
