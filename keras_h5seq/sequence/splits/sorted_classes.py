"""Refusing a split by position that would hold out whole classes, because the labels are sorted."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from keras_h5seq.array.lazy import Lazy
from keras_h5seq.names import as_text, listing
from keras_h5seq.order.members import Members, runs_of, take
from keras_h5seq.rows import Array, Rows, run_of
from keras_h5seq.sequence import nests
from keras_h5seq.sequence.parts import LoaderSource
from keras_h5seq.sequence.sources import Sources
from keras_h5seq.sequence.splits.labels import classes_of

# The labels of so many evenly spaced rows are read: a few, and more if those may be sorted.
_SAMPLE_SIZES = (64, 8192)
_LEAST_ROWS_A_CLASS = 4
# Fewer rows than this may lie in order by chance.
_LEAST_ROWS = 16
# Classes are numbered from 0 or 1, though a dataset may have as few as one in so many of them.
_MOST_NUMBERS_A_CLASS = 50
# Sorted labels may come in so many runs for each class, as after joining a few sorted files.
_MOST_RUNS_A_CLASS = 3


def require_classes_in_training(
    sources: Sources, members: Members, validations: Sequence[Members]
) -> None:
    """Raise if `y` holds sorted classes, and any validation view holds all the rows of one."""
    if len(sources.parts) < 2 or len(members) < _LEAST_ROWS:
        return
    for name, target in nests.leaves(sources.parts[1], "y"):
        found = _sorted_classes(target, members)
        if found is None:
            continue
        rows, classes = found
        for validation in validations:
            is_held = _are_among(rows, validation)
            absent = np.setdiff1d(classes[is_held], classes[~is_held])
            if len(absent):
                if isinstance(target, Lazy) and target.classes is not None:
                    absent = target.classes[absent]
                raise ValueError(
                    f"The labels in `{name}`, {sources.label(name)}, are sorted by class. So this "
                    f"split would hold out the classes {listing(list(map(as_text, absent)))} "
                    "whole, and the model would never train on them. Pass stratify=True, or "
                    "shuffle=True. To hold out these very rows, choose each side with subset()."
                )


def _sorted_classes(target: LoaderSource, members: Members) -> tuple[Rows, Array] | None:
    """Some rows and their classes; None unless the target looks like a few classes, in order."""
    long_axes = [size for size in target.shape[1:] if size != 1]
    if len(long_axes) > 1 or (isinstance(target, Lazy) and target.is_ragged):
        return None
    # If the labels are no classes or cannot be read, it is for others to say so.
    with contextlib.suppress(OSError, TypeError, ValueError):
        classes_of(target[take(members, np.zeros(1, np.int64))], "A split")
        for size in _SAMPLE_SIZES:
            positions = np.linspace(0, len(members) - 1, min(size, len(members))).round()
            rows = take(members, np.minimum(positions.astype(np.int64), len(members) - 1))
            classes = classes_of(target[rows], "A split")
            distinct = np.unique(classes)
            run_count = 1 + np.count_nonzero(classes[1:] != classes[:-1])
            if run_count > _MOST_RUNS_A_CLASS * len(distinct) or not _may_be_classes(distinct):
                return None
        # A count that rises with the rows has many values for its rows, or short runs of each.
        has_few_values = len(distinct) ** 2 <= _LEAST_ROWS_A_CLASS * len(members)
        if has_few_values and run_count * _LEAST_ROWS_A_CLASS <= len(rows):
            return rows, classes
    return None


def _may_be_classes(distinct: Array) -> bool:
    """False for integers that are no numbers of classes, such as years or a running total."""
    if distinct.dtype.kind not in "iu":
        return distinct.dtype.kind in "OSUT"
    return bool(distinct[0] >= -1 and distinct[-1] <= _MOST_NUMBERS_A_CLASS * len(distinct))


def _are_among(rows: Rows, members: Members) -> Array:
    runs = runs_of(members, "A split")
    begun = run_of(np.sort(runs.starts), rows)
    ended = run_of(np.sort(runs.starts + runs.lengths), rows)
    are_among: Array = begun > ended
    return are_among
