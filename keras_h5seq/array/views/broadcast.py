"""Operators with a list or a tuple, which is the same for every sample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.opening.meaning import Meaning
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads
from keras_h5seq.rows import Array, Rows, native_dtype, objects


class Broadcast(View):
    """`ufunc(sample, operand)` for each sample of `base`, or `ufunc(operand, sample)` if reflected.

    `operand` has as many axes as a sample. Each has the sample's length, or length 1.
    """

    traces_boxes = True

    def __init__(self, ufunc: np.ufunc, base: Lazy, operand: Array, is_reflected: bool) -> None:
        super().__init__(base)
        self.cache_config = self.cache_config.for_this_run()
        self._ufunc = ufunc
        self._operand = operand
        self._is_reflected = is_reflected
        trial = self._apply(np.empty(0, base.value_dtype), np.empty(0, operand.dtype))
        if base.is_ragged:
            self.element = native_dtype(trial.dtype)
            self.rank = base.rank
        else:
            self.dtype = native_dtype(trial.dtype)

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        values = self.base.read(selection, context)
        if self.is_ragged and not selection.size:
            return objects(self._apply(sample, self._operand) for sample in values)
        return self._apply(values, self._operand_in(selection))

    def translate(self, selection: Selection) -> SourceReads:
        return [(self.base, selection)]

    def shapes(self) -> Rows:
        return self.base.shapes()

    def meaning(self) -> Meaning:
        return self.base.meaning().after((self._ufunc, self._operand.tolist(), self._is_reflected))

    def unpadded(self) -> Lazy | None:
        inner = self.base.unpadded()
        if inner is None:
            return None
        return self._on(inner)

    def narrowed(self, rows: Rows) -> Lazy:
        inner = self.base.narrowed(rows)
        if inner is self.base:
            return self
        return self._on(inner) or self

    def mask(self) -> Lazy:
        return self.base.mask()

    def _on(self, base: Lazy) -> Broadcast | None:
        """The same operation on less padded samples; None if the operand does not fit those."""
        if not _fits(self._operand, base):
            return None
        return Broadcast(self._ufunc, base, self._operand, self._is_reflected)

    def _operand_in(self, selection: Selection) -> Array:
        """The part of the operand that lies under each row's box."""
        varies = np.greater(self._operand.shape[: len(selection.size)], 1)
        if not varies.any():
            return self._operand
        corners = np.where(varies, selection.corners, 0)
        size = np.where(varies, selection.size, 1)
        boxes = Selection(selection.starts, selection.lengths, corners, tuple(size.tolist()))
        return boxes.crop(np.broadcast_to(self._operand, (len(boxes), *self._operand.shape)))

    def _apply(self, values: Array, operand: Array) -> Array:
        operands = (operand, values) if self._is_reflected else (values, operand)
        result: Array = self._ufunc(*operands)
        return result


def with_list(
    ufunc: np.ufunc, base: Lazy, values: Sequence[Any], is_reflected: bool
) -> Broadcast | None:
    """A lazy `ufunc(base, values)`; None unless `values` holds one or more numbers."""
    if not values or not _holds_only_numbers(values):
        return None
    given = np.array(values)
    padded_shape = (1,) * (1 + base.sample_rank - given.ndim) + given.shape
    operand = given.reshape(padded_shape)[0]
    if padded_shape[0] != 1 or not _fits(operand, base):
        shape = "differing shapes" if base.is_ragged else f"shape {base.shape[1:]}"
        raise ValueError(
            f"A list must broadcast to the shape of each sample, but it has shape {given.shape}, "
            f"and the samples of {base.label} have {shape}. For a value for each row, use "
            f"array.map(np.{ufunc.__name__}, values)."
        )
    return Broadcast(ufunc, base, operand, is_reflected)


def _holds_only_numbers(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return all(map(_holds_only_numbers, values))
    return isinstance(values, int | float | complex | np.number | np.bool_ | np.ndarray)


def _fits(operand: Array, base: Lazy) -> bool:
    """Whether `operand` broadcasts to the shape of every sample of `base`."""
    if operand.ndim != base.sample_rank:
        return False
    if operand.size == 1:
        return True
    shapes = base.shapes() if base.is_ragged else np.array([base.shape[1:]])
    varies = np.not_equal(operand.shape, 1)
    return bool((shapes == operand.shape)[:, varies].all())
