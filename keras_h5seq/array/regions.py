"""Parts of an array, as they are followed down through views to the stored values beneath."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from keras_h5seq import machine
from keras_h5seq.rows import Rows, run_of, spanned

# A split of more rows than this does not look at each of them.
MOST_LISTED_ROWS = 2**22
# The end of a box along an axis that it keeps whole.
WHOLE = 2**61


@dataclasses.dataclass(frozen=True)
class Regions:
    """Region `i` is the rows from `starts[i]` to `stops[i]`, each cut to a box. None is empty.

    Attributes:
        owners: For each region, the number of the region at the top that rests on it.
        lows: A line for each region, with where its box begins on the leading axes of a sample.
        highs: The same, with where it ends.
        is_coarse: Whether a view may answer with more than a region rests on, to list fewer rows.
        branch: The number of the part that was taken at each `concatenate` on the way down.
        follows_functions: Whether boxes go on through a function that is found to keep places.
    """

    owners: Rows
    starts: Rows
    stops: Rows
    lows: Rows
    highs: Rows
    is_coarse: bool = False
    branch: tuple[int, ...] = ()
    follows_functions: bool = False

    @classmethod
    def of_rows(cls, starts: Rows, stops: Rows, *, is_coarse: bool = False) -> Regions:
        """Ranges of whole rows, each of which owns itself."""
        no_box = np.empty((len(starts), 0), np.int64)
        return cls(np.arange(len(starts)), starts, stops, no_box, no_box, is_coarse)

    def __len__(self) -> int:
        return len(self.owners)

    @property
    def has_boxes(self) -> bool:
        return bool(self.lows.shape[1])

    def cut_axes(self, shapes: Rows) -> list[int]:
        """The axes on which some box is not whole, given the shape of each region's samples."""
        is_cut = (self.lows > 0) | (self.highs < shapes[:, : self.lows.shape[1]])
        return [int(axis) for axis in np.flatnonzero(is_cut.any(axis=0))]

    def replace(self, **changes: Any) -> Regions:
        return dataclasses.replace(self, **changes)

    def pick(self, which: Any) -> Regions:
        """The regions at an index list or a mask."""
        return self.replace(
            owners=self.owners[which],
            starts=self.starts[which],
            stops=self.stops[which],
            lows=self.lows[which],
            highs=self.highs[which],
        )

    def moved(self, starts: Rows, stops: Rows) -> Regions:
        """The same boxes in other rows. Regions that are left empty are dropped."""
        moved = self.replace(starts=starts, stops=stops)
        has_values = (starts < stops) & (self.lows < self.highs).all(axis=1)
        if has_values.all():
            return moved
        return moved.pick(has_values)

    def with_box_axes(self, axes: slice | list[int]) -> Regions:
        """Boxes whose axes are these axes of the present boxes."""
        return self.replace(lows=self.lows[:, axes], highs=self.highs[:, axes])

    def without_boxes(self) -> Regions:
        return self.with_box_axes([])

    def with_box_rank(self, rank: int) -> Regions:
        """The same regions, with boxes that name at least `rank` axes."""
        added = [(0, 0), (0, max(0, rank - self.lows.shape[1]))]
        highs = np.pad(self.highs, added, constant_values=WHOLE)
        return self.replace(lows=np.pad(self.lows, added), highs=highs)

    def by_row(self) -> Regions:
        """The same values, with a region for each row."""
        lengths = self.stops - self.starts
        count = int(lengths.sum())
        if count == len(self):
            return self
        machine.require_memory(
            count * 8 * (6 + 4 * self.lows.shape[1]),
            f"Finding the stored values beneath {count:,} rows",
            "Take a `subset` first, or split without shuffle and stratify.",
        )
        rows = spanned(self.starts, lengths)
        return self.pick(np.arange(len(self)).repeat(lengths)).moved(rows, rows + 1)

    def cut_at(self, bounds: Rows) -> tuple[Rows, Regions]:
        """Regions that each lie in one run between `bounds`, and counted from its start.

        Returns the number of each one's run, and those regions.
        """
        first_runs = run_of(bounds, self.starts)
        counts = run_of(bounds, self.stops - 1) - first_runs + 1
        runs = spanned(first_runs, counts)
        cut = self.pick(np.arange(len(self)).repeat(counts))
        starts = np.maximum(cut.starts, bounds[runs]) - bounds[runs]
        stops = np.minimum(cut.stops, bounds[runs + 1]) - bounds[runs]
        has_rows = starts < stops  # a run may be empty
        return runs[has_rows], cut.moved(starts, stops)


def joined(parts: list[Regions]) -> Regions:
    """The regions of all the parts, end to end."""
    rank = max(part.lows.shape[1] for part in parts)
    parts = [part.with_box_rank(rank) for part in parts]
    return Regions(
        owners=np.concatenate([part.owners for part in parts]),
        starts=np.concatenate([part.starts for part in parts]),
        stops=np.concatenate([part.stops for part in parts]),
        lows=np.concatenate([part.lows for part in parts]),
        highs=np.concatenate([part.highs for part in parts]),
    )
