"""Following regions of an array down through its views, along every input."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.regions import Regions


class Trail(NamedTuple):
    """One way down from an array, and the regions that it comes to.

    Attributes:
        arrays: Each array on the way, from the top one to the one that the regions are in.
        frame: Empty if the boxes are positions in the last array. Else they are positions in the
            result of a view such as `map`, which may have moved values within each sample, and
            this holds the arrays from that view down. Only boxes of one frame can be compared.
    """

    arrays: tuple[Lazy, ...]
    regions: Regions
    frame: tuple[Lazy, ...] = ()

    @property
    def end(self) -> Lazy:
        return self.arrays[-1]

    @property
    def crosses_pieces(self) -> bool:
        return any(array.has_pieces for array in self.arrays)

    @property
    def keeps_samples(self) -> bool:
        """Whether each sample at the top is made of one whole sample at the end."""
        steps = itertools.pairwise(self.arrays)
        return all(view.keeps_samples_of(source) for view, source in steps)


def trace(array: Lazy, regions: Regions, *, stop_at_pieces: bool = False) -> Iterator[Trail]:
    """The regions of stored or in-memory arrays that these regions of `array` rest on.

    With `stop_at_pieces`, a trail ends at the first windows or patches that it meets.
    """
    if not len(regions):
        return
    if not array.made_from or (stop_at_pieces and array.has_pieces):
        yield Trail((array,), regions)
        return
    found = None
    if array.traces_boxes or not regions.has_boxes:
        found = array.regions_beneath(regions)
    elif regions.follows_functions:
        found = array.boxes_in_place(regions)
    if found is None:
        yield from _with_framed_boxes(array, regions)
        return
    for source, beneath in found:
        for trail in trace(source, beneath, stop_at_pieces=stop_at_pieces):
            yield trail._replace(arrays=(array, *trail.arrays))


def trace_all_rows(array: Lazy) -> Iterator[Trail]:
    """Every way down from `array` that any of its rows takes."""
    return trace(array, Regions.of_rows(np.array([0]), np.array(array.shape[:1]), is_coarse=True))


def own_pieces(array: Lazy) -> list[Lazy]:
    """The windows and patches that are the array's very rows, with no `take` or join between."""
    if array.has_pieces:
        return [array]
    if not array.keeps_row_numbers:
        return []
    return [pieces for source in array.made_from for pieces in own_pieces(source)]


def _with_framed_boxes(view: Lazy, regions: Regions) -> Iterator[Trail]:
    """Trace whole rows, since `view` cannot say where a box's values were before it."""
    whole_rows = regions.without_boxes().replace(owners=np.arange(len(regions)))
    for trail in trace(view, whole_rows):
        above = regions.pick(trail.regions.owners)
        found = trail.regions.replace(owners=above.owners)
        if trail.keeps_samples:
            found = found.replace(lows=above.lows, highs=above.highs)
            yield Trail(trail.arrays, found, frame=trail.arrays)
        else:
            yield trail._replace(regions=found)
