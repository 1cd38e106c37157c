"""A lazy `array[rows]`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from keras_h5seq import arguments
from keras_h5seq.array.lazy import Lazy, RegionsBeneath, View
from keras_h5seq.array.regions import Regions
from keras_h5seq.array.views.within import require_each_file_once, rows_within
from keras_h5seq.io.cache_paths import digest_of_arrays
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.properties import cached_property
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads, owned
from keras_h5seq.rows import Array, Rows, as_rows


def take_rows(base: Lazy, rows: Any, within: Any = None) -> Taken:
    rows = arguments.out_of_tuple(rows)
    if within is None:
        require_each_file_once(base)
    else:
        rows = rows_within(base, rows, within)
    try:
        picks = np.array(as_rows(arguments.row_numbers(rows, base.shape[0])))
    except IndexError as error:
        raise IndexError(f"{error} They were to be taken from {base.label}.") from None
    if picks.ndim == 0 or picks.size == 0:
        raise ValueError(f"take() needs one or more rows of {base.label}, but got {rows!r:.80}.")
    return taken(base, picks)


def taken(base: Lazy, picks: Rows) -> Taken:
    return Taken(base, picks, digest_of_arrays(picks))


class Taken(View):
    """The rows `picks` of `base`. If `picks` has more axes, each row is a stack of rows."""

    picks: Rows
    keeps_row_numbers = False
    traces_boxes = True

    def __init__(self, base: Lazy, picks: Rows, digest: str) -> None:
        super().__init__(base, digest)
        self.picks = picks
        self._digest = digest
        self.shape = (*picks.shape, *base.shape[1:])
        self.classes = base.classes
        first_picks = picks.reshape(len(picks), -1)[:, 0]
        self.catalog = base.catalog and base.catalog.take(first_picks)
        if picks.ndim == 1:
            self.element = base.element
            self.rank = base.rank

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        values = self.base.read(self._in_base(selection), context)
        if self.picks.ndim == 1:
            return values
        values = owned(values, self.base.element)
        return selection.crop(values.reshape(len(selection), *self.shape[1:]))

    def translate(self, selection: Selection) -> SourceReads:
        return [(self.base, self._in_base(selection))]

    def shapes(self) -> Rows:
        if self.is_ragged:
            return self.base.shapes()[self.picks]
        return super().shapes()

    @cached_property
    def repeats_rows(self) -> bool:
        rows = np.sort(self.picks, axis=None)
        return bool((rows[1:] == rows[:-1]).any())

    def regions_beneath(self, regions: Regions) -> RegionsBeneath:
        """A stack of rows rests on all of them, whatever part of it a box holds."""
        stacking_axes = self.picks.ndim - 1
        regions = regions.with_box_axes(slice(stacking_axes, None)).by_row()
        rows = self.picks[regions.starts].ravel()
        if stacking_axes:
            regions = regions.pick(np.arange(len(regions)).repeat(self.picks[0].size))
        return [(self.base, regions.moved(rows, rows + 1))]

    def keeps_samples_of(self, source: Lazy) -> bool:
        return self.picks.ndim == 1

    @property
    def columns(self) -> list[Hashable] | None:
        return self.base.columns

    def with_fields(self, fields: Any) -> Lazy:
        return self._over(self.base.with_fields(fields))

    def unpadded(self) -> Lazy | None:
        if self.picks.ndim > 1:
            return None
        inner = self.base.unpadded()
        return inner and self._over(inner)

    def narrowed(self, rows: Rows) -> Lazy:
        inner = self.base.narrowed(self.picks[rows].ravel())
        if inner is self.base:
            return self
        return self._over(inner)

    def mask(self) -> Lazy:
        return self._over(self.base.mask())

    def _in_base(self, selection: Selection) -> Selection:
        picks = self.picks[selection.rows]
        if picks.ndim > 1:
            return Selection(picks.ravel())
        return selection.by_row().moved(picks)

    def _over(self, base: Lazy) -> Taken:
        """The same picks from another array."""
        return Taken(base, self.picks, self._digest)
