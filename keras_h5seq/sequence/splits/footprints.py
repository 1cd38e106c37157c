"""What a loader's rows rest on, in the data beneath its windows and patches."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.regions import Regions
from keras_h5seq.array.tracing import Trail, trace, trace_all_rows
from keras_h5seq.array.views.stitch import Stitched
from keras_h5seq.array.views.take import Taken
from keras_h5seq.rows import Rows

# The start of a dataset that is not watched.
_UNWATCHED = -1


class Footprints:
    """Finds the values beneath rows, in the datasets that windows or patches are cut from.

    The rows of those datasets are numbered end to end. A dataset has one place in that numbering,
    however often it was listed or opened.

    Attributes:
        arrays: The loader's lazy arrays.
        pieces: All windows and patches among their views, the outer ones first.
    """

    def __init__(self, arrays: Sequence[Lazy]) -> None:
        self.arrays = arrays
        trails = [trail for array in arrays for trail in trace_all_rows(array) if pieces_on(trail)]
        self.pieces = list(dict.fromkeys(view for trail in trails for view in pieces_on(trail)))
        self._dataset_starts: dict[Hashable, int] = {}
        self._starts_by_root: dict[Lazy, Rows] = {}
        row_count = 0
        for root in dict.fromkeys(trail.end for trail in _without_side_tables(trails)):
            sizes = np.diff(root.cuts()).tolist()
            for dataset, size in zip(root.dataset_names(), sizes, strict=True):
                if dataset not in self._dataset_starts:
                    self._dataset_starts[dataset] = row_count
                    row_count += size

    def of_rows(self, rows: Regions) -> list[Trail]:
        """The watched values beneath some of the loader's rows, in all of its arrays."""
        return [trail for array in self.arrays for trail in self.beneath(array, rows)]

    def beneath(self, array: Lazy, regions: Regions) -> Iterator[Trail]:
        """The watched values beneath some regions of one array."""
        for trail in trace(array, regions):
            datasets, found = trail.regions.cut_at(trail.end.cuts())
            shifts = self._starts_in(trail.end)[datasets]
            found = found.moved(found.starts + shifts, found.stops + shifts)
            found = found.pick(shifts != _UNWATCHED)
            if len(found):
                yield trail._replace(regions=found)

    def _starts_in(self, root: Lazy) -> Rows:
        """The number of the first row of each of an array's datasets."""
        if root not in self._starts_by_root:
            starts = [self._dataset_starts.get(name, _UNWATCHED) for name in root.dataset_names()]
            self._starts_by_root[root] = np.array(starts)
        return self._starts_by_root[root]


def pieces_on(trail: Trail) -> list[Lazy]:
    """The windows and patches on a trail, but for patches that `stitch` puts together again."""
    put_together = [view.patches for view in trail.arrays if isinstance(view, Stitched)]
    return [view for view in trail.arrays if view.has_pieces and view not in put_together]


def _without_side_tables(trails: list[Trail]) -> list[Trail]:
    """Leave out the tables whose rows `take` repeats beside other data, which it does not repeat.

    An example is the climatology in `(series - climatology.take(day_of_year)).windows(10)`. Like
    the table of a `lookup`, it is meant to serve both sides of a split.
    """
    # A trail's branch names its part at each `concatenate`. Two trails serve the same rows if one
    # branch begins with the other.
    main_branches = {trail.regions.branch for trail in trails if not _repeats_rows(trail)}
    beginnings_of_main = {start for branch in main_branches for start in _beginnings(branch)}

    def is_beside_main(branch: tuple[int, ...]) -> bool:
        if branch in beginnings_of_main:
            return True
        return any(start in main_branches for start in _beginnings(branch))

    return [
        trail
        for trail in trails
        if not _repeats_rows(trail) or not is_beside_main(trail.regions.branch)
    ]


def _repeats_rows(trail: Trail) -> bool:
    """Whether a `take` beneath all the trail's windows and patches gives any row twice."""
    for array in reversed(trail.arrays):
        if array.has_pieces:
            return False
        if isinstance(array, Taken) and array.repeats_rows:
            return True
    return False


def _beginnings(branch: tuple[int, ...]) -> Iterable[tuple[int, ...]]:
    return (branch[:length] for length in range(len(branch) + 1))
