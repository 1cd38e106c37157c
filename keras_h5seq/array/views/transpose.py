"""The axes of each sample in another order."""

from __future__ import annotations

import numpy as np

from keras_h5seq.array.lazy import Lazy, RegionsBeneath, View
from keras_h5seq.array.regions import Regions
from keras_h5seq.opening.meaning import Meaning
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads
from keras_h5seq.rows import Array, Rows, objects


class Transposed(View):
    """`base.transpose(axes)`. The axes begin with 0 for the rows, even if samples are ragged."""

    traces_boxes = True
    is_from_same_rows = True

    def __init__(self, base: Lazy, axes: list[int]) -> None:
        self._axes = axes
        super().__init__(base, axes)
        self._sample_axes = [axis - 1 for axis in self._axes[1:]]
        self.element = base.element
        self.rank = base.rank
        self.classes = base.classes
        if not base.is_ragged:
            self.shape = tuple(base.shape[axis] for axis in self._axes)

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        values = self.base.read(self._in_base(selection), context)
        if not self.is_ragged or selection.size:
            return values.transpose(self._axes)
        return objects(sample.transpose(self._sample_axes) for sample in values)

    def from_inputs(self, batches: list[Array], rows: Rows) -> Array:
        return batches[0].transpose(self._axes)

    def translate(self, selection: Selection) -> SourceReads:
        return [(self.base, self._in_base(selection))]

    def shapes(self) -> Rows:
        return self._shapes

    def regions_beneath(self, regions: Regions) -> RegionsBeneath:
        if regions.has_boxes:
            inverse = np.argsort(self._sample_axes).tolist()
            regions = regions.with_box_rank(len(inverse)).with_box_axes(inverse)
        return [(self.base, regions)]

    def meaning(self) -> Meaning:
        return self.base.meaning().without_axes()  # whose order the user has now chosen

    def unpadded(self) -> Lazy | None:
        inner = self.base.unpadded()
        return inner and Transposed(inner, self._axes)

    def narrowed(self, rows: Rows) -> Lazy:
        inner = self.base.narrowed(rows)
        if inner is self.base:
            return self
        return Transposed(inner, self._axes)

    @cached_property
    def _shapes(self) -> Rows:
        if self.is_ragged:
            return self.base.shapes()[:, self._sample_axes]
        return super().shapes()

    def _in_base(self, selection: Selection) -> Selection:
        if not selection.size:
            return selection
        # Ragged samples that are cut into boxes are alike along the axes that a box keeps whole.
        whole_axes = self._shapes[selection.starts[0], len(selection.size) :]
        size = np.array([*selection.size, *whole_axes])
        inverse = np.argsort(self._sample_axes)
        corners = selection.corners_over(len(size))[:, inverse]
        return Selection(
            selection.starts, selection.lengths, corners, tuple(size[inverse].tolist())
        )
