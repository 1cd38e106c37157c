"""Padding samples to one shape, and the mask that tells values from padding."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_h5seq import arguments, machine
from keras_h5seq.array.lazy import Lazy, Padding, View
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, objects, with_trailing_axes


class Padded(View):
    """The samples of `base`, padded and cut to one shape.

    Attributes:
        sizes: The shape of each sample's real values, after any cutting.
    """

    traces_boxes = True

    def __init__(self, base: Lazy, shape: Any, value: Any) -> None:
        dtype = base.value_dtype
        if dtype.kind not in "biufcSU" or (base.sample_rank == 0 and not base.is_ragged):
            raise TypeError(
                f"pad() needs rows that are arrays of numbers or symbols, but {base.label} has "
                f"rows of shape {base.shape[1:]} and type {dtype}. For text see encode(), for "
                "pictures images()."
            )
        shapes = base.shapes()
        target = _target_shape(shape, shapes.max(axis=0).tolist(), base.label)
        self._value = _fill_value(value, dtype, base.label)
        super().__init__(base, target, self._value)
        self.shape = (base.shape[0], *target)
        self.dtype = dtype
        self.sizes = np.minimum(shapes, target)
        is_padded = (self.sizes != target).any(axis=0)
        differs = (shapes != shapes[0]).any(axis=0)
        self._varying_axes = np.flatnonzero(is_padded | differs).tolist() or [0]
        self._differs_only_in_length = bool((shapes[:, 1:] == target[1:]).all())

    @property
    def label(self) -> str:
        return f"{super().label}, padded to {self.shape[1:]}"

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        if len(selection) * self.row_bytes > BLOCK_BYTES and not selection.size:
            require_room(self, len(selection))
        values = np.full(selection.shape_from(self.shape), self._value, self.dtype)
        if selection.size:
            for item, asked in self._real_parts(selection):
                values[item][tuple(map(slice, asked.size))] = self.base.read(asked, context)[0]
            return values
        samples = self.base.read(selection, context)
        sizes = self.sizes[selection.rows].tolist()
        if self._differs_only_in_length:
            for value, sample, (length, *_) in zip(values, samples, sizes, strict=True):
                value[:length] = sample[:length]
        else:
            for value, sample, size in zip(values, samples, sizes, strict=True):
                box = tuple(map(slice, size))
                value[box] = sample[box]
        return values

    def translate(self, selection: Selection) -> SourceReads:
        if not selection.size:
            return [(self.base, selection)]
        return [(self.base, asked) for _, asked in self._real_parts(selection)]

    @property
    def padding(self) -> Padding:
        if (self.sizes != self.shape[1:]).any():
            return Padding.VALUES
        return self.base.padding

    def unpadded(self) -> Lazy:
        return _Truncated(self)

    def narrowed(self, rows: Rows) -> Padded:
        narrow = copy.copy(self)
        # An axis of no length would leave Keras nothing to work on.
        target = np.maximum(1, self.sizes[rows].max(axis=0)).tolist()
        narrow.shape = (self.shape[0], *np.minimum(target, self.shape[1:]).tolist())
        return narrow

    def mask(self) -> Lazy:
        return _Mask(self, self._varying_axes)

    def _real_parts(self, selection: Selection) -> Iterator[tuple[int, Selection]]:
        """Each box that holds more than padding: its position, and the part that is stored."""
        selection = selection.by_row()
        box_shape = selection.shape_from(self.shape)[1:]
        corners = selection.corners_over(len(box_shape))
        sizes = np.minimum(self.sizes[selection.starts] - corners, box_shape)
        for item in np.flatnonzero((sizes > 0).all(axis=1)).tolist():
            one = slice(item, item + 1)
            size = tuple(sizes[item].tolist())
            yield item, Selection(selection.starts[one], 1, corners[one], size)


def require_room(padded: Padded, count: int) -> None:
    """Raise if a batch of `count` padded rows would not fit in memory."""
    nbytes = count * padded.row_bytes
    if nbytes <= machine.memory_limit():
        return
    largest = int(padded.sizes.prod(axis=1).argmax())
    machine.require_memory(
        nbytes,
        f"A batch of {count:,} rows padded to {padded.shape[1:]}, where the largest sample is "
        f"{padded.locate(largest)},",
        "Pass a smaller shape to pad(), which cuts, or lower `batch_size`.",
    )


class _Mask(View):
    """True on the real values of a padded array, over some axes of its samples."""

    base: Padded

    def __init__(self, padded: Padded, axes: list[int]) -> None:
        super().__init__(padded)
        self._axes = axes
        self.inputs = ()
        self.shape = (padded.shape[0], *(padded.shape[1 + axis] for axis in axes))
        self.dtype = np.dtype(bool)

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        sizes = self.base.sizes[rows]
        mask = np.ones((len(rows), *self.shape[1:]), bool)
        positions_by_axis = np.indices(self.shape[1:], sparse=True)
        for positions, axis in zip(positions_by_axis, self._axes, strict=True):
            mask &= positions < with_trailing_axes(sizes[:, axis], mask.ndim)
        return mask

    @property
    def padding(self) -> Padding:
        return min(self.base.padding, Padding.AXES)

    def narrowed(self, rows: Rows) -> Lazy:
        return _Mask(self.base.narrowed(rows), self._axes)


class _Truncated(View):
    """The samples of a padded array without their padding, but still cut to its shape."""

    traces_boxes = True

    def __init__(self, padded: Padded) -> None:
        super().__init__(padded.base, padded.shape)
        self._sizes = padded.sizes
        self.shape = padded.shape[:1]
        self.dtype = np.dtype(object)
        self.element = padded.dtype
        self.rank = padded.sample_rank

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        samples = self.base.read(Selection(rows), context)
        boxes = [tuple(map(slice, size)) for size in self._sizes[rows].tolist()]
        return objects(
            np.array(sample[box], self.element) for sample, box in zip(samples, boxes, strict=True)
        )

    def shapes(self) -> Rows:
        return self._sizes


def _target_shape(shape: Any, largest: list[int], label: str) -> tuple[int, ...]:
    """The padded shape of a sample: `shape`, with the largest length wherever that gives none."""
    if shape is None:
        given = []
    elif isinstance(shape, tuple | list | np.ndarray):
        given = list(shape)
    else:
        given = [shape]
    if len(given) > len(largest):
        noun = "axis" if len(largest) == 1 else "axes"
        raise ValueError(
            f"`shape` is that of one sample, and those of {label} have {len(largest)} {noun}, but "
            f"got {shape!r}."
        )
    lengths = list(largest)
    for axis, length in enumerate(given):
        if length is not None:
            lengths[axis] = arguments.integer("shape", length, minimum=1)
    target = tuple(lengths)
    if math.prod(target) >= 2**60:
        raise ValueError(f"A sample of {label} padded to {target} is more than any memory holds.")
    return target


def _fill_value(value: Any, dtype: np.dtype[Any], label: str) -> Any:
    """`value` as `dtype` holds it. Raises if it cannot."""
    given = np.asarray(value)
    if dtype.kind in "SU":  # the default, 0, stands for the empty string
        symbol = np.array(value or "").astype(dtype.kind)
        if isinstance(value or "", str | bytes) and symbol.itemsize <= dtype.itemsize:
            return symbol.item()
    elif given.ndim == 0 and given.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            stored = given.astype(dtype)
        if dtype.kind in "fc" or stored == given:
            return stored.item()
    raise ValueError(
        f"`value` must be a number or a symbol that fits the {dtype} of {label}, but got {value!r}."
    )
