"""What can be wrong with the values themselves. Each function yields one message a problem."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from keras_h5seq.diagnosis.sample import Sample
from keras_h5seq.names import listing
from keras_h5seq.rows import Array

# Root mean squares beyond which default initialisers and learning rates stop working.
_LARGEST_INPUT, _SMALLEST_INPUT, _LARGEST_TARGET = 20, 1e-3, 100
_WORST_IMBALANCE = 10


def features(values: Array) -> Array:
    """One column for each position along the last axis."""
    return values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)


def finite(values: Array) -> Array:
    return values if values.dtype.kind != "f" else np.where(np.isfinite(values), values, 0)


def _in_any_place(marks: Array) -> Array:
    return np.asarray(marks.reshape(len(marks), -1).any(axis=1))


def classes_in(y: Array) -> Array | None:
    """Each row's class, if `y` looks like class labels and not like measurements."""
    if y.ndim == 2 and y.shape[1] > 1:
        is_one_hot = y.min() >= 0 and np.isclose(y.sum(axis=1), 1, atol=0.01).mean() >= 0.75
        return y.argmax(axis=1) if is_one_hot else None
    if y.size != len(y) or not np.isfinite(y).all() or (y != y.astype(np.int64)).any():
        return None
    classes = y.reshape(-1).astype(np.int64)
    distinct = np.unique(classes)
    is_dense = abs(distinct[0]) <= 1 and distinct[-1] <= 2 * len(distinct) + 1
    return classes if is_dense and len(distinct) <= max(20, len(y) // 10) else None


def not_finite(sample: Sample) -> Iterator[str]:
    for name, values in sample.arrays.items():
        for what, test in (("NaN", np.isnan), ("infinity", np.isinf)):
            bad = _in_any_place(test(values))
            if bad.any():
                yield (
                    f"`{name}` holds {what} in {bad.sum():,} of {len(bad):,} rows sampled, first "
                    f"in {sample.first(name, bad)}. One is enough to make the loss NaN: replace "
                    "them in `preprocess`, or leave those rows out with `subset`."
                )


def unscaled(name: str, values: Array) -> Iterator[str]:
    columns = features(finite(values))
    sizes = np.sqrt(np.einsum("ij,ij->j", columns, columns, dtype=np.float64) / len(columns))
    is_input = name.startswith("x")
    if sizes.max() > (_LARGEST_INPUT if is_input else _LARGEST_TARGET) or (
        is_input and 0 < sizes.max() < _SMALLEST_INPUT
    ):
        layer = (
            "; or start the model with a Normalization layer, set from "
            "loader.stats(preprocessed=True)"
        )
        yield (
            f"`{name}` is unscaled: it runs from {columns.min():.4g} to {columns.max():.4g}. A "
            "network needs values near 1 in size, or its loss jumps or stalls. Scale them in "
            f"`preprocess`{layer * is_input}."
        )


def looks_like_ids(values: Array) -> bool:
    """Token numbers for an Embedding are large, and rightly so."""
    is_wide_integer = values.dtype.kind in "iu" and values.dtype.itemsize >= 2
    return bool(is_wide_integer and values.ndim <= 2 and values.min() >= 0 and values.max() > 255)


def constant(name: str, values: Array) -> Iterator[str]:
    columns = features(values)
    fixed = np.flatnonzero(columns.min(axis=0) == columns.max(axis=0)).tolist()
    # The last axis of a plain image is its width, and a blank margin is no fault.
    is_image = values.ndim > 2 and values.shape[-2] == values.shape[-1] > 4
    is_margin = is_image and len(fixed) < columns.shape[1]
    # In sparse data, a feature that the sample happens to lack is no fault either.
    is_rare = (
        len(fixed) < columns.shape[1]
        and np.count_nonzero(values) < values.size / 4
        and not columns[0, fixed].any()
    )
    if fixed and len(values) > 1 and not (is_margin or is_rare or values.dtype == bool):
        yield (
            f"`{name}` has {len(fixed):,} constant feature{'s' * (len(fixed) > 1)} of "
            f"{columns.shape[1]:,} along its last axis: {listing(fixed)}. A constant teaches "
            "nothing, and dividing by its deviation gives NaN. Check how it was written, or leave "
            "it out with `select` or `fields`."
        )


def unwritten(sample: Sample) -> Iterator[str]:
    """HDF5 gives rows that were never written one fill value throughout, usually 0."""
    for name, values in sample.stored.items():
        if values.dtype == bool and values.reshape(len(values), -1)[:, 0].all():  # a mask
            continue
        rows = values.reshape(len(values), -1)
        is_flat = rows.min(axis=1) == rows.max(axis=1)
        if not is_flat.any():
            continue
        levels, counts = np.unique(rows[is_flat, 0], return_counts=True)
        fill = levels[counts.argmax()]
        blank = is_flat & (rows[:, 0] == fill)
        if blank.all():
            is_suspect = True
        else:
            # Sparse or coarse data has such rows by chance, but not as a long tail.
            tail = int(np.argmin(blank[::-1]))
            chance = max((rows[~blank] == fill).mean() ** rows.shape[1], is_flat[~blank].mean())
            rate = (blank.sum() - tail + 1) / (len(rows) - tail + 1)
            is_suspect = chance * len(rows) < 0.01 or (tail >= 5 and rate**tail < 1e-6)
        if is_suspect:
            yield (
                f"`{name}` has {blank.sum():,} of {len(rows):,} rows sampled that hold only "
                f"{fill:g}, as unwritten rows do, first in {sample.first(name, blank)}. Finish "
                "writing the file, or leave those rows out with `subset`."
            )


def not_one_hot(sample: Sample, name: str) -> Iterator[str]:
    bad = _in_any_place(np.abs(sample.arrays[name].sum(axis=-1, dtype=np.float64) - 1) > 0.01)
    if bad.any():
        yield (
            f"One-hot rows must sum to 1, but {bad.sum():,} of {len(bad):,} sampled from `{name}` "
            f"do not, first in {sample.first(name, bad)}. Mend those labels; if a row may have "
            "several classes, train with binary_crossentropy."
        )


def counts_from_one(name: str, classes: Array) -> Iterator[str]:
    if classes.min() == 1 < classes.max():
        yield (
            f"The labels in `{name}` start at 1 (they run to {classes.max()}), but Keras numbers "
            "classes from 0. Return y - 1 from `preprocess`."
        )


def imbalanced(name: str, classes: Array) -> Iterator[str]:
    distinct, counts = np.unique(classes, return_counts=True)
    if len(distinct) == 1 and len(classes) > 1:
        yield f"Every row sampled from `{name}` is of class {distinct[0]}. Check the labels."
    # The margin keeps chance, among many small classes, from counting.
    elif counts.max() > _WORST_IMBALANCE * counts.min() + 20:
        yield (
            f"The classes in `{name}` are imbalanced: class {distinct[counts.argmax()]} has "
            f"{counts.max():,} rows sampled and class {distinct[counts.argmin()]} has "
            f"{counts.min():,}, so accuracy will mislead. Pass class_weight=loader.class_weight() "
            "to fit(), or train on loader.resample('balanced')."
        )


def is_sorted(classes: Array) -> bool:
    """Whether neighbours share a class far more often than chance would have it."""
    shares = np.unique(classes, return_counts=True)[1] / len(classes)
    expected = (1 - (shares**2).sum()) * (len(classes) - 1)
    return bool(np.count_nonzero(np.diff(classes)) < expected / 4)
