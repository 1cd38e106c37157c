"""Dropping the training rows whose windows or patches share stored values with validation."""

from __future__ import annotations

import numpy as np

from keras_h5seq.array import regions
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.regions import Regions
from keras_h5seq.array.tracing import Trail
from keras_h5seq.array.views.patches import Patches
from keras_h5seq.array.views.segments import Segments
from keras_h5seq.array.views.windows import Windows
from keras_h5seq.io.ranges import merged
from keras_h5seq.order.members import Members, RowRanges, row_ranges_of, runs_of
from keras_h5seq.rows import Array, Rows, bounds_of, ceil_div, run_of, spanned
from keras_h5seq.sequence.splits.footprints import Footprints
from keras_h5seq.sequence.splits.touching import owners_touching

# A range of training rows that touches validation is cut into so many parts, to see which do.
_PARTS_OF_A_RANGE = 1024


def drop_overlaps(
    footprints: Footprints, train: Members, validation: Members, *, is_scattered: bool
) -> tuple[Members, Members]:
    """Both sides of a split, without the training rows that share stored values with validation.

    `is_scattered` says that validation rows were drawn one by one, and not as a stretch or group.
    """
    if not footprints.pieces:
        return train, validation
    are_ranges = row_ranges_of(train) is not None and row_ranges_of(validation) is not None
    is_coarse = are_ranges and len(train) + len(validation) > regions.MOST_LISTED_ROWS
    held = footprints.of_rows(_regions_of(runs_of(validation, "A split"), is_coarse))
    runs = runs_of(train, "A split")
    candidates = _regions_of(runs, is_coarse)
    candidates = candidates.pick(_touch(footprints, candidates, held))
    if not len(candidates):
        return train, validation
    if is_scattered:
        _refuse_if_sliding(footprints.pieces)
    kept = _without(runs, _touching_parts(footprints, candidates, held))
    if not len(kept):
        raise _nothing_left(footprints.pieces[0])
    if are_ranges:
        return kept, validation
    return spanned(kept.starts, kept.lengths), validation


def _regions_of(runs: RowRanges, is_coarse: bool) -> Regions:
    return Regions.of_rows(runs.starts, runs.starts + runs.lengths, is_coarse=is_coarse)


def _touch(footprints: Footprints, rows: Regions, held: list[Trail]) -> Array:
    """Whether each range of the loader's rows may share a value with `held`."""
    trails = footprints.of_rows(rows.replace(owners=np.arange(len(rows))))
    touches = np.zeros(len(rows), bool)
    touches[owners_touching(trails, held)] = True
    return touches


def _touching_parts(footprints: Footprints, candidates: Regions, held: list[Trail]) -> Regions:
    """Narrow down ranges that touch `held` somewhere to the parts of them that do."""
    found = []
    while len(candidates):
        parts = _cut_up(candidates)
        parts = parts.pick(_touch(footprints, parts, held))
        is_settled = parts.stops - parts.starts == 1
        if parts.is_coarse:  # billions of rows may touch, so a part goes whole if both its ends do
            first_rows = parts.moved(parts.starts, parts.starts + 1)
            last_rows = parts.moved(parts.stops - 1, parts.stops)
            is_settled |= _touch(footprints, first_rows, held) & _touch(footprints, last_rows, held)
        found.append(parts.pick(is_settled))
        candidates = parts.pick(~is_settled)
    return regions.joined(found)


def _cut_up(ranges: Regions) -> Regions:
    lengths = ranges.stops - ranges.starts
    part_lengths = ceil_div(lengths, _PARTS_OF_A_RANGE)
    counts = ceil_div(lengths, part_lengths)
    parts = ranges.pick(np.arange(len(ranges)).repeat(counts))
    part_lengths = part_lengths.repeat(counts)
    starts = parts.starts + spanned(np.zeros_like(counts), counts) * part_lengths
    return parts.moved(starts, np.minimum(starts + part_lengths, parts.stops))


def _without(runs: RowRanges, dropped: Regions) -> RowRanges:
    """The runs in their order, without some parts, each of which is owned by its run."""
    bounds = bounds_of(runs.lengths)
    # Adding its run's shift to a row gives the row's position among all the runs, end to end.
    shifts = bounds[:-1] - runs.starts
    gap_starts, gap_stops = merged(
        dropped.starts + shifts[dropped.owners], dropped.stops + shifts[dropped.owners], gap=0
    )
    cuts = np.unique(np.concatenate([bounds, gap_starts, gap_stops]))
    positions: Rows = cuts[:-1]
    is_kept = run_of(gap_starts, positions) == run_of(gap_stops, positions)
    starts = positions - shifts[run_of(bounds, positions)]
    return RowRanges(starts[is_kept], np.diff(cuts)[is_kept])


def _refuse_if_sliding(all_pieces: list[Lazy]) -> None:
    """Raise unless only the last patch along each axis overlaps its neighbour."""
    for pieces in all_pieces:
        if isinstance(pieces, Windows):
            raise _shuffled_leak("window", "windows")
        if isinstance(pieces, Segments):
            raise _shuffled_leak("segment", "segments")
        if pieces.slides:
            raise _shuffled_leak("patch", "patches")


def _shuffled_leak(kind: str, kinds: str) -> ValueError:
    return ValueError(
        f"A shuffled split of overlapping {kinds} would leak: "
        "those for validation would share values with those for training. Pass "
        "shuffle=False to hold out the end, or `groups` ('file', 'dataset' or one value a "
        f"{kind}) to hold out whole series."
    )


def _nothing_left(pieces: Lazy) -> ValueError:
    if isinstance(pieces, Patches):
        fault = f"patch of {pieces.size} overlaps a validation patch"
    elif isinstance(pieces, Windows):
        fault = f"window of {pieces.length:,} steps overlaps a validation window"
    else:
        fault = "segment overlaps a validation segment"
    return ValueError(
        f"Every training {fault}, in {pieces.label}. Use smaller ones or a smaller "
        "`validation_split`, or split by `groups`. If take() or concatenate() repeats the data, "
        "split it before repeating it, or choose each side with subset()."
    )
