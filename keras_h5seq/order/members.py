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


Members = range | Rows | RowRanges


def pick(members: Members, positions: range | Rows) -> Members:
    if not isinstance(positions, range):
        return take(members, positions)
    if isinstance(members, RowRanges):
        is_plain = positions.step == 1
        return (
            members.between(positions.start, positions.stop)
            if is_plain
            else members.at(as_rows(positions))
        )
    # A range that counts down to 0 stops at -1, which a slice would read as the end.
    stop = positions.stop if positions.stop >= 0 else None
    return members[positions.start : stop : positions.step] if positions else range(0)


def take(members: Members, positions: Rows) -> Rows:
    if not isinstance(members, range):
        return members.at(positions) if isinstance(members, RowRanges) else members[positions]
    if members.start == 0 and members.step == 1:
        return positions
    return members.start + positions * members.step


def listed(members: Members, purpose: str) -> Rows:
    """Each row's number, for work that takes several numbers a row."""
    remedy = "Take a `subset` first, or split without shuffle, stratify and groups."
    machine.require_memory(32 * len(members), f"{purpose} for {len(members):,} rows", remedy)
    return (
        spanned(members.starts, members.lengths)
        if isinstance(members, RowRanges)
        else as_rows(members)
    )


def row_ranges_of(members: Members) -> RowRanges | None:
    """None for rows that are held one by one."""
    if isinstance(members, range) and (members.step == 1 or len(members) < 2):
        return RowRanges(np.array([members.start]), np.array([len(members)]))
    return members if isinstance(members, RowRanges) else None


def without(members: Members, positions: range) -> Members:
    """All but those at a run of positions."""
    parts = (
        pick(members, range(positions.start)),
        pick(members, range(positions.stop, len(members))),
    )
    if not len(parts[0]) or not len(parts[1]):
        return max(parts, key=len)
    before, after = map(row_ranges_of, parts)
    if before is None or after is None:
        return np.concatenate([listed(part, "A fold") for part in parts])
    return RowRanges(
        np.append(before.starts, after.starts), np.append(before.lengths, after.lengths)
    )
