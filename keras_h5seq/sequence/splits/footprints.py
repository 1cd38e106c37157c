"""What a loader's rows rest on, in the data beneath its windows and patches."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.regions import Regions
from keras_h5seq.array.tracing import Trail, trace, trace_all_rows
from keras_h5seq.array.views.patches import Patches
from keras_h5seq.array.views.segments import Segments
from keras_h5seq.array.views.stitch import Stitched
from keras_h5seq.array.views.take import Taken
from keras_h5seq.rows import Rows

# The start of a dataset that has no place in a numbering.
_UNNUMBERED = -1


class DatasetNumbering:
    """Numbers the rows of the datasets of some stored or in-memory arrays, end to end.

    A dataset has one place in the numbering, however often it was listed or opened.
    """

    def __init__(self, roots: Iterable[Lazy], *, with_select: bool) -> None:
        self._with_select = with_select
        self._dataset_starts: dict[Hashable, int] = {}
        self._starts_by_root: dict[Lazy, Rows] = {}
        row_count = 0
        for root in dict.fromkeys(roots):
            sizes = np.diff(root.cuts()).tolist()
            for dataset, size in zip(self._names_in(root), sizes, strict=True):
                if dataset not in self._dataset_starts:
                    self._dataset_starts[dataset] = row_count
                    row_count += size

    def locate(self, trail: Trail) -> Regions:
        """The trail's regions in this numbering, without those in other datasets."""
        datasets, found = trail.regions.cut_at(trail.end.cuts())
        shifts = self._starts_in(trail.end)[datasets]
        found = found.moved(found.starts + shifts, found.stops + shifts)
        return found.pick(shifts != _UNNUMBERED)

    def _starts_in(self, root: Lazy) -> Rows:
        """The number of the first row of each of an array's datasets."""
        if root not in self._starts_by_root:
            starts = [self._dataset_starts.get(name, _UNNUMBERED) for name in self._names_in(root)]
            self._starts_by_root[root] = np.array(starts)
        return self._starts_by_root[root]

    def _names_in(self, root: Lazy) -> list[Hashable]:
        return root.dataset_names(with_select=self._with_select)


class Footprints:
    """Finds the values beneath rows, in the datasets that windows or patches are cut from.

    Attributes:
        arrays: The loader's lazy arrays.
        pieces: All windows and patches among their views, the outer ones first. Segments that may
            overlap count as windows.
    """

    def __init__(self, arrays: Sequence[Lazy]) -> None:
        self.arrays = arrays
        trails = [trail for array in arrays for trail in trace_all_rows(array)]
        self._unlike_segments = _unlike_segments_on(trails)
        trails = [trail for trail in trails if self.pieces_on(trail)]
        all_pieces = (view for trail in trails for view in self.pieces_on(trail))
        self.pieces = list(dict.fromkeys(all_pieces))
        roots = [trail.end for trail in _without_side_tables(trails)]
        self._numbering = DatasetNumbering(roots, with_select=True)
        self._follows_functions = _have_unlike_frames(trails)

    def pieces_on(self, trail: Trail) -> list[Lazy]:
        """The windows and patches on a trail, but for patches that `stitch` puts together again."""
        put_together = [view.patches for view in trail.arrays if isinstance(view, Stitched)]
        pieces = [view for view in trail.arrays if view.has_pieces or view in self._unlike_segments]
        return [view for view in pieces if view not in put_together]

    def of_rows(self, rows: Regions) -> list[Trail]:
        """The watched values beneath some of the loader's rows, in all of its arrays."""
        return [trail for array in self.arrays for trail in self.beneath(array, rows)]

    def beneath(self, array: Lazy, regions: Regions) -> Iterator[Trail]:
        """The watched values beneath some regions of one array."""
        regions = regions.replace(follows_functions=self._follows_functions)
        for trail in trace(array, regions):
            found = self._numbering.locate(trail)
            if len(found):
                yield trail._replace(regions=found)


def _unlike_segments_on(trails: list[Trail]) -> set[Lazy]:
    """The segments whose data other segments cut in other places, so that they may overlap."""
    by_dataset: dict[Hashable, set[Segments]] = collections.defaultdict(set)
    for trail in trails:
        if segments := [view for view in trail.arrays if isinstance(view, Segments)]:
            for name in trail.end.dataset_names(with_select=True):
                by_dataset[name].add(segments[-1])
    unlike = [views for views in by_dataset.values() if len({view.digest for view in views}) > 1]
    return set[Lazy]().union(*unlike)


def _have_unlike_frames(trails: list[Trail]) -> bool:
    """Whether patches of one dataset lie side by side, but are cut after different functions."""
    frames: dict[Hashable, set[tuple[Lazy, ...]]] = collections.defaultdict(set)
    for trail in trails:
        are_patches = [isinstance(view, Patches) for view in trail.arrays]
        if any(are_patches):
            beneath_patches = trail.arrays[are_patches.index(True) : -1]
            frame = tuple(view for view in beneath_patches if not view.traces_boxes)
            for name in trail.end.dataset_names(with_select=True):
                frames[name, trail.regions.branch].add(frame)
    return any(len(found) > 1 for found in frames.values())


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
