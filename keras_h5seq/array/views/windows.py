"""Sliding windows: which time steps make each one."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_h5seq import arguments, notify
from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.array.views.continuity import warn_of_breaks
from keras_h5seq.io.cache_paths import digest_of
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import SourceReads, owned
from keras_h5seq.rows import Array, Rows, as_rows, bounds_of, run_of


class Windows(View):
    """Windows over series of time steps; a series is a dataset, or one group's part of it."""

    def __init__(
        self, base: Lazy, length: Any, stride: Any, steps: Any, groups: Any, across: Any, pad: Any
    ) -> None:
        self.length = arguments.integer("length", length, 1)
        self._stride = arguments.integer("stride", stride, 1)
        self._pad, self._steps = _padding(pad), _steps(steps, self.length)
        # Series `s` has the time steps from `cuts[s]`, and the windows from `bounds[s]`.
        self._cuts = cuts = _cuts(base, groups, arguments.flag("across", across))
        if across and self.length > 1:
            warn_of_breaks(base, cuts)
        sizes = np.diff(cuts)
        counts = np.maximum(0, (sizes + sum(self._pad) - self.length) // self._stride + 1) * (
            sizes > 0
        )
        self._bounds = bounds_of(counts)
        super().__init__(
            base, self.length, self._stride, self._steps, self._pad, digest_of(cuts.tobytes())
        )
        inner = () if isinstance(self._steps, int) else (len(self._steps),)
        self.shape, self.classes = (int(self._bounds[-1]), *inner, *base.shape[1:]), base.classes
        self._report_short(np.flatnonzero((counts == 0) & (sizes > 0)), sizes)
        self.catalog = base.catalog and base.catalog.renumbered(self._count_before)
        if not inner:
            self.element, self.rank = base.element, base.rank

    @property
    def reach(self) -> int:
        """No more windows than this, to each side, share a time step with one."""
        return (self.length - 1 + sum(self._pad)) // self._stride + 1

    def spans(self, rows: Rows) -> tuple[Rows, Rows]:
        """The first time step of each window, and the one after its last."""
        starts, lows, highs = self._places(rows)
        return starts.clip(lows, highs), (starts + self.length - 1).clip(lows, highs) + 1

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        values = owned(self.base.read(self._time_steps(rows), context), self.base.element)
        return values.reshape(len(rows), *self.shape[1:])

    def translate(self, selection: Selection) -> SourceReads:
        return [(self.base, self._time_steps(selection.rows))]

    def overlaps(self) -> list[tuple[Any, Rows | None]]:
        return [(self, None)]

    def _time_steps(self, rows: Rows) -> Selection:
        steps, (starts, lows, highs) = self._steps, self._places(rows)
        if isinstance(steps, range) and steps.step == 1 and not any(self._pad):
            return Selection(starts + steps.start, len(steps))
        picked = starts[:, None] + (steps if isinstance(steps, int) else as_rows(steps))
        if any(self._pad):
            picked.clip(lows[:, None], highs[:, None], out=picked)
        return Selection(picked.ravel())

    def _places(self, rows: Rows) -> tuple[Rows, Rows, Rows]:
        """Where each window starts, padding counted, and its series' first and last time step."""
        if len(self._cuts) == 2:
            return rows * self._stride - self._pad[0], self._cuts[:1], self._cuts[1:] - 1
        series = run_of(self._bounds, rows)
        lows = self._cuts[series]
        starts = lows + (rows - self._bounds[series]) * self._stride - self._pad[0]
        return starts, lows, self._cuts[series + 1] - 1

    def _count_before(self, steps: Rows) -> Rows:
        """A window belongs to the dataset in which it starts."""
        series = np.minimum(run_of(self._cuts, steps), len(self._cuts) - 2)
        into = steps - self._cuts[series]
        inside = np.where(into > 0, -(-(into + self._pad[0]) // self._stride), 0)
        counts = np.minimum(self._bounds[series] + inside, self._bounds[series + 1])
        before: Rows = np.where(steps == self._cuts[-1], self._bounds[-1], counts)
        return before

    def _report_short(self, short: Rows, sizes: Rows) -> None:
        remedy = "Pass `pad` to repeat their first and last steps, or across=True to join them"
        if not self.shape[0]:
            raise ValueError(
                f"No window of {self.length:,} steps fits in {self.base.label}: windows cross no "
                f"file, dataset or group, and the longest has {sizes.max():,} steps. {remedy}; or "
                "if time lies along another axis, pass H5Array(..., axis=-1)."
            )
        if len(short):
            notify.warn(
                f"{len(short):,} of {len(sizes):,} series {'is' if len(short) == 1 else 'are'} too "
                f"short for a window of {self.length:,} steps, and left out, such as the one of "
                f"{sizes[short[0]]:,} from {self.base.locate(int(self._cuts[short[0]]))}. {remedy}."
            )


def _cuts(base: Lazy, groups: Any, across: bool) -> Rows:
    cuts = np.array([0, base.shape[0]]) if across else base.cuts()
    if groups is None:
        return np.unique(cuts)
    values = arguments.one_per_row("groups", groups, base.shape[0], "time step")
    return np.union1d(cuts, np.flatnonzero(values[1:] != values[:-1]) + 1)


def _padding(pad: Any) -> tuple[int, int]:
    if not isinstance(pad, tuple | list) or len(pad) != 2:
        raise TypeError(f"`pad` must be two counts, (before, after), but got {pad!r:.80}.")
    return arguments.integer("pad", pad[0], 0), arguments.integer("pad", pad[1], 0)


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
