"""Casts, operators and ufuncs: functions of each value alone, so that a box needs only that box."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from keras_h5seq import buffers
from keras_h5seq.array.lazy import Lazy, RegionsBeneath, View
from keras_h5seq.array.regions import Regions
from keras_h5seq.names import as_text
from keras_h5seq.opening.meaning import Meaning
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source, SourceReads, owned
from keras_h5seq.rows import Array, Rows, native_dtype, objects, with_trailing_axes

# A constant is repeated until NumPy's inner loop has this many values, but along no huge axis.
_SHORTEST_LOOP = 256
_MOST_REPEATS = 4096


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
        self._may_be_in_place = inputs[0].shape == self.shape and not ragged
        types = (self.base.dtype, self.dtype)
        is_between_floats = all(dtype.kind == "f" for dtype in types) and types[0] != types[1]
        self._is_cast_of_floats = isinstance(function, Cast) and is_between_floats

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        if self._is_cast_of_floats:
            return self.base.read_as(self.dtype, selection, context)
        return self.read_as(self._result_dtype, selection, context)

    def read_as(
        self, floats: np.dtype[Any], selection: Selection, context: BatchContext | None
    ) -> Array:
        batches = [source.read(_within(source, selection), context) for source in self.inputs]
        if selection.size:
            rank = max(batch.ndim for batch in batches)
            batches = [with_trailing_axes(batch, rank) for batch in batches]
            constants = [_under_boxes(constant, selection) for constant in self._constants]
            return self._apply(batches, constants, floats)
        if not self.is_ragged:
            return self._apply(batches, self._wide_constants, floats)
        for position, source in enumerate(self.inputs):
            batches[position] = owned(batches[position], source.element)
        constants = [constant[0] for constant in self._constants]
        samples = zip(*batches, strict=True)
        rows = (list(map(np.asarray, row)) for row in samples)
        return objects(self._apply(row, constants, floats) for row in rows)

    def from_inputs(self, batches: list[Array], rows: Rows) -> Array:
        return self._apply(batches, self._wide_constants, self._result_dtype)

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

    def _apply(self, batches: list[Array], constants: list[Array], dtype: np.dtype[Any]) -> Array:
        """The function's result, cast to `dtype`."""
        operands = self._arranged(batches, constants)
        if (out := self._out_for(batches, constants, dtype)) is not None:
            # With `out`, a ufunc computes in its usual type, and casts a few values at a time. So
            # `images / 255` becomes float32 with the same bits, and is never float64 as a whole.
            if dtype == np.float32 and self._is_exact_in_float32:
                return self._function(*operands, out=out, dtype=dtype)
            return self._function(*operands, out=out)
        result = np.asarray(self._function(*operands), self._result_dtype)
        return result if result.dtype == dtype else buffers.converted(result, dtype)

    @cached_property
    def _wide_constants(self) -> list[Array]:
        return [_widened(constant, self.shape) for constant in self._constants]

    @cached_property
    def _is_exact_in_float32(self) -> bool:
        """Whether float32 arithmetic gives the bits of the float64 result, rounded to float32.

        It does for one of the four basic operations on values that float32 holds exactly, since
        float64 has over twice its digits. `images / 255` then takes a third of the time.
        """
        is_basic = self._function in (np.add, np.subtract, np.multiply, np.divide)
        return is_basic and self.dtype == np.float64 and all(map(_fits_float32, self._operands))

    def _out_for(
        self, batches: list[Array], constants: list[Array], dtype: np.dtype[Any]
    ) -> Array | None:
        """The array that a ufunc should fill; None to let the function make its own."""
        first = batches[0]
        if not isinstance(self._function, np.ufunc):
            return None
        if self._may_be_in_place and first.dtype == dtype and first.flags.writeable:
            return first
        if dtype.kind not in "biufc" or first.size * dtype.itemsize < buffers.SMALLEST_REUSED:
            return None
        shape = np.broadcast_shapes(*(array.shape for array in batches + constants))
        return buffers.empty(shape, dtype)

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


def _widened(constant: Array, shape: tuple[int, ...]) -> Array:
    """A constant for each channel, repeated along the axes before the channels.

    NumPy starts a new loop wherever a constant repeats. With a loop for each pixel, `images - mean`
    took five times as long.
    """
    wide_shape = list(constant.shape)
    for axis in reversed(range(1, len(shape) - 1)):
        if 1 < math.prod(wide_shape[axis + 1 :]) < _SHORTEST_LOOP and shape[axis] <= _MOST_REPEATS:
            wide_shape[axis] = shape[axis]
    return np.ascontiguousarray(np.broadcast_to(constant, wide_shape))


def _fits_float32(operand: Any) -> bool:
    if isinstance(operand, Lazy):
        return bool(np.can_cast(operand.dtype, np.float32))
    values = np.asarray(operand, np.float64)
    with np.errstate(over="ignore"):
        return bool((values.astype(np.float32).astype(np.float64) == values).all())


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
        if values.dtype == self.dtype and values.flags.c_contiguous:
            return values
        return buffers.converted(values, self.dtype)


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
