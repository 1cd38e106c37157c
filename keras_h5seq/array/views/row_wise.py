"""A function of whole rows, called on each batch: one of NumPy's, or the base of `map`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from keras_h5seq.array.lazy import Lazy, Padding, RegionsBeneath, View
from keras_h5seq.array.regions import Regions
from keras_h5seq.array.views.pad import Padded
from keras_h5seq.opening.meaning import Meaning
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads, owned
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, native_dtype, objects

# What a function does with padding is tried on so many rows, and on the shortest.
_ROWS_TRIED_WITHOUT_PADDING = 4

Effect = Literal["keeps", "removes", "either", "unknown"]


class RowWise(View):
    """`function(*rows of inputs)` on batches. A ragged sample comes as a batch of one.

    Making the view reads nothing: the function is tried on made-up rows.

    Args:
        kept_axes: How many leading axes of a sample the function leaves as they are. A box on those
            is passed down, so that only it is read.
    """

    inputs: Sequence[Lazy]
    is_from_same_rows = True

    def __init__(
        self, function: Callable[..., Any], inputs: Sequence[Lazy], kept_axes: int = 0
    ) -> None:
        super().__init__(next((source for source in inputs if source.catalog), inputs[0]))
        self.inputs = self.made_from = tuple(inputs)
        self._function = function
        self.cache_config = self.cache_config.for_this_run()
        self._is_by_sample = any(source.is_ragged for source in inputs)
        while len({source.shape[: 1 + kept_axes] for source in inputs}) > 1:
            kept_axes -= 1
        self._kept_axes = 0 if self._is_by_sample else kept_axes
        result, is_ragged = self._try_function()
        if is_ragged:
            self.shape = self.shape[:1]
            self.dtype = np.dtype(object)
            self.element = native_dtype(result.dtype)
            self.rank = result.ndim - 1
        else:
            self.shape = (self.shape[0], *result.shape[1:])
            self.dtype = native_dtype(result.dtype)

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        batches = self._batches(selection.limited(self._kept_axes), context)
        values = self.from_inputs(batches, selection.rows)
        return selection.crop(values, self._kept_axes, self.is_ragged)

    def from_inputs(self, batches: list[Array], rows: Rows) -> Array:
        if not self._is_by_sample:
            return self._finish(self._call(batches), rows[0])
        results = list(map(self._finish, self._call_by_sample(batches), rows))
        if self.is_ragged:
            return objects(result[0] for result in results)
        return np.concatenate(results)

    def translate(self, selection: Selection) -> SourceReads:
        return [(source, selection.limited(self._kept_axes)) for source in self.inputs]

    def shapes(self) -> Rows:
        return self._shapes if self.is_ragged else super().shapes()

    def boxes_in_place(self, regions: Regions) -> RegionsBeneath | None:
        axes = regions.cut_axes(self.shapes()[regions.starts])
        if max(axes, default=-1) >= self._kept_axes:
            return None
        return [(source, regions.with_box_axes(slice(self._kept_axes))) for source in self.inputs]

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
        return self._on_samples([source for source in inputs if source])

    def narrowed(self, rows: Rows) -> Lazy:
        if self._effect_on_padding != "keeps":
            return self
        return self._with_narrowed_inputs(rows)

    def mask(self) -> Lazy:
        if unpadded := self.unpadded():
            return Padded(unpadded, self.shape[1:], 0).mask()
        return super().mask()

    def _try_function(self) -> tuple[Array, bool]:
        """A result with the type and the shape of the samples, and whether those are ragged."""
        shapes = [
            source.shapes().max(axis=0) if source.is_ragged else source.shape[1:]
            for source in self.inputs
        ]
        return self._result_for_shapes(shapes), self._is_by_sample

    def _result_for_shapes(self, sample_shapes: Sequence[Any]) -> Array:
        # Some functions fail on no rows, so a row is made up unless that would be costly.
        count = int(sum(source.row_bytes for source in self.inputs) <= BLOCK_BYTES)
        pairs = zip(sample_shapes, self.inputs, strict=True)
        batches = [np.zeros((count, *shape), source.value_dtype) for shape, source in pairs]
        with quietly():
            return self._call(batches)

    @cached_property
    def _shapes(self) -> Rows:
        shapes = [source.shapes() for source in self.inputs]
        _, rows, kinds = np.unique(np.hstack(shapes), True, True, axis=0)
        results = (self._result_for_shapes([each[row] for each in shapes]) for row in rows)
        result_shapes: Rows = np.array([result.shape[1:] for result in results], np.int64)
        return result_shapes[kinds.ravel()]

    def _on_samples(self, inputs: list[Lazy]) -> Lazy:
        """The same function of inputs without their padding."""
        return RowWise(self._function, inputs)

    @cached_property
    def _effect_on_padding(self) -> Effect:
        """What the function does with padding, going by its results with and without that.

        It keeps the padding if the real part of its result is the same both ways, as with `log1p`.
        It removes it if the result has one shape both ways, as with a sum over the padded axis.
        """
        padded = [source for source in self.inputs if source.padding]
        if not padded or self._is_by_sample:
            return "unknown"
        rows = np.linspace(0, self.shape[0] - 1, _ROWS_TRIED_WITHOUT_PADDING).astype(np.int64)
        if unpadded := padded[0].unpadded():
            sizes = unpadded.shapes().prod(axis=1)
            rows = np.append(rows, np.where(sizes > 0, sizes, sizes.max()).argmin())
        effects = set()
        for row in np.unique(rows)[:, None]:
            narrowed = [source.narrowed(row).shape != source.shape for source in padded]
            if any(narrowed):
                effects.add(self._effect_on_padding_of(row) if all(narrowed) else "unknown")
        if effects == {"either"}:
            return "removes"
        effects.discard("either")
        return effects.pop() if len(effects) == 1 else "unknown"

    def _effect_on_padding_of(self, row: Rows) -> Effect:
        """It is "either" if the result is the very same, as for a slice that the row fills."""
        whole = self[row]
        # The function may count on the padded shape, and then raise anything.
        with contextlib.suppress(Exception):
            narrow = self._with_narrowed_inputs(row)[row]
            is_part = is_close(narrow, whole[tuple(map(slice, narrow.shape))])
            if narrow.shape == whole.shape:
                return "either" if is_part else "removes"
            if is_part:
                return "keeps"
        return "unknown"

    def _with_narrowed_inputs(self, rows: Rows) -> RowWise:
        narrow = copy.copy(self)
        narrow.inputs = narrow.made_from = tuple(source.narrowed(rows) for source in self.inputs)
        result = narrow._call(narrow._batches(Selection(rows[:1])))
        narrow.shape = (self.shape[0], *result.shape[1:])
        return narrow

    def _batches(self, selection: Selection, context: BatchContext | None = None) -> list[Array]:
        return [owned(source.read(selection, context), source.element) for source in self.inputs]

    def _call_by_sample(self, batches: list[Array]) -> Iterator[Array]:
        """The function's result for each row, as a batch of one."""
        for position in range(len(batches[0])):
            arguments = []
            for batch, source in zip(batches, self.inputs, strict=True):
                if source.is_ragged:
                    arguments.append(batch[position][None])
                else:
                    arguments.append(batch[position : position + 1])
            yield self._call(arguments)

    def _call(self, batches: list[Array]) -> Array:
        return np.asarray(self._function(*batches))

    def _finish(self, result: Array, first_row: int) -> Array:
        """`result` in this array's type, and fit to be changed in place."""
        return result.astype(self.value_dtype, copy=not result.flags.writeable)


class Product(RowWise):
    """A matrix product, whose rounding may differ with the number of rows that it is given."""

    depends_on_batch = True


class Reshaped(RowWise):
    """`base.reshape(shape)`, where `shape` keeps the number of rows."""

    def __init__(self, base: Lazy, shape: tuple[int, ...]) -> None:
        kept = 1
        while kept < min(len(shape), len(base.shape)) and shape[kept] == base.shape[kept]:
            kept += 1
        super().__init__(_Reshape(kept, shape[kept:]), [base], kept - 1)

    def meaning(self) -> Meaning:
        return self.base.meaning().without_axes()


@dataclasses.dataclass(frozen=True)
class _Reshape:
    """Reshapes a batch. Its first `kept_axes` keep their lengths, which buckets may shorten."""

    kept_axes: int
    rest: tuple[int, ...]

    def __call__(self, values: Array) -> Array:
        return values.reshape(*values.shape[: self.kept_axes], *self.rest)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For trials of a function, whose warnings are not about what the user asked for."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def is_close(one: Any, other: Any) -> bool:
    """Equal but for rounding, which in a matrix product differs between a row and a batch."""
    one = np.asarray(one)
    other = np.asarray(other)
    if one.shape != other.shape or one.dtype.kind not in "fc":
        return bool(np.array_equal(one, other))
    tolerance = np.finfo(one.dtype).eps ** 0.5
    scale = np.abs(other[np.isfinite(other)]).max(initial=0)
    return bool(np.allclose(one, other, tolerance, tolerance * scale, equal_nan=True))
