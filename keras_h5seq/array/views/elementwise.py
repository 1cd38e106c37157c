"""Casts and operators: functions of each value on its own, so that a box needs only that box."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.array.pairing import require_lined_up
from keras_h5seq.names import as_text
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads, owned
from keras_h5seq.rows import Array, Rows, objects


class Elementwise(View):
    """`function` of the same values of `inputs`, which broadcast within a sample as in NumPy."""

    def __init__(self, function: Callable[..., Array], inputs: Sequence[Lazy]) -> None:
        ragged = [each for each in inputs if each.element is not None]
        # The result takes its sample shapes, its padding and its files from one input.
        super().__init__(ragged[0] if ragged else max(inputs, key=lambda e: np.prod(e.shape[1:])))
        self.inputs, self._lazies, self._function = tuple(inputs), tuple(inputs), function
        self.catalog = self.catalog or inputs[0].catalog
        self.cache_config = self.cache_config.for_this_run()
        # An operator's own refusal, such as of text, comes now and not with the first batch.
        empty = function(
            *(np.empty(0, e.dtype if e.element is None else e.element) for e in inputs)
        )
        is_sized_by_values = empty.dtype.kind in "SU" and any(
            e.dtype == object and e.element is None for e in inputs
        )
        self._result = np.dtype(object) if is_sized_by_values else empty.dtype.newbyteorder("=")
        if ragged:
            self.element, self.rank = self._result, self.base.rank
        else:
            self.shape, self.dtype = np.broadcast_shapes(*(e.shape for e in inputs)), self._result

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        values = [source.read(_within(source, selection), context) for source in self._lazies]
        if self.element is None or selection.size:
            rank = max(each.ndim for each in values)
            values = [each.reshape(each.shape + (1,) * (rank - each.ndim)) for each in values]
            return self._function(*values).astype(self._result, copy=False)
        samples = (
            owned(each, source.element) for each, source in zip(values, self.inputs, strict=True)
        )
        return objects(
            self._function(*map(np.asarray, row)).astype(self._result, copy=False)
            for row in zip(*samples, strict=True)
        )

    def translate(self, selection: Selection) -> SourceReads:
        return [(each, _within(each, selection)) for each in self.inputs]

    def shapes(self) -> Rows:
        return super().shapes() if self.element is None else self.base.shapes()

    def unpadded(self) -> Lazy | None:
        inner = [each.unpadded() if len(each.shape) > 1 else each for each in self._lazies]
        is_padded = len(self.shape) > 1 and all(each is not None for each in inner)
        return Elementwise(self._function, [e for e in inner if e]) if is_padded else None

    def narrowed(self, rows: Rows) -> Lazy:
        inner = [each.narrowed(rows) for each in self._lazies]
        if inner == list(self._lazies) or len({each.shape for each in inner}) > 1:
            return self
        return Elementwise(self._function, inner)

    def mask(self) -> Lazy:
        return self.base.mask()


def _within(source: Any, selection: Selection) -> Selection:
    """The selection for an input that may be broadcast along some axes of the box."""
    if not selection.size or source.element is not None:
        return selection
    selection = selection.limited(len(source.shape) - 1)
    is_own = np.greater(source.shape[1 : 1 + len(selection.size)], 1)
    if is_own.all():
        return selection
    size = tuple(np.where(is_own, selection.size, 1).tolist())
    return Selection(selection.starts, selection.lengths, selection.corners * is_own, size)


@dataclasses.dataclass(frozen=True)
class Cast:
    dtype: Any

    def __call__(self, values: Array) -> Array:
        # In C order, which a batch needs in the end: now its values are at their smallest.
        return values.astype(self.dtype, order="C", copy=False)


@dataclasses.dataclass(frozen=True)
class _WithScalar:
    ufunc: np.ufunc
    scalar: Any
    is_reflected: bool

    def __call__(self, values: Array) -> Array:
        scalar = self.scalar
        if isinstance(scalar, str | bytes):  # HDF5's text may come as either
            scalar = as_text(scalar)
            values = objects(map(as_text, values.flat)).reshape(values.shape)
        operands = (scalar, values) if self.is_reflected else (values, scalar)
        # A batch is the reader's own, and writing into it saves making another.
        is_reusable = (
            values.size > 1
            and self.ufunc(*(v[:0] if v is values else v for v in operands)).dtype == values.dtype
        )
        result: Array = self.ufunc(*operands, out=values if is_reusable else None)
        return result


def operated(ufunc: np.ufunc, base: Lazy, other: Any, is_reflected: bool = False) -> Lazy | None:
    """None unless `other` is a scalar or another lazy array."""
    if isinstance(other, numbers.Number | np.generic | str | bytes):
        return Elementwise(_WithScalar(ufunc, other, is_reflected), [base])
    if not isinstance(other, Lazy):
        return None
    require_lined_up([("the left operand", base), ("the right operand", other)])
    ranks = {len(e.shape) for e in (base, other) if e.element is None}
    if len(ranks) > 1:  # NumPy would pair the sample axis of one with a later axis of the other
        raise ValueError(
            f"Operands must have as many axes, so that their samples pair up, but {base.label} has "
            f"shape {base.shape} and {other.label} has {other.shape}. Add axes of length 1 with "
            "reshape()."
        )
    if (
        base.element is not None
        and other.element is not None
        and not np.array_equal(base.shapes(), other.shapes())
    ):
        raise ValueError(
            f"The samples of {base.label} and {other.label} differ in shape. Call pad() first."
        )
    return Elementwise(ufunc, [base, other])
