"""The rows of a view, held so that even billions take no memory where they lie in stretches."""

from __future__ import annotations

import numpy as np

from keras_h5seq import machine
from keras_h5seq.rows import Rows, as_rows, bounds_of, run_of, spanned


class RowRanges:
    """`lengths[i]` consecutive rows from each `starts[i]`, end to end."""

    def __init__(self, starts: Rows, lengths: Rows) -> None:
        self.starts = starts[lengths > 0]
        self.lengths = lengths[lengths > 0]
        self._bounds = bounds_of(self.lengths)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def at(self, positions: Rows) -> Rows:
        runs = run_of(self._bounds, positions)
        rows: Rows = self.starts[runs] + positions - self._bounds[runs]
        return rows

    def between(self, start: int, stop: int) -> RowRanges:
        """The rows from position `start` to position `stop`."""
        firsts = self._bounds[:-1].clip(start, stop)
        ends = self._bounds[1:].clip(start, stop)
        return RowRanges(self.starts + firsts - self._bounds[:-1], ends - firsts)


class Remainder:
    """`rows` without those at some ascending positions. It holds no list of the rows that stay."""

    def __init__(self, rows: Members, dropped: Rows) -> None:
        self._rows = rows
        self._kept_before = dropped - np.arange(len(dropped))  # for each dropped row

    def __len__(self) -> int:
        return len(self._rows) - len(self._kept_before)

    def at(self, positions: Rows) -> Rows:
        return take(self._rows, positions + self._kept_before.searchsorted(positions, "right"))


Members = range | Rows | RowRanges | Remainder


def pick(members: Members, positions: range | Rows) -> Members:
    """The members at some positions, in a form that takes as little memory as it can."""
    if not isinstance(positions, range):
        return take(members, positions)
    if positions == range(len(members)):
        return members
    if isinstance(members, RowRanges) and positions.step == 1:
        return members.between(positions.start, positions.stop)
    if isinstance(members, RowRanges | Remainder):
        return members.at(as_rows(positions))
    if not positions:
        return range(0)
    # A range that counts down to 0 stops at -1, which a slice would read as the end.
    stop = positions.stop if positions.stop >= 0 else None
    return members[positions.start : stop : positions.step]


def take(members: Members, positions: Rows) -> Rows:
    """The row numbers at some positions."""
    if isinstance(members, range):
        if members.start == 0 and members.step == 1:
            return positions
        return members.start + positions * members.step
    if isinstance(members, np.ndarray):
        return members[positions]
    return members.at(positions)


def member_rows(members: Members, purpose: str) -> Rows:
    """Every member's row number. Raises if `purpose`, at four numbers a row, would not fit."""
    remedy = "Take a `subset` first, or split without shuffle, stratify and groups."
    machine.require_memory(32 * len(members), f"{purpose} for {len(members):,} rows", remedy)
    if isinstance(members, RowRanges):
        return spanned(members.starts, members.lengths)
    if isinstance(members, Remainder):
        return members.at(np.arange(len(members)))
    return as_rows(members)


def row_ranges_of(members: Members) -> RowRanges | None:
    """The members as ranges; None if they are held one by one."""
    if isinstance(members, RowRanges):
        return members
    if isinstance(members, range) and (members.step == 1 or len(members) < 2):
        return RowRanges(np.array([members.start]), np.array([len(members)]))
    return None


def runs_of(members: Members, purpose: str) -> RowRanges:
    """The members as the longest runs of consecutive rows. `purpose` is as for `member_rows`."""
    if ranges := row_ranges_of(members):
        starts = ranges.starts
        stops = starts + ranges.lengths
    else:
        starts = member_rows(members, purpose)
        stops = starts + 1
    is_edge = np.ones(len(starts) + 1, bool)
    is_edge[1:-1] = starts[1:] != stops[:-1]
    starts = starts[is_edge[:-1]]
    return RowRanges(starts, stops[is_edge[1:]] - starts)


def without(members: Members, positions: range) -> Members:
    """All the members but those at a run of positions."""
    ranges = row_ranges_of(members)
    if ranges is None:
        return Remainder(members, as_rows(positions))
    if positions.start == 0:
        return pick(members, range(positions.stop, len(members)))
    if positions.stop == len(members):
        return pick(members, range(positions.start))
    before = ranges.between(0, positions.start)
    after = ranges.between(positions.stop, len(members))
    starts = np.append(before.starts, after.starts)
    return RowRanges(starts, np.append(before.lengths, after.lengths))
