"""Casts and operators: functions of each value on its own, so that a box needs only that box."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from keras_h5seq.array.lazy import Lazy, RegionsBeneath, View
from keras_h5seq.array.regions import Regions
from keras_h5seq.array.views.broadcast import with_list
from keras_h5seq.array.views.lining_up import require_lined_up
from keras_h5seq.names import as_text
from keras_h5seq.opening.meaning import Meaning
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, SourceReads, owned
from keras_h5seq.rows import Array, Rows, native_dtype, objects, with_trailing_axes


class Elementwise(View):
    """`function` of the same values of `inputs`, which broadcast within a sample as in NumPy."""

    inputs: Sequence[Lazy]

    def __init__(self, function: Callable[..., Array], inputs: Sequence[Lazy]) -> None:
        ragged = [source for source in inputs if source.is_ragged]
        largest = max(inputs, key=lambda source: math.prod(source.shape[1:]))
        # The result takes its sample shapes, its padding and its files from one input.
        super().__init__(ragged[0] if ragged else largest)
        self.inputs = self.made_from = tuple(inputs)
        self.traces_boxes = len({source.shape for source in inputs}) == 1  # none is broadcast
        self._function = function
        self.catalog = self.catalog or inputs[0].catalog
        self.cache_config = self.cache_config.for_this_run()
        self._result_dtype = _result_dtype(function, inputs)
        if ragged:
            self.element = self._result_dtype
            self.rank = self.base.rank
        else:
            self.shape = np.broadcast_shapes(*(source.shape for source in inputs))
            self.dtype = self._result_dtype

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        batches = [source.read(_within(source, selection), context) for source in self.inputs]
        if not self.is_ragged or selection.size:
            rank = max(batch.ndim for batch in batches)
            return self._apply([with_trailing_axes(batch, rank) for batch in batches])
        for position, source in enumerate(self.inputs):
            batches[position] = owned(batches[position], source.element)
        return objects(self._apply(map(np.asarray, row)) for row in zip(*batches, strict=True))

    def translate(self, selection: Selection) -> SourceReads:
        return [(source, _within(source, selection)) for source in self.inputs]

    def shapes(self) -> Rows:
        if self.is_ragged:
            return self.base.shapes()
        return super().shapes()

    def boxes_in_place(self, regions: Regions) -> RegionsBeneath:
        """An input that is broadcast along an axis on which the boxes are cut is left out."""
        axes = regions.cut_axes(self.shapes()[regions.starts])
        regions = regions.with_box_axes(slice(max(axes, default=-1) + 1))
        beneath = []
        for source in self.inputs:
            lengths = source.shape[1:] + (1,) * self.sample_rank
            if source.is_ragged or all(lengths[axis] > 1 for axis in axes):
                beneath.append((source, regions))
        return beneath

    def meaning(self) -> Meaning:
        if len(self.inputs) > 1:
            return Meaning(axes=self.base.meaning().axes)
        if isinstance(self._function, Cast):
            return self.base.meaning()
        return self.base.meaning().after(self._function)

    def unpadded(self) -> Lazy | None:
        if len(self.shape) == 1:
            return None
        inputs = []
        for source in self.inputs:
            inner = source.unpadded() if len(source.shape) > 1 else source
            if inner is None:
                return None
            inputs.append(inner)
        return Elementwise(self._function, inputs)

    def narrowed(self, rows: Rows) -> Lazy:
        inputs = [source.narrowed(rows) for source in self.inputs]
        if inputs == list(self.inputs) or len({source.shape for source in inputs}) > 1:
            return self
        return Elementwise(self._function, inputs)

    def mask(self) -> Lazy:
        return self.base.mask()

    def _apply(self, operands: Iterable[Array]) -> Array:
        return self._function(*operands).astype(self._result_dtype, copy=False)


def _result_dtype(function: Callable[..., Array], inputs: Sequence[Lazy]) -> np.dtype[Any]:
    """Try `function` on no values, so that a refusal, such as of text, comes before any batch."""
    dtype = function(*(np.empty(0, source.value_dtype) for source in inputs)).dtype
    has_objects = any(source.dtype == object and not source.is_ragged for source in inputs)
    if dtype.kind in "SU" and has_objects:  # the width of such text depends on its values
        return np.dtype(object)
    return native_dtype(dtype)


def _within(source: Source, selection: Selection) -> Selection:
    """The selection for an input that may be broadcast along some axes of the box."""
    if not selection.size or source.is_ragged:
        return selection
    selection = selection.limited(len(source.shape) - 1)
    is_broadcast = np.less_equal(source.shape[1 : 1 + len(selection.size)], 1)
    if not is_broadcast.any():
        return selection
    corners = np.where(is_broadcast, 0, selection.corners)
    size = np.where(is_broadcast, 1, selection.size)
    return Selection(selection.starts, selection.lengths, corners, tuple(size.tolist()))


@dataclasses.dataclass(frozen=True)
class Cast:
    dtype: np.dtype[Any]

    def __call__(self, values: Array) -> Array:
        if self.dtype.kind == "T" and values.dtype == object:  # HDF5's text, which is UTF-8
            values = objects(map(as_text, values.flat)).reshape(values.shape)
        # A batch needs C order in the end, and before a cast its values are at their smallest.
        return values.astype(self.dtype, order="C", copy=False)


@dataclasses.dataclass(frozen=True)
class _WithScalar:
    """`ufunc(values, scalar)`, or `ufunc(scalar, values)` if it is reflected."""

    ufunc: np.ufunc
    scalar: Any
    is_reflected: bool

    def __call__(self, values: Array) -> Array:
        scalar = self.scalar
        if isinstance(scalar, str | bytes):  # HDF5's text may come as either
            scalar = as_text(scalar)
            values = objects(map(as_text, values.flat)).reshape(values.shape)
        # A batch is the reader's own, and writing into it saves making another.
        if values.size > 1 and self._apply(values[:0], scalar).dtype == values.dtype:
            return self._apply(values, scalar, out=values)
        return self._apply(values, scalar)

    def _apply(self, values: Array, scalar: Any, out: Array | None = None) -> Array:
        operands = (scalar, values) if self.is_reflected else (values, scalar)
        result: Array = self.ufunc(*operands, out=out)
        return result


def apply_operator(
    ufunc: np.ufunc, base: Lazy, other: Any, is_reflected: bool = False
) -> Lazy | None:
    """A lazy `ufunc(base, other)`; None unless `other` is a scalar, a list or a lazy array."""
    if isinstance(other, list | tuple):
        return with_list(ufunc, base, other, is_reflected)
    if isinstance(other, numbers.Number | np.generic | str | bytes):
        return Elementwise(_WithScalar(ufunc, other, is_reflected), [base])
    if not isinstance(other, Lazy):
        return None
    require_lined_up([("the left operand", base), ("the right operand", other)])
    are_dense = not base.is_ragged and not other.is_ragged
    if are_dense and len(base.shape) != len(other.shape):
        # NumPy would pair the sample axis of one with a later axis of the other.
        raise ValueError(
            f"Operands must have as many axes, so that their samples pair up, but {base.label} has "
            f"shape {base.shape} and {other.label} has {other.shape}. Add axes of length 1 with "
            "reshape()."
        )
    if base.is_ragged and other.is_ragged and not np.array_equal(base.shapes(), other.shapes()):
        raise ValueError(
            f"The samples of {base.label} and {other.label} differ in shape. Call pad() first."
        )
    return Elementwise(ufunc, [base, other])
