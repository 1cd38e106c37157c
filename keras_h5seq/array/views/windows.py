"""Sliding windows: which time steps make each one."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_h5seq import arguments, notify
from keras_h5seq.array.lazy import Lazy, RegionsBeneath, View
from keras_h5seq.array.regions import Regions
from keras_h5seq.array.views.continuity import jumps_within_datasets, with_cuts_at_gaps
from keras_h5seq.io.cache_paths import digest_of_arrays
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads, owned
from keras_h5seq.rows import Array, Rows, as_rows, bounds_of, ceil_div, run_of


class Windows(View):
    """Windows over series of time steps; a series is a dataset, or one group's part of it."""

    has_pieces = True
    keeps_row_numbers = False
    traces_boxes = True

    def __init__(
        self, base: Lazy, length: Any, stride: Any, steps: Any, groups: Any, across: Any, pad: Any
    ) -> None:
        self.length = arguments.integer("length", length, minimum=1)
        self._stride = arguments.integer("stride", stride, minimum=1)
        self.slides = self._stride < self.length
        self._pad = _padding(pad)
        self._steps = _steps(steps, self.length)
        # Series `s` has the time steps from `cuts[s]`, and the windows from `bounds[s]`.
        self._cuts = _cuts(base, groups, arguments.flag("across", across))
        if across and self.length > 1:
            self._cuts = with_cuts_at_gaps(base, self._cuts)
        sizes = np.diff(self._cuts)  # none is 0
        last_starts = sizes + sum(self._pad) - self.length
        counts = np.maximum(0, last_starts // self._stride + 1)
        self._bounds = bounds_of(counts)
        cuts_digest = digest_of_arrays(self._cuts)
        super().__init__(base, self.length, self._stride, self._steps, self._pad, cuts_digest)
        window_count = int(self._bounds[-1])
        if isinstance(self._steps, int):
            self.shape = (window_count, *base.shape[1:])
            self.element = base.element
            self.rank = base.rank
        else:
            self.shape = (window_count, len(self._steps), *base.shape[1:])
        self.classes = base.classes
        self._report_short(np.flatnonzero(counts == 0), sizes)
        self.catalog = base.catalog and base.catalog.renumbered(self._count_before)

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        values = owned(self.base.read(self._time_steps(rows), context), self.base.element)
        return values.reshape(len(rows), *self.shape[1:])

    def translate(self, selection: Selection) -> SourceReads:
        return [(self.base, self._time_steps(selection.rows))]

    def regions_beneath(self, regions: Regions) -> RegionsBeneath:
        """A whole window rests on its whole length, whichever `steps` it takes."""
        has_gaps = self._stride > self.length or regions.has_boxes
        if has_gaps and not regions.is_coarse:
            regions = regions.by_row()
        first_steps: Rows | int = 0
        last_steps: Rows | int = self.length - 1
        if regions.has_boxes and isinstance(self._steps, range):
            steps = as_rows(self._steps)
            ends = steps.take([regions.lows[:, 0], regions.highs[:, 0] - 1], mode="clip")
            first_steps = ends.min(axis=0)
            last_steps = ends.max(axis=0)
            regions = regions.with_box_axes(slice(1, None))
        starts = self.row_at(regions.starts, first_steps)
        stops = self.row_at(regions.stops - 1, last_steps) + 1
        return [(self.base, regions.moved(starts, stops))]

    def crossed_jumps(self) -> Rows:
        """The time steps before which the time coordinate jumps, though no series begins there."""
        if self.length == 1:
            return np.zeros(0, np.int64)
        return np.setdiff1d(jumps_within_datasets(self.base), self._cuts)

    def row_at(self, windows: Rows, steps: Rows | int) -> Rows:
        """The row of `base` that each window has at a step."""
        starts, series_firsts, series_lasts = self._places(windows)
        return (starts + steps).clip(series_firsts, series_lasts)

    def _time_steps(self, rows: Rows) -> Selection:
        """The rows of `base` that make these windows."""
        steps = self._steps
        starts, series_firsts, series_lasts = self._places(rows)
        if isinstance(steps, int):
            picked = starts[:, None] + steps
        elif steps.step == 1 and not any(self._pad):
            return Selection(starts + steps.start, len(steps))
        else:
            picked = starts[:, None] + as_rows(steps)
        if any(self._pad):
            picked.clip(series_firsts[:, None], series_lasts[:, None], out=picked)
        return Selection(picked.ravel())

    def _places(self, rows: Rows) -> tuple[Rows, Rows, Rows]:
        """Where each window starts, padding counted, and its series' first and last time step."""
        pad_before, _ = self._pad
        if len(self._cuts) == 2:  # one series
            return rows * self._stride - pad_before, self._cuts[:1], self._cuts[1:] - 1
        series = run_of(self._bounds, rows)
        firsts = self._cuts[series]
        starts = firsts + (rows - self._bounds[series]) * self._stride - pad_before
        return starts, firsts, self._cuts[series + 1] - 1

    def _count_before(self, steps: Rows) -> Rows:
        """How many windows start before each time step. A window belongs where it starts."""
        pad_before, _ = self._pad
        series = np.minimum(run_of(self._cuts, steps), len(self._cuts) - 2)
        into_series = steps - self._cuts[series]
        in_series = np.where(into_series > 0, ceil_div(into_series + pad_before, self._stride), 0)
        counts = np.minimum(self._bounds[series] + in_series, self._bounds[series + 1])
        before: Rows = np.where(steps == self._cuts[-1], self._bounds[-1], counts)
        return before

    def _report_short(self, short: Rows, sizes: Rows) -> None:
        """Warn of the series that are too `short` for a window, or raise if all are."""
        remedy = "Pass `pad` to repeat their first and last steps, or across=True to join them"
        if not self.shape[0]:
            raise ValueError(
                f"No window of {self.length:,} steps fits in {self.base.label}: windows cross no "
                f"file, dataset or group, and the longest has {sizes.max():,} steps. {remedy}; or "
                "if time lies along another axis, pass H5Array(..., axis=-1)."
            )
        if len(short):
            verb = "is" if len(short) == 1 else "are"
            example = self.base.locate(int(self._cuts[short[0]]))
            notify.warn(
                f"{len(short):,} of {len(sizes):,} series {verb} too short for a window of "
                f"{self.length:,} steps, and left out, such as the one of {sizes[short[0]]:,} from "
                f"{example}. {remedy}."
            )


def _cuts(base: Lazy, groups: Any, across: bool) -> Rows:
    """The bounds of the series, ascending and distinct."""
    cuts = np.array([0, base.shape[0]]) if across else base.cuts()
    if groups is None:
        return np.unique(cuts)
    values = arguments.one_per_row("groups", groups, base.shape[0], "time step")
    return np.union1d(cuts, np.flatnonzero(values[1:] != values[:-1]) + 1)


def _padding(pad: Any) -> tuple[int, int]:
    if not isinstance(pad, tuple | list) or len(pad) != 2:
        raise TypeError(f"`pad` must be two counts, (before, after), but got {pad!r:.80}.")
    before, after = pad
    return arguments.integer("pad", before, minimum=0), arguments.integer("pad", after, minimum=0)


def _steps(steps: Any, length: int) -> int | range:
    if steps is None:
        return range(length)
    if isinstance(steps, slice):
        if picked := range(length)[steps]:
            return picked
    elif not arguments.is_integer(steps):
        raise TypeError(f"`steps` must be an integer or a slice, but got {steps!r}.")
    elif -length <= steps < length:
        return int(steps % length)
    raise ValueError(f"`steps` must pick from a window's {length:,} steps, but got {steps!r}.")
