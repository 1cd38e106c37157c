"""Finding the regions that share a value with any of some others."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from keras_h5seq import machine
from keras_h5seq.array.regions import Regions, joined
from keras_h5seq.array.tracing import Trail
from keras_h5seq.io.ranges import merged
from keras_h5seq.rows import Array, Rows, grouped, run_of


def owners_touching(trails: list[Trail], held: list[Trail]) -> Rows:
    """The owners of the regions in `trails` that share a value with a region in `held`.

    The rows of all regions are numbered by one `DatasetNumbering`.
    """
    if not trails or not held:
        return np.zeros(0, np.int64)
    regions, trail_numbers = _joined_regions(trails)
    held_regions, held_trail_numbers = _joined_regions(held)
    has_box = np.array([trail.regions.has_boxes for trail in trails])[trail_numbers]
    held_has_box = np.array([trail.regions.has_boxes for trail in held])[held_trail_numbers]

    shares_rows = _shares_rows(regions, held_regions)
    touches = shares_rows & ~has_box
    touches |= _shares_rows(regions, held_regions.pick(~held_has_box))
    # What is left to decide is whether boxes in the same rows meet.
    open_cases = np.flatnonzero(shares_rows & ~touches)
    held_boxes = np.flatnonzero(held_has_box)
    for ours, theirs in _clusters(regions, open_cases, held_regions, held_boxes):
        pairs = itertools.product(grouped(trail_numbers[ours]), grouped(held_trail_numbers[theirs]))
        for (number, some), (held_number, held_ones) in pairs:
            boxes = regions.pick(ours[some])
            others = held_regions.pick(theirs[held_ones])
            touches[ours[some]] |= _boxes_touch(trails[number], boxes, held[held_number], others)
    return np.unique(regions.owners[touches])


def _joined_regions(trails: list[Trail]) -> tuple[Regions, Rows]:
    """The regions of all trails, and the number of each region's trail."""
    parts = [trail.regions for trail in trails]
    return joined(parts), np.arange(len(parts)).repeat(list(map(len, parts)))


def _shares_rows(regions: Regions, held: Regions) -> Array:
    begun_before_stop = np.sort(held.starts).searchsorted(regions.stops)
    ended_by_start = np.sort(held.stops).searchsorted(regions.starts, "right")
    shares: Array = begun_before_stop > ended_by_start
    return shares


def _clusters(
    regions: Regions, chosen: Rows, held: Regions, held_chosen: Rows
) -> Iterator[tuple[Rows, Rows]]:
    """Some regions of both sides, in sets such as a sample's that share no row with other sets."""
    starts = np.append(regions.starts[chosen], held.starts[held_chosen])
    stops = np.append(regions.stops[chosen], held.stops[held_chosen])
    cluster_starts, _ = merged(starts, stops, gap=-1)
    held_by_cluster = dict(grouped(run_of(cluster_starts, held.starts[held_chosen])))
    for cluster, members in grouped(run_of(cluster_starts, regions.starts[chosen])):
        yield chosen[members], held_chosen[held_by_cluster[cluster]]


def _boxes_touch(trail: Trail, boxes: Regions, held_trail: Trail, held: Regions) -> Array:
    """Whether each of some boxes from `trail` may share a value with one from `held_trail`."""
    if trail.frame == held_trail.frame:
        return _meet(*_corners(boxes, held))
    return _shares_rows(boxes, held)


def _corners(regions: Regions, held: Regions) -> Iterator[Rows]:
    """The lows and the highs of both sides, with a line for each axis, that of the rows first."""
    rank = max(regions.lows.shape[1], held.lows.shape[1])
    for side in (regions.with_box_rank(rank), held.with_box_rank(rank)):
        yield np.vstack([side.starts, side.lows.T])
        yield np.vstack([side.stops, side.highs.T])


def _meet(lows: Rows, highs: Rows, held_lows: Rows, held_highs: Rows) -> Array:
    """Whether each box overlaps any held box.

    The held boxes' edges cut space into a grid of cells. The cells that they cover are marked, and
    a table of running sums gives the number of marked cells under any other box.
    """
    edges = [np.union1d(*ends) for ends in zip(held_lows, held_highs, strict=True)]
    shape = [len(axis_edges) for axis_edges in edges]
    machine.require_memory(
        12 * math.prod(shape),
        "Comparing the patches of both sides of a split",
        "Use a larger `stride`, or keep each sample's patches in one of the `groups`.",
    )
    cover = np.zeros(shape, np.int32)
    for sign, corner in _signed_corners(*_cells(edges, held_lows, held_highs)):
        np.add.at(cover, corner, np.int32(sign))
    _accumulate(cover)

    # With a line of zeros ahead on each axis, an entry counts the marked cells before it.
    marked_before = np.zeros(shape, np.int32)
    rank = len(shape)
    marked_before[(slice(1, None),) * rank] = cover[(slice(-1),) * rank] > 0
    _accumulate(marked_before)
    marked = np.zeros(lows.shape[1], np.int64)
    for sign, corner in _signed_corners(*_cells(edges, lows, highs)):
        marked += sign * marked_before[corner]
    return marked.astype(bool)


def _cells(edges: list[Rows], lows: Rows, highs: Rows) -> tuple[list[Rows], list[Rows]]:
    """On each axis, the first cell under each box and the cell after its last."""
    firsts = []
    stops = []
    for axis_edges, low, high in zip(edges, lows, highs, strict=True):
        firsts.append(run_of(axis_edges, low).clip(0))
        stops.append(axis_edges.searchsorted(high).clip(None, len(axis_edges) - 1))
    return firsts, stops


def _signed_corners(
    firsts: list[Rows], stops: list[Rows]
) -> Iterator[tuple[int, tuple[Rows, ...]]]:
    """Each corner of the boxes, with its sign in the rule of inclusion and exclusion."""
    ends = (firsts, stops)
    for sides in itertools.product((0, 1), repeat=len(firsts)):
        yield (-1) ** sum(sides), tuple(ends[side][axis] for axis, side in enumerate(sides))


def _accumulate(table: Array) -> None:
    for axis in range(table.ndim):
        np.cumsum(table, axis, out=table)
