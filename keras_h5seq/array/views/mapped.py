"""A function of whole rows: the user's own, or a reshape."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.array.pairing import require_lined_up
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import owned
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, objects

_TRIAL_ROWS, _RAGGED_TRIAL_ROWS, _TRIED_ALONE = 64, 4, 4


class Mapped(View):
    """`function(*rows of inputs)` on batches. A ragged sample comes as a batch of one."""

    inputs: Sequence[Lazy]
    runs_user_code = True

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Lazy]) -> None:
        if not callable(function):
            raise TypeError(f"map() needs a function, but got {function!r:.80}.")
        require_lined_up([(f"array {n} of map()", each) for n, each in enumerate(inputs)])
        super().__init__(inputs[0])
        self.inputs, self._function = tuple(inputs), function
        self.cache_config = self.cache_config.for_this_run()
        ragged = next((each for each in inputs if each.element is not None), None)
        self._is_by_sample = ragged is not None
        results, is_ragged = self._trial_by_sample(ragged) if ragged else (self._trial(), False)
        dtype = np.result_type(*(each.dtype for each in results))
        # The width of text shows only in all of it.
        self._result = np.dtype(object) if dtype.kind in "SU" else dtype.newbyteorder("=")
        self.shape = (self.shape[0], *(() if is_ragged else results[0].shape[1:]))
        self.dtype = np.dtype(object) if is_ragged else self._result
        if is_ragged:
            self.element, self.rank = self._result, results[0].ndim - 1

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        if not self._is_by_sample:
            return self._checked(self._called(self._batches(rows, context)), rows)
        samples = self._by_sample(rows, context)
        results = (self._checked(sample, rows[n : n + 1]) for n, sample in enumerate(samples))
        return (
            np.concatenate(list(results))
            if self.element is None
            else objects(e[0] for e in results)
        )

    def shapes(self) -> Rows:
        return self._shapes

    @cached_property
    def _shapes(self) -> Rows:
        return super().shapes()

    def _batches(self, rows: Rows, context: BatchContext | None = None) -> list[Array]:
        selection = Selection(rows)
        return [owned(source.read(selection, context), source.element) for source in self.inputs]

    def _by_sample(self, rows: Rows, context: BatchContext | None = None) -> list[Array]:
        pairs = list(zip(self._batches(rows, context), self.inputs, strict=True))
        return [
            self._called(
                [v[n : n + 1] if each.element is None else v[n][None] for v, each in pairs]
            )
            for n in range(len(rows))
        ]

    def _called(self, batches: list[Array]) -> Array:
        result = np.asarray(self._function(*batches))
        if result.shape[:1] != batches[0].shape[:1]:
            raise ValueError(
                f"map() gives its function a batch, and needs a row for each of its rows, but for "
                f"{batches[0].shape} of {self.label} it gave {result.shape}. Keep axis 0."
            )
        return result if result.flags.writeable else result.copy()

    def _checked(self, result: Array, rows: Rows) -> Array:
        is_alike = (
            result.shape[1:] == self.shape[1:]
            if self.element is None
            else result.ndim - 1 == self.rank
        )
        if not is_alike or not np.can_cast(result.dtype, self._result):
            raise ValueError(
                f"The function of map() gave {result.dtype} {result.shape[1:]} for "
                f"{self.locate(int(rows[0]))}, but {self._result} {self.shape[1:]} for the first "
                "rows. Have it give one type and shape throughout."
            )
        return result.astype(self._result, copy=False)

    def _trial(self) -> list[Array]:
        size = max(1, sum(each.row_bytes for each in self.inputs))
        count = min(self.shape[0], _TRIAL_ROWS, max(2, BLOCK_BYTES // size))
        batches = self._batches(np.arange(count))
        together = self._called([each.copy() for each in batches])
        for row in np.unique(np.linspace(0, count - 1, _TRIED_ALONE).astype(int)).tolist():
            alone = self._called([each[row : row + 1].copy() for each in batches])
            if not _is_close(alone[0], together[row]):
                raise ValueError(
                    f"The function of map() gives {self.locate(row)} another result alone than "
                    "among other rows, so it would depend on the shuffle. Treat each row on its "
                    "own, as with axis=1; take statistics from stats(), and random draws in "
                    "`preprocess`."
                )
        return [together]

    def _trial_by_sample(self, ragged: Lazy) -> tuple[list[Array], bool]:
        """Results for the first samples and the most extreme, and whether they are ragged."""
        shapes = ragged.shapes()
        firsts = np.arange(min(len(shapes), _RAGGED_TRIAL_ROWS))
        rows = np.unique([*firsts, *shapes.argmin(axis=0), *shapes.argmax(axis=0)])
        results = self._by_sample(rows)
        found = {each.shape[1:] for each in results}
        return results, len(found) > 1 or found == set(map(tuple, shapes[rows].tolist()))


def _is_close(one: Any, other: Any) -> bool:
    """A matrix product rounds a row alone otherwise than in a batch."""
    one, other = np.asarray(one), np.asarray(other)
    if one.shape != other.shape or one.dtype.kind not in "fc":
        return bool(np.array_equal(one, other))
    tolerance = np.finfo(one.dtype).eps ** 0.5
    scale = np.abs(other[np.isfinite(other)]).max(initial=0)
    return bool(np.allclose(one, other, tolerance, tolerance * scale, equal_nan=True))


@dataclasses.dataclass(frozen=True)
class _Reshape:
    shape: tuple[int, ...]

    def __call__(self, values: Array) -> Array:
        return values.reshape(len(values), *self.shape)


def reshaped(base: Lazy, given: Sequence[Any]) -> Lazy:
    shape, size = [arguments.integer("shape", each, -1) for each in given], math.prod(base.shape)
    if base.element is not None:
        raise TypeError(f"The samples of {base.label} differ in shape. Call pad() first, or map().")
    if shape.count(-1) == 1 and (known := -math.prod(shape)):
        shape[shape.index(-1)] = size // known
    if math.prod(shape) != size or -1 in shape:
        raise ValueError(
            f"{base.label}, of shape {base.shape}, cannot be reshaped to {tuple(given)}."
        )
    if shape[:1] != [base.shape[0]]:
        raise ValueError(
            f"reshape() keeps the {base.shape[0]:,} samples of {base.label} first, but got "
            f"{tuple(given)}. If samples lie along another axis, pass H5Array(..., axis=); to cut "
            "them up, use windows() or patches()."
        )
    result = Mapped(_Reshape(tuple(shape[1:])), [base])
    result.runs_user_code = False
    return result
