"""The evidence of where samples lie: along the first axis, along the last, or one a dataset."""

from __future__ import annotations

import math
import os

from keras_h5seq.cli.families import SAMPLE, SHARD
from keras_h5seq.cli.suggest import hints
from keras_h5seq.cli.suggest.summary import LABEL, FileSetSummary, Item

# A dataset may be features by samples if its last axis is this many times as long as any
# other, and those are no longer than this.
_WIDE_RATIO = 20
_MOST_FEATURES = 64
# So many like datasets are samples, whatever they are called. Fewer may be layers or channels.
_CROWD = 20


def why_one_sample(summary: FileSetSummary, x: Item, companions: list[Item]) -> str | None:
    """Why each of the many datasets of `x` is one sample; None if nothing says so.

    `companions` are the items that have a dataset for each of those of `x`.
    """
    is_whole_picture = x.entry.kind == "pictures" and x.entry.dtype == "uint8" and x.rank == 1
    if x.rank == 0 or is_whole_picture:
        return "each is a single value or picture"
    if x.entry.kind != "numbers":
        return None

    labels = [item for item in companions if item.is_label]
    if any(_labels_each_row(label, x) for label in labels):
        return None
    if any(all(math.prod(shape) == 1 for shape in label.shapes) for label in labels):
        return "each has one label"
    if _differ(x, slice(1, None)):
        has_labels_along_last_axis = any(label.rows(-1) == x.rows(-1) for label in labels)
        if has_labels_along_last_axis and not _differ(x, slice(-1)):
            return None
        if x.entry.count == 1:
            return "their shapes differ"
    if x.entry.count > 1:
        return _why_one_in_each_dataset(summary, x, companions)
    return _why_one_in_each_file(summary, x, companions)


def holds_many_samples(x: Item, companions: list[Item]) -> bool:
    """Whether something says that each of the many datasets of `x` holds many samples."""
    is_one_in_each_file = x.entry.count == 1
    if is_one_in_each_file or SHARD.search(x.key) or x.entry.kind != "numbers":
        return True
    with_rows = [item for item in companions if item.rank]
    return any(item.rows(axis) == x.rows(axis) for item in with_rows for axis in (0, -1))


def sample_axis(x: Item, companions: list[Item], is_matlab: bool) -> int | None:
    """0 or -1, for datasets that each hold many samples. None if either may well be right."""
    if x.rank < 2 or x.entry.kind not in ("numbers", "sparse"):
        return 0
    labels = [item for item in companions if item.rank and item.is_label]
    fits_first = any(_has_rows_of(item, x, axis=0) for item in labels)
    fits_last = any(_has_rows_of(item, x, axis=-1) for item in labels)
    if fits_first != fits_last:
        return 0 if fits_first else -1
    if _differ(x, slice(1, None)) or is_matlab:
        return -1
    if not fits_first and _is_wide(x):
        return None
    return 0


def _differ(x: Item, axes: slice) -> bool:
    """Whether the datasets of `x` differ in length along any of these axes."""
    return len({shape[axes] for shape in x.shapes}) > 1


def _labels_each_row(label: Item, x: Item) -> bool:
    """Whether `label` has a class for each row of `x`, and is no mask of a whole volume."""
    is_small = label.rank <= 2 or label.rank < x.rank - 1
    return label.rank > 0 and is_small and label.rows() == x.rows()


def _has_rows_of(item: Item, x: Item, axis: int) -> bool:
    """Whether `item` is as long as `x` along `axis`. A column counts by its first axis too."""
    is_column = math.prod(item.shapes[0][1:]) == 1
    return item.rows(axis) == x.rows(axis) or (is_column and item.rows(0) == x.rows(axis))


def _is_wide(x: Item) -> bool:
    if len(x.shapes) > 1 or x.entry.kind != "numbers":
        return False
    *others, last = x.shapes[0]
    return last > _WIDE_RATIO * max(others) and max(others) <= _MOST_FEATURES


def _why_one_in_each_dataset(
    summary: FileSetSummary, x: Item, companions: list[Item]
) -> str | None:
    has_companion_by_row = any(
        0 < item.rank <= x.rank and item.rows() == x.rows() for item in companions
    )
    if SHARD.search(x.key) or (x.rank < 3 and has_companion_by_row):
        return None
    # Datasets of one number a row, beside a label for each of those rows, are a table's columns.
    if x.rank == 1 and any(set(label.rows()) == set(x.rows()) for label in summary.labels):
        return None
    if any(item.is_label for item in companions) or _has_label_attribute(summary, x):
        return "each has a label"
    is_numbered = all(name.rpartition("/")[2].isdigit() for name in x.names)
    if SAMPLE.search(x.key) or is_numbered:
        return "they are named like samples"
    have_like_channels = x.rank == 1 or not _differ(x, slice(-1, None))
    if x.entry.count >= _CROWD and have_like_channels:
        return "they are many, and alike"
    return None


def _has_label_attribute(summary: FileSetSummary, x: Item) -> bool:
    return any(map(LABEL.search, hints.label_attributes(summary, x)))


def _why_one_in_each_file(summary: FileSetSummary, x: Item, companions: list[Item]) -> str | None:
    file_name = os.path.basename(summary.surveys[0].path)
    if SHARD.search(file_name):
        return None
    if x.rank == 3 and any(item.is_label and item.shapes == x.shapes for item in companions):
        return "each file has one volume and its mask"
    if any(0 < item.rank < x.rank and item.rows() == x.rows() for item in companions):
        return None
    has_label = _has_label_attribute(summary, x)
    has_scalar = any(item.rank == 0 and item.entry.is_numeric for item in companions)
    looks_like_picture = x.rank == 3 and x.shapes[0][-1] in (1, 3)
    has_one_shape = len(set(x.shapes)) == 1
    if (
        SAMPLE.search(file_name)
        or has_label
        or (has_one_shape and (looks_like_picture or has_scalar))
    ):
        return "each file holds one"
    return None
