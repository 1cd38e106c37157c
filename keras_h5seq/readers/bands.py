"""Planning a read of chunked data so that no chunk is decoded twice.

A band is the rows that share their chunks; a tile is the part of a row that lies in one chunk.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_h5seq.rows import Array, Rows, as_rows, ceil_div, is_run


class Band(NamedTuple):
    """The rows that are wanted from one band.

    Attributes:
        in_result: The positions in the result that the rows fill.
        in_band: The rows, ascending, counted from the band's first.
    """

    number: int
    in_result: slice | Rows
    in_band: slice | Rows


class AxisCut(NamedTuple):
    """Along one axis: a chunk's number, the part of it that is wanted, and where that goes."""

    number: int
    in_chunk: slice
    in_result: slice


def bands_of(rows: range | Rows, height: int, first: int = 0) -> list[Band]:
    """Group `rows`, which fill the result from position `first`, into bands of `height` rows.

    It gives slices wherever possible, since NumPy copies those far faster.
    """
    if len(rows) == 1 or is_run(rows):
        start = int(rows[0])
        cuts = cuts_of(slice(start, start + len(rows)), height)
        return [Band(cut.number, shifted(cut.in_result, first), cut.in_chunk) for cut in cuts]
    rows = as_rows(rows)
    order = rows.argsort()
    numbers, in_band = np.divmod(rows[order], height)
    in_result = order + first
    starts = np.flatnonzero(np.diff(numbers, prepend=-1))
    stops = [*starts[1:].tolist(), len(rows)]
    # One conversion to Python's integers is much quicker than one for each value.
    table = np.stack([starts, numbers[starts], in_result[starts], in_band[starts]]).T.tolist()
    bands = []
    for (start, number, position, row), stop in zip(table, stops, strict=True):
        count = stop - start
        if count == 1:
            bands.append(Band(number, slice(position, position + count), slice(row, row + count)))
        else:
            bands.append(Band(number, in_result[start:stop], in_band[start:stop]))
    return bands


def cuts_of(wanted: slice, chunk_length: int) -> list[AxisCut]:
    """The chunks under `wanted`, along one axis."""
    cuts = []
    for number in range(wanted.start // chunk_length, ceil_div(wanted.stop, chunk_length)):
        chunk_start = number * chunk_length
        start = max(wanted.start, chunk_start)
        stop = min(wanted.stop, chunk_start + chunk_length)
        in_chunk = slice(start - chunk_start, stop - chunk_start)
        in_result = slice(start - wanted.start, stop - wanted.start)
        cuts.append(AxisCut(number, in_chunk, in_result))
    return cuts


def shifted(cut: slice, distance: int) -> slice:
    return slice(cut.start + distance, cut.stop + distance)


def untiled(tiles: Array, rank: int, first_axis: int = 0) -> Array:
    """Put tiles together. From `first_axis` on, `rank` axes count tiles, and `rank` lie in one."""
    before = tiles.shape[:first_axis]
    grid = tiles.shape[first_axis : first_axis + rank]
    tile = tiles.shape[first_axis + rank : first_axis + 2 * rank]
    after = tiles.shape[first_axis + 2 * rank :]
    order = list(range(first_axis))
    for axis in range(first_axis, first_axis + rank):
        order += [axis, axis + rank]
    order += range(first_axis + 2 * rank, tiles.ndim)
    return tiles.transpose(order).reshape(*before, *np.multiply(grid, tile), *after)


def tiles_of(shape: Sequence[int], tile: Sequence[int]) -> list[tuple[slice, ...]]:
    """The boxes that cut `shape` into tiles, in C order; those at the edges may be smaller."""
    cuts = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, tile, strict=True)
    ]
    return list(itertools.product(*cuts))
