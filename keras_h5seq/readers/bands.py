"""Planning a read of chunked data so that no chunk is decoded twice.

A band is the rows that share their chunks; a tile is the part of a row that lies in one chunk.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from keras_h5seq.rows import Rows

# A band's number, the positions in the result that it fills, and its rows for them, ascending.
Band: TypeAlias = tuple[int, slice | Rows, slice | Rows]


def is_run(rows: Rows) -> bool:
    """Whether each row follows the one before it."""
    return bool(rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all())


def bands_of(rows: Rows, height: int, first: int = 0) -> list[Band]:
    """Group `rows`, which fill the result from position `first`, by band.

    It gives slices wherever possible, since NumPy copies those far faster.
    """
    if len(rows) == 1:
        number, at = divmod(rows.item(), height)
        return [(number, slice(first, first + 1), slice(at, at + 1))]
    follow_on = is_run(rows)
    order = np.arange(len(rows)) if follow_on else rows.argsort()
    numbers, inside = np.divmod(rows[order], height)
    order += first
    firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
    table = np.stack([numbers[firsts], order[firsts], inside[firsts], firsts]).T.tolist()
    bands: list[Band] = []
    for (number, to, at, low), high in zip(table, [*firsts[1:].tolist(), len(rows)], strict=True):
        count = high - low
        if follow_on or count == 1:
            bands.append((number, slice(to, to + count), slice(at, at + count)))
        else:
            bands.append((number, order[low:high], inside[low:high]))
    return bands


def cuts_of(cut: slice, step: int) -> list[tuple[int, slice, slice]]:
    """Along one axis, each chunk under `cut`: its number, the part wanted, and where that goes."""
    cuts = []
    for number in range(cut.start // step, -(-cut.stop // step)):
        start = number * step
        low, high = max(cut.start, start), min(cut.stop, start + step)
        cuts.append(
            (number, slice(low - start, high - start), slice(low - cut.start, high - cut.start))
        )
    return cuts


def tiles_of(shape: Sequence[int], tile: Sequence[int]) -> list[tuple[slice, ...]]:
    """The boxes that cut `shape` into tiles, in C order; those at the edges may be smaller."""
    cuts = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, tile, strict=True)
    ]
    return list(itertools.product(*cuts))
