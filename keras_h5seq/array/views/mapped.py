"""`map`: a function of the user's, which is tried on real rows to see what it does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_h5seq.array.lazy import Lazy, RegionsBeneath
from keras_h5seq.array.regions import Regions
from keras_h5seq.array.views.lining_up import require_lined_up
from keras_h5seq.array.views.probing import keeps_places
from keras_h5seq.array.views.row_wise import RowWise, is_close, quietly
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows

# A function is first tried on a batch that comes from so many places all over the array.
_TRIAL_PLACES = 16
_TRIAL_ROWS = 64
_RAGGED_TRIAL_ROWS = 4
# It is then tried on so many of those rows alone, and on as many that hold NaN or infinity.
_TRIED_ALONE = 4
# Such rows are sought among so many.
_ROWS_SEARCHED = 1024


class Mapped(RowWise):
    """`function(*rows of inputs)` on batches. A ragged sample comes as a batch of one."""

    runs_user_code = True
    depends_on_batch = True

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Lazy]) -> None:
        if not callable(function):
            raise TypeError(f"map() needs a function, but got {function!r:.80}.")
        require_lined_up([(f"array {n} of map()", source) for n, source in enumerate(inputs)])
        self._keeps_places: dict[tuple[int, int], bool] = {}
        super().__init__(function, inputs)

    @cached_property
    def _shapes(self) -> Rows:
        return Source.shapes(self)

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
            batches = self._batches(Selection(np.zeros(1, np.int64)))
            batches = [np.stack(list(batch)) for batch in batches]  # ragged ones become dense

            def result_for(batch: Array) -> Array:
                arguments = [other.copy() for other in batches]
                arguments[number] = batch
                return self._call(arguments)

            self._keeps_places[number, axis] = keeps_places(result_for, batches[number], 1 + axis)
        return self._keeps_places[number, axis]

    def mask(self) -> Lazy:
        if self._effect_on_padding != "keeps":
            return Lazy.mask(self)
        return next(source for source in self.inputs if source.padding).mask()

    def _on_samples(self, inputs: list[Lazy]) -> Lazy:
        return Mapped(self._function, inputs)

    def _call(self, batches: list[Array]) -> Array:
        result = np.asarray(self._function(*batches))
        if result.shape[:1] != batches[0].shape[:1]:
            raise ValueError(
                f"map() gives its function a batch, and needs a row for each of its rows, but for "
                f"{batches[0].shape} of {self.label} it gave {result.shape}. Keep axis 0."
            )
        return result

    def _finish(self, result: Array, first_row: int) -> Array:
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
        return result.astype(self.value_dtype, copy=True)

    def _try_function(self) -> tuple[Array, bool]:
        if self._is_by_sample:
            results, is_ragged = self._try_by_sample()
        else:
            results, is_ragged = [self._try_on_batch()], False
        dtype = np.result_type(*(result.dtype for result in results))
        if dtype.kind in "SU":  # the width of text shows only in all of it
            dtype = np.dtype(object)
        return np.empty((0, *results[0].shape[1:]), dtype), is_ragged

    def _try_on_batch(self) -> Array:
        """The result for a batch. Raises if a row's result depends on the other rows."""
        rows, batches = self._rows_from_all_over()
        is_unusual = np.zeros(len(rows), bool)
        for batch in batches:
            if batch.dtype.kind in "fc":
                is_unusual |= ~np.isfinite(batch).reshape(len(batch), -1).all(axis=1)
        unusual = np.flatnonzero(is_unusual)[:_TRIED_ALONE]
        alone = np.union1d(_spread(len(rows), _TRIED_ALONE), unusual)
        tried = np.union1d(_spread(len(rows), _TRIAL_ROWS), alone)
        with quietly():
            together = self._call([batch[tried] for batch in batches])
            results = [self._call([batch[[place]] for batch in batches]) for place in alone]
        for place, result in zip(alone, results, strict=True):
            if not is_close(result[0], together[tried.searchsorted(place)]):
                raise ValueError(
                    f"The function of map() gives {self.locate(int(rows[place]))} another result "
                    "alone than among other rows, so it would depend on the shuffle. Treat each "
                    "row on its own, as with axis=1; take statistics from the whole array, and "
                    "random draws in `preprocess`."
                )
        return together

    def _rows_from_all_over(self) -> tuple[Rows, list[Array]]:
        """Runs of rows, from the first to the last, and their values in each input."""
        has_floats = any(source.dtype.kind in "fc" for source in self.inputs)
        row_bytes = max(1, sum(source.working_bytes for source in self.inputs))
        count = min(_ROWS_SEARCHED if has_floats else _TRIAL_ROWS, BLOCK_BYTES // 4 // row_bytes)
        total = self.shape[0]
        if count >= total:
            return np.arange(total), self._batches(Selection(np.arange(total)))
        places = max(2, min(count, _TRIAL_PLACES))
        length = max(1, count // places)
        runs = [start + np.arange(length) for start in _spread(total - length + 1, places)]
        read = [(runs[0], self._batches(Selection(runs[0])))]
        for run in runs[1:]:
            with contextlib.suppress(OSError, ValueError):  # a view may leave damaged rows out
                read.append((run, self._batches(Selection(run))))
        rows, batches = zip(*read, strict=True)
        return np.concatenate(rows), list(map(np.concatenate, zip(*batches, strict=True)))

    def _try_by_sample(self) -> tuple[list[Array], bool]:
        """The results for the first samples and the most extreme, and whether they are ragged."""
        shapes = next(source for source in self.inputs if source.is_ragged).shapes()
        first_rows = np.arange(min(len(shapes), _RAGGED_TRIAL_ROWS))
        rows = np.unique([*first_rows, *shapes.argmin(axis=0), *shapes.argmax(axis=0)])
        results = list(self._call_by_sample(self._batches(Selection(rows))))
        result_shapes = {result.shape[1:] for result in results}
        input_shapes = set(map(tuple, shapes[rows].tolist()))
        return results, len(result_shapes) > 1 or result_shapes == input_shapes


def _spread(total: int, count: int) -> Rows:
    """Up to `count` of the numbers below `total`, evenly spaced, with the first and the last."""
    return np.unique([number * (total - 1) // (count - 1) for number in range(count)])
