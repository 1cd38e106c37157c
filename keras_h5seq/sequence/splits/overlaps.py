"""Dropping the training windows and patches that share values with validation."""

from __future__ import annotations

import math

import numpy as np

from keras_h5seq.array.lazy import Overlap
from keras_h5seq.array.views.patches import Patches
from keras_h5seq.array.views.windows import Windows
from keras_h5seq.order.members import Members, RowRanges, member_rows, row_ranges_of
from keras_h5seq.rows import Array, Rows, grouped
from keras_h5seq.sequence.sources import Sources

# Beyond so many patches in a sample, whole layers of them are dropped, and none is looked at.
_MOST_COMPARED_PATCHES = 2**22


def apart(
    sources: Sources, train: Members, validation: Members, *, is_scattered: bool
) -> tuple[Members, Members]:
    """Both sides of a split, without the training rows that share stored values with validation.

    `is_scattered` says that validation rows were drawn one by one, and not as a stretch or group.
    """
    for overlap in sources.overlaps:
        kept = None
        if overlap.picks is None:
            kept = _outside_by_ranges(overlap.pieces, train, validation)
        if kept is None:
            kept = _outside_by_rows(overlap, train, validation)
        if is_scattered and len(kept) < len(train):
            _refuse_if_sliding(overlap.pieces)
        if len(kept) == 0:
            raise _nothing_left(overlap.pieces)
        train = kept
    return train, validation


def _refuse_if_sliding(pieces: Windows | Patches) -> None:
    """Raise unless only the last patch along each axis overlaps its neighbour."""
    if isinstance(pieces, Windows):
        kind = "window"
        kinds = "windows"
    elif np.less(pieces.stride, pieces.size).any():
        kind = "patch"
        kinds = "patches"
    else:
        return
    raise ValueError(
        f"A shuffled split of overlapping {kinds} would leak: "
        "those for validation would share values with those for training. Pass "
        "shuffle=False to hold out the end, or `groups` ('file', 'dataset' or one value a "
        f"{kind}) to hold out whole series."
    )


def _nothing_left(pieces: Windows | Patches) -> ValueError:
    if isinstance(pieces, Windows):
        fault = f"window of {pieces.length:,} steps overlaps a validation window"
    else:
        fault = f"patch of {pieces.size} overlaps a validation patch"
    return ValueError(
        f"Every training {fault}. Use smaller ones or a smaller `validation_split`, or split by "
        "`groups`."
    )


def _outside_by_rows(overlap: Overlap, train: Members, validation: Members) -> Members:
    """The training rows that touch no validation row, found by looking at each."""
    rows = member_rows(train, "A split")
    train_pieces = rows
    held_pieces = member_rows(validation, "A split")
    if overlap.picks is not None:
        train_pieces = overlap.picks[train_pieces]
        held_pieces = overlap.picks[held_pieces]
    held_pieces = held_pieces[held_pieces >= 0]
    is_piece = train_pieces >= 0
    touches = np.zeros(len(rows), bool)
    if isinstance(overlap.pieces, Windows):
        touches[is_piece] = _windows_touch(overlap.pieces, train_pieces[is_piece], held_pieces)
    else:
        touches[is_piece] = _patches_touch(overlap.pieces, train_pieces[is_piece], held_pieces)
    if not touches.any():
        return train
    return rows[~touches]


def _outside_by_ranges(
    pieces: Windows | Patches, train: Members, validation: Members
) -> Members | None:
    """As `_outside_by_rows`, for ranges that may be billions long. None if that cannot be done."""
    kept = row_ranges_of(train)
    held = row_ranges_of(validation)
    if kept is None or held is None:
        return None
    if isinstance(pieces, Patches):
        shared_samples = np.intersect1d(
            _samples_at_ends(pieces, kept), _samples_at_ends(pieces, held)
        )
        if not shared_samples.size:  # each sample is whole on one side
            return train
    if len(held.starts) > 1:
        return None
    first = int(held.starts[0])
    last = first + len(held) - 1
    if isinstance(pieces, Windows):
        return _without(kept, *_windows_touching(pieces, first, last))
    if len(train) + len(held) <= _MOST_COMPARED_PATCHES:
        return None
    start, _ = _layers_touching(pieces, first)
    _, stop = _layers_touching(pieces, last)
    return _without(kept, start, stop)


def _without(ranges: RowRanges, gap_start: int, gap_stop: int) -> RowRanges:
    """Each range cut into its part before a gap and its part after it. Either may be empty."""
    old_stops = ranges.starts + ranges.lengths
    starts = np.column_stack([ranges.starts, np.maximum(ranges.starts, gap_stop)]).ravel()
    stops = np.column_stack([np.minimum(old_stops, gap_start), old_stops]).ravel()
    return RowRanges(starts, stops - starts)


def _samples_at_ends(patches: Patches, ranges: RowRanges) -> Rows:
    """The samples in which ranges of patches begin or end. Those between them are whole."""
    return patches.samples_of(np.append(ranges.starts, ranges.starts + ranges.lengths - 1))


def _windows_touching(windows: Windows, first: int, last: int) -> tuple[int, int]:
    """The range of windows that overlap any from `first` to `last`."""
    before = np.arange(max(0, first - windows.reach), first + 1)
    after = np.arange(last, min(windows.shape[0], last + windows.reach + 1))
    near = np.concatenate([before, after])
    touching = near[_windows_touch(windows, near, np.array([first, last]))]
    return int(touching.min()), int(touching.max()) + 1


def _layers_touching(patches: Patches, row: int) -> tuple[int, int]:
    """The range of patches that overlap this one along the first axis."""
    box = patches.boxes(np.array([row]))
    layers, *other_axes = patches.positions(int(box.starts[0]))
    near = np.flatnonzero(np.abs(layers - box.corners[0, 0]) < patches.size[0])
    first = int(patches.first_of(box.starts)[0])
    in_layer = math.prod(map(len, other_axes))
    return first + in_layer * int(near[0]), first + in_layer * (int(near[-1]) + 1)


def _windows_touch(windows: Windows, rows: Rows, held: Rows) -> Array:
    """Whether each of `rows` shares a time step with any of the `held` windows."""
    starts, stops = windows.spans(rows)
    held_starts, held_stops = map(np.sort, windows.spans(held))
    begun_before_stop = held_starts.searchsorted(stops)
    ended_by_start = held_stops.searchsorted(starts, "right")
    touches: Array = begun_before_stop > ended_by_start
    return touches


def _patches_touch(patches: Patches, rows: Rows, held: Rows) -> Array:
    """Whether each of `rows` shares a value with any of the `held` patches."""
    touches = np.zeros(len(rows), bool)
    held_by_sample = dict(grouped(patches.samples_of(held)))
    for sample, where in grouped(patches.samples_of(rows)):
        if sample not in held_by_sample:
            continue
        positions = patches.positions(sample)
        first = patches.first_of(np.array(sample))
        is_near = np.zeros([len(starts) for starts in positions], bool)
        is_near.flat[held[held_by_sample[sample]] - first] = True
        # Boxes overlap if they do along every axis, so the marks are spread one axis at a time.
        for axis, (starts, size) in enumerate(zip(positions, patches.size, strict=True)):
            marks_before = np.insert(is_near.cumsum(axis, np.int32), 0, 0, axis)
            first_near = starts.searchsorted(starts - size, "right")
            stop_near = starts.searchsorted(starts + size)
            is_near = marks_before.take(stop_near, axis) > marks_before.take(first_near, axis)
        touches[where] = is_near.flat[rows[where] - first]
    return touches
