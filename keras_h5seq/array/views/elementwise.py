"""Casts, operators and ufuncs: functions of each value alone, so that a box needs only that box."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from keras_h5seq.array.lazy import Lazy, RegionsBeneath, View
from keras_h5seq.array.regions import Regions
from keras_h5seq.names import as_text
from keras_h5seq.opening.meaning import Meaning
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, SourceReads, owned
from keras_h5seq.rows import Array, Rows, native_dtype, objects, with_trailing_axes


class Elementwise(View):
    """`function(*operands)`, value by value. The operands broadcast within a sample, as in NumPy.

    Args:
        operands: Lazy arrays, scalars and constants. A constant is a NumPy array with the axes of
            the result, of which the first has length 1.
    """

    inputs: Sequence[Lazy]
    is_from_same_rows = True

    def __init__(self, function: Callable[..., Array], operands: Sequence[Any]) -> None:
        inputs = [operand for operand in operands if isinstance(operand, Lazy)]
        ragged = [source for source in inputs if source.is_ragged]
        largest = max(inputs, key=lambda source: math.prod(source.shape[1:]))
        # The result takes its sample shapes, its padding and its files from one input.
        super().__init__(ragged[0] if ragged else largest)
        self.inputs = self.made_from = tuple(inputs)
        self._function = function
        self._operands = tuple(operands)
        self._constants = [operand for operand in operands if _is_constant(operand)]
        self.catalog = self.catalog or next((each.catalog for each in inputs if each.catalog), None)
        self.cache_config = self.cache_config.for_this_run()
        self._result_dtype = self._find_dtype()
        if ragged:
            self.element = self._result_dtype
            self.rank = self.base.rank
        else:
            self.shape = np.broadcast_shapes(*(each.shape for each in [*inputs, *self._constants]))
            self.dtype = self._result_dtype
        self.traces_boxes = all(source.shape == self.shape for source in inputs)
        # A batch is its reader's own, and writing into it saves making another.
        is_like_first = (inputs[0].shape, inputs[0].dtype) == (self.shape, self._result_dtype)
        self._is_in_place = is_like_first and isinstance(function, np.ufunc) and not ragged

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        batches = [source.read(_within(source, selection), context) for source in self.inputs]
        if selection.size:
            rank = max(batch.ndim for batch in batches)
            batches = [with_trailing_axes(batch, rank) for batch in batches]
            return self._apply(batches, [_under_boxes(each, selection) for each in self._constants])
        if not self.is_ragged:
            return self._apply(batches, self._constants)
        for position, source in enumerate(self.inputs):
            batches[position] = owned(batches[position], source.element)
        constants = [constant[0] for constant in self._constants]
        samples = zip(*batches, strict=True)
        return objects(self._apply(list(map(np.asarray, row)), constants) for row in samples)

    def from_inputs(self, batches: list[Array], rows: Rows) -> Array:
        return self._apply(batches, self._constants)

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
        others = [
            None if each is self.base else np.asarray(each).tolist() for each in self._operands
        ]
        return self.base.meaning().after((self._function, others))

    def unpadded(self) -> Lazy | None:
        if len(self.shape) == 1:
            return None
        inputs = []
        for source in self.inputs:
            inner = source.unpadded()
            if inner is None and source.padding:
                return None
            inputs.append(inner or source)
        return self._over(inputs) if any(source.is_ragged for source in inputs) else None

    def narrowed(self, rows: Rows) -> Lazy:
        inputs = [source.narrowed(rows) for source in self.inputs]
        if inputs == list(self.inputs):
            return self
        return self._over(inputs) or self

    def mask(self) -> Lazy:
        return self.base.mask()

    def _over(self, inputs: list[Lazy]) -> Elementwise | None:
        """The same function of less padded inputs; None if the other operands do not fit those."""
        cut = [new for new, old in zip(inputs, self.inputs, strict=True) if new is not old]
        widest = max(cut, key=lambda source: source.shapes().prod(axis=1).max())
        if not all(fits_samples(each, widest) for each in [*inputs, *self._constants]):
            return None
        return Elementwise(self._function, self._arranged(inputs, self._constants))

    def _arranged(self, inputs: Iterable[Any], constants: Iterable[Array]) -> list[Any]:
        """The operands, with these in the places of the lazy arrays and of the constants."""
        inputs = iter(inputs)
        constants = iter(constants)
        operands = []
        for operand in self._operands:
            if isinstance(operand, Lazy):
                operand = next(inputs)
            elif _is_constant(operand):
                operand = next(constants)
            operands.append(operand)
        return operands

    def _apply(self, batches: list[Array], constants: list[Array]) -> Array:
        operands = self._arranged(batches, constants)
        if self._is_in_place and batches[0].flags.writeable:
            return self._function(*operands, out=batches[0])
        return np.asarray(self._function(*operands), self._result_dtype)

    def _find_dtype(self) -> np.dtype[Any]:
        """Try the function on no values, so that a refusal, as of text, comes before any batch."""
        batches = [np.empty(0, source.value_dtype) for source in self.inputs]
        constants = [np.empty(0, constant.dtype) for constant in self._constants]
        dtype = self._function(*self._arranged(batches, constants)).dtype
        has_objects = any(source.dtype == object and not source.is_ragged for source in self.inputs)
        if dtype.kind in "SU" and has_objects:  # the width of such text depends on its values
            return np.dtype(object)
        return native_dtype(dtype)


def fits_samples(operand: Lazy | Array, base: Lazy) -> bool:
    """Whether the samples of `operand` broadcast to those of `base`. A constant has one for all."""
    shapes = operand.shapes() if isinstance(operand, Lazy) else np.array([operand.shape[1:]])
    if shapes.shape[1] != base.sample_rank:
        return not shapes.size
    return bool((shapes == 1).all() or ((shapes == 1) | (shapes == base.shapes())).all())


def _is_constant(operand: Any) -> bool:
    return isinstance(operand, np.ndarray) and operand.ndim > 0


def _within(source: Source, selection: Selection) -> Selection:
    """The selection for an input that may be broadcast along some axes of the box."""
    if not selection.size or source.is_ragged:
        return selection
    return _broadcast_boxes(source.shape, selection.limited(len(source.shape) - 1))


def _under_boxes(constant: Array, selection: Selection) -> Array:
    """The part of a constant that lies under each row's box."""
    if max(constant.shape[: 1 + len(selection.size)]) == 1:
        return constant
    for_each_row = np.broadcast_to(constant, (len(selection), *constant.shape[1:]))
    return _broadcast_boxes(constant.shape, selection).crop(for_each_row)


def _broadcast_boxes(shape: tuple[int, ...], selection: Selection) -> Selection:
    is_broadcast = np.less_equal(shape[1 : 1 + len(selection.size)], 1)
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
            values = _as_texts(values)
        # A batch needs C order in the end, and before a cast its values are at their smallest.
        return values.astype(self.dtype, order="C", copy=False)


@dataclasses.dataclass(frozen=True)
class OnText:
    """A function of operands whose text is made `str` first, since HDF5's may come as bytes."""

    function: Callable[..., Array]

    def __call__(self, *operands: Any) -> Array:
        return self.function(
            *(_as_texts(each) if np.ndim(each) else as_text(each) for each in operands)
        )


def _as_texts(values: Array) -> Array:
    return objects(map(as_text, values.flat)).reshape(values.shape)
