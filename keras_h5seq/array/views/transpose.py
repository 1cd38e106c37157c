"""The axes of each sample in another order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads
from keras_h5seq.rows import Array, Rows, objects


class Transposed(View):
    """`axes` count the sample axis too, even if samples are ragged."""

    def __init__(self, base: Lazy, axes: Sequence[Any]) -> None:
        rank = len(base.shape) if base.element is None else 1 + base.rank
        given = [arguments.integer("axes", each) for each in axes] or list(range(rank))[::-1]
        self._axes = [each + rank * (each < 0) for each in given]
        if sorted(self._axes) != list(range(rank)):
            raise ValueError(
                f"`axes` must name each of the {rank} axes of {base.label} once, but got "
                f"{tuple(given)}."
            )
        if self._axes[0]:
            raise ValueError(
                f"transpose() keeps the sample axis of {base.label} first, but got {tuple(given)}. "
                f"If samples lie along another axis, pass H5Array(..., axis={self._axes[0]})."
            )
        super().__init__(base, self._axes)
        self._inner = [each - 1 for each in self._axes[1:]]
        self.element, self.rank, self.classes = base.element, base.rank, base.classes
        if base.element is None:
            self.shape = tuple(base.shape[each] for each in self._axes)

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        values = self.base.read(self._in_base(selection), context)
        if self.element is None or selection.size:
            return values.transpose(self._axes)
        return objects(sample.transpose(self._inner) for sample in values)

    def translate(self, selection: Selection) -> SourceReads:
        return [(self.base, self._in_base(selection))]

    def shapes(self) -> Rows:
        return self._shapes

    def unpadded(self) -> Lazy | None:
        inner = self.base.unpadded()
        return inner and Transposed(inner, self._axes)

    def narrowed(self, rows: Rows) -> Lazy:
        inner = self.base.narrowed(rows)
        return self if inner is self.base else Transposed(inner, self._axes)

    @cached_property
    def _shapes(self) -> Rows:
        return super().shapes() if self.element is None else self.base.shapes()[:, self._inner]

    def _in_base(self, selection: Selection) -> Selection:
        if not selection.size:
            return selection
        # Ragged samples that are cut into boxes are alike along the axes that a box keeps whole.
        size = np.array(
            [*selection.size, *self._shapes[selection.starts[0], len(selection.size) :]]
        )
        corners = np.zeros((len(selection.starts), len(size)), np.int64)
        corners[:, : len(selection.size)] = selection.corners
        back = np.argsort(self._inner)
        return Selection(
            selection.starts, selection.lengths, corners[:, back], tuple(size[back].tolist())
        )
