"""Dropping the training windows and patches that share values with validation."""

from __future__ import annotations

import numpy as np

from keras_h5seq.array.views.patches import Patches
from keras_h5seq.array.views.windows import Windows
from keras_h5seq.order.members import Members, RowRanges, listed, row_ranges_of
from keras_h5seq.rows import Array, Rows, grouped
from keras_h5seq.sequence.sources import Sources

# Beyond so many patches in a sample, whole layers of them are dropped, and none is looked at.
_MOST_COMPARED_PATCHES = 2**22


def apart(
    sources: Sources, train: Members, validation: Members, *, is_scattered: bool
) -> tuple[Members, Members]:
    for pieces, picks in sources.overlaps:
        is_windows = isinstance(pieces, Windows)
        kept = _outside(pieces, train, validation) if picks is None else None
        if kept is None:
            rows, held = (listed(each, "A split") for each in (train, validation))
            numbers = (rows, held) if picks is None else (picks[rows], picks[held])
            own = numbers[0] >= 0
            others = numbers[1][numbers[1] >= 0]
            touches = np.zeros(len(rows), bool)
            touches[own] = (_windows_touch if is_windows else _patches_touch)(
                pieces, numbers[0][own], others
            )
            kept = rows[~touches] if touches.any() else train
        kind = "window" if is_windows else "patch"
        slides = is_windows or np.less(pieces.stride, pieces.size).any()
        if is_scattered and slides and len(kept) < len(train):
            raise ValueError(
                f"A shuffled split of overlapping {kind}{'s' if is_windows else 'es'} would leak: "
                "those for validation would share values with those for training. Pass "
                "shuffle=False to hold out the end, or `groups` ('file', 'dataset' or one value a "
                f"{kind}) to hold out whole series."
            )
        if len(kept) == 0:
            size = f"{pieces.length:,} steps" if is_windows else pieces.size
            raise ValueError(
                f"Every training {kind} of {size} overlaps a validation {kind}. Use smaller ones "
                "or a smaller `validation_split`, or split by `groups`."
            )
        train = kept
    return train, validation


def _outside(pieces: Windows | Patches, train: Members, validation: Members) -> Members | None:
    """For stretches of rows, which may be billions long; None if each must be looked at."""
    kept, held = row_ranges_of(train), row_ranges_of(validation)
    if kept is None or held is None:
        return None
    if (
        isinstance(pieces, Patches)
        and not np.intersect1d(_ends(pieces, kept), _ends(pieces, held)).size
    ):
        return train  # each sample is whole on one side
    if len(held.starts) > 1:
        return None
    first, last = int(held.starts[0]), int(held.starts[0]) + len(held) - 1
    if isinstance(pieces, Windows):
        near = np.r_[
            max(0, first - pieces.reach) : first + 1,
            last : min(pieces.shape[0], last + pieces.reach + 1),
        ]
        touching = near[_windows_touch(pieces, near, np.array([first, last]))]
        low, high = int(touching.min()), int(touching.max()) + 1
    elif len(train) + len(held) <= _MOST_COMPARED_PATCHES:
        return None
    else:
        low, high = _layers_touching(pieces, first)[0], _layers_touching(pieces, last)[1]
    stops = kept.starts + kept.lengths
    starts = np.column_stack([kept.starts, np.maximum(kept.starts, high)]).ravel()
    return RowRanges(starts, np.column_stack([np.minimum(stops, low), stops]).ravel() - starts)


def _ends(patches: Patches, stretches: RowRanges) -> Rows:
    """The samples in which stretches begin or end. Those between them are whole."""
    return patches.under(np.append(stretches.starts, stretches.starts + stretches.lengths - 1))


def _layers_touching(patches: Patches, row: int) -> tuple[int, int]:
    """The range of patches that overlap this one along the first axis."""
    sample, position = patches.corners(np.array([row]))[0, :2].tolist()
    layers, *others = patches.positions(sample)
    near = np.flatnonzero(np.abs(layers - position) < patches.size[0])
    first = int(patches.first_of(np.array(sample)))
    size = int(np.prod([len(each) for each in others]))
    return first + size * int(near[0]), first + size * (int(near[-1]) + 1)


def _windows_touch(windows: Windows, rows: Rows, held: Rows) -> Array:
    (starts, stops) = windows.spans(rows)
    (held_starts, held_stops) = map(np.sort, windows.spans(held))
    touches: Array = held_starts.searchsorted(stops) > held_stops.searchsorted(starts, "right")
    return touches


def _patches_touch(patches: Patches, rows: Rows, held: Rows) -> Array:
    touches, held_by_sample = np.zeros(len(rows), bool), dict(grouped(patches.under(held)))
    for sample, where in grouped(patches.under(rows)):
        if sample not in held_by_sample:
            continue
        positions, first = patches.positions(sample), patches.first_of(np.array(sample))
        is_near = np.zeros([len(each) for each in positions], bool)
        is_near.flat[held[held_by_sample[sample]] - first] = True
        # Boxes overlap if they do along every axis, so the marks are spread one axis at a time.
        for axis, (starts, size) in enumerate(zip(positions, patches.size, strict=True)):
            sums = np.insert(is_near.cumsum(axis, np.int32), 0, 0, axis)
            lows = starts.searchsorted(starts - size, "right")
            highs = starts.searchsorted(starts + size)
            is_near = sums.take(highs, axis) > sums.take(lows, axis)
        touches[where] = is_near.flat[rows[where] - first]
    return touches
