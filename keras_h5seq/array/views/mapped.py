"""A function of whole rows: the user's own, or a reshape."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.array.lazy import Lazy, Padding, RegionsBeneath, View
from keras_h5seq.array.regions import Regions
from keras_h5seq.array.views.lining_up import require_lined_up
from keras_h5seq.array.views.probing import keeps_places
from keras_h5seq.opening.meaning import Meaning
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import owned
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, native_dtype, objects

# A function is first tried on so many rows together, or ragged ones; and on so many of them alone.
_TRIAL_ROWS = 64
_RAGGED_TRIAL_ROWS = 4
_TRIED_ALONE = 4


class Mapped(View):
    """`function(*rows of inputs)` on batches. A ragged sample comes as a batch of one."""

    inputs: Sequence[Lazy]
    runs_user_code = True

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Lazy]) -> None:
        if not callable(function):
            raise TypeError(f"map() needs a function, but got {function!r:.80}.")
        require_lined_up([(f"array {n} of map()", source) for n, source in enumerate(inputs)])
        super().__init__(inputs[0])
        self.inputs = self.made_from = tuple(inputs)
        self._function = function
        self._keeps_places: dict[tuple[int, int], bool] = {}
        self.cache_config = self.cache_config.for_this_run()
        ragged_inputs = [source for source in inputs if source.is_ragged]
        self._is_by_sample = bool(ragged_inputs)
        if ragged_inputs:
            results, gives_ragged = self._try_by_sample(ragged_inputs[0])
        else:
            results = [self._try_on_batch()]
            gives_ragged = False

        dtype = np.result_type(*(result.dtype for result in results))
        if dtype.kind in "SU":  # the width of text shows only in all of it
            dtype = np.dtype(object)
        dtype = native_dtype(dtype)
        if gives_ragged:
            self.shape = self.shape[:1]
            self.dtype = np.dtype(object)
            self.element = dtype
            self.rank = results[0].ndim - 1
        else:
            self.shape = (self.shape[0], *results[0].shape[1:])
            self.dtype = dtype

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        if not self._is_by_sample:
            return self._validate(self._call(self._batches(rows, context)), rows[0])
        results = list(map(self._validate, self._call_by_sample(rows, context), rows))
        if self.is_ragged:
            return objects(result[0] for result in results)
        return np.concatenate(results)

    def shapes(self) -> Rows:
        return self._shapes

    @cached_property
    def _shapes(self) -> Rows:
        return super().shapes()

    def boxes_in_place(self, regions: Regions) -> RegionsBeneath | None:
        """Boxes are scaled as the samples are. An input of one value a row is left out."""
        if any(source.is_ragged for source in (self, *self.inputs)):
            regions = regions.by_row()
        shapes = self.shapes()[regions.starts]
        axes = regions.cut_axes(shapes)
        beneath = []
        for number, source in enumerate(self.inputs):
            source_shapes = source.shapes()[regions.starts]
            if axes and source_shapes.prod(axis=1).max() == 1:  # such as a factor for each sample
                continue
            if not all(self._keeps_places_on(number, axis) for axis in axes):
                return None
            boxes = regions.without_boxes().with_box_rank(max(axes, default=-1) + 1)
            scales = source_shapes[:, axes] / shapes[:, axes]
            highs = np.minimum(regions.highs[:, axes], shapes[:, axes])
            boxes.lows[:, axes] = np.round(regions.lows[:, axes] * scales)
            boxes.highs[:, axes] = np.maximum(np.round(highs * scales), boxes.lows[:, axes] + 1)
            beneath.append((source, boxes))
        return beneath

    def _keeps_places_on(self, number: int, axis: int) -> bool:
        """Whether the first sample of an input keeps its places along one of its axes."""
        if axis >= self.inputs[number].sample_rank:
            return False
        if (number, axis) not in self._keeps_places:
            batches = self._batches(np.zeros(1, np.int64))
            batches = [np.stack(list(batch)) for batch in batches]  # ragged ones become dense

            def result_for(batch: Array) -> Array:
                arguments = [other.copy() for other in batches]
                arguments[number] = batch
                return self._call(arguments)

            self._keeps_places[number, axis] = keeps_places(result_for, batches[number], 1 + axis)
        return self._keeps_places[number, axis]

    @property
    def padding(self) -> Padding:
        if self._effect_on_padding == "removes":
            return Padding.NONE
        return super().padding

    def unpadded(self) -> Lazy | None:
        if self._effect_on_padding != "keeps":
            return None
        inputs = [source.unpadded() if source.padding else source for source in self.inputs]
        if not all(inputs):
            return None
        return Mapped(self._function, [source for source in inputs if source])

    def narrowed(self, rows: Rows) -> Lazy:
        if self._effect_on_padding != "keeps":
            return self
        return self._with_narrowed_inputs(rows)

    def mask(self) -> Lazy:
        if self._effect_on_padding != "keeps":
            return super().mask()
        return next(source for source in self.inputs if source.padding).mask()

    @cached_property
    def _effect_on_padding(self) -> Literal["keeps", "removes", "unknown"]:
        """What the function does with padding, going by its results with and without that.

        It keeps the padding if the real part of its result is the same both ways, as with `log1p`.
        It removes it if the result has one shape both ways, as with a sum over the padded axis.
        """
        padded = [source for source in self.inputs if source.padding]
        if not padded or self._is_by_sample:
            return "unknown"
        rows = np.linspace(0, self.shape[0] - 1, _TRIED_ALONE).astype(np.int64)
        if unpadded := padded[0].unpadded():
            sizes = unpadded.shapes().prod(axis=1)
            rows = np.append(rows, np.where(sizes > 0, sizes, sizes.max()).argmin())
        effects = set()
        for row in np.unique(rows)[:, None]:
            narrowed = [source.narrowed(row).shape != source.shape for source in padded]
            if any(narrowed):
                effects.add(self._effect_on_padding_of(row) if all(narrowed) else "unknown")
        return effects.pop() if len(effects) == 1 else "unknown"

    def _effect_on_padding_of(self, row: Rows) -> Literal["keeps", "removes", "unknown"]:
        whole = self[row]
        # The function may count on the padded shape, and then raise anything.
        with contextlib.suppress(Exception):
            narrow = self._with_narrowed_inputs(row)[row]
            if narrow.shape == whole.shape:
                return "removes"
            if _is_close(narrow, whole[tuple(map(slice, narrow.shape))]):
                return "keeps"
        return "unknown"

    def _with_narrowed_inputs(self, rows: Rows) -> Mapped:
        narrow = copy.copy(self)
        vars(narrow).pop("_shapes", None)
        narrow.inputs = narrow.made_from = tuple(source.narrowed(rows) for source in self.inputs)
        narrow.shape = (self.shape[0], *narrow._call(narrow._batches(rows[:1])).shape[1:])
        return narrow

    def _batches(self, rows: Rows, context: BatchContext | None = None) -> list[Array]:
        selection = Selection(rows)
        return [owned(source.read(selection, context), source.element) for source in self.inputs]

    def _call_by_sample(self, rows: Rows, context: BatchContext | None = None) -> list[Array]:
        """The function's result for each row, as a batch of one."""
        batches = self._batches(rows, context)
        results = []
        for position in range(len(rows)):
            arguments = []
            for batch, source in zip(batches, self.inputs, strict=True):
                if source.is_ragged:
                    arguments.append(batch[position][None])
                else:
                    arguments.append(batch[position : position + 1])
            results.append(self._call(arguments))
        return results

    def _call(self, batches: list[Array]) -> Array:
        result = np.asarray(self._function(*batches))
        if result.shape[:1] != batches[0].shape[:1]:
            raise ValueError(
                f"map() gives its function a batch, and needs a row for each of its rows, but for "
                f"{batches[0].shape} of {self.label} it gave {result.shape}. Keep axis 0."
            )
        return result

    def _validate(self, result: Array, first_row: int) -> Array:
        """`result` in this array's type. Raises if it is unlike the result for the first rows."""
        if self.is_ragged:
            has_our_shape = result.ndim - 1 == self.rank
        else:
            has_our_shape = result.shape[1:] == self.shape[1:]
        if not has_our_shape or not np.can_cast(result.dtype, self.value_dtype):
            raise ValueError(
                f"The function of map() gave {result.dtype} {result.shape[1:]} for "
                f"{self.locate(int(first_row))}, but {self.value_dtype} {self.shape[1:]} for the "
                "first rows. Have it give one type and shape throughout."
            )
        # Batches are changed in place later on, and a user's function may have kept its result.
        return result.astype(self.value_dtype, copy=self.runs_user_code)

    def _try_on_batch(self) -> Array:
        """The result for the first rows. Raises if a row's result depends on the other rows."""
        row_bytes = max(1, sum(source.row_bytes for source in self.inputs))
        count = min(self.shape[0], _TRIAL_ROWS, max(2, BLOCK_BYTES // row_bytes))
        batches = self._batches(np.arange(count))
        together = self._call([batch.copy() for batch in batches])
        for row in np.unique(np.linspace(0, count - 1, _TRIED_ALONE).astype(int)).tolist():
            alone = self._call([batch[row : row + 1].copy() for batch in batches])
            if not _is_close(alone[0], together[row]):
                raise ValueError(
                    f"The function of map() gives {self.locate(row)} another result alone than "
                    "among other rows, so it would depend on the shuffle. Treat each row on its "
                    "own, as with axis=1; take statistics from stats(), and random draws in "
                    "`preprocess`."
                )
        return together

    def _try_by_sample(self, ragged: Lazy) -> tuple[list[Array], bool]:
        """The results for the first samples and the most extreme, and whether they are ragged."""
        shapes = ragged.shapes()
        first_rows = np.arange(min(len(shapes), _RAGGED_TRIAL_ROWS))
        rows = np.unique([*first_rows, *shapes.argmin(axis=0), *shapes.argmax(axis=0)])
        results = self._call_by_sample(rows)
        result_shapes = {result.shape[1:] for result in results}
        input_shapes = set(map(tuple, shapes[rows].tolist()))
        return results, len(result_shapes) > 1 or result_shapes == input_shapes


def _is_close(one: Any, other: Any) -> bool:
    """Equal but for rounding, which in a matrix product differs between a row and a batch."""
    one = np.asarray(one)
    other = np.asarray(other)
    if one.shape != other.shape or one.dtype.kind not in "fc":
        return bool(np.array_equal(one, other))
    tolerance = np.finfo(one.dtype).eps ** 0.5
    scale = np.abs(other[np.isfinite(other)]).max(initial=0)
    return bool(np.allclose(one, other, tolerance, tolerance * scale, equal_nan=True))


@dataclasses.dataclass(frozen=True)
class _Reshape:
    """Reshapes a batch. Its first `kept_axes` keep their lengths, which buckets may shorten."""

    kept_axes: int
    rest: tuple[int, ...]

    def __call__(self, values: Array) -> Array:
        return values.reshape(*values.shape[: self.kept_axes], *self.rest)


class _Reshaped(Mapped):
    runs_user_code = False

    def meaning(self) -> Meaning:
        return self.base.meaning().without_axes()


def reshaped(base: Lazy, given: Sequence[Any]) -> Lazy:
    """A lazy `base.reshape(given)`, which must keep the number of samples."""
    shape = [arguments.integer("shape", length, minimum=-1) for length in given]
    if base.is_ragged:
        raise TypeError(f"The samples of {base.label} differ in shape. Call pad() first, or map().")
    size = math.prod(base.shape)
    known_size = math.prod(length for length in shape if length != -1)
    if shape.count(-1) == 1 and known_size:
        shape[shape.index(-1)] = size // known_size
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
    are_kept = map(operator.eq, shape, base.shape)
    kept_axes = sum(itertools.takewhile(bool, are_kept))
    return _Reshaped(_Reshape(kept_axes, tuple(shape[kept_axes:])), [base])
