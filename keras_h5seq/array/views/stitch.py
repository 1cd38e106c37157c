"""Putting patches together again."""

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

# Small samples are stitched together, up to this size, which the processor's cache holds.
_BYTES_AT_ONCE = 2**19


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
        if self.is_ragged:
            return objects(self._stitch(sample)[0] for sample in rows[:, None])
        step = max(1, _BYTES_AT_ONCE // max(1, self.row_bytes))
        parts = [self._stitch(rows[start : start + step]) for start in range(0, len(rows), step)]
        if len(parts) == 1:  # it may be huge, so it is not copied
            return parts[0]
        return np.concatenate(parts)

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

    def _stitch(self, samples: Rows) -> Array:
        """Some samples of one shape."""
        sample = int(samples[0])
        shape = self._shape_of(sample)
        # Sums are in double precision, so that the mean of equal values is that value.
        sum_dtype = np.result_type(self.value_dtype, float)
        needed = math.prod(shape) * (sum_dtype.itemsize + self.value_dtype.itemsize)
        machine.require_memory(
            needed, f"Stitching {self.locate(sample)}", "Stitch a `select` of it."
        )
        total = np.zeros((len(samples), *shape), sum_dtype)
        size = self.patches.size
        positions = self.patches.positions(sample)
        corners = itertools.product(*(starts.tolist() for starts in positions))
        for corner, values in zip(corners, self._values_of(samples), strict=True):
            total[(slice(None), *box_at(corner, size))] += values

        # The patches over a value are the product of those over its position on each axis.
        first_axis, *other_axes = map(_coverage, positions, size, shape)
        in_layer = math.prod(np.ix_(*other_axes), start=np.ones((), np.int64))
        in_layer = with_trailing_axes(in_layer, len(shape) - 1)
        with np.errstate(invalid="ignore"):  # NaN where a stride longer than a patch leaves gaps
            for layer, count in enumerate(first_axis.tolist()):
                total[:, layer] /= in_layer * count
        return total.astype(self.value_dtype, copy=False)

    def _values_of(self, samples: Rows) -> Iterator[Array]:
        """For each place of a patch, its values in all the samples, read a block at a time."""
        firsts = self.patches.first_of(samples)
        count = int(self.patches.first_of(samples[:1] + 1)[0] - firsts[0])
        step = max(1, BLOCK_BYTES // max(1, len(samples) * self._values.row_bytes))
        for start in range(0, count, step):
            rows = firsts[:, None] + np.arange(start, min(start + step, count))
            values = self._values[rows.ravel()]
            yield from values.reshape(*rows.shape, *values.shape[1:]).swapaxes(0, 1)


def _coverage(starts: Rows, patch_length: int, axis_length: int) -> Rows:
    """How many patches lie over each position along one axis."""
    positions = np.arange(axis_length)
    begun = starts.searchsorted(positions, "right")
    ended = starts.searchsorted(positions - patch_length, "right")
    return begun - ended
