"""The rows of a view, held so that even billions take no memory where they lie in stretches."""

from __future__ import annotations

import numpy as np

from keras_h5seq import machine
from keras_h5seq.rows import Rows, as_rows, bounds_of, run_of, spanned


class RowRanges:
    """So many consecutive rows from each start, end to end."""

    def __init__(self, starts: Rows, lengths: Rows) -> None:
        self.starts, self.lengths = starts[lengths > 0], lengths[lengths > 0]
        self._bounds = bounds_of(self.lengths)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def at(self, positions: Rows) -> Rows:
        runs = run_of(self._bounds, positions)
        rows: Rows = self.starts[runs] + positions - self._bounds[runs]
        return rows

    def between(self, start: int, stop: int) -> RowRanges:
        lows, highs = self._bounds[:-1].clip(start, stop), self._bounds[1:].clip(start, stop)
        return RowRanges(self.starts + lows - self._bounds[:-1], highs - lows)


class Remainder:
    """`rows` without those at some ascending positions. It holds no list of its own."""

    def __init__(self, rows: Members, dropped: Rows) -> None:
        self._rows, self._kept_before = rows, dropped - np.arange(len(dropped))

    def __len__(self) -> int:
        return len(self._rows) - len(self._kept_before)

    def at(self, positions: Rows) -> Rows:
        return take(self._rows, positions + self._kept_before.searchsorted(positions, "right"))


Members = range | Rows | RowRanges | Remainder


def pick(members: Members, positions: range | Rows) -> Members:
    if not isinstance(positions, range):
        return take(members, positions)
    if positions == range(len(members)):
        return members
    if isinstance(members, RowRanges) and positions.step == 1:
        return members.between(positions.start, positions.stop)
    if isinstance(members, RowRanges | Remainder):
        return members.at(as_rows(positions))
    # A range that counts down to 0 stops at -1, which a slice would read as the end.
    stop = positions.stop if positions.stop >= 0 else None
    return members[positions.start : stop : positions.step] if positions else range(0)


def take(members: Members, positions: Rows) -> Rows:
    if not isinstance(members, range):
        return members[positions] if isinstance(members, np.ndarray) else members.at(positions)
    if members.start == 0 and members.step == 1:
        return positions
    return members.start + positions * members.step


def listed(members: Members, purpose: str) -> Rows:
    """Each row's number, for work that takes several numbers a row."""
    remedy = "Take a `subset` first, or split without shuffle, stratify and groups."
    machine.require_memory(32 * len(members), f"{purpose} for {len(members):,} rows", remedy)
    if isinstance(members, RowRanges):
        return spanned(members.starts, members.lengths)
    return (
        members.at(np.arange(len(members))) if isinstance(members, Remainder) else as_rows(members)
    )


def row_ranges_of(members: Members) -> RowRanges | None:
    """None for rows that are held one by one."""
    if isinstance(members, range) and (members.step == 1 or len(members) < 2):
        return RowRanges(np.array([members.start]), np.array([len(members)]))
    return members if isinstance(members, RowRanges) else None


def without(members: Members, positions: range) -> Members:
    """All but those at a run of positions."""
    if row_ranges_of(members) is None:
        return Remainder(members, as_rows(positions))
    parts = (
        pick(members, range(positions.start)),
        pick(members, range(positions.stop, len(members))),
    )
    if not len(parts[0]) or not len(parts[1]):
        return max(parts, key=len)
    before, after = map(row_ranges_of, parts)
    assert before and after  # noqa: PT018
    return RowRanges(
        np.append(before.starts, after.starts), np.append(before.lengths, after.lengths)
    )
