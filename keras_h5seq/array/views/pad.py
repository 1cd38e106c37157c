"""Padding samples to one shape, and the mask that tells values from padding."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_h5seq import arguments, machine
from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, objects


class Padded(View):
    """`sizes` holds each sample's shape, cut to the padded one."""

    def __init__(self, base: Lazy, shape: Any, value: Any) -> None:
        dtype = base.dtype if base.element is None else base.element
        if dtype.kind not in "biufcSU" or (base.element is None and len(base.shape) == 1):
            raise TypeError(
                f"pad() needs rows that are arrays of numbers or symbols, but {base.label} has "
                f"rows of shape {base.shape[1:]} and type {dtype}. For text see encode(), for "
                "pictures images()."
            )
        shapes = base.shapes()
        target = _target(shape, shapes.max(axis=0).tolist(), base.label)
        self._value = _fitted(value, dtype, base.label)
        super().__init__(base, target, self._value)
        self.shape = (base.shape[0], *target)
        self.dtype = dtype
        self.sizes = np.minimum(shapes, target)
        self._varying = np.flatnonzero(
            (self.sizes != target).any(axis=0) | (shapes != shapes[0]).any(axis=0)
        ).tolist() or [0]
        self._differs_by_length = bool((shapes[:, 1:] == target[1:]).all())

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
        samples, sizes = self.base.read(selection, context), self.sizes[selection.rows].tolist()
        if self._differs_by_length:
            for value, sample, (length, *_) in zip(values, samples, sizes, strict=True):
                value[:length] = sample[:length]
        else:
            for value, sample, size in zip(values, samples, sizes, strict=True):
                box = tuple(map(slice, size))
                value[box] = sample[box]
        return values

    def translate(self, selection: Selection) -> SourceReads:
        parts = (
            [asked for _, asked in self._real_parts(selection)] if selection.size else [selection]
        )
        return [(self.base, asked) for asked in parts]

    def unpadded(self) -> Lazy:
        return _Truncated(self)

    def narrowed(self, rows: Rows) -> Padded:
        narrow = copy.copy(self)
        # An axis of no length would leave Keras nothing to work on.
        target = np.maximum(1, self.sizes[rows].max(axis=0)).tolist()
        narrow.shape = (self.shape[0], *np.minimum(target, self.shape[1:]).tolist())
        return narrow

    def mask(self) -> Lazy:
        return _Mask(self, self._varying)

    def _real_parts(self, selection: Selection) -> Iterator[tuple[int, Selection]]:
        """Each box that holds more than padding: its position, and the part that is stored."""
        selection, extent = selection.by_row(), selection.shape_from(self.shape)[1:]
        corners = np.zeros((len(selection.starts), len(extent)), np.int64)
        corners[:, : len(selection.size)] = selection.corners
        sizes = np.minimum(self.sizes[selection.starts] - corners, extent)
        for item in np.flatnonzero((sizes > 0).all(axis=1)).tolist():
            one = slice(item, item + 1)
            yield (
                item,
                Selection(selection.starts[one], 1, corners[one], tuple(sizes[item].tolist())),
            )


def require_room(padded: Padded, count: int) -> None:
    largest = (
        int(padded.sizes.prod(axis=1).argmax())
        if count * padded.row_bytes > machine.memory_limit()
        else 0
    )
    machine.require_memory(
        count * padded.row_bytes,
        f"A batch of {count:,} rows padded to {padded.shape[1:]}, where the largest sample is "
        f"{padded.locate(largest)},",
        "Pass a smaller shape to pad(), which cuts, or lower `batch_size`.",
    )


class _Mask(View):
    base: Padded

    def __init__(self, padded: Padded, axes: list[int]) -> None:
        super().__init__(padded)
        self._axes, self.dtype, self.inputs = axes, np.dtype(bool), ()
        self.shape = (padded.shape[0], *(padded.shape[1 + axis] for axis in axes))

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        sizes, mask = self.base.sizes[rows], np.ones((len(rows), *self.shape[1:]), bool)
        for places, axis in zip(np.ix_(*map(np.arange, self.shape[1:])), self._axes, strict=True):
            mask &= places < sizes[:, axis].reshape(-1, *[1] * len(self._axes))
        return mask

    def narrowed(self, rows: Rows) -> Lazy:
        return _Mask(self.base.narrowed(rows), self._axes)


class _Truncated(View):
    def __init__(self, padded: Padded) -> None:
        super().__init__(padded.base, padded.shape)
        self._sizes, self.element, self.rank = padded.sizes, padded.dtype, len(padded.shape) - 1
        self.shape, self.dtype = padded.shape[:1], np.dtype(object)

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        pairs = zip(
            self.base.read(Selection(rows), context), self._sizes[rows].tolist(), strict=True
        )
        return objects(
            np.array(sample[tuple(map(slice, size))], self.element) for sample, size in pairs
        )

    def shapes(self) -> Rows:
        return self._sizes


def _target(shape: Any, largest: list[int], label: str) -> tuple[int, ...]:
    given = (
        []
        if shape is None
        else list(shape)
        if isinstance(shape, tuple | list | np.ndarray)
        else [shape]
    )
    if len(given) > len(largest):
        raise ValueError(
            f"`shape` is that of one sample, and those of {label} have {len(largest)} "
            f"ax{'i' if len(largest) == 1 else 'e'}s, but got {shape!r}."
        )
    given += [None] * (len(largest) - len(given))
    target = tuple(
        own if size is None else arguments.integer("shape", size, 1)
        for size, own in zip(given, largest, strict=True)
    )
    if math.prod(target) >= 2**60:
        raise ValueError(f"A sample of {label} padded to {target} is more than any memory holds.")
    return target


def _fitted(value: Any, dtype: np.dtype[Any], label: str) -> Any:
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
